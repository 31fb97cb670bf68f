"""Registers plain objects with gin, and resolves the names that a config uses.

A selector is the full name of a configurable, such as "sketchax.optimizers.sm3.SM3".
"""

import importlib
import inspect
from collections.abc import Callable
from inspect import Parameter
from types import ModuleType
from typing import Any, get_origin

import gin

from sketchax.config import _gin, _trax
from sketchax.config._signatures import is_variadic, list_bindable_parameters, validate_argument
from sketchax.errors import UserError, format_suggestion

_OPTAX_PREFIX = "optax."
_SELECTORS: dict[Callable[..., Any], str] = {}


def register[C: Callable[..., Any]](obj: C, name: str | None = None, module: str | None = None) -> C:
    """Makes a class or function configurable. It can be used as a decorator.

    Gin receives a wrapper function, so a direct call of `obj` never sees a binding, and no class is subclassed.
    A leading `*args` is bound as a list under its own name.

    Args:
        obj: The class or function.
        name: Its name in gin files. The default is `obj.__name__`.
        module: The prefix that disambiguates `name`. The default is `obj.__module__`.

    Returns:
        `obj`, unchanged.
    """
    name = name or obj.__name__
    module = module or obj.__module__
    selector = f"{module}.{name}"
    if getattr(_gin.get_wrapped(selector), "registered", None) is obj:
        return obj
    wrapper = _create_wrapper(obj, selector)
    wrapper.__name__ = wrapper.__qualname__ = name
    gin.register(name, module=module)(wrapper)
    _SELECTORS.setdefault(obj, selector)
    return obj


def _create_wrapper(obj: Callable[..., Any], selector: str) -> Callable[..., Any]:
    """Returns a function that validates the arguments from gin and then calls `obj`."""
    parameters = list_bindable_parameters(obj)
    varargs_name = ""
    if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
        varargs_name = parameters[0].name
        parameters[:1] = [parameters[0].replace(name="_"), Parameter(varargs_name, Parameter.KEYWORD_ONLY, default=())]

    def call_object(*args: Any, **kwargs: Any) -> Any:
        label = "/".join([*gin.current_scope(), get_short_name(selector)])
        for index, parameter in enumerate(parameters):
            name = parameter.name
            if name in kwargs:
                kwargs[name] = validate_argument(f"{label}.{name}", kwargs[name], parameter)
            elif parameter.default is parameter.empty and not is_variadic(parameter) and index >= len(args):
                raise UserError(f"{label}.{name} has no value. Set it in a gin file or with --gin.")
        varargs = kwargs.pop(varargs_name, ())
        if not isinstance(varargs, list | tuple):
            raise UserError(f"{label}.{varargs_name} must be a list.")
        return obj(*args, *varargs, **kwargs)

    vars(call_object).update(__signature__=inspect.Signature(parameters), registered=obj)
    return call_object


def get_gin_wrapper(obj: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function that calls `obj` with arguments from gin, and registers `obj` if necessary."""
    if obj not in _SELECTORS:
        register(obj)
    return gin.get_configurable(_SELECTORS[obj])


def get_selector(obj: Callable[..., Any]) -> str:
    """Returns the selector of a registered object."""
    return _SELECTORS[obj]


def get_registered_object(selector: str) -> Any:
    """Returns the class or function that was registered under `selector`."""
    wrapped = _gin.get_wrapped(selector)
    if isinstance(wrapped, type):
        return wrapped
    return getattr(wrapped, "registered", wrapped)


def get_signature(selector: str) -> inspect.Signature:
    """Returns the signature that gin sees for `selector`."""
    wrapped = _gin.get_wrapped(selector)
    assert wrapped is not None
    return inspect.signature(wrapped)


def get_parameters(selector: str) -> dict[str, Parameter]:
    """Returns the parameters of a configurable by name, without `*args` and `**kwargs`."""
    parameters = get_signature(selector).parameters
    return {name: parameter for name, parameter in parameters.items() if not is_variadic(parameter)}


def find_configurable(name: str) -> Any:
    """Looks up a name as a config would.

    Args:
        name: A name such as "SM3" or "optax.adam".

    Returns:
        The class or function, or None if `name` is unregistered or ambiguous.
    """
    if name.startswith(_OPTAX_PREFIX):
        return get_registered_object(name)
    selectors = _match_selectors(name)
    if len(selectors) != 1:
        return None
    return get_registered_object(selectors[0])


def is_shipped(selector: str) -> bool:
    """Returns whether a configurable is part of Sketchax."""
    return selector.startswith("sketchax.")


def _match_selectors(name: str) -> list[str]:
    # Optax needs its prefix, so that what an earlier config registered changes no other name's meaning.
    selectors = [selector for selector in _gin.match_selectors(name) if not selector.startswith(_OPTAX_PREFIX)]
    # A user's name shadows Sketchax's, so that a name that Sketchax adds later breaks no config.
    user_selectors = [selector for selector in selectors if not is_shipped(selector)]
    return user_selectors or selectors


def get_short_name(selector: str) -> str:
    """Returns the shortest name that resolves to `selector`."""
    parts = selector.split(".")
    min_length = 2 if _gin.is_method(selector) else 1
    for length in range(min_length, len(parts)):
        name = ".".join(parts[-length:])
        if _match_selectors(name) == [selector]:
            return name
    return selector


def resolve_selector(name: str, location: str) -> str:
    """Returns the selector of the configurable `name`, or raises a `UserError` that starts with `location`."""
    if name.startswith(_OPTAX_PREFIX):
        return _resolve_optax_selector(name, location)
    selectors = _match_selectors(name)
    if len(selectors) == 1:
        return selectors[0]
    if selectors:
        raise UserError(f"{location}: {name} is ambiguous. Write {' or '.join(sorted(selectors))}.")
    if _trax.is_configurable(name):
        raise UserError(f"{location}: Unknown configurable {name!r}.{_trax.HINT}")
    known_selectors = [other for other in _gin.list_selectors() if not other.startswith((_OPTAX_PREFIX, "gin."))]
    hint = format_suggestion(name, map(get_short_name, known_selectors))
    hint = hint or " If it is yours, import its module in the gin file."
    raise UserError(f"{location}: Unknown configurable {name!r}.{hint}")


def _resolve_optax_selector(name: str, location: str) -> str:
    """Registers an Optax function on its first use, and returns its selector."""
    optax = importlib.import_module("optax")
    target: Any = optax
    path, *attributes = name.split(".")
    for attribute in attributes:
        if not hasattr(target, attribute):
            candidates = _list_similar_optax_names(optax, target, path, attribute)
            raise UserError(f"{location}: Optax has no {name!r}.{format_suggestion(name, candidates)}")
        target = getattr(target, attribute)
        path = f"{path}.{attribute}"
    if not callable(target) or get_origin(target):
        raise UserError(f"{location}: {name} is not a function.")
    module, _, function_name = name.rpartition(".")
    if getattr(optax, function_name, None) is target:  # optax.schedules.x and optax.x must be one configurable.
        module = "optax"
    selector = f"{module}.{function_name}"
    if _gin.get_wrapped(selector) is None:
        register(target, function_name, module)
    return selector


def _list_similar_optax_names(optax: ModuleType, parent: object, parent_path: str, attribute: str) -> list[str]:
    """Lists the full names that may be meant by the missing `attribute` of `parent`."""
    names = [f"{parent_path}.{other}" for other in dir(parent) if not other.startswith("_")]
    if hasattr(optax.contrib, attribute):
        names.append(f"optax.contrib.{attribute}")
    similar_names = [name for name in names if format_suggestion(attribute, [name.rpartition(".")[2]])]
    exact_names = [name for name in similar_names if name.lower().endswith(f".{attribute.lower()}")]
    return exact_names or similar_names
