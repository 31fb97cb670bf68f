"""The documented import path of `sketchax.planning.hlo.Program`."""

from sketchax.planning.hlo import Program

__all__ = ["Program"]
