"""Whether a model is exactly the Llama or Qwen architecture, so that other libraries compute the same logits."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from sketchax.models.block import Block
from sketchax.models.linen import Weights
from sketchax.models.transformer import Transformer, create_probe_weights
from sketchax.utils.trees import named_leaves

_PROBE_OPTIONS: dict[str, Any] = {
    "vocab_size": 11,
    "width": 12,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 8,
    "mlp_width": 10,
    "weight_dtype": "float32",
    "compute_dtype": "float32",
    "remat": "full",
}
_PROBE_LENGTH = 80


def find_architecture_mismatch(model: object) -> str | None:
    """Compares a model with the Llama architecture, which here includes the options `biases` and `qk_norm`.

    A small copy is compared with a separate NumPy implementation, so an edit of the source is detected too.

    Args:
        model: Any model.

    Returns:
        A clause that describes the difference, or None if there is none.
    """
    if type(model) is not Transformer:
        return f"it is a {type(model).__name__}, not the Transformer itself"
    checks = {
        f"its block is a {type(model.block).__name__}": type(model.block) is not Block,
        "it has an encoder": model.encoder_layers > 0,
        "it is not causal": not model.causal,
        "its MLP is not gated": not model.gated,
        "it has LoRA adapters": model.lora_rank > 0,
    }
    differences = [description for description, differs in checks.items() if differs]
    if differences:
        return " and ".join(differences)
    if not _matches_reference(model.clone(**_PROBE_OPTIONS)):
        return "its code has been changed"
    return None


@functools.cache
def _matches_reference(model: Transformer) -> bool:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, model.vocab_size, (1, _PROBE_LENGTH), np.int32)
    weights = create_probe_weights(model, rng)
    with jax.default_matmul_precision("highest"):
        actual = np.asarray(jax.jit(model.apply)({"params": weights}, tokens))[0]
    float64_weights = {name: weight.astype(float) for name, weight in named_leaves(weights).items()}
    reference = _ReferenceModel(model, float64_weights)
    try:
        expected = reference.compute_logits(tokens[0])
    except (KeyError, ValueError):  # A weight is missing, or has another shape.
        return False
    uses_every_weight = reference.used_names == float64_weights.keys()
    return uses_every_weight and bool(np.allclose(actual, expected, rtol=0, atol=1e-4))


@dataclasses.dataclass
class _ReferenceModel:
    """The architecture as published. It shares no code with `model`, from which it takes only the options."""

    model: Transformer
    weights: Weights
    used_names: set[str] = dataclasses.field(default_factory=set)

    def compute_logits(self, tokens: np.ndarray) -> np.ndarray:
        x = self._get_weight("embedding")[tokens]
        for layer in range(self.model.layers):
            x = x + self._apply_attention(x, layer)
            x = x + self._apply_mlp(x, layer)
        table = self._get_weight("embedding" if self.model.tied else "output")
        return self._apply_norm(x, "final_norm") @ table.T

    def _apply_attention(self, x: np.ndarray, layer: int) -> np.ndarray:
        head_size = self.model.resolved_head_size
        x = self._apply_norm(x, "blocks/attention/norm", layer)
        q = self._apply_linear(x, "attention/query", layer).reshape(len(x), -1, head_size)
        k = self._apply_linear(x, "attention/key", layer).reshape(len(x), -1, head_size)
        v = self._apply_linear(x, "attention/value", layer).reshape(len(x), -1, head_size)
        if self.model.qk_norm:
            q = self._apply_norm(q, "blocks/attention/query_norm", layer)
            k = self._apply_norm(k, "blocks/attention/key_norm", layer)
        group_size = q.shape[1] // k.shape[1]
        k = k.repeat(group_size, 1)
        v = v.repeat(group_size, 1)
        scores = np.einsum("qhd,khd->hqk", self._apply_rotary(q), self._apply_rotary(k)) / np.sqrt(head_size)
        probabilities = np.tril(np.exp(scores))
        probabilities /= probabilities.sum(-1, keepdims=True)
        attended = np.einsum("hqk,khd->qhd", probabilities, v)
        return self._apply_linear(attended.reshape(len(x), -1), "attention/out", layer)

    def _apply_mlp(self, x: np.ndarray, layer: int) -> np.ndarray:
        x = self._apply_norm(x, "blocks/mlp/norm", layer)
        gate = self._apply_linear(x, "mlp/gate", layer)
        up = self._apply_linear(x, "mlp/up", layer)
        silu = gate / (1 + np.exp(-gate))
        return self._apply_linear(silu * up, "mlp/down", layer)

    def _get_weight(self, name: str, layer: Any = ...) -> np.ndarray:
        self.used_names.add(name)
        return self.weights[name][layer]

    def _apply_norm(self, x: np.ndarray, name: str, layer: Any = ...) -> np.ndarray:
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.model.norm_eps) * self._get_weight(name, layer)

    def _apply_linear(self, x: np.ndarray, name: str, layer: int) -> np.ndarray:
        y = x @ self._get_weight(f"blocks/{name}", layer)
        biases = self.model.biases
        if biases is True or name.partition("/")[2] in (biases or ()):
            y = y + self._get_weight(f"blocks/{name}_bias", layer)
        return y

    def _apply_rotary(self, x: np.ndarray) -> np.ndarray:
        half = x.shape[-1] // 2
        frequencies = self.model.rotary_base ** (-np.arange(half) / half)
        if self.model.rotary_scaling:
            factor, low, high, length = self.model.rotary_scaling
            frequencies *= np.interp(length * frequencies / (2 * np.pi), [low, high], [1 / factor, 1])
        angles = np.arange(len(x))[:, None, None] * frequencies
        rotated = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1)
