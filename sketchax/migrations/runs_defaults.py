"""Defaults that have changed since stored runs and sweeps recorded them. Reports import this, so it needs no JAX."""

from collections.abc import Collection, Mapping

_RELEASE_0_1_DEFAULTS = {
    "LanguageModel.temperature": "0.7",
    "Muon.not_hidden": "('*[Ee]mbed*', '*output*', '*head', '*logits*')",
    "Transformer.remat": "'none'",
    "Transformer.loss_chunk": "2048",
}


def is_former_default(name: str, value: str | None) -> bool:
    """Returns whether the stored `value` of the binding `name`, in any scope, was once its default."""
    unscoped_name = name.rpartition("/")[2]
    return value is not None and _RELEASE_0_1_DEFAULTS.get(unscoped_name) == value


def upgrade_bindings(
    stored: Mapping[str, str], current: Mapping[str, str], default_names: Collection[str]
) -> dict[str, str]:
    """Applies today's defaults to a stored run's bindings, so that only the user's changes remain as differences.

    Args:
        stored: The bindings that the run recorded.
        current: The bindings of the config that resumes it.
        default_names: The bindings in `current` that the config does not set.

    Returns:
        `stored`, with the current value of each default that was added or changed since.
    """
    upgraded = dict(stored)
    for name in default_names:
        if name not in stored or is_former_default(name, stored[name]):
            upgraded[name] = current[name]
    return upgraded
