"""The Transformer's options and its block. This is the file to edit for a new architecture."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from sketchax.models.attention import apply_rotary, compute_attention, compute_rotary_frequencies
from sketchax.models.kv_cache import attend_with_cache
from sketchax.models.layers import Context, Layer
from sketchax.models.matmul import get_operand_dtype
from sketchax.utils.remat import list_remat_modes


@dataclasses.dataclass(unsafe_hash=True)
class Config:
    """The fields of `Transformer`, which every layer reads as `self.config`.

    Attributes:
        kv_heads: The heads of keys and values; None for as many as `heads`.
        head_size: None for `width` / `heads`.
        causal: A token attends to no later one. False makes an encoder.
        encoder_layers: The layers of an encoder, whose output each of the `layers` blocks also attends to.
        gated: A SwiGLU MLP, or else a plain one with GELU.
        tied: The embedding table is the output layer too.
        rotary_scaling: Llama 3's factor, low and high frequency factors, and original length.
        weight_dtype: "float32" or "bfloat16".
        compute_dtype: The operands of matmuls: "float32", "bfloat16", or "auto" for the faster.
        remat: What the backward pass recomputes: "none", all but the "products" of matmuls and attention, or the
            "full" block. "auto" is the fastest of these that fits the device.
        loss_chunk: The maximum number of logits per token that the loss stores, which makes the backward pass
            recompute them. None is 2,048 with `remat="full"`, and otherwise processes the tokens in chunks.
        qk_norm: RMSNorm on each head's queries and keys, before the rotation.
        biases: The projections that have a bias, such as ("query", "key", "value"), or True for all in a block.
        z_loss: Training adds this multiple of the squared log of the softmax's normalizer.
        lora_rank: Above 0, each projection has a LoRA adapter of this rank, and no other weight gets a gradient.
        lora_alpha: The adapters' outputs are scaled by this, divided by the rank.
    """

    vocab_size: int = 256
    width: int = 128
    layers: int = 4
    heads: int = 4
    kv_heads: int | None = None
    head_size: int | None = None
    causal: bool = True
    encoder_layers: int = 0
    mlp_width: int = 384
    gated: bool = True
    tied: bool = False
    dropout: float = 0.0
    rotary_base: float = 10000.0
    rotary_scaling: Sequence[float] | None = None
    norm_eps: float = 1e-6
    weight_dtype: str = "float32"
    compute_dtype: str = "auto"
    remat: str | None = "auto"
    loss_chunk: int | None = None
    qk_norm: bool = False
    biases: bool | Sequence[str] = False
    z_loss: float = 0.0
    lora_rank: int = 0
    lora_alpha: float = 16.0

    @property
    def resolved_head_size(self) -> int:
        """`head_size`, or its default."""
        return self.head_size or self.width // self.heads

    @property
    def resolved_remat(self) -> str:
        """`remat`, with "auto" as the target's fastest mode. A `Trainer` replaces that if it does not fit."""
        if self.remat == "auto":
            return list_remat_modes()[0]
        return self.remat or "none"  # On a command line, none is None.


class Block(Layer):
    """A pre-norm block. Edit it, or set `Transformer.block` to a subclass.

    `self.sow("losses", name, scalar)` adds to the training loss, and `self.sow("metrics", name, value)` reports a mean.
    If anything but `Attention` mixes tokens, decoding detects it and does not use the KV cache.
    """

    config: Config = None  # type: ignore[assignment]

    @nn.compact
    def __call__(self, x: Array, context: Context) -> Array:
        x += Attention(self.config, name="attention")(x, context)
        if self.config.encoder_layers:
            x += Attention(self.config, cross=True, name="cross")(x, context)
        return x + FeedForward(self.config, name="mlp")(x)


class Attention(Layer):
    """RMSNorm, then grouped-query attention with rotary positions, or `cross`-attention to the encoder's output."""

    config: Config = None  # type: ignore[assignment]
    cross: bool = False

    @nn.compact
    def __call__(self, x: Array, context: Context) -> Array:
        config = self.config
        head_size = config.resolved_head_size
        q_width = head_size * config.heads
        kv_width = head_size * (config.kv_heads or config.heads)
        x = self.norm("norm", x)
        if self.cross:
            assert context.memory is not None
            (q,) = self.dense(x, ("width", "heads"), query=q_width)
            k, v = self.dense(context.memory, ("width", "heads"), key=kv_width, value=kv_width)
        else:
            q, k, v = self.dense(x, ("width", "heads"), query=q_width, key=kv_width, value=kv_width)
        q, k, v = (y.reshape(*y.shape[:2], -1, head_size) for y in (q, k, v))
        if config.qk_norm:
            q = self.norm("query_norm", q, axis=None)
            k = self.norm("key_norm", k, axis=None)
        if not self.cross:
            frequencies = compute_rotary_frequencies(head_size, config.rotary_base, config.rotary_scaling)
            q = apply_rotary(q, frequencies, context.positions, context.get_max_length(x))
            k = apply_rotary(k, frequencies, context.positions, context.get_max_length(x))
        attended = self.attend(q, k, v, context)
        return self.dense_out("out", attended.reshape(*x.shape[:2], -1), "heads")

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        """Computes attention on (batch, time, heads, size): within segments, or over the KV cache when decoding."""
        if context.visible is not None:
            return attend_with_cache(self, q, k, v, context, self.cross)
        dtype = get_operand_dtype(self.config.compute_dtype)
        causal = self.config.causal and not self.cross
        return compute_attention(q, k, v, dtype, causal, context.get_segment_pair(self.cross))


class FeedForward(Layer):
    """RMSNorm, then the MLP."""

    config: Config = None  # type: ignore[assignment]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        mlp_width = self.config.mlp_width
        x = self.norm("norm", x)
        if self.config.gated:
            gate, up = self.dense(x, ("width", "hidden"), gate=mlp_width, up=mlp_width)
            return self.dense_out("down", nn.silu(gate) * up, "hidden")
        (up,) = self.dense(x, ("width", "hidden"), up=mlp_width)
        return self.dense_out("down", nn.gelu(up), "hidden")
