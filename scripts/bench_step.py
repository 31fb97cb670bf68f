"""Times training steps on one GPU, beside their estimates and beside PyTorch's, if that is installed.

python scripts/bench_step.py [gpt] [llama] [llama_large_batch] [repeat]

The variants of a table are compiled in threads, and then timed one at a time. On a CPU the sizes are tiny.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import trial
from measure import measure_median_seconds, print_tables

from sketchax.planning import estimate, hlo
from sketchax.planning.memory import get_peak_bytes
from sketchax.step import Trainer
from sketchax.utils.accelerators import find_accelerator

ON_CPU = jax.default_backend() == "cpu"
SM3 = ["configs/sm3_transformer.gin"]
ADAM = [*SM3, "configs/optimizers/adam.gin"]
FAST = ["configs/fast_transformer.gin"]
GPT = {"vocab_size": 50304, "width": 768, "layers": 12, "heads": 6, "mlp_width": 3072, "gated": False, "qk_norm": True}
LLAMA = {"vocab_size": 128256, "width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "mlp_width": 14336}
TINY = {"vocab_size": 320, "width": 32, "layers": 2, "heads": 2, "kv_heads": 1, "mlp_width": 64}
TITLES = ["step", "ms", "estimated ms", "tokens/s", "peak GB", "speed ÷ PyTorch's"]


def build_trainer(files: list[str], batch_size: int, length: int, sizes: Mapping[str, Any], **settings: Any) -> Trainer:
    """Returns the trainer of `files` on one device, with these Transformer `sizes` and other gin `settings`."""
    if ON_CPU:
        sizes = {**sizes, **TINY}
        length = 16
    settings |= {"BATCH_SIZE": batch_size, "Text.sequence_length": length, "MESH": {"data": 1}}
    settings |= {f"Transformer.{name}": value for name, value in sizes.items()}
    return trial.load_experiment(files, settings).create_trainer()


def build_llama_trainer(directory: str, batch_size: int, remat: str) -> Trainer:
    """Returns the trainer of an 8B Llama with the fine-tuning config's optimizer, on packed documents."""
    lengths = np.random.default_rng(0).integers(20, 200, 2000)
    documents = Path(directory, "documents.jsonl")
    texts = (" ".join(str(index * position) for position in range(length)) for index, length in enumerate(lengths))
    documents.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sizes = LLAMA | {"weight_dtype": "bfloat16", "remat": remat}
    return build_trainer(SM3, batch_size, 2048, sizes, DATA=documents, LEARNING_RATE=1e-4, **{"SM3.momentum": 0.0})


def start_peer(name: str, batch_size: int) -> subprocess.Popen | None:
    """Starts a step of `torch_peers.py`, which compiles and then waits. Returns None if it cannot run here."""
    if ON_CPU or importlib.util.find_spec("torch") is None:
        return None
    command = [sys.executable, str(Path(__file__).with_name("torch_peers.py")), name, str(batch_size)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compare_steps(trainers: Mapping[str, Trainer], peer_name: str, peer: subprocess.Popen | None) -> Iterator[list]:
    """Yields a row for `peer`, and one for each of `trainers`, which must have batches of one size."""
    token_count = next(next(iter(trainers.values())).iterate_batches(0))["inputs"].size
    with ThreadPoolExecutor(2 * len(trainers)) as pool:
        compilations = [pool.submit(getattr, trainer, "compiled_step") for trainer in trainers.values()]
        compilations += [pool.submit(trainer.compiled_init) for trainer in trainers.values()]
    for compilation in compilations:
        compilation.result()
    peer_seconds = float("nan")
    if peer:
        output, _ = peer.communicate("\n")
        if peer.returncode == 0:
            result = json.loads(output.splitlines()[-1])
            peer_seconds = result["seconds"]
            yield format_row(peer_name, peer_seconds, float("nan"), token_count, result["peak_bytes"], peer_seconds)
        else:
            yield [f"{peer_name} failed with status {peer.returncode}", *[""] * (len(TITLES) - 1)]
    card = find_accelerator(jax.devices()[0].device_kind)
    for name, trainer in trainers.items():
        kernels = hlo.Program(trainer.compiled_step.as_text() or "").list_kernels()
        estimated_seconds = estimate.estimate_cost(kernels, card).seconds if card else float("nan")
        seconds = measure_median_seconds({name: trial.create_stepper(trainer)}, 3, queued_count=4)[name]
        yield format_row(
            name, seconds, estimated_seconds, token_count, get_peak_bytes(trainer.compiled_step), peer_seconds
        )


def format_row(
    name: str, seconds: float, estimated_seconds: float, token_count: int, peak: int, peer_seconds: float
) -> list[str]:
    """Returns the cells under `TITLES`. An unknown figure's cell is empty."""
    figures = {
        "{:.1f}": [seconds * 1e3, estimated_seconds * 1e3],
        "{:,.0f}": [token_count / seconds],
        "{:.2f}": [peak / 1e9, peer_seconds / seconds],
    }
    return [name, *("" if np.isnan(x) else pattern.format(x) for pattern, values in figures.items() for x in values)]


def measure_gpt() -> Iterator[list]:
    """The 124M model on 32 × 1,024 tokens."""
    peer = start_peer("gpt", 32)
    trainers = {
        "124M, Adam": build_trainer(ADAM, 32, 1024, GPT),
        "124M, Adam, remat='none'": build_trainer(ADAM, 32, 1024, GPT | {"remat": "'none'"}),
        "124M, the fast recipe": build_trainer(FAST, 32, 1024, GPT),
    }
    yield from compare_steps(trainers, "124M, torch.compile and fused AdamW", peer)


def measure_llama(batch_size: int, modes: list[str]) -> Iterator[list]:
    """All weights of an 8B Llama on `batch_size` × 2,048 tokens, with each of these `remat` modes."""
    peer = start_peer("lora", batch_size)
    if peer and peer.stdout:  # It needs most of the card, so JAX waits for its first steps.
        peer.stdout.readline()
    with tempfile.TemporaryDirectory() as directory:
        trainers = {f"8B, remat={mode!r}": build_llama_trainer(directory, batch_size, mode) for mode in modes}
        yield from compare_steps(trainers, "8B, transformers with LoRA", peer)


def compare_equal_runs() -> Iterator[list]:
    """Trains the same 50 steps twice with one compiled program, and once with a program compiled again."""
    sizes = GPT | {"layers": 2}
    trainer = build_trainer(ADAM, 8, 1024, sizes)

    def train(trainer: Trainer) -> tuple[float, list[np.ndarray]]:
        state = trainer.init(0)
        batches = trainer.iterate_batches(0)
        for _ in range(50):
            state, metrics = trainer.step(state, next(batches))
        return float(metrics["train/loss"]), jax.device_get(jax.tree.leaves(state.weights))

    first_loss, first_weights = train(trainer)
    jax.clear_caches()
    for name, other in {"The same program": trainer, "Compiled again": build_trainer(ADAM, 8, 1024, sizes)}.items():
        loss, weights = train(other)
        is_equal = all(np.array_equal(a, b) for a, b in zip(weights, first_weights, strict=True))
        yield [name, is_equal, f"{abs(loss - first_loss):.1e}"]


TABLES: dict[str, Any] = {
    "gpt": (measure_gpt, TITLES),
    "llama": (lambda: measure_llama(2, ["full", "auto"]), TITLES),
    "llama_large_batch": (lambda: measure_llama(8, ["auto"]), TITLES),
    "repeat": (compare_equal_runs, ["second run", "weights are bit-identical", "difference in loss"]),
}

if __name__ == "__main__":
    print_tables(__doc__, TABLES)
