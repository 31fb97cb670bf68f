"""Memory-efficient optimizers for any pytree. Importing this loads JAX and none of the training harness.

Each public module holds one update rule. In their equations, w is the weight, g its gradient, t the step counted
from 1, η `learning_rate`, β `momentum`, ρ `second_moment_averaging` and λ `weight_decay`. Unless a rule says otherwise,
its step also subtracts the decoupled weight decay η λ w.

Below the rules, `_core` applies a rule to weights in any storage, `_fused_backward` does so inside the backward pass,
and `_backends` orders the work for each kind of device.
"""

from sketchax.optimizers._core.curvature import hessian_diagonal
from sketchax.optimizers._core.jaxprs import is_elementwise
from sketchax.optimizers._core.rows import Rows, look_up
from sketchax.optimizers._core.rule import Hyperparameter, Params, Rule
from sketchax.optimizers._core.slots import Slot
from sketchax.optimizers._core.storage import Shape
from sketchax.optimizers._core.tensor import Tensor
from sketchax.optimizers._core.trees import matches
from sketchax.optimizers._core.update import apply_updates
from sketchax.optimizers._fused_backward.blocks import scan_blocks
from sketchax.optimizers._fused_backward.minimize import WholeGradientWarning
from sketchax.optimizers._matrix_optimizer import MatrixOptimizer
from sketchax.optimizers._optimizer import Optimizer, OptParams
from sketchax.optimizers.adadelta import AdaDelta
from sketchax.optimizers.adafactor import Adafactor
from sketchax.optimizers.adagrad import AdaGrad
from sketchax.optimizers.adam import Adam
from sketchax.optimizers.galore import GaLore
from sketchax.optimizers.momentum import Momentum
from sketchax.optimizers.muon import Muon
from sketchax.optimizers.schedules import Schedule
from sketchax.optimizers.sm3 import SM3
from sketchax.optimizers.smorms3 import SMORMS3
from sketchax.optimizers.soap import SOAP
from sketchax.optimizers.vsgd import VSGD
from sketchax.utils.trees import named_leaves

__all__ = [
    "SM3",
    "SMORMS3",
    "SOAP",
    "VSGD",
    "AdaDelta",
    "AdaGrad",
    "Adafactor",
    "Adam",
    "GaLore",
    "Hyperparameter",
    "MatrixOptimizer",
    "Momentum",
    "Muon",
    "OptParams",
    "Optimizer",
    "Params",
    "Rows",
    "Rule",
    "Schedule",
    "Shape",
    "Slot",
    "Tensor",
    "WholeGradientWarning",
    "apply_updates",
    "hessian_diagonal",
    "is_elementwise",
    "look_up",
    "matches",
    "named_leaves",
    "scan_blocks",
]
