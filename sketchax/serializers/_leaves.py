"""Serializers for one leaf space. Each number becomes an integer code, and each code becomes digits."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchax.errors import UserError
from sketchax.serializers._arrays import canonicalize_dtype, match_rank
from sketchax.serializers._spaces import Space, find_infinite_bounds


class LeafSerializer(abc.ABC):
    """Writes number i of a flattened leaf as a code below `code_counts[i]`, most significant digit first.

    Attributes:
        low: The lower bound of each number.
        high: The upper bound of each number.
        significance_map: Each token's digit position, 0 for the most significant.
        token_counts: The number of values that each token can take.
    """

    low: np.ndarray
    high: np.ndarray

    def __init__(self, space: Space, code_counts: np.ndarray, vocab_size: int) -> None:
        self.space = space
        self.code_counts = code_counts
        self.vocab_size = vocab_size
        powers = np.array([vocab_size**exponent for exponent in range(63) if vocab_size**exponent < 2**63])
        digit_counts = np.maximum(np.searchsorted(powers, code_counts), 1)
        first_tokens = np.cumsum(digit_counts) - digit_counts

        # These have one entry for each token.
        self._number_indices = np.repeat(np.arange(len(code_counts)), digit_counts)
        self.significance_map = np.arange(digit_counts.sum()) - first_tokens[self._number_indices]
        exponents = digit_counts[self._number_indices] - 1 - self.significance_map
        self._digit_weights = powers[exponents]
        max_codes = code_counts[self._number_indices] - 1
        self.token_counts = np.minimum(max_codes // self._digit_weights + 1, vocab_size)

        # These have one row for each number. A number with fewer digits repeats its last token, with weight 0.
        columns = np.arange(digit_counts.max(initial=1))
        self._token_index_rows = first_tokens[:, None] + np.minimum(columns, digit_counts[:, None] - 1)
        is_digit = columns < digit_counts[:, None]
        self._digit_weight_rows = self._digit_weights[self._token_index_rows] * is_digit

    @abc.abstractmethod
    def _encode_numbers(self, xp: Any, x: Any) -> Any:
        """Returns the codes of numbers that are within the bounds."""

    @abc.abstractmethod
    def _decode_codes(self, xp: Any, codes: Any) -> Any:
        """Returns the numbers that valid codes represent."""

    def flatten_numbers(self, xp: Any, x: Any) -> Any:
        """Reshapes `x` from (..., *space.shape) to (..., numbers). NaN raises `UserError` unless `x` is traced."""
        x = xp.asarray(x)
        shape = self.space.shape
        batch_rank = x.ndim - len(shape)
        if x.shape[batch_rank:] != shape:
            raise UserError(f"An array of shape {x.shape} does not end in {shape}, the shape of {self.space}.")
        if not isinstance(x, jax.core.Tracer):
            is_nan = np.isnan(x)
            if is_nan.any():
                raise UserError(f"Cannot serialize the NaN at index {np.argwhere(is_nan)[0].tolist()}.")
        return x.reshape(*x.shape[:batch_rank], math.prod(shape))

    def get_bounds(self, xp: Any, x: Any) -> tuple[Any, Any]:
        """Returns `(low, high)` in `xp`, shaped to broadcast against the flattened `x`."""
        if xp is not np:
            self._check_jax_dtypes()
        return match_rank(xp, self.low, x), match_rank(xp, self.high, x)

    def is_out_of_bounds(self, xp: Any, x: Any) -> Any:
        """Returns a (..., numbers) mask of the numbers of `x` that `serialize` clips."""
        numbers = self.flatten_numbers(xp, x)
        low, high = self.get_bounds(xp, numbers)
        return (numbers < low) | (numbers > high)

    def serialize(self, xp: Any, x: Any) -> Any:
        """Returns the int32 tokens of `x`. A trace cannot raise, so there NaN gives tokens of -1."""
        numbers = self.flatten_numbers(xp, x)
        low, high = self.get_bounds(xp, numbers)
        codes = self._encode_numbers(xp, xp.clip(numbers, low, high))
        codes = codes.astype(canonicalize_dtype(xp, np.int64))
        codes = xp.where(xp.isnan(numbers), -1, codes)
        codes = codes[..., self._number_indices]
        digits = codes // match_rank(xp, self._digit_weights, codes) % self.vocab_size
        return xp.where(codes < 0, -1, digits).astype(np.int32)

    def deserialize(self, xp: Any, tokens: Any) -> Any:
        """Returns the element that `tokens` represent. In a float space, a negative token gives NaN."""
        if xp is not np:
            self._check_jax_dtypes()
        max_digits = match_rank(xp, self.token_counts - 1, tokens)
        digits = xp.clip(tokens.astype(canonicalize_dtype(xp, np.int64)), 0, max_digits)
        digit_rows = digits[..., self._token_index_rows]
        codes = (digit_rows * match_rank(xp, self._digit_weight_rows, digit_rows)).sum(-1)
        codes = xp.minimum(codes, match_rank(xp, self.code_counts - 1, codes))
        numbers = self._decode_codes(xp, codes)
        if self.space.dtype.kind == "f":
            is_nan = (tokens[..., self._token_index_rows] < 0).any(-1)
            numbers = xp.where(is_nan, np.nan, numbers)
        numbers = numbers.astype(canonicalize_dtype(xp, self.space.dtype))
        return numbers.reshape((*tokens.shape[:-1], *self.space.shape))

    def _check_jax_dtypes(self) -> None:
        """Raises `UserError` if JAX's integer or float dtype is too narrow for this space."""
        integer_arrays = [self.code_counts]
        if self.space.dtype.kind != "f":
            integer_arrays += [self.low, self.high]
        max_magnitude = max(np.abs(array).max(initial=0) for array in integer_arrays)
        integer_info = np.iinfo(canonicalize_dtype(jnp, np.int64))
        float_info = np.finfo(canonicalize_dtype(jnp, np.float64))
        if max_magnitude > integer_info.max // 2 or self._needs_wider_float(float_info):
            raise UserError(f"{self.space} needs 64 bits in JAX. Pass NumPy arrays, or set jax_enable_x64.")

    def _needs_wider_float(self, float_info: np.finfo) -> bool:
        """Returns whether arithmetic in this float dtype would give a wrong code."""
        return False


class DiscreteSerializer(LeafSerializer):
    """For Discrete, MultiDiscrete and MultiBinary. The code is the offset from the space's `start`."""

    def __init__(self, space: Space, vocab_size: int) -> None:
        if hasattr(space, "nvec"):  # MultiDiscrete
            sizes = space.nvec
        elif hasattr(space, "start"):  # Discrete
            sizes = space.n
        else:  # MultiBinary
            sizes = 2
        code_counts = np.broadcast_to(sizes, space.shape).astype(np.int64).ravel()
        self.low = np.broadcast_to(getattr(space, "start", 0), space.shape).astype(np.int64).ravel()
        self.high = self.low + code_counts - 1
        super().__init__(space, code_counts, vocab_size)

    def _encode_numbers(self, xp: Any, x: Any) -> Any:
        return x - match_rank(xp, self.low, x)

    def _decode_codes(self, xp: Any, codes: Any) -> Any:
        return codes + match_rank(xp, self.low, codes)


class BoxSerializer(LeafSerializer):
    """For a Box. The code is the index of the number's bin, among `vocab_size**precision` equal bins."""

    def __init__(self, space: Space, vocab_size: int, precision: int, path: str) -> None:
        is_infinite = np.logical_or(*find_infinite_bounds(space))
        if is_infinite.any():
            location = f" at {path}" if path else ""
            raise UserError(
                f"{space}{location} has no finite bounds at index {np.argwhere(is_infinite)[0].tolist()}. "
                "Pass a Box with finite bounds, or `data` to fit them to."
            )
        self._is_float = space.dtype.kind == "f"
        self._precision = precision
        if self._is_float:
            self._check_precision(space.dtype, vocab_size)
        else:
            self._check_precision(np.dtype(np.float64), vocab_size)
            if np.abs([space.low, space.high], dtype=np.float64).max(initial=0) >= 2**62:
                raise UserError(f"The bounds of {space} must be within ±2**62.")
        bound_dtype = np.float64 if self._is_float else np.int64
        self.low = space.low.astype(bound_dtype).ravel()
        self.high = space.high.astype(bound_dtype).ravel()
        self._bin_count = vocab_size**precision
        super().__init__(space, np.full(self.low.size, self._bin_count), vocab_size)

    def _check_precision(self, dtype: np.dtype, vocab_size: int, alternatives: str = "") -> None:
        bits = np.finfo(dtype).nmant + 1
        if self._precision > bits or vocab_size**self._precision > 2**bits:
            raise UserError(
                f"precision={self._precision} with vocab_size={vocab_size} is finer than the {bits} bits "
                f"of {dtype}'s significand. Lower one of them{alternatives}."
            )

    def _check_jax_dtypes(self) -> None:
        float_dtype = canonicalize_dtype(jnp, np.float64)
        self._check_precision(float_dtype, self.vocab_size, ", pass NumPy arrays, or set jax_enable_x64")
        super()._check_jax_dtypes()

    def _needs_wider_float(self, float_info: np.finfo) -> bool:
        spans = (self.high - self.low).astype(np.float64)
        # XLA flushes subnormal numbers to zero, and it divides by multiplying with the reciprocal of a span.
        min_normal = float(float_info.tiny)
        min_bin_widths = np.full(spans.shape, min_normal)
        if self._is_float and self.space.dtype.itemsize > float_info.dtype.itemsize:
            # The values are rounded when they are converted to JAX arrays.
            min_bin_widths += np.maximum(-self.low, self.high) * float(float_info.epsneg)
        has_narrow_bins = spans / self._bin_count < min_bin_widths
        has_subnormal_reciprocal = spans * min_normal > 1
        return bool(((spans > 0) & (has_narrow_bins | has_subnormal_reciprocal)).any())

    def _encode_numbers(self, xp: Any, x: Any) -> Any:
        low, high = self.get_bounds(xp, x)
        float_dtype = canonicalize_dtype(xp, np.float64)
        offset = (x - low).astype(float_dtype)
        span = (high - low).astype(float_dtype)
        bins = xp.floor(offset / xp.where(span > 0, span, 1) * self._bin_count)
        return xp.minimum(bins, self._bin_count - 1)

    def _decode_codes(self, xp: Any, codes: Any) -> Any:
        low, high = self.get_bounds(xp, codes)
        float_dtype = canonicalize_dtype(xp, np.float64)
        span = (high - low).astype(float_dtype)
        offset = (codes.astype(float_dtype) + 0.5) / self._bin_count * span
        if not self._is_float:
            offset = xp.round(offset).astype(low.dtype)
        return xp.minimum(low + offset, high)
