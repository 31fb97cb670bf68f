"""Skip-gram word embeddings with negative sampling (Mikolov and others, 2013)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sketchax.data import WordPairs
from sketchax.errors import check_integer
from sketchax.tasks._types import Batch, Weights
from sketchax.tasks.base import Task
from sketchax.tasks.metrics import Totals

_ROW_MULTIPLE = 128  # Spare rows let a mesh divide the tables.
_PREVIEW_WORD_COUNT = 8
_NEIGHBOR_COUNT = 6


class WordEmbeddings(Task):
    """Distinguishes a word's true context from sampled ones.

    Args:
        data: Pairs of a word and its contexts.
        width: The size of an embedding.
    """

    unit = "pairs"
    data: WordPairs

    def __init__(self, data: WordPairs, width: int = 64) -> None:
        check_integer("WordEmbeddings.width", width, 1, 2**17)
        self.data = data
        self.width = width
        self.weight_axes = {"embedding": ("rows", None), "output": ("rows", None)}

    def init(self, key: Array) -> Weights:
        row_count = math.ceil(self.data.vocab_size / _ROW_MULTIPLE) * _ROW_MULTIPLE
        shape = (row_count, self.width)
        embedding = (jax.random.uniform(key, shape) - 0.5) / self.width
        return {"embedding": embedding, "output": jnp.zeros(shape)}

    def lookups(self, batch: Batch) -> dict[str, Array]:
        return {"embedding": batch["centers"], "output": batch["contexts"]}

    def outputs(self, weights: Weights, batch: Batch, key: Array | None) -> Array:
        return (weights["embedding"][:, None] * weights["output"]).sum(-1)

    def score(self, outputs: Array, batch: Batch) -> Totals:
        positive_logits = outputs[:, 0]
        negative_logits = outputs[:, 1:]
        losses = jax.nn.softplus(-positive_logits) + jax.nn.softplus(negative_logits).sum(-1)
        is_correct = positive_logits > negative_logits.max(-1)
        return Totals.from_model_output(losses, is_correct, batch["weights"])

    def compute_hessian_probe(self, outputs: Array, batch: Batch, signs: Array) -> Array:
        hessian_diagonal = batch["weights"][:, None] * jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs)
        return jnp.sqrt(hessian_diagonal) * signs

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Lists the nearest neighbours of some frequent words."""
        words = self.data.words
        vectors = np.asarray(weights["embedding"])[: len(words)]
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = vectors / np.maximum(norms, 1e-12)
        word_ids = np.linspace(len(words) / 100, len(words) / 20, _PREVIEW_WORD_COUNT).astype(int)
        lines = ["Nearest neighbours:"]
        for word_id in np.unique(word_ids):
            ranked_ids = np.argsort(-vectors @ vectors[word_id])
            neighbor_ids = ranked_ids[ranked_ids != word_id][:_NEIGHBOR_COUNT]
            neighbors = ", ".join(words[neighbor_id] for neighbor_id in neighbor_ids)
            lines.append(f"  {words[word_id]}: {neighbors}")
        return "\n".join(lines)
