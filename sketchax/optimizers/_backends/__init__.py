"""One back end for each kind of device. A back end orders an update's work for its compiler, and changes no result."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sketchax.optimizers._backends.accelerator import AcceleratorBackend
from sketchax.optimizers._backends.cpu import CpuBackend
from sketchax.optimizers._backends.mosaic import MosaicBackend
from sketchax.optimizers._core.backend import Backend
from sketchax.utils.platform import get_target_platform

KERNELS = ("xla", "mosaic")


def select_backend(weights: Sequence[Array], kernel: str) -> Backend:
    """Returns the back end for a model's trained `weights`, given an optimizer's `kernel` option."""
    platform = get_target_platform(*weights)
    if kernel == "mosaic":
        return MosaicBackend(platform)
    if platform == "cpu":
        return CpuBackend.create_for_sizes([jnp.size(w) for w in weights])
    return AcceleratorBackend(platform)
