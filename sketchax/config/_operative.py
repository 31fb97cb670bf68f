"""The operative config: the part of a configuration that a run read."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from sketchax.config._gin import Call, get_recorded_calls
from sketchax.config._registry import get_parameters, get_short_name
from sketchax.config._syntax import (
    Binding,
    Key,
    Macro,
    Reference,
    join_scope,
    list_macros,
    list_references,
    list_scopes,
    map_leaves,
)


class OperativeConfig:
    """The arguments of the calls that gin has recorded so far.

    Args:
        final_bindings: The bindings that are in effect.

    Attributes:
        read_keys: The keys of the bindings that supplied an argument.
    """

    def __init__(self, final_bindings: Mapping[Key, Binding]) -> None:
        self.read_keys: set[Key] = set()
        self._bindings = final_bindings
        self._macros: dict[str, Any] = {}
        self._arguments: dict[Call, dict[str, Any]] = {}
        self._deferred_calls: set[Call] = set()  # What the run may call later, through an uncalled `@name`.
        for call, arguments in get_recorded_calls().items():
            self._add_call(call, _get_nonfinite_defaults(call[1]) | arguments)

    def list_selectors(self) -> set[str]:
        """Returns the selectors of the configurables that were called, or that the run may call later."""
        return {selector for _, selector in (*get_recorded_calls(), *self._deferred_calls)}

    def format_text(self, import_lines: Iterable[str]) -> str:
        """Returns a self-contained gin file that starts with `import_lines`."""
        blocks = ["\n".join(import_lines)]
        for section in (dict(sorted(self._macros.items())), *self._list_sections()):
            lines = [f"{name} = {map_leaves(_shorten_reference, value)!r}" for name, value in section.items()]
            blocks.append("\n".join(lines))
        return "\n\n".join(filter(None, blocks)) + "\n"

    def format_bindings(self) -> dict[str, str]:
        """Returns the `repr` of each parameter's value, with macros resolved."""
        values = {}
        for section in self._list_sections():
            for name, value in section.items():
                values[name] = repr(self._expand_macros(value))
        return values

    def format_macros(self) -> dict[str, str]:
        """Returns the `repr` of each macro's value, with other macros resolved."""
        return {name: repr(self._expand_macros(value)) for name, value in sorted(self._macros.items())}

    def _add_call(self, call: Call, arguments: Mapping[str, Any]) -> None:
        scope, selector = call
        for parameter, value in arguments.items():
            for outer_scope in list_scopes(scope):
                if binding := self._bindings.get((outer_scope, selector, parameter)):
                    value = binding.value
                    self.read_keys.add(binding.key)
                    break
            self._arguments.setdefault(call, {})[parameter] = value
            self._add_dependencies(value, scope, is_deferred=call in self._deferred_calls)

    def _add_dependencies(self, value: Any, scope: str, is_deferred: bool) -> None:
        """Adds the macros in `value`, and the bindings of the references in it that gin has not called."""
        for name in list_macros(value):
            macro = self._bindings["", name, ""]
            self.read_keys.add(macro.key)
            self._macros[name] = macro.value
            self._add_dependencies(macro.value, name, is_deferred)
        for reference in list_references(value):
            if reference.is_called and not is_deferred:
                continue
            call_scope = reference.scope
            if reference.is_called and not call_scope:
                call_scope = scope
            call = (call_scope, reference.name)
            if call not in self._deferred_calls:
                self._deferred_calls.add(call)
                self._add_call(call, dict.fromkeys(self._list_bound_parameters(call)))

    def _list_bound_parameters(self, call: Call) -> list[str]:
        call_scope, selector = call
        scopes = list_scopes(call_scope)
        return [parameter for scope, name, parameter in self._bindings if name == selector and scope in scopes]

    def _list_sections(self) -> list[dict[str, Any]]:
        """Returns the arguments of each call by "scope/Name.parameter", in sorted order."""
        by_label = {}
        for (scope, selector), arguments in self._arguments.items():
            by_label[join_scope(scope, get_short_name(selector))] = arguments
        sections = []
        for label in sorted(by_label):
            arguments = by_label[label]
            sections.append({f"{label}.{parameter}": arguments[parameter] for parameter in sorted(arguments)})
        return sections

    def _expand_macros(self, value: Any) -> Any:
        def expand_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Macro) and leaf.name in self._macros:
                return self._expand_macros(self._macros[leaf.name])
            return _shorten_reference(leaf)

        return map_leaves(expand_leaf, value)


def _get_nonfinite_defaults(selector: str) -> dict[str, float]:
    """Returns the defaults `inf` and `nan`, which gin does not record because it cannot print them."""
    defaults = {name: parameter.default for name, parameter in get_parameters(selector).items()}
    return {name: value for name, value in defaults.items() if type(value) is float and not math.isfinite(value)}


def _shorten_reference(leaf: Any) -> Any:
    if isinstance(leaf, Reference):
        return dataclasses.replace(leaf, name=get_short_name(leaf.name))
    return leaf
