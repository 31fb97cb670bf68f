"""Time series as data sets of tokens. Every name in `__all__` is registered with gin."""

from sketchax.timeseries.series import Series

__all__ = ["Series"]
