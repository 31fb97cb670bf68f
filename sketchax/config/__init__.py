"""Strict gin configuration: `register` plain objects, then `build` a run from files and bindings."""

from sketchax.config._build import BuiltConfig, build
from sketchax.config._registry import find_configurable, register
from sketchax.config._sources import SourceFile, collect_sources

__all__ = ["BuiltConfig", "SourceFile", "build", "collect_sources", "find_configurable", "register"]
