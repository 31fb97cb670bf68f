"""The ids and the loss masks of conversations, against those of `transformers`."""

import json

import numpy as np
import pytest

from sketchax.data import Published, Text
from sketchax.data.chat import tokenizer as chat_tokenizer
from sketchax.errors import UserError
from tests.support.conversations import create_chat_tokenizer, create_template
from tests.support.published_models import (
    REFERENCE_PATH,
    TEMPLATES,
    create_row,
    remove_generation_tags,
    select_conversations,
)

# The reference conversations whose earlier answers lose their system prompt or their reasoning in the whole text.
REWRITTEN = {(list(TEMPLATES)[1], 1), (list(TEMPLATES)[2], 2)}


@pytest.mark.parametrize("is_tagged", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_match_transformers(name, is_tagged):
    template = TEMPLATES[name]
    chat = create_chat_tokenizer(template if is_tagged else remove_generation_tags(template))
    references = json.loads(REFERENCE_PATH.read_text())["chats"][name]
    for index, (row, expected) in enumerate(zip(select_conversations(template), references, strict=True)):
        sequences = list(chat.encode([row]))
        if (name, index) in REWRITTEN:
            assert len(sequences) > 1
        else:
            ((ids, mask),) = sequences
            assert [ids.tolist(), "".join(map(str, mask.astype(int)))] == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_inferred_masks_equal_those_of_generation_tags(name):
    rng = np.random.default_rng(0)
    words = ["the", " ", "\n", "assistant", "<|open|>", "<|close|>", "</s>", "[A]", "é"]
    rows = []
    for system in [None, "Be kind."] * 20:
        contents = ["".join(rng.permutation(["x", *rng.choice(words, 4)])) for _ in range(rng.integers(2, 7))]
        rows.append(create_row(*contents, system=system))
    expected = list(create_chat_tokenizer(TEMPLATES[name]).encode(rows))
    actual = list(create_chat_tokenizer(remove_generation_tags(TEMPLATES[name])).encode(rows))
    np.testing.assert_equal(actual, expected)


def test_only_a_prefix_of_a_very_long_conversation_is_tokenized(monkeypatch):
    monkeypatch.setattr(chat_tokenizer, "_MIN_PREFIX_CHARACTERS", 2**8)
    chat = create_chat_tokenizer(create_template())

    def encode_answer(repeat_count):
        renderings = chat.template.render_answers(create_row("Q", "the cat " * repeat_count), "assistant")
        return next(chat.encode_renderings([renderings], 50))

    long_answer = encode_answer(2**12)
    short_answer = encode_answer(28)
    assert long_answer.sequences[0][0].tolist() == short_answer.sequences[0][0].tolist()
    assert long_answer.is_truncated
    assert long_answer.token_count is None
    assert short_answer.token_count > 50


@pytest.mark.download
def test_smollm2_template_masks_the_answer():
    data = Text(tokenizer=Published("HuggingFaceTB/SmolLM2-135M-Instruct"))
    try:
        chat = data.chat.create_tokenizer(data.tokenizer)
    except UserError as error:
        pytest.skip(f"the tokenizer cannot be downloaded: {error}")
    formatted = chat.format_sequence(*next(chat.encode([create_row("Hi", "Hello", system="Be brief.")])))
    turns_before = "<|im_start|>system\\nBe brief.<|im_end|>\\n<|im_start|>user\\nHi<|im_end|>\\n"
    assert formatted == turns_before + "<|im_start|>assistant\\n«Hello<|im_end|>»\\n"
    assert chat.stop_ids == {2}
