"""The spelling of turns that a chat template expects, found by rendering probe conversations with it."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sketchax.data.chat._jinja_worker import GENERATION_END, GENERATION_START
from sketchax.data.chat.conversations import Message
from sketchax.data.chat.messages import THINK_END, THINK_START, ToolCall, Turn
from sketchax.data.chat.sandbox import SandboxedTemplate, TemplateRejection
from sketchax.errors import UserError

PLACEHOLDER = "7061524389"  # Digits pass through a template's escaping and changes of case.

_QUESTION = "7061524301"
_REASONING = "7061524302"
_NAME = "probe_function"
_KEY = "probe_key"
_VALUE = "probe_value"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
_SCHEMA = {"name": _NAME, "description": "A function.", "parameters": _PARAMETERS}
_ID_LENGTH = 9  # Mistral's templates reject a call ID of any other length.
_INTERNAL_KEYS = ("result", "masked", "arguments_text", "is_flat")


class _CallStyle(NamedTuple):
    """How tool calls are passed to a template.

    Attributes:
        is_flat: `name` and `arguments` are not nested under `function`.
        has_null_content: The empty content of a turn with calls is None.
        has_fixed_ids: Each call and result has an ID of `_ID_LENGTH` characters.
        takes_object: Arguments that are a dict are rendered correctly.
        takes_text: Arguments that are a JSON string are rendered correctly.
    """

    is_flat: bool
    has_null_content: bool
    has_fixed_ids: bool
    takes_object: bool
    takes_text: bool


class Dialect:
    """Converts typed turns to a template's messages. The file's own spelling is kept where the template renders it.

    Args:
        template: The template.
        variables: The special tokens by role, such as `eos_token`.
        markers: The tokenizer's added tokens, one of which may end a turn.
        has_tools: Whether the conversations have tools, for which a template may use another format.

    Attributes:
        header: What follows the content of a user's turn in a generation prompt.
        end_marker: The text that ends an assistant's turn.
        trailer: What follows `end_marker` at the end of a conversation.
    """

    def __init__(
        self, template: SandboxedTemplate, variables: Mapping[str, str], markers: Sequence[str], has_tools: bool
    ) -> None:
        self._template = template
        self._variables = variables
        self._call_styles: dict[bool, _CallStyle | None] = {}
        self._probe_opening, self._probe_tools = self._find_probe_context(has_tools)
        self.header = self._probe_messages([], prompt=True).rpartition(_QUESTION)[2]
        ending = self._probe_messages([{"role": "assistant", "content": PLACEHOLDER}]).partition(PLACEHOLDER)[2]
        self.end_marker = _find_end_marker(ending, markers)
        trailer_start = ending.index(self.end_marker) + len(self.end_marker)
        self.trailer = ending[trailer_start:]

    def convert_tools(self, tools: Sequence[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Returns the value of the template's `tools`. With none, it is [] for a template that rejects None."""
        if not tools:
            return None if self._probe_tools is None else []
        converted = []
        for tool in tools:
            is_flat = not isinstance(tool.get("function"), dict)
            if self._renders_tools[is_flat]:
                converted.append(tool)
            elif is_flat:
                converted.append({"type": "function", "function": tool})
            else:
                converted.append(tool["function"])
        return converted

    def convert_turns(self, turns: Sequence[Turn]) -> list[Message]:
        """Returns the value of the template's `messages`, with one for each turn."""
        messages = [_drop_internal_keys(turn) for turn in turns]
        has_fixed_ids = False
        for turn, message in zip(turns, messages, strict=True):
            if turn["role"] in ("developer", "ipython") and not self._renders_role[turn["role"]]:
                message["role"] = "system" if turn["role"] == "developer" else "tool"
            if "result" in turn and self._serializes_results:
                message["content"] = turn["result"]
            if turn["role"] == "assistant":
                self._convert_reasoning(message)
            if calls := turn.get("tool_calls"):
                style = self._get_call_style("is_flat" in calls[0])
                message["tool_calls"] = [self._convert_call(call, style) for call in calls]
                if style.has_null_content and not message["content"].strip():
                    message["content"] = None
                has_fixed_ids |= style.has_fixed_ids
        if has_fixed_ids:
            _assign_call_ids(messages)
        return messages

    def _convert_reasoning(self, message: Message) -> None:
        """Moves the reasoning between its field and a `<think>` block, if the template reads only the other."""
        content = message["content"]
        if "reasoning_content" not in message:
            if THINK_END not in content or self._renders_think_block or not self._renders_reasoning_field:
                return
            reasoning, _, answer = content.partition(THINK_END)
            message["reasoning_content"] = reasoning.strip().removeprefix(THINK_START).strip()
            message["content"] = answer.lstrip("\n")
        if not self._renders_reasoning_field and "think>" in self._template.source:
            message["content"] = _format_think_block(message.pop("reasoning_content").strip(), content)
        else:
            message |= _create_reasoning_fields(message["reasoning_content"])

    def _convert_call(self, call: ToolCall, style: _CallStyle) -> dict[str, Any]:
        function = dict(call["function"])
        arguments = function["arguments"]
        if isinstance(arguments, str):
            if not style.takes_text:
                raise UserError(
                    f"{self._template.name} takes the arguments of a call as a JSON object, and those of "
                    f"{function['name']} are {arguments!r:.40}. Correct them in the data."
                )
        elif style.takes_text and "arguments_text" in call:
            function["arguments"] = call["arguments_text"]
        elif not style.takes_object:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        converted = _drop_internal_keys(call) | {"function": function}
        if style.is_flat:
            del converted["function"]
            return converted | function
        if "type" not in call and self._reads_call_type:
            return {"type": "function"} | converted
        return converted

    def _get_call_style(self, is_flat: bool) -> _CallStyle:
        if is_flat not in self._call_styles:
            self._call_styles[is_flat] = self._find_call_style(is_flat)
        style = self._call_styles[is_flat]
        if style is None:
            raise create_omission_error(self._template.name, "the tool_calls")
        return style

    def _find_call_style(self, prefers_flat: bool) -> _CallStyle | None:
        fallback = None
        for options in itertools.product((prefers_flat, not prefers_flat), (False, True), (False, True)):
            style, is_recognized = self._probe_call_style(*options)
            if style.takes_object or style.takes_text:
                if is_recognized:
                    return style
                fallback = fallback or style
        return fallback

    def _probe_call_style(self, is_flat: bool, has_null_content: bool, has_fixed_ids: bool) -> tuple[_CallStyle, bool]:
        """Returns a style, and whether the template formats such a call instead of printing its Python dict."""
        options = (is_flat, has_null_content, has_fixed_ids)
        arguments = {_KEY: _VALUE}
        arguments_text = json.dumps(arguments)
        from_object = self._probe_messages([_create_probe_call(arguments, *options)])
        from_text = self._probe_messages([_create_probe_call(arguments_text, *options)])
        takes_object = _VALUE in from_object and _NAME in from_object
        takes_text = arguments_text in from_text and _NAME in from_text
        if takes_text and repr(arguments) in from_object:
            takes_object = False
        if takes_object and from_text != from_object:
            takes_text = False
        is_recognized = f"'name': {_NAME!r}" not in from_object
        return _CallStyle(*options, takes_object, takes_text), is_recognized

    @functools.cached_property
    def _reads_call_type(self) -> bool:
        return any(access in self._template.source for access in (".type", "['type']", '["type"]'))

    @functools.cached_property
    def _renders_tools(self) -> dict[bool, bool]:
        """Whether the template renders a schema that is flat (True), and one nested under `function` (False)."""
        tools = {True: _SCHEMA, False: {"type": "function", "function": _SCHEMA}}
        return {
            is_flat: _NAME in self._probe_messages([], tools=[tool], prompt=True) for is_flat, tool in tools.items()
        }

    @functools.cached_property
    def _renders_role(self) -> dict[str, bool]:
        developer = self._probe_messages([], opening=[{"role": "developer", "content": PLACEHOLDER}], prompt=True)
        return {"developer": PLACEHOLDER in developer, "ipython": PLACEHOLDER in self._probe_result("ipython")}

    @functools.cached_property
    def _serializes_results(self) -> bool:
        """Whether the template applies `tojson` to a tool's result, so that a JSON string would be encoded twice."""
        return json.dumps(PLACEHOLDER) in self._probe_result("tool")

    @functools.cached_property
    def _renders_reasoning_field(self) -> bool:
        answer = {"role": "assistant", "content": PLACEHOLDER} | _create_reasoning_fields(_REASONING)
        return _REASONING in self._probe_messages([answer])

    @functools.cached_property
    def _renders_think_block(self) -> bool:
        """Whether the template keeps a `<think>` block in the content, and adds no second one."""
        text = self._probe_messages([{"role": "assistant", "content": _format_think_block(_REASONING, PLACEHOLDER)}])
        return _REASONING in text and text.rpartition(_QUESTION)[2].count(THINK_END) <= 1

    def _probe_result(self, role: str) -> str:
        """Renders a result that is a string, and returns "" unless one that is an object is rendered too."""
        call: Message = {"role": "assistant", "content": "A"}
        with contextlib.suppress(UserError):
            style = self._get_call_style(False)
            arguments = {_KEY: _VALUE} if style.takes_object else "{}"
            call = _create_probe_call(arguments, style.is_flat, style.has_null_content, has_id=True)
        result = {"role": role, "name": _NAME, "tool_call_id": "0" * _ID_LENGTH}
        as_text = self._probe_messages([call, result | {"content": PLACEHOLDER}], prompt=True)
        as_object = self._probe_messages([call, result | {"content": {_KEY: PLACEHOLDER}}], prompt=True)
        if role == "tool" and json.dumps({_KEY: PLACEHOLDER}) not in as_object:
            return ""
        return as_text

    def _find_probe_context(self, has_tools: bool) -> tuple[list[Message], list[Any] | None]:
        """Returns the first opening turns and tools with which the template renders a question and its answer."""
        tool_options: list[Any] = [[{"type": "function", "function": _SCHEMA}], [_SCHEMA]]
        if not has_tools:
            tool_options = [None, [], *tool_options]
        openings: list[list[Message]] = [[], [{"role": "system", "content": "S"}]]
        errors = []
        for opening, tools in itertools.product(openings, tool_options):
            try:
                self._render_probe(opening, [{"role": "assistant", "content": "A"}], tools, prompt=False)
                return opening, tools
            except TemplateRejection as error:
                errors.append(error)
        raise errors[0]

    def _probe_messages(
        self,
        messages: list[Message],
        *,
        prompt: bool = False,
        opening: list[Message] | None = None,
        tools: list[Any] | None = None,
    ) -> str:
        """Renders `messages` after a question. Returns "" if the template rejects them."""
        try:
            return self._render_probe(opening or self._probe_opening, messages, tools or self._probe_tools, prompt)
        except TemplateRejection:
            return ""

    def _render_probe(
        self, opening: list[Message], messages: list[Message], tools: list[Any] | None, prompt: bool
    ) -> str:
        messages = [*opening, {"role": "user", "content": _QUESTION}, *messages]
        text = self._template.render(create_variables(self._variables, messages, tools, prompt))
        return text.replace(GENERATION_START, "").replace(GENERATION_END, "")


def create_variables(
    constants: Mapping[str, Any], messages: Sequence[Message], tools: list[Any] | None, prompt: bool
) -> dict[str, Any]:
    """Returns the variables that `transformers` passes to a template. `prompt` is `add_generation_prompt`."""
    return {"documents": None, **constants, "messages": messages, "tools": tools, "add_generation_prompt": prompt}


def create_omission_error(template_name: str, omitted: str) -> UserError:
    """Returns the error for a part of a conversation that a template does not render."""
    return UserError(
        f"{template_name} would leave out {omitted}. Set Text.chat_template to a template that renders this. Or, "
        "in the data, remove it or write it into the content of a turn that is rendered."
    )


def _find_end_marker(ending: str, markers: Sequence[str]) -> str:
    """Returns the first and longest of `markers` in `ending`, the text after an answer, or else all of `ending`."""
    present_markers = [marker for marker in markers if marker.strip() and marker in ending]
    if not present_markers:
        return ending.strip() or ending
    return min(present_markers, key=lambda marker: (ending.index(marker), -len(marker)))


def _drop_internal_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _INTERNAL_KEYS}


def _format_think_block(reasoning: str, answer: str) -> str:
    return f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{answer}"


def _create_reasoning_fields(reasoning: str) -> dict[str, str]:
    """Templates read the reasoning under any of these names."""
    return dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)


def _create_probe_call(arguments: object, is_flat: bool, has_null_content: bool, has_id: bool) -> Message:
    function = {"name": _NAME, "arguments": arguments}
    call: dict[str, Any] = {"type": "function"}
    if is_flat:
        call |= function
    else:
        call["function"] = function
    call["id"] = "0" * _ID_LENGTH if has_id else "call_0"
    return {"role": "assistant", "content": None if has_null_content else "", "tool_calls": [call]}


def _assign_call_ids(messages: Sequence[Message]) -> None:
    """Gives each call and result an ID of `_ID_LENGTH` characters. A result with none answers the next open call."""

    def shorten_id(call_id: object) -> str:
        if isinstance(call_id, str) and len(call_id) == _ID_LENGTH:
            return call_id
        return hashlib.sha256(repr(call_id).encode()).hexdigest()[:_ID_LENGTH]

    open_ids: list[str] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for number, call in enumerate(calls):
                call["id"] = shorten_id(call.get("id") or (index, number, call))
            open_ids = [call["id"] for call in calls]
        elif message["role"] in ("tool", "ipython"):
            next_id = open_ids.pop(0) if open_ids else None
            message["tool_call_id"] = shorten_id(message.get("tool_call_id") or next_id)
