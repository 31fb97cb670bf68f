"""Which of a config's bindings may differ from those that a run recorded.

Bindings map a name, such as "SM3.momentum", to the text of its value.
"""

import re
from collections.abc import Collection, Mapping
from typing import NotRequired, TypedDict

from sketchax import config
from sketchax.config.flags import split_binding
from sketchax.utils.source_digests import format_file_list

UNSET = "unset"

# In any optimizer, including Optax's, these do not affect the meaning of the slots.
_OPTIMIZER_POLICIES = {"learning_rate": "training", "clip_grad_norm": "training", "clip_tensor_norm": "training"}
_RESUMABLE_POLICIES = ("training", "always", "path")
_OPTIMIZER_BINDINGS = ("Experiment.optimizer", "Experiment.groups")
_DEFAULT_CORPUS_BINDINGS = ("Text.source", "MaskedText.source", "WordPairs.source")
_REFERENCE = re.compile(r"@(?:[\w./]+/)?([\w.]+)")


class Change(TypedDict):
    """A difference between a run's stored settings and its current ones, as a checkpoint stores it.

    Attributes:
        name: A binding, or "source" for an edit of the source code.
        old: The stored value.
        new: The current value.
        step: The step at which the run resumed with it.
        files: The edited source files.
    """

    name: str
    old: str
    new: str
    step: NotRequired[int]
    files: NotRequired[list[str]]


def get_change_policy(name: str) -> str | None:
    """Looks up a binding in the `may_change` of its class and of that class's bases.

    Args:
        name: The binding's name.

    Returns:
        "training" or "always" if it may change on a resume, where the former acts only on later steps. "reading" if it
        may change for `eval`, `sample` and `export`. "path" if it locates data, which is compared by its content.
        None if it is fixed.
    """
    selector, parameter = split_binding(name)
    configurable = config.find_configurable(selector)
    for base in getattr(configurable, "__mro__", [configurable]):
        policies = getattr(base, "may_change", {})
        if parameter in policies:
            return policies[parameter]
    return _OPTIMIZER_POLICIES.get(parameter)


def is_path_binding(name: str) -> bool:
    """Returns whether the binding `name` locates data."""
    return get_change_policy(name) == "path"


def find_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """Returns the bindings that are in both `old` and `new` with different values, sorted by name."""
    shared_names = sorted(old.keys() & new.keys())
    return [Change(name=name, old=old[name], new=new[name]) for name in shared_names if old[name] != new[name]]


def describe_forbidden_changes(old: Mapping[str, str], new: Mapping[str, str], allowed: Collection[str] = ()) -> str:
    """Describes the differences that would make a checkpoint invalid.

    A binding may change if its policy says so, or if only such bindings refer to it, as a learning rate does to an
    Optax schedule.

    Args:
        old: The stored bindings.
        new: The current bindings.
        allowed: More bindings that may change.

    Returns:
        The forbidden changes on one line, or "" if there are none.
    """
    both_values = {name: f"{old.get(name)} {new.get(name)}" for name in old.keys() | new.keys()}
    changeable = {name for name in both_values if name in allowed or get_change_policy(name) in _RESUMABLE_POLICIES}
    fixed_roots = both_values.keys() - find_reachable_bindings(both_values, changeable)
    other_values = {name: value for name, value in both_values.items() if name not in changeable}
    fixed = find_reachable_bindings(other_values, fixed_roots)
    forbidden = [change for change in find_changes(old, new) if change["name"] in fixed]
    # Choosing another optimizer, say, also sets and unsets many parameters, which would bury the cause.
    causes = [change for change in forbidden if UNSET not in (change["old"], change["new"])]
    return "; ".join(map(describe_change, causes or forbidden))


def describe_change(change: Change) -> str:
    """Formats `change` as "NAME: OLD -> NEW", followed by any edited files."""
    text = f"{change['name']}: {change['old']} -> {change['new']}"
    if "files" in change:
        text += f" ({format_file_list(change['files'])})"
    return text


def find_reachable_bindings(bindings: Mapping[str, str], names: Collection[str]) -> set[str]:
    """Follows the references in some bindings.

    Args:
        bindings: All the bindings.
        names: Where to start.

    Returns:
        `names`, and the bindings of every configurable that they refer to, directly or not, in any scope.
    """
    reachable = set(names)
    while True:
        selectors = {selector for name in reachable for selector in _REFERENCE.findall(bindings.get(name, ""))}
        referenced = {name for name in bindings if split_binding(name)[0] in selectors}
        if referenced <= reachable:
            return reachable
        reachable |= referenced


def find_optimizer_bindings(bindings: Mapping[str, str], parameters: Collection[str]) -> set[str]:
    """Returns the names in `bindings` that set one of these `parameters` of the optimizer or of its groups."""
    reachable = find_reachable_bindings(bindings, _OPTIMIZER_BINDINGS)
    return {name for name in reachable if name.rpartition(".")[2] in parameters}


def find_training_bindings(bindings: Mapping[str, str]) -> set[str]:
    """Returns the names in `bindings` whose change has no effect on a run with no steps left."""
    roots = {name for name in bindings if get_change_policy(name) == "training"}
    return find_reachable_bindings(bindings, roots.union(_OPTIMIZER_BINDINGS))


def uses_default_corpus(bindings: Mapping[str, str]) -> bool:
    """Returns whether a run with these `bindings` trains on Python's standard library."""
    return any(bindings.get(name) == "None" for name in _DEFAULT_CORPUS_BINDINGS)
