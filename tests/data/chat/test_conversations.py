"""Every supported layout of a row gives the same typed conversation, and an invalid row is named."""

import json

import pytest

from sketchax.data.chat.conversations import find_conversation_fields, serialize_conversation
from sketchax.errors import UserError
from tests.support.conversations import SCHEMA, create_call, create_turn
from tests.support.published_models import create_row

EXPECTED_ROW = create_row("Add.\n\n1 + 2", "3", system="Be exact.")


def parse_row(row):
    return json.loads(serialize_conversation(row, find_conversation_fields(row), "row 7"))


@pytest.mark.parametrize(
    "row",
    [
        EXPECTED_ROW | {"id": "a", "text": "all of it"},
        {"Messages ": json.dumps(EXPECTED_ROW["messages"])},
        {"messages": repr(EXPECTED_ROW["messages"])},
        {"messages": [turn | {"name": None, "tool_calls": []} for turn in EXPECTED_ROW["messages"]], "tools": None},
        {"messages": {key: [turn[key] for turn in EXPECTED_ROW["messages"]] for key in ("role", "content")}},
        {
            "messages": [
                turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in EXPECTED_ROW["messages"]
            ]
        },
        {
            "system": "Be exact.",
            "conversations": [{"from": "human", "value": "Add.\n\n1 + 2"}, {"from": "GPT", "value": "3"}],
        },
        {
            "messages": [
                turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in EXPECTED_ROW["messages"]
            ]
        },
        {"messages": [turn | {"loss": True, "masked": "false"} for turn in EXPECTED_ROW["messages"]], "label": True},
        EXPECTED_ROW
        | {"chosen": EXPECTED_ROW["messages"], "rejected": create_row("Add.", "4")["messages"], "weight": 0.5},
        {"messages": [turn | {"weight": float("nan")} for turn in EXPECTED_ROW["messages"]], "tools": float("nan")},
        {"Prompt": "Add.\n\n1 + 2", "Completion": 3, "system": "Be exact."},
        {"instruction": "Add.", "input": "1 + 2", "output": "3", "system": "Be exact.", "history": []},
        {"instruction": "Add.\n\n1 + 2", "context": "", "response": "3", "system": "Be exact."},
    ],
)
def test_every_layout_gives_the_same_conversation(row):
    assert parse_row(row) == EXPECTED_ROW


CALL = {"name": "add", "arguments": {"a": None}}
QUESTION = create_turn("user", "Q")
RESULT = create_turn("tool", "3")
CALL_AND_RESULT = [{"type": "tool_use", "name": "add", "input": {}}, {"type": "tool_result", "content": "3"}]


@pytest.mark.parametrize(
    "messages",
    [
        [create_turn("assistant", "A", thinking="R", tool_calls=json.dumps([create_call({"a": None})])), RESULT],
        [create_turn("assistant", "A", reasoning="R", function_call=CALL), create_turn("function", 3)],
        [
            {"from": "gpt", "value": "A", "reasoning_content": "R"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "3"},
        ],
        [
            create_turn(
                "assistant",
                [
                    {"type": "reasoning", "value": "R"},
                    {"type": "text", "value": "A"},
                    {"type": "tool_call", "value": json.dumps(CALL)},
                ],
            ),
            create_turn("tool", [{"type": "text", "value": "3"}]),
        ],
        [
            create_turn(
                "assistant",
                [
                    {"type": "thinking", "thinking": "R"},
                    {"type": "text", "text": "A"},
                    {"type": "tool_use", "name": "add", "input": {"a": None}},
                ],
            ),
            create_turn("user", [{"type": "tool_result", "content": "3"}]),
        ],
    ],
)
def test_every_spelling_of_a_call_gives_the_same_turns(messages):
    conversation = parse_row({"messages": [QUESTION, *messages], "functions": [json.dumps(SCHEMA)]})
    question, answer, result = conversation["messages"]
    assert (question, result, conversation["tools"]) == (QUESTION, RESULT, [SCHEMA])
    assert (answer["content"], answer["reasoning_content"]) == ("A", "R")
    assert [call["function"] for call in answer["tool_calls"]] == [CALL]


def test_lists_of_turns_in_the_cells_of_a_pair_are_parsed():
    row = {"prompt": EXPECTED_ROW["messages"][:2], "completion": EXPECTED_ROW["messages"][2:]}
    assert parse_row({name: repr(cell) for name, cell in row.items()}) == parse_row(row)


def test_other_rows_have_no_conversation_fields():
    assert (
        find_conversation_fields({"text": "a", "prompt": "b"})
        == find_conversation_fields({"conversation": "A: hi"})
        == ()
    )
    assert find_conversation_fields(EXPECTED_ROW | {"text": "a"}, "text") == ()
    assert find_conversation_fields(
        {"chosen": EXPECTED_ROW["messages"], "rejected": EXPECTED_ROW["messages"]}, "chosen"
    ) == ("chosen",)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (create_row("hi"), "no assistant's turn"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "turn 1 of 'messages' has the role 'narrator'"),
        (create_row("hi", None), "turn 2 of 'messages' has no content"),
        (create_row([{"type": "image"}], "a"), "turn 1 of 'messages' is not text"),
        (create_row("\ud800", "a"), "not text"),
        ({"messages": "[{"}, "must be a list"),
        ({"messages": ["hi", "ho"]}, "must have a role and a content"),
        ({"prompt": "a", "completion": float("nan")}, "'completion' is not text"),
        ({"instruction": "a", "output": None}, "it has no 'output'"),
        (EXPECTED_ROW | {"system": "Another."}, "differs"),
        (create_row("a" * 2**23, "b"), "limited to"),
        ({"messages": [QUESTION, create_turn("assistant", "A", loss_weight=0.5)]}, "loss_weight of turn 2 .* 0 or 1"),
        (EXPECTED_ROW | {"tools": {"name": ["add"]}}, "list of schemas"),
        (create_row("Q", [{"type": "text", "text": "A", "train": False}]), "marks one part"),
        ({"messages": [QUESTION, {"from": "function_call", "value": "add(1)"}]}, "tool calls of turn 2"),
        ({"prompt": "Q", "completion": "A", "label": False}, "preference data"),
        ({"prompt": "Q", "completion": "A", "label": "FALSE"}, "preference data"),
        (create_row("Q", CALL_AND_RESULT, "P", "A"), "turn 2 of 'messages' mixes tool results with tool calls"),
        (EXPECTED_ROW | {"loss_mask": [0, 0, 0.5]}, "loss_mask of turn 3 must be 0 or 1"),
        (EXPECTED_ROW | {"kto_tag": 0}, "preference data"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference data"),
        (create_row("Q") | {"chosen": {"value": "A"}, "rejected": {"value": "B"}}, "preference data"),
    ],
)
def test_an_invalid_row_is_named(row, message):
    with pytest.raises(UserError, match=f"^row 7: .*{message}"):
        parse_row(row)
