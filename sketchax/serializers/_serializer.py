"""The serializer of a whole space, which may be nested."""

from typing import Any

import numpy as np

from sketchax.errors import UserError, check_integer
from sketchax.serializers._arrays import get_namespace
from sketchax.serializers._leaves import BoxSerializer, DiscreteSerializer, LeafSerializer
from sketchax.serializers._spaces import Space, fit_bounds, map_spaces, space_leaves


class Serializer:
    """Writes each number of an element of a space as digits in base `vocab_size`. See `make_serializer`.

    Attributes:
        space: The space, whose bounds are all finite.
        representation_length: R, the number of tokens of one element.
        significance_map: Each token's digit position, 0 for the most significant. Its shape is (R,).
        token_counts: The number of values that each token can take, such as 2 for `Discrete(2)`. Its shape is (R,).
        ordered: Whether each token is a digit of a Box, so that adjacent values are similar. Its shape is (R,).
    """

    def __init__(self, space: Space, vocab_size: int, precision: int) -> None:
        from gymnasium.spaces import Box

        check_integer("vocab_size", vocab_size, minimum=2)
        check_integer("precision", precision, minimum=1)
        if vocab_size > 2**30:
            raise UserError(f"vocab_size must be at most 2**30, not {vocab_size}.")
        self.space = space
        self.vocab_size = int(vocab_size)
        self.precision = int(precision)

        self._leaves: list[LeafSerializer] = []
        for path, leaf_space in space_leaves(space):
            if isinstance(leaf_space, Box):
                self._leaves.append(BoxSerializer(leaf_space, self.vocab_size, self.precision, path))
            else:
                self._leaves.append(DiscreteSerializer(leaf_space, self.vocab_size))
        if not self._leaves:
            raise UserError(f"{space} has no leaf spaces to serialize.")

        self._leaf_lengths = [len(leaf.significance_map) for leaf in self._leaves]
        self.representation_length = sum(self._leaf_lengths)
        self.significance_map = np.concatenate([leaf.significance_map for leaf in self._leaves]).astype(np.int32)
        self.token_counts = np.concatenate([leaf.token_counts for leaf in self._leaves]).astype(np.int32)
        self.ordered = np.repeat([isinstance(leaf, BoxSerializer) for leaf in self._leaves], self._leaf_lengths)

    def serialize(self, x: Any) -> Any:
        """Converts elements of the space to tokens.

        Args:
            x: An element, or a batch of elements. Values are clipped to the bounds.

        Returns:
            int32 tokens of shape (..., R). NaN raises `UserError`, except under `jit`, where it gives tokens of -1.
        """
        xp = get_namespace(x)
        return xp.concatenate([leaf.serialize(xp, value) for leaf, value in self._pair_with_leaves(x)], -1)

    def deserialize(self, tokens: Any) -> Any:
        """Converts tokens to elements of the space.

        Args:
            tokens: Integers of shape (..., R).

        Returns:
            The elements, which are always in the space. A number of a Box is the midpoint of its bin.
        """
        xp = get_namespace(tokens)
        tokens = xp.asarray(tokens)
        if tokens.shape[-1:] != (self.representation_length,):
            raise UserError(f"tokens has shape {tokens.shape}, expected (..., {self.representation_length}).")
        boundaries = np.cumsum(self._leaf_lengths[:-1], dtype=int)
        leaf_tokens = xp.split(tokens, boundaries, -1)
        values = (leaf.deserialize(xp, digits) for leaf, digits in zip(self._leaves, leaf_tokens, strict=True))
        return map_spaces(lambda *_: next(values), self.space)

    def flatten(self, x: Any) -> Any:
        """Concatenates the numbers of each element, in the order of its tokens.

        Args:
            x: An element, or a batch of elements.

        Returns:
            Floats of shape (..., numbers).
        """
        xp = get_namespace(x)
        numbers = [leaf.flatten_numbers(xp, value).astype(float) for leaf, value in self._pair_with_leaves(x)]
        return xp.concatenate(numbers, -1)

    def is_out_of_bounds(self, x: Any) -> Any:
        """Finds the numbers that `serialize` clips.

        Args:
            x: An element, or a batch of elements.

        Returns:
            A boolean mask of shape (..., numbers).
        """
        xp = get_namespace(x)
        return xp.concatenate([leaf.is_out_of_bounds(xp, value) for leaf, value in self._pair_with_leaves(x)], -1)

    def _pair_with_leaves(self, x: Any) -> list[tuple[LeafSerializer, Any]]:
        values = [value for _, _, value in space_leaves(self.space, x)]
        return list(zip(self._leaves, values, strict=True))


def make_serializer(space: Space, vocab_size: int = 64, precision: int = 2, data: Any = None) -> Serializer:
    """Creates the serializer of a Gymnasium space.

    Args:
        space: A Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.
        vocab_size: The base of the digits.
        precision: The number of digits for each number of a Box.
        data: A batch of elements, to which infinite bounds are fitted. Finite bounds are unchanged. Floats of 1e38
            or more, the largest float16 and the limits of 32- and 64-bit integers count as infinite.

    Returns:
        The serializer.
    """
    if data is not None:
        space = fit_bounds(space, data)
    return Serializer(space, vocab_size, precision)
