"""The typed form of a conversation's turns, and the parser of the spellings that files use for them."""

import ast
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from sketchax.errors import UserError

MAX_CHARACTERS = 2**23
MARK_FIELDS = ("weight", "loss", "train", "training", "loss_weight", "loss_mask", "masked")
THINK_START = "<think>"
THINK_END = "</think>"

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "environment"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class ToolCall(TypedDict):
    """A call in OpenAI's nesting.

    Attributes:
        function: The `name`, and the `arguments`: a dict, or a string that is not the JSON of one.
        arguments_text: The file's JSON string, if it stores the arguments as one.
        is_flat: The file has no `function` level.
    """

    id: NotRequired[str]
    type: NotRequired[str]
    function: dict[str, Any]
    arguments_text: NotRequired[str]
    is_flat: NotRequired[bool]


class Turn(TypedDict):
    """One message. The file's other keys, such as `name`, are kept for the template.

    Attributes:
        result: A tool's result, if the file stores it as an object or a list. `content` is then its JSON.
        weight: 0 if the turn is context, and not an answer to learn.
        masked: The file marks the turn as not to be learned, so `weight` is 0.
    """

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    result: NotRequired[Any]
    weight: NotRequired[int]
    masked: NotRequired[bool]


class _Parts(NamedTuple):
    """The parts of one turn, by type."""

    texts: list[str]
    reasoning: list[str]
    calls: list[ToolCall]
    results: list[Turn]


def parse_turns(value: Any, field: str) -> list[Turn]:
    """Converts a file's list of turns.

    Args:
        value: A list of turns, its JSON, or a dict with a list for each key, as `datasets` stores it.
        field: The field's name, for errors.

    Returns:
        The turns. ShareGPT's `function_call` turns join the assistant's turn that they follow.
    """
    is_columnar = isinstance(value, Mapping) and all(isinstance(column, list) for column in value.values())
    if is_columnar and len(set(map(len, value.values()))) == 1:
        value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    turns: list[Turn] = []
    for number, item in enumerate(parse_list(value, field), 1):
        label = f"turn {number} of {field!r}"
        if not isinstance(item, Mapping):
            raise UserError(f"{label} must have a role and a content, and is {item!r:.40}")
        fields = {normalize_name(key): entry for key, entry in item.items() if not is_missing(entry)}
        role = fields.pop("role", fields.pop("from", None))
        role_name = normalize_name(role)
        if role_name in _CALL_ROLES:
            _append_call_turn(turns, fields, label)
        elif role_name in _ROLES:
            turns += _parse_turn(_ROLES[role_name], fields, label)
        else:
            raise UserError(f"{label} has the role {role!r:.40}, and not system, user, assistant or tool")
    return turns


def select_answers(turns: list[Turn], train_on: str) -> list[int]:
    """Selects the assistant's turns that the loss is on.

    Args:
        turns: A conversation's turns.
        train_on: `Text.train_on`.

    Returns:
        The indices of those turns.
    """
    indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if train_on == "last":
        indices = indices[-1:]
    indices = [index for index in indices if not is_empty(turns[index])]
    if train_on == "all":
        return [index for index in indices if "masked" not in turns[index]]
    return [index for index in indices if turns[index].get("weight", 1)]


def is_empty(turn: Turn) -> bool:
    """Returns whether a turn has no content, reasoning or tool call."""
    return not (turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn)


def is_marked_untrained(field: str, value: object) -> bool | None:
    """Returns whether one of the `MARK_FIELDS` says not to learn, or None if `value` is not true, false, 1 or 0."""
    if not isinstance(value, str | int | float):
        return None
    flag = _FLAGS.get(normalize_name(value))
    if flag is None:
        return None
    return flag if field == "masked" else not flag


def parse_mark(field: str, value: object, label: str) -> bool:
    """Returns whether one of the `MARK_FIELDS` says not to learn a turn. Errors call the turn `label`."""
    is_untrained = is_marked_untrained(field, value)
    if is_untrained is None:
        raise UserError(f"the {field} of {label} must be 0 or 1, or true or false, not {value!r:.40}")
    return is_untrained


def is_missing(value: object) -> bool:
    """Returns whether a value is null, or NaN, which pandas writes for null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def mask_turn(turn: Turn) -> None:
    """Records that the file marks `turn` as not to be learned."""
    turn["weight"] = 0
    turn["masked"] = True


def normalize_name(name: object) -> str:
    """Returns a field's or a role's name in lower case, with no surrounding whitespace."""
    return str(name).strip().lower()


def parse_text(value: object, label: str) -> str:
    """Returns a string, a number or a list of text parts as a string. Errors call the value `label`."""
    if isinstance(value, list) and all(_get_part_type(part) in _TEXT_TYPES for part in value):
        return "".join(parse_text(_get_part_value(part), label) for part in value)
    if isinstance(value, str) or (type(value) in (int, float) and not is_missing(value)):
        return str(value)
    raise UserError(f"{label} is not text, but {value!r:.40}")


def parse_list(value: object, field: str) -> list[Any]:
    """Returns a list, or the list that a string spells. Errors name `field`."""
    value = decode_literal(value)
    if not isinstance(value, list):
        raise UserError(f"{field!r} must be a list, or the JSON of one, and is {value!r:.40}")
    return value


def parse_objects(value: object, label: str) -> list[dict[str, Any]]:
    """Returns one object or a list of them, any of which may be a JSON string, as a list. Errors name `label`."""
    decoded = decode_literal(value)
    items = [decoded]
    if isinstance(decoded, list):
        items = [decode_literal(item) for item in decoded]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{label} must be a list of objects, or the JSON of one, and is {value!r:.40}")
    return items


def decode_literal(value: object) -> Any:
    """Returns the value that a string spells in JSON or, as pandas writes a cell, in Python. Else returns `value`."""
    if isinstance(value, str) and len(value) <= MAX_CHARACTERS:
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, MemoryError):
                continue
    return value


def _parse_turn(role: str, fields: dict[str, Any], label: str) -> list[Turn]:
    """Returns the turn, after any tool results that are parts of its content."""
    content = fields.pop("content", fields.pop("value", None))
    parts = _Parts(texts=[], reasoning=_pop_reasoning(fields, label), calls=_pop_calls(fields, label), results=[])
    if content is None and not parts.calls and not parts.reasoning:
        raise UserError(f"{label} has no content")
    is_masked = _pop_marks(fields, label)
    fields.pop("result", None)

    if role in ("tool", "ipython"):
        turn = _parse_result(role, content, label)
    else:
        _add_content_parts(parts, content, label)
        turn = {"role": role, "content": "".join(parts.texts)}
    if (parts.calls or parts.reasoning) and role != "assistant":
        raise UserError(f"{label} has tool calls or reasoning, so its role must be assistant, not {role}")
    if parts.results and (parts.calls or parts.reasoning):
        raise UserError(f"{label} mixes tool results with tool calls or reasoning. Give each result a turn of its own")
    if parts.results and not parts.texts:
        return parts.results

    reasoning = "".join(parts.reasoning)
    if reasoning.strip():
        turn["reasoning_content"] = reasoning
    if parts.calls:
        turn["tool_calls"] = parts.calls
    turn.update(fields)  # type: ignore[typeddict-item]
    if is_masked:
        mask_turn(turn)
    return [*parts.results, turn]


def _pop_reasoning(fields: dict[str, Any], label: str) -> list[str]:
    """Removes a turn's reasoning fields from `fields`, and returns a list of the first that is not blank."""
    texts = []
    for name in _REASONING_FIELDS:
        if name in fields and not isinstance(fields[name], bool):  # A boolean is a flag for the template.
            texts.append(parse_text(fields.pop(name), f"{name!r} in {label}"))
    return [text for text in texts if text.strip()][:1]


def _pop_calls(fields: dict[str, Any], label: str) -> list[ToolCall]:
    calls = []
    for name in ("tool_calls", "function_call"):
        if value := fields.pop(name, None):
            calls += _parse_calls(value, label)
    return calls


def _add_content_parts(parts: _Parts, content: object, label: str) -> None:
    if isinstance(content, str):
        parts.texts.append(content)
        return
    for part in _list_parts(content, label):
        part_type = _get_part_type(part)
        if part_type in _TEXT_TYPES:
            parts.texts.append(parse_text(_get_part_value(part), label))
        elif part_type in ("reasoning", "thinking"):
            parts.reasoning.append(parse_text(_get_part_value(part), label))
        elif part_type in ("tool_call", "tool_use"):
            parts.calls.extend(_parse_calls(part.get("value", part), label))
        elif part_type == "tool_result":
            result = _parse_result("tool", part.get("content", ""), label)
            if "tool_use_id" in part:
                result["tool_call_id"] = part["tool_use_id"]
            parts.results.append(result)
        else:
            raise UserError(f"{label} is not text, but has the part {part!r:.40}")


def _append_call_turn(turns: list[Turn], fields: dict[str, Any], label: str) -> None:
    """Appends a turn whose value is the JSON of its calls, after any reasoning."""
    calls = fields.pop("content", fields.pop("value", None))
    if isinstance(calls, str) and calls.lstrip().startswith(THINK_START):
        reasoning, _, calls = calls.lstrip().removeprefix(THINK_START).partition(THINK_END)
        fields["reasoning_content"] = reasoning.strip()
    (turn,) = _parse_turn("assistant", fields | {"tool_calls": calls}, label)
    previous = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
    if previous and "reasoning_content" not in turn and previous.get("masked") == turn.get("masked"):
        previous.setdefault("tool_calls", []).extend(turn.get("tool_calls", []))
    else:
        turns.append(turn)


def _pop_marks(fields: dict[str, Any], label: str) -> bool:
    """Removes a turn's marks from `fields`, and returns whether any says not to learn it."""
    marks = [parse_mark(name, fields.pop(name), label) for name in MARK_FIELDS if name in fields]
    return any(marks)


def _list_parts(content: object, label: str) -> list[Any]:
    if content is None:
        return []
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if isinstance(part, Mapping) and any(is_marked_untrained(name, part.get(name)) for name in MARK_FIELDS):
            raise UserError(f"{label} marks one part of its content as not to be learned. Mark the whole turn")
    return parts


def _get_part_type(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else "text"


def _get_part_value(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    names = ("text", "value", "content", "thinking", "reasoning")
    return next((part[name] for name in names if part.get(name) is not None), None)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES


def _parse_result(role: str, content: object, label: str) -> Turn:
    is_text_parts = isinstance(content, list) and len(content) > 0 and all(map(_is_text_part, content))
    if isinstance(content, Mapping | list | bool) and not is_text_parts:
        return {"role": role, "content": json.dumps(content, ensure_ascii=False), "result": content}
    return {"role": role, "content": parse_text(content, label)}


def _parse_calls(value: object, label: str) -> list[ToolCall]:
    return [_parse_call(call, label) for call in parse_objects(value, f"the tool calls of {label}")]


def _parse_call(fields: dict[str, Any], label: str) -> ToolCall:
    call: Any = {key: value for key, value in fields.items() if value is not None}
    if "function" in call:
        function = decode_literal(call["function"])
    else:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: value for key, value in call.items() if key in ("id", "type")} | {"is_flat": True}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise UserError(f"a tool call of {label} has no function name: {fields!r:.60}")
    if call.get("type") in ("tool_use", "tool_call"):
        call["type"] = "function"
    function = dict(function)
    arguments = function.get("arguments")
    if arguments is None:
        arguments = function.pop("parameters", function.pop("input", function.pop("args", {})))
    if isinstance(arguments, str):
        decoded = decode_literal(arguments.strip() or "{}")
        if isinstance(decoded, dict) and _is_json(arguments):
            call["arguments_text"] = arguments
        decoded = decode_literal(decoded)  # Some exports encode the arguments twice.
        if isinstance(decoded, dict):
            arguments = decoded
    return call | {"function": function | {"arguments": arguments}}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
