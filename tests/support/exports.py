"""Helpers for the tests that load and export models in Hugging Face's format."""

import json
import random

import jax
import numpy as np

from sketchax.models import Transformer
from sketchax.pretrained import ExportOptions, Pretrained
from sketchax.tasks import LanguageModel
from tests.support.conversations import write_rows
from tests.support.published_models import TOKENS, create_row
from tests.support.published_tokenizers import build_tokenizer

GGUF = ExportOptions("gguf")
QWEN2_BIASES = ("query", "key", "value")
SIZES = {"width": 16, "layers": 1, "heads": 2, "mlp_width": 8, "compute_dtype": "float32"}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def create_abstract_weights(model):
    return jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]


def create_numpy_weights(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), create_abstract_weights(model))


def load_model(source):
    """Returns the Transformer and the weights of a directory or a hub name."""
    pretrained = Pretrained(str(source))
    model = Transformer(**pretrained.read_architecture(), compute_dtype="float32")
    return model, pretrained.load_weights(create_abstract_weights(model))


def export_language_model(directory, data, options=None, pretrained=None, **fields):
    """Exports a model with random weights, and returns the model, the weights and the export's description."""
    model = Transformer() if pretrained else Transformer(**SIZES | fields)
    task = LanguageModel(model, data, pretrained=pretrained)
    weights = create_numpy_weights(task.model)
    return task.model, weights, task.export(weights, directory, options)


def write_conversations(directory):
    return write_rows(directory / "chat.jsonl", [create_row(f"n{index}", "the hat") for index in range(40)])


def write_documents(directory):
    return write_rows(directory / "documents.jsonl", [{"text": f"The cat {index} sat."} for index in range(40)])


def create_sentencepiece_files():
    """Returns the files of a SentencePiece tokenizer with all 256 byte pieces."""
    candidates = (build_tokenizer(random.Random(seed), is_byte_level=False) for seed in range(9))
    library = next(candidate for candidate in candidates if candidate.token_to_id("<0xFF>"))
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.add_tokens(["<tool>"])
    return {"tokenizer.json": library.to_str()}
