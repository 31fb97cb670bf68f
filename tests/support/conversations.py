"""Helpers for the tests of conversation data, and small templates with the behaviours of published ones."""

import json

from sketchax.data.chat.conversations import find_conversation_fields, parse_conversation
from sketchax.data.chat.tokenizer import ChatTokenizer
from sketchax.data.tokenizers.tokenizer import load_tokenizer
from tests.support.published_models import create_tiny_tokenizer_files

SCHEMA = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def create_template(body="{{ m.content }}", opening="", prompt=""):
    """Returns a template that renders each turn `m` as its role and `body`, after `opening`."""
    return (
        opening + "{% for m in messages %}<|open|>{{ m.role }}:" + body + "<|close|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant:" + prompt + "{% endif %}"
    )


def create_call_template(call="{{ c.function.name }}{{ c.function.arguments | tojson }}", content="{{ m.content }}"):
    """Returns a template that renders the tools' names, and each tool call `c` as `call`."""
    tools = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    return create_template(content + "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}", tools)


def create_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_call(arguments, **fields):
    return {**fields, "type": "function", "function": {"name": "add", "arguments": arguments}}


def create_chat_tokenizer(template):
    return ChatTokenizer(load_tokenizer(create_tiny_tokenizer_files(), "tiny"), template)


def render_row(template, row, train_on="assistant"):
    """Returns each training sequence of `row`, with its targets in «», and turns' markers shortened to ( and )."""
    chat = create_chat_tokenizer(template)
    renderings = chat.template.render_answers(parse_conversation(row, find_conversation_fields(row)), train_on)
    sequences = next(chat.encode_renderings([renderings])).sequences
    return [
        chat.format_sequence(*sequence).replace("<|open|>", "(").replace("<|close|>", ")") for sequence in sequences
    ]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
