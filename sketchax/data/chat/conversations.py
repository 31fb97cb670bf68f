"""Rows in each supported layout, converted to one typed form of a conversation."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from sketchax.data.chat.messages import (
    MARK_FIELDS,
    MAX_CHARACTERS,
    Turn,
    decode_literal,
    is_marked_untrained,
    is_missing,
    mask_turn,
    normalize_name,
    parse_list,
    parse_mark,
    parse_objects,
    parse_text,
    parse_turns,
)
from sketchax.errors import UserError

Message = dict[str, Any]  # A turn as a chat template takes it.

_PROMPT_ANSWER_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
PAIR_FIELDS = ("input", "context", "history")
_SHARED_FIELDS = ("system", "tools", "functions", "chat_template_kwargs")

_TURN_LIST_FIELDS = ("messages", "conversations", "conversation")
_PREFERENCE_PAIRS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_NEGATIVE_LABELS = {"label": ("false",), "kto_tag": ("false", "0")}
_SERIALIZED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Conversation(TypedDict):
    """One row.

    Attributes:
        tools: The schemas of the functions that the assistant may call.
        variables: The row's `chat_template_kwargs`.
    """

    messages: list[Turn]
    tools: NotRequired[list[dict[str, Any]]]
    variables: NotRequired[dict[str, Any]]


def find_conversation_fields(row: Mapping[str, Any], field: str | None = None) -> tuple[str, ...]:
    """Finds the layout of a row.

    Args:
        row: The first row of a source.
        field: The user's choice of a field of turns.

    Returns:
        The fields that make `row` a conversation, or () if it is none. Those of preference data are included, so
        that `parse_conversation` rejects it by name.
    """
    names = {normalize_name(name): name for name in row}
    standard_fields = [names[name] for name in _TURN_LIST_FIELDS if name in names]
    candidates = standard_fields if field is None else [field]
    main_fields = [name for name in candidates if _holds_turns(name, row.get(name))][:1]
    optional_fields: Sequence[str] = _SHARED_FIELDS
    if field is None:
        if not main_fields:
            main_fields = [names[name] for name in _find_pair(names, _PROMPT_ANSWER_PAIRS)]
            optional_fields = (*PAIR_FIELDS, *_SHARED_FIELDS)
        if main_fields or "text" not in names:
            main_fields += [names[name] for name in _find_pair(names, _PREFERENCE_PAIRS)]
    if not main_fields:
        return ()
    return (*main_fields, *(names[name] for name in optional_fields if name in names))


def serialize_conversation(row: Mapping[str, Any], fields: Sequence[str], location: str) -> str:
    """Serializes a row's conversation.

    Args:
        row: The row.
        fields: The result of `find_conversation_fields` for the source's first row.
        location: The row's location, for errors.

    Returns:
        The JSON of its `Conversation`.
    """
    try:
        text = json.dumps(parse_conversation(row, fields), ensure_ascii=False)
        text.encode()
    except UserError as error:
        raise UserError(f"{location}: {error}.") from None
    except (TypeError, UnicodeEncodeError, RecursionError):
        raise UserError(f"{location}: the conversation holds something that is not text.") from None
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{location}: a conversation is limited to {MAX_CHARACTERS:,} characters, not {len(text):,}.")
    return text


def parse_conversation(row: Mapping[str, Any], fields: Sequence[str] = ("messages",)) -> Conversation:
    """Converts a row.

    Args:
        row: The row.
        fields: The result of `find_conversation_fields` for the source's first row.

    Returns:
        Its conversation, which has at least one turn of the assistant's.
    """
    row = {normalize_name(name): value for name, value in row.items()}
    fields = [normalize_name(name) for name in fields]
    required_fields = get_required_fields(fields)
    row = {name: value for name, value in row.items() if name in required_fields or not is_missing(value)}
    _check_not_preference(row, fields)
    for name in required_fields:
        if row.get(name) is None:
            raise UserError(f"it has no {name!r}")
    if len(required_fields) == 2:
        turns = _parse_pair(row, *required_fields)
    else:
        (turns_field,) = required_fields
        turns = parse_turns(row[turns_field], turns_field)
    if not any(turn["role"] == "assistant" for turn in turns):
        raise UserError("the conversation has no assistant's turn to learn from")
    for name in MARK_FIELDS:
        if name in row:
            _apply_row_mark(turns, name, row[name])
    _insert_system_turn(turns, parse_text(row.get("system") or "", "'system'"))

    conversation: Conversation = {"messages": turns}
    if tools := decode_literal(row.get("tools") or row.get("functions")):
        if isinstance(tools, dict) and "function" not in tools and not isinstance(tools.get("name"), str):
            raise UserError(f"'tools' must be a list of schemas, and is {tools!r:.40}")
        conversation["tools"] = parse_objects(tools, "'tools'")
    if variables := decode_literal(row.get("chat_template_kwargs")):
        if not isinstance(variables, dict):
            raise UserError(f"'chat_template_kwargs' must be an object, and is {variables!r:.40}")
        conversation["variables"] = variables
    return conversation


def get_required_fields(fields: Sequence[str]) -> Sequence[str]:
    """Returns the prompt's and the answer's field, or the one field of turns, of a layout's lower-case `fields`."""
    if tuple(fields[:2]) in _PROMPT_ANSWER_PAIRS:
        return fields[:2]
    return fields[:1]


def find_ignored_fields(row: Mapping[str, Any], fields: Sequence[str]) -> list[str]:
    """Lists the fields that have no effect on a row's conversation.

    Args:
        row: The row.
        fields: The result of `find_conversation_fields` for the source's first row.

    Returns:
        The names of those that are not empty.
    """
    fields = [normalize_name(name) for name in fields]
    used_fields = {*fields, *_SHARED_FIELDS}
    if len(get_required_fields(fields)) == 2:
        used_fields.update(PAIR_FIELDS)
    ignored_fields = []
    for name, value in row.items():
        key = normalize_name(name)
        if key in used_fields or is_missing(value) or value == "":
            continue
        if key not in MARK_FIELDS or not _is_row_mark(key, value):
            ignored_fields.append(str(name))
    return ignored_fields


def _find_pair(names: Mapping[str, Any] | Sequence[str], pairs: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    return next((pair for pair in pairs if all(name in names for name in pair)), ())


def _holds_turns(name: str, value: object) -> bool:
    has_standard_name = normalize_name(name) in _TURN_LIST_FIELDS
    if isinstance(value, str):  # A cell of a CSV file.
        return has_standard_name and value.lstrip().startswith("[")
    if isinstance(value, list):
        return has_standard_name or any(isinstance(turn, Mapping) for turn in value)
    return has_standard_name and isinstance(value, Mapping)


def _check_not_preference(row: Mapping[str, Any], fields: Sequence[str]) -> None:
    """Rejects a pair of a chosen and a rejected answer, and an answer that is labelled as undesirable."""
    if pair := _find_pair(fields, _PREFERENCE_PAIRS):
        chosen, rejected = pair
        is_only_pair = fields[0] == chosen
        answer_field = get_required_fields(fields)[-1]
        has_other_answer = row.get(rejected) and row.get(answer_field) != row.get(chosen)
        if is_only_pair or has_other_answer:
            raise UserError(
                f"{chosen!r} and {rejected!r} are preference data, which Sketchax does not train on. To learn the "
                f"chosen answers, name a field that holds their whole conversations, as in DATA?field={chosen}, or "
                f"rename {chosen!r} to 'completion' beside 'prompt'"
            )
    for name, negative_values in _NEGATIVE_LABELS.items():
        if normalize_name(row.get(name)) in negative_values:
            raise UserError(
                f"{name}={row[name]} marks a rejected answer. This is preference data, which Sketchax does not train "
                f"on. Keep only the rows whose {name} is true, or remove the field if it has another meaning"
            )


def _is_row_mark(name: str, value: object) -> bool:
    return isinstance(decode_literal(value), list) or is_marked_untrained(name, value) is not None


def _apply_row_mark(turns: list[Turn], name: str, value: object) -> None:
    """Applies a mark on the whole row, or a list with a mark for each turn. A CSV file has the list as a string."""
    marks = decode_literal(value)
    if not isinstance(marks, list):
        if is_marked_untrained(name, value):
            for turn in turns:
                mask_turn(turn)
        return
    if len(marks) != len(turns):
        raise UserError(f"{name!r} must have a value for each of the {len(turns)} turns, and has {len(marks)}")
    for number, (turn, mark) in enumerate(zip(turns, marks, strict=True), 1):
        if not is_missing(mark) and parse_mark(name, mark, f"turn {number}"):
            mask_turn(turn)


def _insert_system_turn(turns: list[Turn], system_prompt: str) -> None:
    if not system_prompt:
        return
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system_prompt})
    elif turns[0]["content"] != system_prompt:
        raise UserError("'system' differs from the conversation's own system turn")


def _parse_pair(row: Mapping[str, Any], prompt_field: str, answer_field: str) -> list[Turn]:
    turns = []
    for pair in parse_list(row.get("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError("'history' must list pairs of a prompt and its answer")
        exchange = [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        turns += parse_turns(exchange, "history")
    prompt = row[prompt_field]
    answer = row[answer_field]
    if all(isinstance(cell, str) and _SERIALIZED_TURNS.match(cell) for cell in (prompt, answer)):
        prompt = parse_list(prompt, prompt_field)
        answer = parse_list(answer, answer_field)
    if isinstance(prompt, list):  # Only the completion is learned, whoever speaks in the prompt.
        for turn in parse_turns(prompt, prompt_field):
            turn["weight"] = 0
            turns.append(turn)
    else:
        names = [name for name in (prompt_field, "input", "context") if row.get(name) is not None]
        parts = (parse_text(row[name], repr(name)) for name in names)
        turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, parts))})
    if isinstance(answer, list):
        return turns + parse_turns(answer, answer_field)
    return [*turns, {"role": "assistant", "content": parse_text(answer, repr(answer_field))}]
