"""Pure jitted functions over one state pytree."""

from sketchax.step.optax_adapter import OptaxAdapter
from sketchax.step.optimizer import StepOptimizer, create_step_optimizer
from sketchax.step.state import State
from sketchax.step.trainer import Trainer

__all__ = ["OptaxAdapter", "State", "StepOptimizer", "Trainer", "create_step_optimizer"]
