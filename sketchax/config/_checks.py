"""Detects the errors that gin accepts: undefined or unused macros, unknown scopes and bindings with no effect."""

import graphlib
from collections.abc import Collection, Mapping, Sequence

from sketchax.config._gin import Call
from sketchax.config._registry import get_short_name
from sketchax.config._syntax import (
    Binding,
    Key,
    Macro,
    Reference,
    join_scope,
    list_macros,
    list_references,
    list_scopes,
)
from sketchax.errors import UserError, format_suggestion

_MAX_SUGGESTIONS = 3


def check_macros(bindings: Sequence[Binding], final_bindings: Collection[Binding]) -> None:
    """Checks that every used macro is defined, that every defined one is used, and that none depends on itself.

    Args:
        bindings: All bindings in order, including those that later ones override.
        final_bindings: The bindings that are in effect.
    """
    definitions = {binding.name: binding for binding in final_bindings if binding.is_macro}
    for binding in final_bindings:
        if binding.value == Macro("gin.REQUIRED"):
            raise UserError(f"{binding.location}: {_format_label(binding)} is required. Set it with --gin.")
        for name in list_macros(binding.value):
            if name not in definitions:
                raise UserError(
                    f"{binding.location}: Macro %{name} is not defined.{format_suggestion(name, definitions)}"
                )

    used_names = {name for binding in bindings for name in list_macros(binding.value)}
    for name, binding in definitions.items():
        if name in used_names or _is_placeholder(binding):
            continue
        hint = format_suggestion(name, used_names)
        parameter_labels = [_format_label(other) for other in final_bindings if other.parameter == name.lower()]
        if not hint and parameter_labels:
            hint = f" Did you mean {parameter_labels[0]!r}?"
        raise UserError(f"{binding.location}: Nothing uses the macro {name}.{hint}")

    dependencies = {name: list_macros(binding.value) for name, binding in definitions.items()}
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise UserError(f"{definitions[cycle[0]].location}: Macro cycle: {' -> '.join(cycle)}.") from None


def check_scopes(bindings: Sequence[Binding], calls: Collection[Call]) -> None:
    """Checks that a reference enters every scope that has bindings. The reference may have been overridden.

    Args:
        bindings: All bindings in order, including those that later ones override.
        calls: The calls that gin has recorded.
    """
    entered_scopes, references = _trace_scopes(bindings, calls)
    referenced_scopes = {reference.scope for _, reference in references} - {""}
    for binding in bindings:
        if binding.scope not in entered_scopes:
            hint = format_suggestion(binding.scope, referenced_scopes)
            raise UserError(f"{binding.location}: No reference enters the scope {binding.scope!r}.{hint}")

    # @embd/SM3() is a typo if it has no bindings while nothing calls embed/SM3, which has some.
    bound_scopes = {binding.scope for binding in bindings} - {""}
    possible_calls = set(calls)
    for binding, reference in references:
        possible_calls.add((reference.scope or binding.scope, reference.name))
    uncalled = {(binding.scope, binding.name) for binding in bindings} - possible_calls
    for binding, reference in references:
        if reference.scope and bound_scopes.isdisjoint(list_scopes(reference.scope)):
            candidates = {scope for scope, name in uncalled if name == reference.name}
            if hint := format_suggestion(reference.scope, candidates):
                raise UserError(f"{binding.location}: The scope {reference.scope!r} has no bindings.{hint}")


def _trace_scopes(
    bindings: Sequence[Binding], calls: Collection[Call]
) -> tuple[set[str], list[tuple[Binding, Reference]]]:
    """Returns the scopes that can be entered, and the references in the bindings of those scopes."""
    scopes = {""}
    for scope, _ in calls:
        scopes.update(list_scopes(scope))
    scopes.update(binding.name for binding in bindings if binding.is_macro)  # A macro is a scope too.
    while True:
        references = []
        for binding in bindings:
            if binding.scope in scopes:
                references += [(binding, reference) for reference in list_references(binding.value)]
        referenced_scopes = {scope for _, reference in references for scope in list_scopes(reference.scope)}
        if referenced_scopes <= scopes:
            return scopes, references
        scopes |= referenced_scopes


def check_unread_bindings(
    bindings: Sequence[Binding],
    inherited: Sequence[Binding],
    read_keys: Collection[Key],
    root_selector: str,
    operative_names: Collection[str],
) -> list[str]:
    """Checks that the run reads every binding, except those in a file whose reader another file or a flag replaced.

    Args:
        bindings: All bindings in order, including those that later ones override.
        inherited: The copies of bindings that subclasses inherit.
        read_keys: The keys of the bindings that the run read.
        root_selector: The configurable that was called.
        operative_names: The names to suggest in an error.

    Returns:
        The names of the bindings whose reader was replaced.
    """
    used_keys = set(read_keys)
    for binding in inherited:
        if binding.inherited_from and binding.key in read_keys:
            used_keys.add(binding.inherited_from)
    final_bindings = {binding.key: binding for binding in bindings}
    unread = [binding for key, binding in final_bindings.items() if key not in used_keys]
    unread = [binding for binding in unread if not _is_placeholder(binding)]
    if not unread:
        return []
    orphaned_keys = _find_orphaned_keys(bindings, inherited, root_selector)
    for binding in unread:
        # A shipped config may hold a setting for an overlay that is not in use.
        is_allowed = binding.file is not None and (binding.key in orphaned_keys or binding.is_shipped)
        if not is_allowed:
            raise UserError(_describe_unread_binding(binding, operative_names))
    return [_format_label(binding) for binding in unread if binding.key in orphaned_keys]


def _describe_unread_binding(binding: Binding, operative_names: Collection[str]) -> str:
    label = _format_label(binding)
    message = f"{binding.location}: This run never reads {label}."
    suffix = f".{binding.parameter or label.lower()}"
    if similar_names := [repr(name) for name in operative_names if name.endswith(suffix)]:
        return f"{message} Did you mean {' or '.join(similar_names[:_MAX_SUGGESTIONS])}?"
    if binding.file:
        return f"{message} Delete the line, or refer to what it configures."
    return message


def _find_orphaned_keys(bindings: Sequence[Binding], inherited: Sequence[Binding], root_selector: str) -> set[Key]:
    """Returns the keys that were reachable until a statement in another file or a flag replaced their reader."""
    applied: dict[Key, Binding] = {}
    reachable_keys: set[Key] = set()
    orphaned_keys: set[Key] = set()
    for binding in bindings:
        applied[binding.key] = binding
        applied |= {copy.key: copy for copy in inherited if copy.inherited_from == binding.key}
        previous_keys = reachable_keys
        reachable_keys = _find_reachable_keys(applied, root_selector)
        orphaned_keys -= {binding.key, *reachable_keys}
        orphaned_keys |= {key for key in previous_keys - reachable_keys if applied[key].file != binding.file}
    return orphaned_keys


def _find_reachable_keys(bindings: Mapping[Key, Binding], root_selector: str) -> set[Key]:
    """Returns the keys that a call of the root would read, by following references and calling nothing."""
    keys: set[Key] = set()
    calls = [("", root_selector)]
    for scope, name in calls:  # The list grows during the loop.
        by_parameter = {}
        for outer_scope in reversed(list_scopes(scope)):
            for binding in bindings.values():
                if binding.scope == outer_scope and binding.name == name:
                    by_parameter[binding.parameter] = binding
        for binding in by_parameter.values():
            keys.add(binding.inherited_from or binding.key)
            callees = [(reference.scope or scope, reference.name) for reference in list_references(binding.value)]
            callees += [(macro, macro) for macro in list_macros(binding.value)]
            calls += [call for call in dict.fromkeys(callees) if call not in calls]
    return keys


def _is_placeholder(binding: Binding) -> bool:
    """Returns whether a file sets a macro to None, as base.gin does with DATA. Such a macro may stay unused."""
    return binding.is_macro and binding.value is None and binding.file is not None


def _format_label(binding: Binding) -> str:
    if binding.is_macro:
        return binding.name
    return f"{join_scope(binding.scope, get_short_name(binding.name))}.{binding.parameter}"
