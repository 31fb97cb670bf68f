"""A Transformer: embedding, stacked blocks, output layer. Decoder, encoder and encoder-decoder share the block."""

import dataclasses
import math
from typing import Any, ClassVar, TypeGuard

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sketchax.errors import UserError, check_choice, check_integer
from sketchax.models.block import Block, Config
from sketchax.models.cross_entropy import TokenLosses, cross_entropy
from sketchax.models.layers import Context, create_normal_initializer, declare_weight, rms_norm, shard_by_example
from sketchax.models.linen import Weights
from sketchax.models.matmul import apply_projections, gather_weight, get_operand_dtype
from sketchax.models.stack import Stack
from sketchax.models.summed_loss import sum_cross_entropy
from sketchax.utils.remat import REMAT_MODES

_MAX_SIZES = {"vocab_size": 2**22, "width": 2**17, "layers": 2**12, "heads": 2**12, "mlp_width": 2**20}
_MAX_HEAD_SIZE = 2**13
_DEFAULT_LOSS_CHUNK = 2048
_PROJECTION_NAMES = ("query", "key", "value", "out", "gate", "up", "down")
_TABLE_AXES = ("vocab", "width")


class Transformer(Config, nn.Module):
    """A Llama-style Transformer. `Config` describes the other fields.

    Attributes:
        block: A `Block`, or a subclass of it, for every layer.
    """

    block: Block = Block()

    may_change: ClassVar[dict[str, str]] = {
        "dropout": "training",
        "z_loss": "training",
        "compute_dtype": "always",
        "remat": "always",
        "loss_chunk": "always",
    }

    def __post_init__(self) -> None:
        block = self.block
        if callable(block) and not isinstance(block, nn.Module):
            block = block()
        if not isinstance(block, Block):
            raise UserError(f"Transformer.block must be a subclass of Block, such as @MyBlock(), not {self.block!r}.")
        _check_sizes(self)
        _check_options(self)
        for name in ("rotary_scaling", "biases"):
            value = getattr(self, name)
            if isinstance(value, list):  # A module must be hashable.
                object.__setattr__(self, name, tuple(value))
        object.__setattr__(self, "block", block)
        super().__post_init__()

    def setup(self) -> None:
        def declare_table(name: str, stddev: float) -> Array:
            init = create_normal_initializer(stddev)
            return declare_weight(self, self, name, init, (self.vocab_size, self.width), _TABLE_AXES)

        def declare_scale(name: str) -> Array:
            return declare_weight(self, self, name, nn.initializers.ones, (self.width,), ("width",))

        self.embedding = declare_table("embedding", self.width**-0.5 if self.tied else 1.0)
        self.blocks = self._create_stack()
        self.final_norm = declare_scale("final_norm")
        if self.tied:
            self.output = self.embedding
        else:
            self.output = declare_table("output", 0.5 * self.width**-0.5)
        if self.encoder_layers:
            self.encoder = self._create_stack(causal=False, layers=self.encoder_layers, encoder_layers=0)
            self.encoder_norm = declare_scale("encoder_norm")

    def __call__(
        self,
        tokens: Array,
        sources: Array | None = None,
        *,
        segments: Array | None = None,
        positions: Array | None = None,
        source_segments: Array | None = None,
        source_positions: Array | None = None,
    ) -> Array:
        """Computes the logits. Dropout applies if there is a "dropout" random stream.

        Args:
            tokens: (batch, time) ids.
            sources: The encoder's (batch, time) ids, if there is an encoder.
            segments: For packed rows, the id of each token's document.
            positions: For packed rows, each token's position in its document.
            source_segments: The `segments` of `sources`.
            source_positions: The `positions` of `sources`.

        Returns:
            The float32 logits, (batch, time, vocabulary).
        """
        table = jnp.asarray(self.embedding)
        memory = None
        if self.encoder_layers:
            memory = self.encode(table[sources], Context(source_segments, source_positions))
        context = Context(segments, positions, memory, source_segments)
        return self.logits(self.features(table[tokens], context))

    def embed(self, rows: Array, context: Context) -> Array:
        """Returns the input of the first block, from the tokens' `rows` of the embedding table."""
        return shard_by_example(rows.astype(jnp.float32))

    def encode(self, rows: Array, context: Context) -> Array:
        """Returns the encoder's output, from the source tokens' `rows` of the embedding table."""
        x = self.encoder(self.embed(rows, context), context)
        return rms_norm(x, self.encoder_norm, self.norm_eps)

    def features(self, rows: Array, context: Context) -> Array:
        """Returns the input of the output layer, from the tokens' `rows` of the embedding table."""
        x = self.blocks(self.embed(rows, context), context)
        return rms_norm(x, self.final_norm, self.norm_eps)

    def logits(self, x: Array) -> Array:
        """Applies the output layer to the features `x`. Training uses `losses`, unless a subclass overrides this."""
        flat = x.reshape(-1, self.width)
        (logits,) = apply_projections(flat, (self.output,), get_operand_dtype(self.compute_dtype), -1)
        return logits.reshape(*x.shape[:-1], -1)

    def losses(self, x: Array, targets: Array, smoothing: float = 0.0) -> TokenLosses:
        """Computes the output layer and the cross-entropy together, without materializing the logits.

        Args:
            x: The result of `features`.
            targets: (batch, time) ids.
            smoothing: The label smoothing.

        Returns:
            The results, in the shape of `targets`.
        """
        flat = x.reshape(-1, self.width)
        dtype = get_operand_dtype(self.compute_dtype)
        chunk_size = self.loss_chunk or _DEFAULT_LOSS_CHUNK
        losses = cross_entropy(flat, self.output, targets.ravel(), smoothing, chunk_size, dtype)
        return TokenLosses(*(values.reshape(targets.shape) for values in losses))

    def compute_training_losses(self, x: Array, targets: Array, weights: Array, smoothing: float) -> TokenLosses:
        """Computes `losses` in fewer matmuls, for an objective that sums `weights * (loss + z_loss * log_z**2)`.

        Args:
            x: The result of `features`.
            targets: (batch, time) ids.
            weights: The weight of each target in the sum.
            smoothing: The label smoothing.

        Returns:
            The results, in the shape of `targets`. Only the gradient of a multiple of that sum is correct.
        """
        if self.loss_chunk or self.resolved_remat == "full" or type(self).losses is not Transformer.losses:
            return self.losses(x, targets, smoothing)
        dtype = get_operand_dtype(self.compute_dtype)
        table = gather_weight(self.output, _TABLE_AXES, dtype)
        flat = x.reshape(-1, self.width)
        total, losses = sum_cross_entropy(flat, table, targets.ravel(), weights.ravel(), smoothing, self.z_loss, dtype)
        losses = TokenLosses(*(lax.stop_gradient(values).reshape(targets.shape) for values in losses))
        count = weights.sum()
        # This term is zero, and carries the sum's gradient.
        gradient_term = (total - lax.stop_gradient(total)) / (count + (count == 0))
        return losses._replace(loss=losses.loss + gradient_term)

    @nn.nowrap
    def init_with_output(self, *args: Any, **kwargs: Any) -> Any:
        """Makes `init` return plain arrays. `nn.init` keeps them boxed with their logical axes."""
        return nn.unbox(super().init_with_output(*args, **kwargs))

    @nn.nowrap
    def _create_stack(self, **overrides: Any) -> Stack:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(Config)}
        config = Config(**options | overrides)
        return Stack(self.block.clone(config=config, name=None))


def is_default_transformer(model: nn.Module) -> TypeGuard[Transformer]:
    """Returns whether `model` is exactly a `Transformer` of `Block`s, with no subclass of either."""
    return type(model) is Transformer and type(model.block) is Block


def has_default_call(model: nn.Module) -> TypeGuard[Transformer]:
    """Returns whether calling `model` is equivalent to calling its `encode`, `features` and `logits`."""
    return type(model).__call__ is Transformer.__call__


def create_probe_weights(model: Transformer, rng: np.random.Generator) -> Weights:
    """Draws weights for a numerical check of a small model, without compiling its initializers.

    Args:
        model: The model.
        rng: The source of randomness.

    Returns:
        Float32 NumPy weights, of which none is zero or one.
    """
    tokens = np.ones((1, 2), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens, tokens)["params"]
    return jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)


def _check_sizes(config: Config) -> None:
    for name, max_size in _MAX_SIZES.items():
        check_integer(f"Transformer.{name}", getattr(config, name), 1, max_size)
    check_integer("Transformer.encoder_layers", config.encoder_layers, 0, _MAX_SIZES["layers"])
    if config.loss_chunk is not None:
        check_integer("Transformer.loss_chunk", config.loss_chunk, minimum=1)
    check_integer("Transformer.lora_rank", config.lora_rank, 0, _MAX_SIZES["width"])
    if config.head_size is not None:
        check_integer("Transformer.head_size", config.head_size, 2, _MAX_HEAD_SIZE)
        if config.head_size % 2:
            raise UserError(f"head_size must be even, not {config.head_size}.")
    elif config.width % (2 * config.heads):
        raise UserError(f"width ({config.width}) must be heads ({config.heads}) times an even head size.")
    if config.kv_heads is not None and (config.kv_heads < 1 or config.heads % config.kv_heads):
        raise UserError(f"kv_heads ({config.kv_heads}) must divide heads ({config.heads}).")


def _check_options(config: Config) -> None:
    scaling = config.rotary_scaling
    if scaling is not None and (not isinstance(scaling, list | tuple) or len(scaling) != 4):
        raise UserError(f"rotary_scaling must be None or four numbers, not {scaling!r}.")
    if isinstance(config.biases, list | tuple):
        for name in config.biases:
            check_choice("Each name in biases", name, _PROJECTION_NAMES)
    elif not isinstance(config.biases, bool):
        raise UserError(f"biases must be True, False or a list such as ['query', 'key'], not {config.biases!r}.")
    if not 0 <= config.dropout < 1:
        raise UserError(f"dropout must be at least 0 and below 1, not {config.dropout}.")
    if not 0 <= config.z_loss < math.inf:
        raise UserError(f"z_loss must be 0 or more, not {config.z_loss}.")
    if not 0 < config.lora_alpha < math.inf:
        raise UserError(f"lora_alpha must be above 0, not {config.lora_alpha}.")
    check_choice("weight_dtype", config.weight_dtype, ("float32", "bfloat16"))
    check_choice("compute_dtype", config.compute_dtype, ("auto", "float32", "bfloat16"))
    check_choice("remat", config.remat or "none", ("auto", *REMAT_MODES))  # On a command line, none is None.
