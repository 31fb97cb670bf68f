"""The types of a task's arguments."""

from collections.abc import Mapping
from typing import Any

Batch = Mapping[str, Any]
Weights = dict[str, Any]
