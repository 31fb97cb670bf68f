"""A user's subclass takes the bindings of its base class, as it would if gin had decorated that class."""

import dataclasses
import inspect
from collections.abc import Sequence

from sketchax.config import _gin, _registry
from sketchax.config._syntax import Binding, Key, list_references, list_scopes


def list_inherited_bindings(bindings: Sequence[Binding]) -> list[Binding]:
    """Returns copies of the `bindings` that the referenced subclasses inherit, with `inherited_from` set."""
    final_bindings = {binding.key: binding for binding in bindings}
    subclasses = [reference.name for binding in bindings for reference in list_references(binding.value)]
    copies: dict[Key, Binding] = {}
    for subclass in dict.fromkeys(subclasses):
        for base in _list_configurable_bases(subclass):
            bound_keys = final_bindings.keys() | copies.keys()
            for binding in final_bindings.values():
                if binding.name != base:
                    continue
                overriding_keys = [(scope, subclass, binding.parameter) for scope in list_scopes(binding.scope)]
                if bound_keys.isdisjoint(overriding_keys) and _inherits_parameter(subclass, base, binding.parameter):
                    copy = dataclasses.replace(binding, name=subclass, inherited_from=binding.key)
                    copies[copy.key] = copy
    return list(copies.values())


def _list_configurable_bases(selector: str) -> list[str]:
    """Lists the bases, nearest first. Sketchax's own classes subclass to reuse code, and inherit no bindings."""
    cls = _registry.get_registered_object(selector)
    if not isinstance(cls, type) or _registry.is_shipped(selector):
        return []
    selectors = {_registry.get_registered_object(other): other for other in _gin.list_selectors()}
    bases = []
    for base_class in cls.__mro__[1:]:
        if base := selectors.get(base_class):
            bases.append(base)
            if _registry.is_shipped(base):
                break
    return bases


def _inherits_parameter(subclass: str, base: str, name: str) -> bool:
    """Returns whether `subclass` accepts the parameter `name`, and gives it no default other than that of `base`."""
    parameter = _registry.get_parameters(subclass).get(name)
    if parameter is None:
        kinds = [other.kind for other in _registry.get_signature(subclass).parameters.values()]
        return inspect.Parameter.VAR_KEYWORD in kinds
    base_parameter = _registry.get_parameters(base).get(name)
    if base_parameter is None:
        return False
    return parameter.default is parameter.empty or repr(parameter.default) == repr(base_parameter.default)
