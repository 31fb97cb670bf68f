"""The reader and the renderer of conversations in runs whose `sketchax_chat.json` has format 1.

Such a run split its rows by a hash of the JSON that `read_rows` gives, and keeps that split. `eval` scores it on the
text that `render_answers` gives, which is what it was trained on. Both must stay as they are, bugs included.
"""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sketchax.data.chat.conversations import PAIR_FIELDS, Message, get_required_fields
from sketchax.data.chat.messages import normalize_name, parse_list, parse_text
from sketchax.data.sources import formats
from sketchax.data.sources.files import get_compression, get_suffix, open_file
from sketchax.data.sources.parts import Example
from sketchax.errors import UserError
from sketchax.storage import File

if TYPE_CHECKING:
    from sketchax.data.chat.template import ChatTemplate

_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_MARK = re.compile("\ufdd0(\\d+)\ufdd1")


def read_rows(fields: Sequence[str], file: File) -> Iterator[Example]:
    """Yields the JSON of each conversation in `file`. `fields` is the result of `find_conversation_fields`."""
    required = get_required_fields([normalize_name(name) for name in fields])
    for row in _read_records(file, {*required, *PAIR_FIELDS, "system", "tools"}):
        try:
            row = {normalize_name(name): value for name, value in row.items()}
            text = json.dumps(_convert_row(row, required), ensure_ascii=False)
            text.encode()
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            raise UserError(f"{file} has changed since the run read it: it has a row of another layout.") from None
        yield (text,)


def render_answers(
    template: "ChatTemplate", conversation: Mapping[str, Any], train_on: str
) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yields the whole conversation's text with each answer's range, as `ChatTemplate.render_answers` does."""
    messages = [_alias_reasoning(message) for message in conversation["messages"]]
    tools = conversation.get("tools")
    text, blocks = template.render_messages(messages, tools)
    if train_on == "all":
        yield text, [(0, len(text))]
        return
    answer_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    candidate_indices = answer_indices[-1:] if train_on == "last" else answer_indices
    trained_indices = [index for index in candidate_indices if _is_trained(messages[index])]
    if blocks:
        if trained_indices != answer_indices:
            blocks = [block for block, index in zip(blocks, answer_indices, strict=False) if index in trained_indices]
        yield from ((text, [block]) for block in blocks)
        return
    marked = [_mark_content(message, index) for index, message in enumerate(messages)]
    _, marks = _remove_marks(template.render_messages(marked, tools).text)
    content_ends = dict(marks)
    for index in trained_indices:
        if index == 0:
            start = content_ends.get(0, 0) - len(messages[0]["content"].strip())
        else:
            prompt, marks = _remove_marks(template.render_messages(marked[:index], tools, prompt=True).text)
            previous_index, offset = marks[-1] if marks else (-1, 0)
            start = content_ends.get(previous_index, 0)
            start += len(os.path.commonprefix([prompt[offset:], text[start:]]))  # noqa: RUF071
        end = text.find(template.end_marker, max(start, content_ends.get(index, 0)))
        yield text, [(start, end + len(template.end_marker))]


def _is_trained(message: Message) -> bool:
    is_empty = not message["content"].strip() and "tool_calls" not in message
    return bool(message.get("weight", 1)) and not is_empty


def _read_records(file: File, names: set[str]) -> Iterator[dict[str, Any]]:
    """Yields a file's rows. Unlike in `read_records`, a struct keeps its null fields."""
    if get_suffix(file) not in (*formats.PARQUET.suffixes, *formats.ARROW.suffixes):
        yield from (record.fields for record in formats.read_records(file))
        return
    import pyarrow
    import pyarrow.parquet

    with open_file(file) as stream:
        source = io.BytesIO(stream.read()) if get_compression(file) else stream
        try:
            if get_suffix(file) in formats.PARQUET.suffixes:
                batches = pyarrow.parquet.ParquetFile(source).iter_batches(256)
            else:
                source.seek(8 if source.read(6) == b"ARROW1" else 0)
                batches = pyarrow.ipc.open_stream(source)
            for batch in batches:
                columns = [name for name in batch.schema.names if normalize_name(name) in names]
                yield from batch.select(columns).to_pylist(maps_as_pydicts="lossy")
        except pyarrow.ArrowException as error:
            raise UserError(f"{file} has changed since the run read it: {error!s:.100}") from None


def _convert_row(row: Mapping[str, Any], required: Sequence[str]) -> dict[str, Any]:
    if len(required) == 2:
        messages = _convert_pair(row, *required)
    else:
        (turns_field,) = required
        messages = _convert_turns(row[turns_field])
    system = parse_text(row.get("system") or "", "'system'")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if tools := parse_list(row.get("tools") or [], "tools"):
        return {"messages": messages, "tools": tools}
    return {"messages": messages}


def _convert_pair(row: Mapping[str, Any], prompt_field: str, answer_field: str) -> list[Message]:
    messages = []
    for prompt, answer in parse_list(row.get("history") or [], "history"):
        messages += _convert_turns([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
    if isinstance(row[prompt_field], list):
        messages += [message | {"weight": 0} for message in _convert_turns(row[prompt_field])]
    else:
        names = [name for name in (prompt_field, "input", "context") if row.get(name) is not None]
        content = "\n\n".join(filter(str.strip, (parse_text(row[name], name) for name in names)))
        messages.append({"role": "user", "content": content})
    answer = row[answer_field]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return messages + _convert_turns(answer)


def _convert_turns(value: Any) -> list[Message]:
    if isinstance(value, Mapping):
        value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    messages = []
    for turn in parse_list(value, "messages"):
        fields = {normalize_name(key): entry for key, entry in turn.items() if entry is not None}
        role = normalize_name(fields.pop("role", fields.pop("from", None)))
        content = parse_text(fields.pop("content", fields.pop("value", "")), "content")
        if not fields.get("tool_calls"):
            fields.pop("tool_calls", None)
        messages.append({"role": _ROLES.get(role, role), "content": content, **fields})
    return messages


def _alias_reasoning(message: Message) -> Message:
    names = ("reasoning_content", "thinking", "reasoning")
    reasoning = next((message[name] for name in names if name in message), None)
    if reasoning is None:
        return message
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _mark_content(message: Message, index: int) -> Message:
    """Inserts `index` after the last word of the content, where a template's `trim` leaves it alone."""
    text = message["content"].rstrip()
    if not text:
        return message
    trailing_whitespace = message["content"][len(text) :]
    return message | {"content": f"{text}\ufdd0{index}\ufdd1{trailing_whitespace}"}


def _remove_marks(marked: str) -> tuple[str, list[tuple[int, int]]]:
    """Returns the text without marks, and each mark's index and offset in it."""
    pieces = _MARK.split(marked)
    marks = []
    offset = 0
    for text, index in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(text)
        marks.append((int(index), offset))
    return "".join(pieces[::2]), marks
