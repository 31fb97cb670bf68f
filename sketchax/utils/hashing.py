"""Random bits as a hash of a seed and an index. XLA fuses them into their consumer, and no mesh changes them."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def hash_integers(seed: ArrayLike, salt: ArrayLike) -> Array:
    """Hashes pairs of integers with MurmurHash3's finalizer.

    Args:
        seed: Integers, which are cast to uint32.
        salt: Integers that broadcast with `seed`.

    Returns:
        Uniformly distributed uint32 values.
    """
    seed = jnp.asarray(seed).astype(jnp.uint32)
    salt = jnp.asarray(salt).astype(jnp.uint32)
    bits = seed + salt * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def generate_random_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """Hashes a seed with each element's row-major index.

    Args:
        seed: Integers that broadcast with `shape`.
        shape: The shape of the indices.

    Returns:
        uint32 values below 2**16.
    """
    flat_index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        flat_index = flat_index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return hash_integers(seed, flat_index) >> 16
