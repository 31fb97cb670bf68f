"""The tensors that hold each of the Transformer's weights in Hugging Face's Llama family."""

from typing import Any, NamedTuple

import jax

from sketchax.errors import UserError

EMBEDDING_TENSOR = "model.embed_tokens.weight"
OUTPUT_TENSOR = "lm_head.weight"

_PROJECTION_MODULES = {
    "blocks/attention/query": "self_attn.q_proj",
    "blocks/attention/key": "self_attn.k_proj",
    "blocks/attention/value": "self_attn.v_proj",
    "blocks/attention/out": "self_attn.o_proj",
    "blocks/mlp/gate": "mlp.gate_proj",
    "blocks/mlp/up": "mlp.up_proj",
    "blocks/mlp/down": "mlp.down_proj",
}
_TENSOR_NAMES = {
    "embedding": EMBEDDING_TENSOR,
    "output": OUTPUT_TENSOR,
    "final_norm": "model.norm.weight",
    "blocks/attention/norm": "input_layernorm.weight",
    "blocks/attention/query_norm": "self_attn.q_norm.weight",
    "blocks/attention/key_norm": "self_attn.k_norm.weight",
    "blocks/mlp/norm": "post_attention_layernorm.weight",
    **{name: f"{module}.weight" for name, module in _PROJECTION_MODULES.items()},
    **{f"{name}_bias": f"{module}.bias" for name, module in _PROJECTION_MODULES.items()},
}


class TensorLayout(NamedTuple):
    """The tensors of one weight.

    Attributes:
        names: Their names.
        shape: The shape of each.
        is_stacked: Whether the weight stacks layers. It then has one transposed tensor for each layer.
    """

    names: list[str]
    shape: tuple[int, ...]
    is_stacked: bool


def get_tensor_layout(weight_name: str, shape: tuple[int, ...]) -> TensorLayout:
    """Returns the tensors of the Transformer's weight that has this slash-joined name and this shape."""
    if weight_name not in _TENSOR_NAMES:
        raise UserError(f"A Llama has no tensor for the model's weight {weight_name}.")
    tensor_name = _TENSOR_NAMES[weight_name]
    if not weight_name.startswith("blocks/"):
        return TensorLayout([tensor_name], shape, is_stacked=False)
    layer_count, *layer_shape = shape
    names = [f"model.layers.{layer}.{tensor_name}" for layer in range(layer_count)]
    return TensorLayout(names, tuple(reversed(layer_shape)), is_stacked=True)


def flatten_weights(tree: Any) -> dict[str, Any]:
    """Returns the leaves of `tree` in order, under their slash-joined names."""
    leaves = jax.tree.leaves_with_path(tree)
    leaves_by_name = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    if len(leaves_by_name) < len(leaves):
        raise UserError("Two weights have the same slash-joined name. Remove the slashes from their keys.")
    return leaves_by_name
