"""What a block saves for its backward pass, and what that pass recomputes."""

from collections.abc import Callable
from typing import Any

import jax

from sketchax.errors import check_choice
from sketchax.utils.platform import get_target_platform

REMAT_MODES = ("none", "products", "full")
ATTENTION_RESIDUALS = "attention_residuals"  # The checkpoint name of a Pallas attention kernel's results.


def is_attention_result(primitive: Any, *_: Any, **params: Any) -> bool:
    """A checkpoint policy that saves a fused attention kernel's output and softmax statistics."""
    # cuDNN's statistics have no checkpoint name, so its primitive is matched.
    return "dot_product_attention" in primitive.name or params.get("name") == ATTENTION_RESIDUALS


is_product = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, is_attention_result
)


def list_remat_modes() -> tuple[str, ...]:
    """Returns the modes that are worth trying on the target platform, fastest first."""
    # An accelerator recomputes element-wise values inside the kernels that need them, so "none" gains almost nothing.
    if get_target_platform() == "cpu":
        return REMAT_MODES
    return ("products", "full")


def checkpoint_block(
    block: Callable[..., Any], remat: str, *, prevent_cse: bool | tuple[bool, ...]
) -> Callable[..., Any]:
    """Sets what `block` saves for the backward pass.

    Args:
        block: A function of arrays.
        remat: "none" saves all that autodiff saves, "products" the inputs and the results of matmuls and attention,
            and "full" only the inputs.
        prevent_cse: As for `jax.checkpoint`: needed unless `block` is the body of a compiled loop.

    Returns:
        A function with the results of `block`.
    """
    check_choice("remat", remat, REMAT_MODES)
    if remat == "none":
        return block
    if remat == "products":
        return jax.checkpoint(block, policy=is_product, prevent_cse=prevent_cse)
    return jax.checkpoint(block, prevent_cse=prevent_cse)
