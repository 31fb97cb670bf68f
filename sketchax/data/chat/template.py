"""Renders conversations with a chat template, finds the answers in the text, and checks that nothing is missing."""

import datetime
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sketchax.data.chat._jinja_worker import GENERATION_END, GENERATION_START
from sketchax.data.chat.conversations import Conversation, Message
from sketchax.data.chat.dialect import PLACEHOLDER, Dialect, create_omission_error, create_variables
from sketchax.data.chat.messages import THINK_END, THINK_START, Turn, is_empty, select_answers
from sketchax.data.chat.sandbox import SandboxedTemplate
from sketchax.errors import UserError

Span = tuple[int, int]
_Parts = list[tuple[str, str]]  # The kind and the text of each part of an answer.

_GENERATION_DELIMITER = re.compile(f"{GENERATION_START}|{GENERATION_END}")
_NUMBERED_PLACEHOLDER = re.compile(rf"{PLACEHOLDER}(\d{{7}})")
_UNCLOSED_TAG = re.compile(r"<[^<>\s]{0,32}$")


class Rendering(NamedTuple):
    """A text, and some of its character ranges: a template's `{% generation %}` blocks, or the ranges to train."""

    text: str
    spans: list[Span]


class ChatTemplate:
    """Turns conversations into the text that a model sees.

    Args:
        source: The Jinja template. It comes with a model, so it is not trusted.
        variables: The special tokens by role, such as `eos_token`.
        markers: The spellings of the tokenizer's added tokens, one of which may end a turn.
        date: The date that `strftime_now` formats. None is today.
        name: What errors call the template.

    Attributes:
        end_marker: The text that ends an assistant's turn.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        markers: Sequence[str],
        date: datetime.date | None = None,
        name: str = "The chat template",
    ) -> None:
        self.name = name
        self.markers = tuple(marker for marker in markers if marker.strip())
        self._variables = variables
        self._template = SandboxedTemplate(source, name, date or datetime.date.today())
        self.get_dialect = functools.cache(functools.partial(Dialect, self._template, variables, markers))
        self.end_marker: str = self.get_dialect(False).end_marker

    def render_prompt(self, conversation: Conversation) -> str:
        """Returns the text that the assistant's next turn follows."""
        turn_count = len(conversation["messages"])
        return _Renderer(self, conversation).render_prefix(turn_count, prompt=True).text

    def render_answers(self, conversation: Conversation, train_on: str) -> Iterator[Rendering]:
        """Renders a conversation for training.

        An answer is trained in the text of the whole conversation, if it is complete there and follows the same
        prompt as at inference. Otherwise it gets a text of its own.

        Args:
            conversation: The conversation.
            train_on: `Text.train_on`.

        Yields:
            For each answer in order, a text and the ranges in it to train. With `train_on="all"`, the texts are equal.

        Raises:
            UserError: The template rejects the conversation, or omits a part of it.
        """
        renderer = _Renderer(self, conversation)
        omitted_indices = renderer.check_context()
        if train_on == "all":
            yield from renderer.render_all(is_context_complete=not omitted_indices)
        else:
            yield from map(renderer.render_answer, select_answers(conversation["messages"], train_on))

    def render_messages(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Rendering:
        """Renders messages unchanged, as `transformers` does.

        Args:
            messages: The template's `messages`.
            tools: Its `tools`.
            prompt: Its `add_generation_prompt`.
            variables: Its other variables.

        Returns:
            The text, and the ranges of its `{% generation %}` blocks.
        """
        constants = {**self._variables, **(variables or {})}
        output = self._template.render(create_variables(constants, messages, tools, prompt))
        pieces = _GENERATION_DELIMITER.split(output)
        offsets = list(itertools.accumulate(map(len, pieces[:-1])))
        spans = list(zip(offsets[::2], offsets[1::2], strict=False))
        return Rendering("".join(pieces), spans)


class _Renderer:
    """Renders one conversation, and its prefixes."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._conversation = conversation
        self._turns = conversation["messages"]
        self._dialect = template.get_dialect("tools" in conversation)
        self._messages = self._dialect.convert_turns(self._turns)
        self._tools = self._dialect.convert_tools(conversation.get("tools"))
        self._last_exchange: dict[int, Rendering] = {}  # A cache of one rendering, by its number of turns.

    @functools.cached_property
    def _whole(self) -> Rendering:
        return self._render_messages(self._messages)

    def render_prefix(self, turn_count: int, prompt: bool = False) -> Rendering:
        """Renders the first `turn_count` turns. With `prompt`, the text ends where the next answer starts."""
        if turn_count == len(self._messages) and not prompt:
            return self._whole
        return self._render_messages(self._messages[:turn_count], prompt)

    def check_context(self) -> list[int]:
        """Checks that each tool and each turn's content is rendered, at least in the prompt for the next answer.

        Returns:
            The indices of the turns, and after them of the tools, that the whole conversation's text lacks.
        """
        turn_count = len(self._turns)
        marked = _mark_conversation(self._conversation)
        renderer = _Renderer(self._template, marked)
        expected_marks = [index for index, turn in enumerate(self._turns) if turn != marked["messages"][index]]
        expected_marks += range(turn_count, turn_count + len(marked.get("tools", ())))
        rendered_marks = _find_marks(renderer.render_prefix(turn_count).text)
        missing_marks = [index for index in expected_marks if index not in rendered_marks]
        for index in missing_marks:
            if index in rendered_marks:
                continue
            is_tool = index >= turn_count
            answer_index = self._find_next_turn("assistant", after=0 if is_tool else index)
            if answer_index < turn_count:
                rendered_marks |= _find_marks(renderer.render_prefix(answer_index, prompt=True).text)
            if index not in rendered_marks:
                omitted = "the tools" if is_tool else f"turn {index + 1}, the {self._turns[index]['role']}'s"
                raise create_omission_error(self._template.name, omitted)
        return missing_marks

    def render_all(self, is_context_complete: bool) -> Iterator[Rendering]:
        """Yields one text with every turn, with consecutive ranges that cover all but the masked answers."""
        turns = {index: turn for index, turn in enumerate(self._turns) if not is_empty(turn)}
        answer_indices = [index for index, turn in turns.items() if turn["role"] == "assistant"]
        masked_indices = {index for index, turn in turns.items() if "masked" in turn}
        if masked_context := masked_indices.difference(answer_indices):
            raise UserError(
                f"Turn {min(masked_context) + 1} is marked as not to be learned, and train_on='all' would train it. "
                "Set Text.train_on = 'assistant', or remove the mark."
            )
        parts = [part for index in answer_indices for part in _list_learned_parts(turns[index])]
        text = self._whole.text
        if is_context_complete and not masked_indices and _has_parts_in_order(parts, text):
            yield Rendering(text, [(0, len(text))])
            return
        start = 0
        for index in answer_indices:
            answer = self.render_answer(index)
            if index != answer_indices[0] and answer.text != text:
                raise UserError(
                    f"{self._template.name} leaves a system prompt, tools or reasoning out of earlier turns, so no one "
                    "text has all that train_on='all' should train. Set Text.train_on = 'assistant', or set "
                    "Text.chat_template to another template."
                )
            text = answer.text
            answer_start = answer.spans[0][0]
            answer_end = answer.spans[-1][1]
            yield Rendering(text, [(start, answer_start if index in masked_indices else answer_end)])
            start = answer_end
        yield Rendering(text, [(start, len(text))])

    def render_answer(self, index: int) -> Rendering:
        """Returns a text in which the assistant's turn `index` is complete and follows its prompt, and its range."""
        prompt = self._render_answer_prompt(index)
        parts = _list_learned_parts(self._turns[index])
        prefix = self.render_prefix(index + 1)
        has_reasoning = any(kind == "reasoning" for kind, _ in parts)
        if has_reasoning and prompt.rstrip().endswith(THINK_END) and prefix.text.startswith(prompt):
            raise UserError(
                f"{self._template.name} ends its prompt with {THINK_END}, so it would leave out the reasoning of turn "
                f"{index + 1} at inference. Turn thinking on in the row's chat_template_kwargs, or set "
                "Text.chat_template to another template."
            )
        answer = self._extract_complete_answer(index, prompt, prefix.text, parts)
        for candidate in self._iterate_candidates(index, prefix):
            start = self._match_prompt(prompt, candidate.text)
            if start is None or (has_reasoning and THINK_START in prompt[start:]):
                continue
            end = self._match_answer(answer, parts, candidate.text, start, len(prompt))
            if end is not None:
                return self._select_spans(index, parts, candidate, start, end)
        # No rendering has the answer after its prompt, so the two are joined.
        if has_reasoning and prompt.rstrip().endswith(THINK_START):
            answer = answer.lstrip().removeprefix(THINK_START).lstrip("\n")
        return Rendering(prompt + answer, [(len(prompt), len(prompt) + len(answer))])

    def _extract_complete_answer(self, index: int, prompt: str, text: str, parts: _Parts) -> str:
        """Returns turn `index`, with which `text` ends, after checking that it has all `parts` and an end marker."""
        answer = self._extract_answer(index, prompt, text, self._messages[index])
        if missing_kind := _find_missing_part(parts, answer):
            answer = self._restore_think_block(index, prompt)
            if _find_missing_part(parts, answer):
                raise create_omission_error(self._template.name, f"the {missing_kind} of turn {index + 1}")
        if not answer.endswith((self._dialect.end_marker, *self._template.markers)):
            raise UserError(
                f"{self._template.name} does not end turn {index + 1} with {self._dialect.end_marker!r}, so the model "
                "would not learn to stop. Set Text.chat_template to another template."
            )
        return answer

    def _find_next_turn(self, role: str, after: int) -> int:
        """Returns the index of the first turn of `role` after index `after`, or the number of turns."""
        for index in range(after + 1, len(self._turns)):
            if self._turns[index]["role"] == role:
                return index
        return len(self._turns)

    def _render_messages(self, messages: Sequence[Message], prompt: bool = False) -> Rendering:
        return self._template.render_messages(messages, self._tools, prompt, self._conversation.get("variables"))

    def _render_answer_prompt(self, index: int) -> str:
        if index:
            return self.render_prefix(index, prompt=True).text
        # Templates have no generation prompt for an empty conversation.
        text = self._render_messages([{"role": "assistant", "content": PLACEHOLDER}]).text
        return text.partition(PLACEHOLDER)[0]

    def _iterate_candidates(self, index: int, prefix: Rendering) -> Iterator[Rendering]:
        """Yields the texts that may hold an answer, longest first, so that answers share a text where they can."""
        yield self._whole
        stop = self._find_next_turn("user", after=index)
        if index + 1 < stop < len(self._turns):  # Templates keep reasoning until the user's next turn.
            if stop not in self._last_exchange:
                self._last_exchange = {stop: self.render_prefix(stop)}
            yield self._last_exchange[stop]
        yield prefix

    def _match_prompt(self, prompt: str, text: str) -> int | None:
        """Returns where the answer starts in `text`, or None if it differs from `prompt` before the answer's header."""
        if text.startswith(prompt):
            return len(prompt)
        header_start = max(0, len(prompt) - len(self._dialect.header))
        if not text.startswith(prompt[:header_start]):
            return None
        start = header_start + _count_common_characters(prompt[header_start:], text[header_start : len(prompt)])
        return start if self._dialect.header.endswith(prompt[start:]) else None

    def _extract_answer(self, index: int, prompt: str, text: str, message: Message) -> str:
        """Returns the last turn of `text`, up to its end marker. `text` renders `message` as turn `index`."""
        start = self._match_prompt(prompt, text)
        if start is None:  # The template rewrites earlier turns, so both texts are compared from the last one's end.
            previous = self._messages[index - 1]
            content = previous["content"] if isinstance(previous["content"], str) else ""
            context = [*self._messages[: index - 1], previous | {"content": content.rstrip() + PLACEHOLDER}]
            header = self._render_messages(context, prompt=True).text.partition(PLACEHOLDER)[2]
            text = self._render_messages([*context, message]).text.partition(PLACEHOLDER)[2]
            start = _count_common_characters(header, text)
        answer = text[start:]
        if answer.endswith(self._dialect.end_marker + self._dialect.trailer):
            return answer.removesuffix(self._dialect.trailer)
        return answer.rstrip()

    def _restore_think_block(self, index: int, prompt: str) -> str:
        """Returns the answer with the `<think>` block that the template removes, or "" if that is not possible."""
        content = self._messages[index]["content"] or ""
        if THINK_END not in content:
            return ""
        message = self._messages[index] | {"content": PLACEHOLDER}
        text = self._render_messages([*self._messages[:index], message]).text
        answer = self._extract_answer(index, prompt, text, message)
        if THINK_END in answer:
            return ""
        return answer.replace(PLACEHOLDER, content.strip())

    def _match_answer(self, answer: str, parts: _Parts, text: str, start: int, prompt_length: int) -> int | None:
        """Returns the end of the answer at `start` of `text`, which may lack a preamble such as an empty `<think>`."""
        if text.startswith(answer, start):
            return start + len(answer)
        body = answer.removesuffix(self._dialect.end_marker)
        last_part_start = max(0, *(body.rfind(part) for _, part in parts))
        tail = answer[last_part_start:]
        position = text.find(tail, start, prompt_length + len(answer))
        if position < 0 or _find_missing_part(parts, text[start : position + len(tail)]):
            return None
        return position + len(tail)

    def _select_spans(self, index: int, parts: _Parts, rendering: Rendering, start: int, end: int) -> Rendering:
        """Returns the answer's `{% generation %}` blocks if the template has any, and otherwise its whole range."""
        text, blocks = rendering
        if not blocks:
            return Rendering(text, [(start, end)])
        if end + len(self._dialect.trailer) >= len(text):
            end = len(text)
        spans = [
            (block_start, block_end) for block_start, block_end in blocks if block_start < end and block_end > start
        ]
        tagged_text = "".join(text[block_start:block_end] for block_start, block_end in spans)
        if spans:  # Tags may select a part of the content.
            parts = [(kind, part) for kind, part in parts if kind != "content"]
        if missing := _find_missing_part(parts, tagged_text):
            raise UserError(
                f"{self._template.name} would leave out the {missing} of turn {index + 1} from its generation tags. "
                "Set Text.chat_template to a template with tags around all of each answer, or with none."
            )
        return Rendering(text, spans)


def _list_learned_parts(turn: Turn) -> _Parts:
    """Returns the parts of an answer that must be in its rendering."""
    think_block, _, content = turn["content"].rpartition(THINK_END)
    parts = [("reasoning", turn.get("reasoning_content", ""))]
    parts += [("reasoning", text) for text in re.split(f"{THINK_START}|{THINK_END}", think_block)]
    parts.append(("content", content))
    parts += [("tool_calls", call["function"]["name"]) for call in turn.get("tool_calls", ())]
    nonblank_parts = [(kind, text.strip()) for kind, text in parts if text.strip()]
    return nonblank_parts or [("content", turn["content"].strip())]


def _find_missing_part(parts: _Parts, text: str) -> str | None:
    """Returns the kind of the first part that `text` has less often than `parts` do, disregarding whitespace."""
    text = "".join(text.split())
    expected = [(kind, "".join(part.split())) for kind, part in parts]
    joined = "\0".join(part for _, part in expected)
    for kind, part in dict.fromkeys(expected):
        if text.count(part) < joined.count(part):
            return kind
    return None


def _count_common_characters(first: str, second: str) -> int:
    """Returns the length of the common prefix, without an unclosed tag: `<think>` and `<tool_call>` start alike."""
    common_prefix = os.path.commonprefix([first, second])  # noqa: RUF071
    return len(_UNCLOSED_TAG.sub("", common_prefix))


def _has_parts_in_order(parts: _Parts, text: str) -> bool:
    position = 0
    for _, part in parts:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True


def _mark_conversation(conversation: Conversation) -> Conversation:
    """Appends a numbered placeholder to each turn's content and each tool's name.

    An answer with tool calls gets none: a template may drop its content from later prompts.
    """
    marked = conversation.copy()
    marked["messages"] = [turn.copy() for turn in conversation["messages"]]
    for index, turn in enumerate(marked["messages"]):
        if turn["content"].strip() and "tool_calls" not in turn:
            turn["content"] += f"{PLACEHOLDER}{index:07}"
            turn.pop("result", None)
    if "tools" in conversation:
        numbered_tools = enumerate(conversation["tools"], len(conversation["messages"]))
        marked["tools"] = [_mark_tool(tool, index) for index, tool in numbered_tools]
    return marked


def _mark_tool(tool: dict[str, Any], index: int) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _mark_tool(tool["function"], index)}
    return tool | {"name": f"{tool.get('name', '')}{PLACEHOLDER}{index:07}"}


def _find_marks(text: str) -> set[int]:
    return set(map(int, _NUMBERED_PLACEHOLDER.findall(text)))
