"""The PyTorch trainers that `bench_step.py` compares with, on one CUDA device. PyTorch is not a dependency.

python scripts/torch_peers.py gpt BATCH_SIZE | lora BATCH_SIZE

It compiles the step, prints "ready", and waits for a line on standard input, so that nothing else uses the device
while it is timed. Then it prints the seconds of a step and the peak bytes as JSON.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

WIDTH, LAYER_COUNT, HEAD_COUNT, VOCAB_SIZE, LENGTH = 768, 12, 6, 50304, 1024
HEAD_SIZE = WIDTH // HEAD_COUNT
LLAMA_LENGTH = 2048
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# cuDNN's attention is the fastest on an H100.
ATTENTION_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]

Step = Callable[[], Tensor]


def apply_norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), scale.shape, scale, 1e-6).to(x.dtype)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    """The block of `gpt2_124m.gin`, without biases."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.scales = nn.ParameterList([torch.ones(size) for size in (WIDTH, HEAD_SIZE, HEAD_SIZE, WIDTH)])

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(apply_norm(x, self.scales[0])).unflatten(-1, (3, HEAD_COUNT, HEAD_SIZE)).unbind(2)
        q = apply_rotary(apply_norm(q, self.scales[1]), cos, sin)
        k = apply_rotary(apply_norm(k, self.scales[2]), cos, sin)
        attended = functional.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(apply_norm(x, self.scales[3])), approximate="tanh"))


class GPT(nn.Module):
    """The 124M model, with a bfloat16 residual stream. It returns its loss, so that the compiler fuses that too."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYER_COUNT))
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.output = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        angles = torch.arange(LENGTH)[:, None, None] * 10000.0 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(inputs).bfloat16()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.output(apply_norm(x, self.scale))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def make_step(model: Any, compute_loss: Callable[[], Tensor]) -> Step:
    """A step of fused AdamW on the weights of `model` that require a gradient."""
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 3e-4, fused=True)

    def take_step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(ATTENTION_BACKENDS, set_priority=True):
            loss = compute_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return take_step


def make_gpt_step(batch_size: int) -> Step:
    model = torch.compile(GPT())
    inputs, targets = torch.randint(VOCAB_SIZE, (2, batch_size, LENGTH))
    return make_step(model, lambda: model(inputs, targets))


def make_lora_step(batch_size: int) -> Step:
    """LoRA of rank 16 on every matrix of the blocks. A batch of over 2 rows needs gradient checkpointing to fit."""
    import peft
    import transformers

    config = transformers.LlamaConfig(**LLAMA_8B, use_cache=False)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if batch_size > 2:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).train()
    tokens = torch.randint(config.vocab_size, (batch_size, LLAMA_LENGTH))
    return make_step(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def measure_seconds(take_step: Step, step_count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(step_count):
        take_step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / step_count


def main() -> None:
    make_named_step, step_count = {"gpt": (make_gpt_step, 10), "lora": (make_lora_step, 2)}[sys.argv[1]]
    with torch.device("cuda"):
        take_step = make_named_step(int(sys.argv[2]))
    measure_seconds(take_step, 2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print("ready", flush=True)
    sys.stdin.readline()
    measure_seconds(take_step, 1)
    seconds = statistics.median(measure_seconds(take_step, step_count) for _ in range(3))
    print(json.dumps({"seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated()}))


if __name__ == "__main__":
    main()
