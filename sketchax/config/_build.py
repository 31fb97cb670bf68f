"""Reads a configuration, validates it and calls its root."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gin

from sketchax.config import _checks, _gin, _registry, _trax
from sketchax.config._inheritance import list_inherited_bindings
from sketchax.config._operative import OperativeConfig
from sketchax.config._reader import ConfigReader
from sketchax.config._syntax import Binding, Macro, Reference, join_scope, map_leaves
from sketchax.config.flags import ConfigArgs, split_binding
from sketchax.errors import RunError, UserError, format_suggestion

_GIN_ERROR_SUFFIX = re.compile(r"\n  (No values supplied by Gin|In call to configurable).*", re.DOTALL)
_ARGUMENT_ERROR = re.compile(
    r"missing \d+ required|(unexpected|multiple values for) keyword argument|^Required bindings for"
)
# These differ too much from the parameter's name for a spelling suggestion.
_PARAMETER_SYNONYMS = {
    "lr": "learning_rate",
    "wd": "weight_decay",
    "b1": "momentum",
    "beta1": "momentum",
    "b2": "second_moment_averaging",
    "beta2": "second_moment_averaging",
}


@dataclasses.dataclass(frozen=True)
class BuiltConfig[T]:
    """The root's return value, and the configuration that produced it.

    Attributes:
        value: What the root returned.
        text: The operative config, which alone reproduces the run.
        bindings: Maps "scope/Name.parameter" to the `repr` of its value, with defaults and resolved macros.
        macros: The `repr` of each macro that was read.
        defaults: The names in `bindings` that have their parameter's default value.
        unused_names: The names that files bind and the run does not read, because an overlay replaced their reader.
        imports: The modules that the gin files import.
        defining_modules: The modules that define the configurables in use, and their base classes.
    """

    value: T
    text: str
    bindings: dict[str, str]
    macros: dict[str, str]
    defaults: frozenset[str]
    unused_names: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    defining_modules: tuple[str, ...] = ()


def build[T](args: ConfigArgs, root: Callable[..., T]) -> BuiltConfig[T]:
    """Calls `root` with its arguments taken from gin. This replaces gin's global configuration.

    Args:
        args: The gin files and bindings.
        root: The class or function from which all other configurables are referenced.

    Returns:
        The return value of `root`, with the configuration that it read.

    Raises:
        UserError: A file, a name or a value is invalid, or a binding has no effect.
    """
    gin.clear_config()
    configured_root = _registry.get_gin_wrapper(root)
    reader = ConfigReader(args)
    bindings = [_resolve_selectors(binding) for binding in reader.bindings]
    for binding in bindings:
        _bind_parameter(binding)
    inherited = list_inherited_bindings(bindings)
    for binding in inherited:
        _bind_parameter(binding)
    final_bindings = {binding.key: binding for binding in (*bindings, *inherited)}
    _checks.check_macros(bindings, final_bindings.values())

    try:
        value = _call_root(configured_root)
    except UserError:
        _checks.check_scopes(bindings, _gin.get_recorded_calls())  # A misspelled scope causes a missing argument.
        raise
    _checks.check_scopes(bindings, _gin.get_recorded_calls())

    operative = OperativeConfig(final_bindings)
    values = operative.format_bindings()
    root_selector = _registry.get_selector(root)
    unused_names = _checks.check_unread_bindings(bindings, inherited, operative.read_keys, root_selector, values)
    return BuiltConfig(
        value=value,
        text=operative.format_text(reader.imports.values()),
        bindings=values,
        macros=operative.format_macros(),
        defaults=_find_default_bindings(values),
        unused_names=tuple(unused_names),
        imports=tuple(reader.imports),
        defining_modules=_list_defining_modules(operative.list_selectors()),
    )


def _list_defining_modules(selectors: Iterable[str]) -> tuple[str, ...]:
    modules = set()
    for selector in selectors:
        configurable = _registry.get_registered_object(selector)
        for definition in getattr(configurable, "__mro__", [configurable]):
            modules.add(getattr(definition, "__module__", None))
    return tuple(sorted(filter(None, modules)))


def _find_default_bindings(values: Mapping[str, str]) -> frozenset[str]:
    """Returns the names in `values` whose value is the default of their parameter."""

    @functools.cache
    def format_defaults(owner: str) -> dict[str, str]:
        parameters = _registry.get_parameters(_registry.resolve_selector(owner, location=owner))
        return {name: repr(parameter.default) for name, parameter in parameters.items()}

    names = set()
    for name, text in values.items():
        owner, parameter = split_binding(name)
        if format_defaults(owner).get(parameter) == text:
            names.add(name)
    return frozenset(names)


def _resolve_selectors(binding: Binding) -> Binding:
    """Returns `binding` with the name of each configurable replaced by its full selector."""

    def resolve_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Reference):
            return dataclasses.replace(leaf, name=_registry.resolve_selector(leaf.name, binding.location))
        return leaf

    name = binding.name
    if not binding.is_macro:
        name = _registry.resolve_selector(name, binding.location)
    return dataclasses.replace(binding, name=name, value=map_leaves(resolve_leaf, binding.value))


def _convert_to_gin(leaf: Any) -> Any:
    if isinstance(leaf, Reference):
        return gin.config.ParserDelegate().configurable_reference(join_scope(leaf.scope, leaf.name), leaf.is_called)
    if isinstance(leaf, Macro):
        return gin.config.ParserDelegate().macro(leaf.name)
    return leaf


def _bind_parameter(binding: Binding) -> None:
    key = binding.key
    if binding.is_macro:
        key = (binding.name, "gin.macro", "value")
    value = map_leaves(_convert_to_gin, binding.value)
    try:
        gin.bind_parameter(key, value)
    except ValueError:
        raise UserError(_describe_unknown_parameter(binding)) from None


def _describe_unknown_parameter(binding: Binding) -> str:
    owner = _registry.get_short_name(binding.name)
    message = f"{binding.location}: {owner} has no parameter {binding.parameter!r}."
    if _trax.is_parameter(binding.parameter):
        return message + _trax.HINT
    known_names = [name for name in _registry.get_parameters(binding.name) if name != binding.parameter]
    if hint := format_suggestion(_PARAMETER_SYNONYMS.get(binding.parameter, binding.parameter), known_names):
        return message + hint
    return f"{message} It takes: {', '.join(known_names) or 'nothing'}."


def _call_root[T](configured_root: Callable[..., T]) -> T:
    """Calls the root, and removes gin's suffix from the errors that the command line prints without a traceback."""
    try:
        return configured_root()
    except RecursionError:
        scope, selector = list(_gin.get_recorded_calls())[-1]
        label = join_scope(scope, _registry.get_short_name(selector))
        raise UserError(f"The references form a cycle at or above @{label}().") from None
    except (UserError, TypeError, RuntimeError) as error:
        message = _GIN_ERROR_SUFFIX.sub("", str(error))
        if isinstance(error, RunError):
            raise RunError(message) from None
        if isinstance(error, UserError) or _ARGUMENT_ERROR.search(message):
            raise UserError(message) from None
        raise
