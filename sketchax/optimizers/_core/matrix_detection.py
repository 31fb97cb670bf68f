"""Identifies a model's hidden matrices, and their axes, from the names and shapes of its weights."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sketchax.errors import UserError
from sketchax.optimizers._core.storage import Shape

MatrixAxes = Sequence[int | Sequence[int]]
"""The axes of a weight that make the rows of its matrix, and those that make the columns."""

# Each is searched for in a weight's name, in lower case.
_TABLE = re.compile(
    r"embed[^/]*(/[^/]*)?$|(^|/)(wte|wpe|pe|w_[eu]|codebook|latents|a_log|lookup|vocab\w*|\w*tokens?"
    r"|(\w+_)?(table|embs?|pos|position\w*)(_\w+)?)(/(weight|kernel|w))?$"
)
_POSITIONS = re.compile(r"wpe|pos")
_HEAD = re.compile(
    r"logits|(^|/)(\w*_)?(head|classifier|readout|lmhead)(/(kernel|weight|w))?$"
    r"|^(params/)?(\w*_head|head|classifier|score|qa_outputs|final_layer)/"
)
_OUTPUT = re.compile(r"(^|/)(output|(output|final|last)_(layer|dense|linear))(/(kernel|weight|w))?$")
_IN_BLOCK = re.compile(r"(block|layer|attn|attention)[^/]*/.*(output|final|last)|(^|/)(h_?)?\d+/")
_VECTOR = re.compile(r"(^|/)(\w*bias(es)?|b|scale|gain|gamma|beta|offset|\w*norm\w*(/weight)?)$")
_CONVOLUTION = re.compile(r"conv(?!er|ex|ey)")

_ATTENTION = re.compile(
    r"(?P<parent>^|.*/)(?:(?P<input>query|key|value|[qkv]_proj)|out|o_proj|(?:attn_)?out_proj)/kernel$"
)
_LAYER_SUFFIXES = ("/kernel", "/weight", "/w")


class WeightInfo(NamedTuple):
    """What is known of a weight when its rule is chosen.

    Attributes:
        shape: Its shape, or one layer's if it is stacked.
        is_stacked: Its first axis stacks layers.
        module_type: The name of the type of the tree node that holds it.
    """

    shape: Shape
    is_stacked: bool
    module_type: str


Model = Mapping[str, WeightInfo]


def has_vector_name(name: str) -> bool:
    """Returns whether `name` is that of a bias or of a norm's scale."""
    return bool(_VECTOR.search(name.lower()))


def infer_matrix_axes(optimizer_name: str, name: str, model: Model) -> MatrixAxes | None:
    """Returns the row axes and column axes of the weight `name`, or None if it is not a matrix.

    Raises:
        UserError: The weight has three or more axes, and neither its name nor its module identifies them.
    """
    shape, is_stacked, module_type = model[name]
    if sum(size > 1 for size in shape) < 2:
        return None
    if has_vector_name(name) and not _is_matrix_named_b(name, model):
        return None
    if len(shape) == 2:
        return 0, 1
    if _CONVOLUTION.search(f"{name} {module_type}".lower()):
        return None
    if axes := _infer_attention_axes(name, model):
        return axes
    hint = "" if is_stacked else "If its first axis stacks layers, name it in `stacked`. "
    raise UserError(
        f"{optimizer_name} cannot tell which axes of {name!r}, of shape {shape}, make a matrix. {hint}"
        f"Give matrix_axes={{{name!r}: AXES}}, with (0, (1, 2)) for (features, heads, size), ((0, 1), 2) for "
        "(heads, size, features), (-2, -1) for (experts, in, out), or None for a convolution or another weight "
        "that is not a hidden matrix."
    )


def _infer_attention_axes(name: str, model: Model) -> MatrixAxes | None:
    """Recognizes Flax's input kernels, (features, heads, size), and its output kernel, (heads, size, features)."""
    match = _ATTENTION.match(name)
    if not match or len(model[name].shape) != 3:
        return None
    input_shapes: list[Shape] = []
    output_shapes: list[Shape] = []
    for other, info in model.items():
        sibling = _ATTENTION.match(other) if other.startswith(match["parent"]) else None
        if sibling and sibling["parent"] == match["parent"]:
            shapes = input_shapes if sibling["input"] else output_shapes
            shapes.append(info.shape)
    if len(output_shapes) != 1:
        return None
    (output_shape,) = output_shapes
    if output_shape[:2] not in [shape[1:] for shape in input_shapes if shape != output_shape]:
        return None
    if match["input"]:
        return 0, (1, 2)
    return (0, 1), 2


def _is_matrix_named_b(name: str, model: Model) -> bool:
    """A "b" is a bias beside a "w" of a higher rank. Beside an "a", it is a factor of a low-rank product."""
    parent, _, leaf = name.rpartition("/")
    if leaf not in ("b", "B"):
        return False
    siblings = [f"{parent}/{other}".lstrip("/") for other in ("w", "W")]
    rank = len(model[name].shape)
    return not any(len(model[sibling].shape) > rank for sibling in siblings if sibling in model)


def find_tables_and_heads(names: Sequence[str], model: Model) -> set[str]:
    """Finds the embedding tables and the output layers: by name, or for an unnamed last layer, by its output size.

    Args:
        names: The weights whose rule depends on the result.
        model: All the weights.

    Returns:
        The names of the tables and output layers.

    Raises:
        UserError: The output layer is among `names`, and neither its name nor its size identifies it.
    """
    matrices = {name: info for name, info in model.items() if len(info.shape) >= 2}
    top_level = {name for name, info in matrices.items() if not info.is_stacked and not _IN_BLOCK.search(name.lower())}
    tables = {name for name, info in matrices.items() if _TABLE.search(name.lower()) or "Embed" in info.module_type}
    heads = {name for name in matrices if _HEAD.search(name.lower())}
    heads |= {name for name in top_level if _OUTPUT.search(name.lower())}
    if heads:
        return tables | heads

    table_shapes = [matrices[name].shape for name in tables if not _POSITIONS.search(name.lower())]
    vocabulary_sizes = {shape[0] for shape in table_shapes if len(shape) == 2 and shape[0] != shape[1]}
    layer_shapes = {
        name: _get_input_first_shape(name, info.shape)
        for name, info in matrices.items()
        if name not in tables and not info.is_stacked
    }
    for size in vocabulary_sizes:
        candidates = _find_layers_with_output_size(size, layer_shapes)
        candidates = [name for name in candidates if name in top_level] or candidates
        ambiguous = [name for name in candidates if name in names]
        if len(ambiguous) > 1:
            raise _create_output_layer_error(ambiguous)
        heads.update(candidates)
    if heads:
        return tables | heads

    dense_shapes = {
        name: shape for name, shape in layer_shapes.items() if len(shape) == 2 and not has_vector_name(name)
    }
    layers = [name for name in dense_shapes if name.endswith(_LAYER_SUFFIXES)]
    terminal = _find_terminal_layers(dense_shapes, matrices)
    heads = set(terminal) & set(layers)
    if heads:
        return tables | heads

    # A model ends in a tied table or in an output layer. A bare array's axes may be in either order.
    candidates = [name for name in layers + terminal if min(dense_shapes[name]) > 1]
    is_assigned_by_user = not set(candidates) <= set(names)
    if candidates and len(matrices) > 1 and not vocabulary_sizes and not is_assigned_by_user:
        raise _create_output_layer_error(candidates)
    return tables


def _get_input_first_shape(name: str, shape: Shape) -> Shape:
    """Returns a layer's shape as (in, out). PyTorch and Equinox name theirs "weight", and store it transposed."""
    return shape[::-1] if name.endswith("weight") else shape


def _find_layers_with_output_size(size: int, layer_shapes: Mapping[str, Shape]) -> list[str]:
    """Returns the layers with `size` outputs, or none if each could feed another layer, as with a hidden size."""
    producers = [name for name, shape in layer_shapes.items() if len(shape) == 2 and shape[1] == size]
    consumer_count = sum(shape[0] == size for shape in layer_shapes.values())
    return producers if len(producers) > consumer_count else []


def _find_terminal_layers(dense_shapes: Mapping[str, Shape], matrices: Model) -> list[str]:
    """Returns the layers that narrow another's output to a scalar, or to a size that no other matrix has."""
    size_counts = collections.Counter(size for info in matrices.values() for size in set(info.shape))
    terminal = []
    for name, (input_size, output_size) in dense_shapes.items():
        feeds_nothing = output_size == 1 or size_counts[output_size] == 1
        if output_size < input_size and size_counts[input_size] > 1 and feeds_nothing:
            terminal.append(name)
    return terminal


def _create_output_layer_error(candidates: Sequence[str]) -> UserError:
    if len(candidates) > 6:
        candidates = [*candidates[:3], "...", *candidates[-3:]]
    return UserError(
        f"Any of {', '.join(candidates)} could be the output layer. Name it and the embeddings in `not_hidden`, "
        "or give not_hidden=() if every matrix is hidden."
    )
