"""The parameters that gin may bind on a registered object, and the validation of their values."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from sketchax.errors import UserError

_SCALAR_TYPES = {"int": "an integer", "float": "a number", "bool": "True or False", "str": "text", "None": "None"}
_LITERAL_TYPES = {*_SCALAR_TYPES, "list", "tuple", "dict"}


def list_bindable_parameters(obj: Callable[..., Any]) -> list[Parameter]:
    """Lists the parameters of `obj`, without Linen's own and with a class's `**kwargs` expanded from its bases."""
    parameters = list(inspect.signature(obj).parameters.values())
    if any(base.__module__ == "flax.linen.module" for base in getattr(obj, "__mro__", ())):
        parameters = [parameter for parameter in parameters if parameter.name not in ("parent", "name")]
    if isinstance(obj, type) and parameters and parameters[-1].kind is Parameter.VAR_KEYWORD:
        # With these names in the signature, a misspelled one is reported at its line of the config.
        own_names = {parameter.name for parameter in parameters}
        if inherited := [parameter for parameter in _list_base_keywords(obj) if parameter.name not in own_names]:
            parameters[-1:] = inherited
    return parameters


def _list_base_keywords(cls: type) -> list[Parameter]:
    """Lists the keyword-only parameters of the bases of `cls`, up to the first base that takes no `**kwargs`."""
    keywords: dict[str, Parameter] = {}
    for base in cls.__mro__[1:]:
        parameters = inspect.signature(base).parameters.values()
        for parameter in parameters:
            if parameter.kind is Parameter.KEYWORD_ONLY:
                keywords.setdefault(parameter.name, parameter)
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
            break
    return list(keywords.values())


def is_variadic(parameter: Parameter) -> bool:
    """Returns whether `parameter` is `*args` or `**kwargs`."""
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def validate_argument(label: str, value: Any, parameter: Parameter) -> Any:
    """Checks a literal against an annotation that has only scalar types. Any other value or annotation passes.

    Args:
        label: The name of the binding, for the error message.
        value: The bound value.
        parameter: The parameter that receives it.

    Returns:
        `value`, converted to an `int` if that is expected and it is a whole number such as 1e3.
    """
    annotation = parameter.annotation
    annotation_text = annotation.__name__ if type(annotation) is type else str(annotation)
    expected_types = annotation_text.split(" | ")
    actual_type = "None" if value is None else type(value).__name__
    if actual_type not in _LITERAL_TYPES or not _SCALAR_TYPES.keys() >= set(expected_types):
        return value
    if actual_type in expected_types or value is parameter.default:
        return value
    if actual_type == "int" and "float" in expected_types:
        return value
    if actual_type == "float" and "int" in expected_types and value.is_integer():
        return int(value)
    expected = " or ".join(_SCALAR_TYPES[name] for name in expected_types)
    raise UserError(f"{label} must be {expected}, not {value!r}.")
