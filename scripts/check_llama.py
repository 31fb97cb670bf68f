"""Compares float32 logits with `transformers`, after import and again after export, and a chat template's ids.

    python scripts/check_llama.py HuggingFaceTB/SmolLM2-135M-Instruct
    python scripts/check_llama.py --random

It needs `torch` and `transformers`, which Sketchax itself does not. The exit status is 1 if a logit differs by more
than 1e-3, or if the chat template's ids or loss mask differ.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

from sketchax.data import Published, Text
from sketchax.models import Transformer
from sketchax.pretrained import Pretrained, export_llama

TOLERANCE = 1e-3
FAMILIES = ("llama", "qwen2", "qwen3")
TEXT = (
    "An adaptive optimizer keeps a running sum of squared gradients for every weight, which doubles the memory of "
    "a model. SM3 keeps one for each row and each column instead, and takes the smaller of the two. For a matrix "
    "of 4,096 by 4,096 weights, that is 8,192 numbers in place of 16,777,216."
)
MESSAGES = [
    {"role": "user", "content": "Why SM3?"},
    {"role": "assistant", "content": TEXT},
    {"role": "user", "content": "Auf Deutsch?"},
    {"role": "assistant", "content": "Es spart Speicher."},
]


def save_random_model(family: str, directory: Path) -> Path:
    """Saves a tiny model in several files. It has Llama 3's rotary scaling, an untied head and its own head size."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=300,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "original_max_position_embeddings": 32,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Biases are initialized to 0 and norms to 1, which would hide an error.
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.2)
    model.save_pretrained(directory, max_shard_size="100KB")
    return directory


def check_chat_template(source: str, reference_tokenizer: Any) -> bool:
    """Returns whether the ids match `transformers`, and the loss mask covers the text that it adds to each prompt."""
    data = Text(tokenizer=Published(source))
    chat_tokenizer = data.chat.create_tokenizer(data.tokenizer)
    ((ids, mask),) = chat_tokenizer.encode([{"messages": MESSAGES}])
    print(chat_tokenizer.format_sequence(ids, mask))
    apply_template = reference_tokenizer.apply_chat_template
    expected_text = ""
    for index, message in enumerate(MESSAGES):
        if message["role"] == "assistant":
            prompt = apply_template(MESSAGES[:index], add_generation_prompt=True, tokenize=False)
            prompt_and_answer = apply_template(MESSAGES[: index + 1], tokenize=False)
            expected_text += prompt_and_answer.removeprefix(prompt).rstrip()
    ids_match = ids.tolist() == apply_template(MESSAGES)["input_ids"]
    mask_matches = reference_tokenizer.decode(ids[mask]) == expected_text
    print(f"same chat ids: {ids_match}; same trained text: {mask_matches}")
    return ids_match and mask_matches


def compute_reference_logits(source: str | Path, tokens: np.ndarray) -> np.ndarray:
    """Returns the logits of `transformers`. It exits if any weight is missing, unexpected or mismatched."""
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if any(loading_info.values()):
        sys.exit(f"transformers did not load {source} cleanly: {loading_info}")
    with torch.no_grad():
        return model(torch.from_numpy(tokens)).logits.numpy()


def check_model(source: str, export_directory: Path) -> bool:
    """Imports the model `source`, exports it to `export_directory`, and returns whether every comparison passes."""
    pretrained = Pretrained(source)
    model = Transformer(**pretrained.read_architecture(), compute_dtype="float32")
    passed = True
    if Path(source).is_dir() and not any(Path(source).glob("tokenizer*")):
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=(1, 96))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokens = np.array([tokenizer.encode(TEXT)])
        if tokenizer.chat_template:
            passed = check_chat_template(source, tokenizer)

    abstract_weights = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]
    weights = pretrained.load_weights(abstract_weights)
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(jax.jit(model.apply)({"params": weights}, tokens))
    artifacts = pretrained.artifacts()
    family = export_llama(model, weights, export_directory, artifacts, bos=0, eos=0, max_positions=tokens.size)
    del weights
    print(f"{family}: {tokens.size} tokens, logits up to {np.abs(logits).max():.1f}")
    for stage, reference_source in (("import", source), ("export", export_directory)):
        difference = np.abs(logits - compute_reference_logits(reference_source, tokens)).max()
        print(f"largest difference after {stage}: {difference:.1e}")
        passed &= bool(difference <= TOLERANCE)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("source", nargs="?", help="a model's name on the hub, or its directory")
    group.add_argument("--random", action="store_true", help="check a tiny random model of each family")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.random:
            sources = [str(save_random_model(family, Path(scratch, family))) for family in FAMILIES]
        else:
            sources = [options.source]
        results = [check_model(source, Path(scratch, f"export {index}")) for index, source in enumerate(sources)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
