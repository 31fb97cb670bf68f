"""Serializers from elements of Gymnasium spaces to tokens, with the matching masks and loss weights.

Every function accepts leading batch axes. NumPy input gives NumPy output. JAX input, traced or not, gives JAX output.
"""

from sketchax.serializers._sequences import deinterleave, interleave, representation_mask, significance_weights
from sketchax.serializers._serializer import Serializer, make_serializer
from sketchax.serializers._spaces import fit_bounds, map_spaces, replace_leaves, space_leaves
from sketchax.serializers._steps import StepLayout, TokenizedSteps

__all__ = [
    "Serializer",
    "StepLayout",
    "TokenizedSteps",
    "deinterleave",
    "fit_bounds",
    "interleave",
    "make_serializer",
    "map_spaces",
    "replace_leaves",
    "representation_mask",
    "significance_weights",
    "space_leaves",
]
