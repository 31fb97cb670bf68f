"""An untrusted template cannot leave the sandbox, or exceed its limits."""

import pytest

from sketchax.data.chat import sandbox
from sketchax.errors import UserError
from tests.support.conversations import create_chat_tokenizer, create_template
from tests.support.published_models import create_row


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.append(1) }}",
        "{{ namespace(_a=1) }}",
        "{% include 'a' %}",
        "{%",
    ],
)
def test_a_template_stays_in_the_sandbox(template):
    with pytest.raises(UserError, match="The chat template"):
        create_chat_tokenizer(template)


@pytest.mark.parametrize(
    ("opening", "limit"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "CPU time"),
        ("{{ 9 ** (9 ** (8 + messages | length)) }}", "CPU time"),
        ("{{ 'x ' * 500000 }}", "characters of output"),
        ("{{ messages[0].content.center(10 ** 9) | length }}", "memory"),
    ],
)
def test_a_template_is_rejected_at_a_limit(opening, limit, monkeypatch):
    monkeypatch.setattr(sandbox, "_MIN_CPU_SECONDS", 0.1)
    valid_tokenizer = create_chat_tokenizer(create_template())
    expected = valid_tokenizer.encode_messages(create_row("Q")["messages"])
    with pytest.raises(UserError, match=f"exceeds the limit of .*{limit}"):
        create_chat_tokenizer(create_template(opening=opening))
    assert valid_tokenizer.encode_messages(create_row("Q")["messages"]) == expected
