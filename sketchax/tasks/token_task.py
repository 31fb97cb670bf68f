"""The base of the tasks in which a model predicts a token at each position."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sketchax.errors import UserError
from sketchax.models import Context, Transformer, linen
from sketchax.models.cross_entropy import TokenLosses, compute_token_losses
from sketchax.models.transformer import has_default_call, is_default_transformer
from sketchax.tasks._types import Batch, Weights
from sketchax.tasks.base import Task
from sketchax.tasks.leaks import check_no_leaks
from sketchax.tasks.linen_task import LinenTask
from sketchax.tasks.metrics import TARGET_METRICS, Totals
from sketchax.utils.remat import list_remat_modes

_SOURCE_KEYS = ("sources", "source_segments", "source_positions")
_VOCAB_MULTIPLE = 64  # Spare rows let a mesh divide the embedding table.


class TokenTask(LinenTask):
    """Predicts `targets` from `inputs`, weighted by `weights`. A packed batch has `segments` and `positions`.

    For a model with an encoder, a batch also has `sources`, `source_segments` and `source_positions`.

    Args:
        model: The model. Its `vocab_size` grows to that of `data`.
        data: A data set with a `vocab_size`.
        label_smoothing: The probability mass that is spread over all tokens, in training only.

    Attributes:
        causal: The value that `Transformer.causal` must have.
        has_encoder: Whether the Transformer must have an encoder.
        takes_any_module: Whether the model may be any Linen module from tokens to logits.
        separate_documents: Whether the documents of a packed row must not attend to each other.
    """

    unit = "tokens"
    causal = True
    has_encoder = False
    takes_any_module = False
    separate_documents = True

    def __init__(self, model: nn.Module, data: Any, label_smoothing: float = 0.0) -> None:
        self._check_model_type(model)
        if not 0 <= label_smoothing < 1:
            raise UserError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
        self.configured_model: Any = model
        self.data = data
        self.label_smoothing = label_smoothing

    @functools.cached_property
    def model(self) -> Any:  # type: ignore[override]
        """The configured model, with a `vocab_size` that holds the data's tokens."""
        model = self.configured_model
        vocab_size = self._get_data_attribute("vocab_size")
        field_names = {field.name for field in dataclasses.fields(model)}
        if "vocab_size" not in field_names or model.vocab_size >= vocab_size:
            return model
        return model.clone(vocab_size=math.ceil(vocab_size / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE)

    @functools.cached_property
    def stacked(self) -> tuple[str, ...]:  # type: ignore[override]
        if type(self.configured_model) is not Transformer:
            return super().stacked
        return ("blocks", "encoder") if self.has_encoder else ("blocks",)

    @property
    def recomputes_blocks(self) -> bool:  # type: ignore[override]
        if isinstance(self.configured_model, Transformer):
            return self.configured_model.remat in ("full", "products")
        return super().recomputes_blocks

    def list_remat_variants(self) -> dict[str, Task]:
        if not isinstance(self.model, Transformer) or self.model.remat != "auto":
            return {}
        variants: dict[str, Task] = {}
        for remat in list_remat_modes():
            task = copy.copy(self)
            task.configured_model = task.model = self.model.clone(remat=remat)
            variants[remat] = task
        return variants

    def count_flops_per_token(self, weights: Weights, length: int) -> float | None:
        """Uses PaLM's formula, for the stock block only: it would overcount a mixture of experts."""
        model = self.model
        if not is_default_transformer(self.model) or model.lora_rank:
            return None
        parameter_count = sum(weight.size for weight in jax.tree.leaves(weights))
        if not model.tied:
            parameter_count -= weights["embedding"].size
        attention_count = model.layers + model.encoder_layers
        if self.has_encoder:
            attention_count += model.layers  # Cross-attention.
        return 6.0 * parameter_count + 12.0 * attention_count * model.heads * model.resolved_head_size * length

    def check_model(self, weights: Weights) -> None:
        if is_default_transformer(self.model) or self.has_encoder:
            return
        is_packed = self.separate_documents and "segments" in next(self.data.eval_batches(1, 1))
        vocab_size = self._get_data_attribute("vocab_size")
        check_no_leaks(self.model, weights, self._row_length, vocab_size, is_causal=self.causal, is_packed=is_packed)

    def inputs(self, batch: Batch) -> tuple:
        return (batch["inputs"],)

    def get_keyword_inputs(self, batch: Batch) -> dict[str, Any]:
        if self.separate_documents and "segments" in batch:
            if not linen.find_input_keyword(self.model, "segments"):
                raise UserError(
                    f"The data packs several documents into a row, and {type(self.model).__name__} would attend "
                    "across them. Give its __call__ `segments` and `positions` arguments, both (batch, time), and "
                    "attend only within a segment. Or, for a language model, set "
                    "LanguageModel.separate_documents = False."
                )
            return {name: batch[name] for name in ("segments", "positions", *_SOURCE_KEYS) if name in batch}
        if isinstance(self.model, Transformer):
            return {name: batch[name] for name in _SOURCE_KEYS if name in batch}
        tokens = batch["inputs"]
        return {"segments": jnp.ones_like(tokens), "positions": jnp.indices(tokens.shape)[1]}

    def create_example_batch(self) -> Batch:
        length = 1 if is_default_transformer(self.model) else self._row_length
        tokens = jnp.zeros((1, length), jnp.int32)
        if self.has_encoder:
            return {"inputs": tokens, "sources": tokens}
        return {"inputs": tokens}

    def lookups(self, batch: Batch) -> dict[str, Array]:
        model = self.model
        if not has_default_call(self.model) or model.tied or model.lora_rank:
            return {}
        return {"embedding": self._get_embedded_ids(batch)}

    @property
    def _row_length(self) -> int:
        if length := getattr(self.data, "sequence_length", None):
            return length
        return next(self.data.eval_batches(1, 1))["inputs"].shape[1]

    def _check_model_type(self, model: nn.Module) -> None:
        task_name = type(self).__name__
        if isinstance(model, Transformer):
            if (model.causal, model.encoder_layers > 0) != (self.causal, self.has_encoder):
                layers = "of 1 or more" if self.has_encoder else "= 0"
                raise UserError(f"{task_name} needs Transformer.causal = {self.causal} and encoder_layers {layers}.")
        elif not self.takes_any_module:
            raise UserError(f"{task_name}.model must be @Transformer(), not {model!r}.")
        elif not isinstance(model, nn.Module):
            raise UserError(f"{task_name}.model must be a Linen module, such as @Transformer(), not {model!r}.")

    def _get_embedded_ids(self, batch: Batch) -> Array:
        if self.has_encoder:
            return jnp.concatenate([batch["inputs"], batch["sources"]], 1)
        return batch["inputs"]

    def _apply_model(self, weights: Weights, batch: Batch, key: Array | None) -> linen.ApplyResult:
        if has_default_call(self.model):
            return self._apply_transformer(weights, batch, key, type(self.model).logits)
        applied = super()._apply_model(weights, batch, key)
        _check_logits_shape(self.model, applied.output, batch["inputs"].shape, self._get_data_attribute("vocab_size"))
        return applied

    def _apply_transformer(
        self, weights: Weights, batch: Batch, key: Array | None, head: Callable[[Transformer, Array], Any]
    ) -> linen.ApplyResult:
        """Applies `head` to the bound Transformer and its features. The embedding table may have been looked up."""
        keywords = self.get_keyword_inputs(batch)
        looked_up_rows = None
        if self.lookups(batch):
            looked_up_rows = weights["embedding"]
            # Linen checks the table's shape.
            table_shape = (self.model.vocab_size, looked_up_rows.shape[-1])
            weights = weights | {"embedding": jax.ShapeDtypeStruct(table_shape, looked_up_rows.dtype)}

        def apply_head(model: Transformer) -> Any:
            if looked_up_rows is None:
                embeddings = jnp.asarray(model.embedding)[self._get_embedded_ids(batch)]
            else:
                embeddings = looked_up_rows
            memory = None
            if self.has_encoder:
                embeddings, source_embeddings = jnp.split(embeddings, [batch["inputs"].shape[1]], axis=1)
                source_context = Context(batch["source_segments"], batch["source_positions"])
                memory = model.encode(source_embeddings, source_context)
            context = Context(
                keywords.get("segments"), keywords.get("positions"), memory, keywords.get("source_segments")
            )
            return head(model, model.features(embeddings, context))

        return linen.apply(self.model, weights, key, method=apply_head)

    def _can_chunk_loss(self) -> bool:
        """Returns whether nothing needs the logits, so that the Transformer can compute its loss in chunks."""
        if not has_default_call(self.model) or type(self.model).logits is not Transformer.logits:
            return False
        return not TARGET_METRICS and not self._overrides_any(Task, "score", "metrics")

    def _apply_and_score(self, weights: Weights, batch: Batch, key: Array | None) -> tuple[Totals, linen.ApplyResult]:
        targets = batch["targets"]
        target_weights = batch["weights"]

        def compute_losses(model: Transformer, features: Array) -> TokenLosses:
            if key is None:
                return model.losses(features, targets)
            return model.compute_training_losses(features, targets, target_weights, self.label_smoothing)

        if self._can_chunk_loss():
            applied = self._apply_transformer(weights, batch, key, compute_losses)
            losses = applied.output
            totals = Totals.from_model_output(losses.loss, losses.correct, target_weights)
        else:
            totals, applied = super()._apply_and_score(weights, batch, key)
            losses = compute_token_losses(applied.output, targets)
            if key is not None and self.label_smoothing:
                smoothed_losses = compute_token_losses(applied.output, targets, self.label_smoothing)
                smoothing_loss = ((smoothed_losses.loss - losses.loss) * target_weights).sum()
                totals = dataclasses.replace(totals, loss=totals.loss + smoothing_loss)
        if isinstance(self.model, Transformer) and self.model.z_loss:
            nonzero_count = totals.count + (totals.count == 0)
            z_loss = self.model.z_loss * (losses.log_z**2 * target_weights).sum() / nonzero_count
            applied = applied._replace(losses=applied.losses | {"z_loss": z_loss})
        return totals, applied


def _check_logits_shape(model: nn.Module, logits: Any, input_shape: tuple[int, ...], vocab_size: int) -> None:
    shape = getattr(logits, "shape", None)
    if shape is None or shape[:-1] != input_shape or shape[-1] < vocab_size:
        raise UserError(
            f"{type(model).__name__} must return logits of shape {(*input_shape, vocab_size)}, or with more tokens, "
            f"and it returns {shape or type(logits).__name__}."
        )
