"""Many runs in one directory: grids, searches and tuned comparisons. docs/sweeps.md describes them.

The scheduler's process never imports JAX, so it holds no accelerator. Its workers check and run the trials.
"""

from sketchax.sweeps._parsing import read_sweep
from sketchax.sweeps._scheduler import run_sweep
from sketchax.sweeps._spec import Sweep

__all__ = ["Sweep", "read_sweep", "run_sweep"]
