"""Optional dependencies: importing one, and naming its install command when it is missing."""

import importlib
from typing import Any

from sketchax.errors import UserError

EXTRAS = {
    "tokenizers": ("tokenizers",),
    "pretrained": ("huggingface_hub", "jinja2", "safetensors"),
    "translation": ("sacrebleu",),
    "images": ("PIL",),
    "rl": ("gymnasium", "pandas"),
    "report": ("markupsafe", "matplotlib", "scipy", "tabulate"),
    "sweep": ("optuna",),
    "slurm": ("submitit",),
    "wandb": ("wandb",),
}
"""The top-level modules that each extra in pyproject.toml is named for."""


class MissingExtraError(UserError):
    """An optional dependency is not installed."""


def import_optional(module: str, extra: str | None = None) -> Any:
    """Imports an optional dependency.

    Args:
        module: Its dotted name, such as "pandas" or "gymnasium.spaces".
        extra: The extra to suggest if it is missing. Give it where the caller needs more than the module's own extra.

    Returns:
        The module.

    Raises:
        MissingExtraError: `module` is not installed.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module}.".startswith(f"{error.name}."):
            raise  # `module` is installed, and one of its own imports failed.
        package = module.partition(".")[0]
        if extra is None:
            extra = next((name for name, modules in EXTRAS.items() if package in modules), "all")
        raise MissingExtraError(
            f"This needs {package}, which is not installed. In your clone of Sketchax, run pip install '.[{extra}]', "
            "or '.[all]' for every extra."
        ) from None


def require_extra(extra: str, suggested_extra: str | None = None) -> None:
    """Imports every module of an extra.

    Args:
        extra: A key of `EXTRAS`.
        suggested_extra: The extra to name if a module is missing, in place of `extra`.
    """
    for module in EXTRAS[extra]:
        import_optional(module, suggested_extra or extra)
