"""A fixture for the tests that compile for a GPU. A module that imports it applies it to all of its tests."""

import os

import jax
import pytest

from sketchax.planning import targets


@pytest.fixture(scope="module", autouse=True)
def require_cuda_build():
    """Skips without JAX's CUDA build, or fails if SKETCHAX_REQUIRE_CUDA is set. Restores the default precision."""
    try:
        targets.get_devices("h100")
    except targets.MissingCompilerError as error:
        if os.environ.get("SKETCHAX_REQUIRE_CUDA"):
            pytest.fail(str(error))
        pytest.skip(str(error))
    with jax.default_matmul_precision(None):
        yield
