"""How XLA should compile a model for the CPU."""

from typing import Any

import jax

from sketchax.utils.platform import get_target_platform

# A loop copies what each layer saves for the backward pass, and unrolling increases the compile time.
MAX_UNROLLED_LAYERS = 8


def get_compiler_options(weights: Any) -> dict[str, Any]:
    """Selects the XLA options that minimize a program's scratch memory on the CPU.

    Args:
        weights: The program's weights, which determine its platform.

    Returns:
        The options, which are empty for an accelerator.
    """
    if get_target_platform(*jax.tree.leaves(weights)) != "cpu":
        return {}
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
