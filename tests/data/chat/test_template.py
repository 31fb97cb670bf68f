"""The text that is trained under templates that reformat, move or remove parts of a conversation."""

import json

import pytest

from sketchax.data.chat.tokenizer import get_tokenizer_template
from sketchax.data.tokenizers.tokenizer import load_tokenizer
from sketchax.errors import UserError
from tests.support.conversations import (
    SCHEMA,
    TOOLS,
    create_call,
    create_call_template,
    create_template,
    create_turn,
    render_row,
)
from tests.support.published_models import create_row, create_tiny_tokenizer_files

PLAIN_TEMPLATE = create_template()
REMOVES_THINKING = create_template("{{ m.content.rpartition('</think>')[2] }}", prompt="<think>\n")
LAST_REASONING_ONLY = create_template(
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
SYSTEM_ON_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|open|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}{{ m.content }}:"
    "{% else %}{{ m.content }}<|close|>{% endif %}{% endfor %}"
)


def create_call_row(call, content=None, result="3", **fields):
    answer = create_turn("assistant", content, tool_calls=[call])
    return {"messages": [create_turn("user", "Q"), answer, create_turn("tool", result)], **fields}


@pytest.mark.parametrize(
    "call_format",
    [
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.name }}{{ c.arguments | tojson }}",
        "{{ c['type'][:0] + c.function.name }}{{ dict(c.function.arguments.items()) | tojson }}",
    ],
)
def test_a_call_is_trained_with_its_arguments_encoded_once(call_format):
    arguments = {"a": "é", "b": None}
    text = json.dumps(arguments, ensure_ascii=False)
    calls = [create_call(value) for value in (arguments, text, json.dumps(text))]
    calls += [{"name": "add", "arguments": text}, {"function": {"name": "add", "parameters": arguments}}]
    for call in calls:
        (sequence,) = render_row(create_call_template(call_format), create_call_row(call))
        assert sequence == f"(user:Q)(assistant:«add{text})»(tool:3)"


def test_arguments_keep_their_spelling_under_a_template_that_takes_a_string():
    either = "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
    template = create_call_template("{{ c.function.name }}" + either)
    assert '«add{"a":1})»' in render_row(template, create_call_row(create_call('{"a":1}')))[0]
    with pytest.raises(UserError, match="as a JSON object, and those of add are"):
        render_row(create_call_template(), create_call_row(create_call('{"a":')))


def test_calls_get_the_null_content_and_the_ids_that_a_template_requires():
    content = "{{ m.content or '' }}{{ m.tool_call_id }}"
    call = (
        "{{ raise_exception('Bad.') if c.id | length != 9 or m.content is not none }}"
        "{{ c.function.name }}{{ c.function.arguments | tojson }}{{ c.id }}"
    )
    (sequence,) = render_row(create_call_template(call, content), create_call_row(create_call({}, id="call_1")))
    call_id = sequence.partition("add{}")[2][:9]
    assert call_id.isalnum()
    assert sequence.endswith(f"{call_id})»(tool:3{call_id})")


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | tojson if m.role == 'tool' else m.content }}"])
def test_an_object_as_a_result_is_encoded_once(content):
    row = create_call_row(create_call({}), result={"sum": None}, tools=json.dumps([SCHEMA]))
    (sequence,) = render_row(create_call_template(content=content), row)
    assert sequence == '[add](user:Q)(assistant:«add{})»(tool:{"sum": null})'


def test_a_template_may_require_tools():
    template = create_template(opening="{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}")
    assert render_row(template, create_row("Q", "A") | {"tools": TOOLS}) == ["[add](user:Q)(assistant:«A)»"]
    assert render_row(template, create_row("Q", "A")) == ["(user:Q)(assistant:«A)»"]


def test_the_tool_use_template_renders_the_rows_with_tools():
    default = create_template(opening="{% macro sign() %}D{% endmacro %}\n{{ sign() }}") + " \n"
    named = [{"name": "default", "template": default}, {"name": "tool_use", "template": create_call_template()}]
    template = get_tokenizer_template(load_tokenizer(create_tiny_tokenizer_files(named), "tiny"))
    assert render_row(template, create_row("Q", "A")) == render_row(default, create_row("Q", "A"))
    row = create_call_row(create_call({}), tools=TOOLS)
    assert render_row(template, row) == ["[add](user:Q)(assistant:«add{})»(tool:3)"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking", None])
def test_reasoning_is_trained_as_it_appears_at_inference(field):
    def create_answer(reasoning, content):
        if field is None:
            return create_turn("assistant", f"<think>\n{reasoning}\n</think>\n\n{content}")
        return create_turn("assistant", content, **{field: reasoning})

    messages = [create_turn("user", "Q"), create_answer("R", "A"), create_turn("user", "P"), create_answer("S", "B")]
    assert render_row(REMOVES_THINKING, {"messages": messages}) == [
        r"(user:Q)(assistant:<think>\n«R\n</think>\n\nA)»",
        r"(user:Q)(assistant:\n\nA)(user:P)(assistant:<think>\n«S\n</think>\n\nB)»",
    ]
    assert field is None or render_row(LAST_REASONING_ONLY, {"messages": messages}) == [
        "(user:Q)(assistant:«<think>R</think>A)»",
        "(user:Q)(assistant:A)(user:P)(assistant:«<think>S</think>B)»",
    ]


def test_answers_with_no_reasoning_share_one_sequence():
    empty_block = create_template("{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}")
    row = create_row("Q", "t", "P", "<b>")
    assert render_row(empty_block, row) == ["(user:Q)(assistant:«t)»(user:P)(assistant:«<think></think><b>)»"]
    assert render_row(REMOVES_THINKING, row) == ["(user:Q)(assistant:«t)»(user:P)(assistant:«<b>)»"]


def test_each_answer_follows_the_system_prompt_as_at_inference():
    row = create_row("Q", "A", "P", "B", system="S")
    assert render_row(SYSTEM_ON_LAST_QUESTION, row) == ["(S|Q:«A)»", "(Q:A)(S|P:«B)»"]
    assert render_row(SYSTEM_ON_LAST_QUESTION, create_row("Q", "A", system="S"), "all") == ["(«S|Q:A)»"]
    with pytest.raises(UserError, match=r"Set Text\.train_on = 'assistant'"):
        render_row(SYSTEM_ON_LAST_QUESTION, row, "all")


def test_a_developer_turn_is_a_system_turn_where_the_template_has_no_such_role():
    row = {"messages": [create_turn("developer", "S"), *create_row("Q", "A")["messages"]]}
    known_roles = PLAIN_TEMPLATE.replace("in messages", "in messages if m.role in ('system', 'user', 'assistant')")
    assert render_row(known_roles, row) == ["(system:S)(user:Q)(assistant:«A)»"]
    assert render_row(PLAIN_TEMPLATE, row) == ["(developer:S)(user:Q)(assistant:«A)»"]


def test_a_row_sets_template_variables():
    row = create_row("Q", "A") | {"chat_template_kwargs": {"mode": "brief"}}
    assert render_row(create_template(opening="{{ mode }}"), row) == ["brief(user:Q)(assistant:«A)»"]


def test_the_assistant_may_open_a_conversation():
    row = {"messages": [create_turn("assistant", "a"), *create_row("Q", "A")["messages"]]}
    assert render_row(PLAIN_TEMPLATE, row) == ["(assistant:«a)»(user:Q)(assistant:«A)»"]


def test_train_on_all_leaves_out_masked_answers():
    row = create_row("Q", "A", "P", "B")
    row["messages"][1]["loss"] = False
    assert render_row(PLAIN_TEMPLATE, row, "all") == ["(«user:Q)(assistant:»A)«(user:P)(assistant:B)»"]
    row["messages"][0]["loss"] = False
    with pytest.raises(UserError, match="Turn 1 is marked as not to be learned"):
        render_row(PLAIN_TEMPLATE, row, "all")


REASONING_ROW = {"messages": [create_turn("user", "Q"), create_turn("assistant", "A", reasoning="A")]}
TWO_CALLS_ROW = {"messages": [create_turn("user", "Q"), create_turn("assistant", "", tool_calls=[create_call({})] * 2)]}
CALL_WITHOUT_CONTENT = create_call_template(content="{{ m.content if not m.tool_calls }}")


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize(
    ("template", "row", "omitted"),
    [
        (
            PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            create_row("Q", "A", system="user"),
            "turn 1",
        ),
        (PLAIN_TEMPLATE + "{# tools #}", create_row("Q", "A") | {"tools": TOOLS}, "the tools"),
        (PLAIN_TEMPLATE + "{# tool_calls #}", create_call_row(create_call({})), "the tool_calls"),
        (create_call_template("{{ c.function.name }}"), create_call_row(create_call({})), "the tool_calls"),
        (
            create_call_template().replace("or [] %}{{ c", "or [] if m.tool_calls[1] is not defined %}{{ c"),
            TWO_CALLS_ROW,
            "the",
        ),
        (CALL_WITHOUT_CONTENT, create_call_row(create_call({}), "Wait."), "the content of turn 2"),
        (
            create_template("{{ m.content[-20:] }}"),
            create_row("Q", "A long answer, of which only the end is kept."),
            "the content",
        ),
        (PLAIN_TEMPLATE, REASONING_ROW, "the reasoning of turn 2"),
    ],
)
def test_an_omission_is_rejected_with_its_remedy(template, row, omitted, train_on):
    with pytest.raises(UserError, match=rf"would leave out {omitted}.*Set Text\.chat_template"):
        render_row(template, row, train_on)


def test_reasoning_that_would_not_be_learned_is_rejected():
    answer = create_turn("assistant", "A", reasoning="R")
    untagged = "{{ m.reasoning_content }}{% generation %}{{ m.content }}{% endgeneration %}"
    with pytest.raises(UserError, match="reasoning of turn 2 from its generation tags"):
        render_row(create_template(untagged), {"messages": [REASONING_ROW["messages"][0], answer]})
    closed = create_template("{{ '</think>' if m.role == 'assistant' }}{{ m.content }}", prompt="</think>")
    with pytest.raises(UserError, match="ends its prompt with </think>"):
        render_row(closed, REASONING_ROW)
