"""Episodes of a Gymnasium environment as data sets of tokens. Every name in `__all__` is registered with gin."""

from sketchax.rl.episodes import CartPoleController, Episodes

__all__ = ["CartPoleController", "Episodes"]
