"""No held-out answer is a training target: the split by dialogue, and the check for overlap."""

import json

import numpy as np
import pytest
from scipy import sparse

from sketchax.data import Text
from sketchax.data.chat.dialogues import _label_components, select_held_out
from sketchax.errors import UserError
from tests.support.conversations import create_turn, write_rows
from tests.support.published_models import create_row


def create_dialogue(number, exchange_count=4):
    return create_row(*(f"{kind} {number}.{index}" for index in range(exchange_count) for kind in "QA"))["messages"]


def expand_prefixes(dialogue):
    return [dialogue[:stop] for stop in range(2, len(dialogue) + 1, 2)]


def expand_windows(dialogue):
    return [dialogue[max(0, stop - 4) : stop] for stop in range(2, len(dialogue) + 1, 2)]


def expand_branches(dialogue):
    return [[*dialogue[:stop], create_turn("assistant", f"Or: {dialogue[stop]['content']}")] for stop in (1, 3, 7)]


def expand_personas(dialogue):
    return [[create_turn("system", persona), *dialogue] for persona in ("Be kind.", "Be brief.", "Be exact.")]


def split_rows(rows, fraction=0.2):
    return select_held_out((json.dumps({"messages": row}) for row in rows), fraction)


@pytest.mark.parametrize("expand", [expand_prefixes, expand_windows, expand_branches, expand_personas])
@pytest.mark.parametrize("has_generic_turns", [False, True])
def test_the_rows_of_a_dialogue_stay_on_one_side(expand, has_generic_turns):
    greeting = create_row("Hi.", "Hello.", "Ready?", "Yes.")["messages"] * has_generic_turns
    thanks = create_row("Thanks.", "Any time.")["messages"] * has_generic_turns
    numbers = []
    rows = []
    for number in range(50):
        for row in expand(create_dialogue(number) + thanks):
            numbers.append(number)
            rows.append(greeting + row)
    is_held_out = split_rows(rows)
    held_out_numbers = set(np.array(numbers)[is_held_out])
    assert len(held_out_numbers) == 10
    assert not held_out_numbers & set(np.array(numbers)[~is_held_out])
    order = np.random.default_rng(0).permutation(len(rows))
    assert split_rows([rows[index] for index in order]).tolist() == is_held_out[order].tolist()


def test_a_row_that_opens_every_dialogue_is_not_held_out():
    greeting = create_row("Hi.", "Hello.")["messages"]
    rows = [row for number in range(20) for row in expand_prefixes(greeting + create_dialogue(number, 2))]
    is_held_out = split_rows(rows, 0.99)
    assert is_held_out.sum() == 38
    assert not is_held_out[::3].any()


def test_rows_that_differ_only_in_their_system_prompt_are_split(tmp_path):
    rows = [create_row("Is it even?", str(number % 2 == 0), system=f"The number is {number}.") for number in range(40)]
    description = Text(write_rows(tmp_path / "rows.jsonl", rows), held_out=0.25).description
    assert "and 10 held out" in description
    assert "overlap" not in description


def test_no_scored_answer_is_trained(tmp_path):
    rows = [{"messages": row} for number in range(40) for row in expand_prefixes(create_dialogue(number))]
    data = Text(write_rows(tmp_path / "rows.jsonl", rows), 256, held_out=0.25)

    def list_answers(batch):
        return set(data.tokenizer.decode(batch["targets"][batch["weights"] > 0]).split("A ")[1:])

    trained = list_answers(next(data.train_batches(data.train_size, 0)))
    scored = list_answers(next(data.eval_batches(data.eval_size)))
    assert (len(trained), len(scored)) == (120, 40)
    assert not trained & scored


TRANSFORMS = {
    "metadata": lambda dialogue: [turn | {"id": "copy"} for turn in dialogue],
    "system prompt": lambda dialogue: [create_turn("system", "Be exact."), *dialogue],
    "case and spacing": lambda dialogue: [turn | {"content": f" {turn['content'].lower()}"} for turn in dialogue],
    "first exchange": lambda dialogue: dialogue[:2],
    "last exchange": lambda dialogue: dialogue[-2:],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_copies_are_rejected_in_a_split_and_in_a_mixture(tmp_path, transform):
    dialogues = [create_dialogue(number) for number in range(20)]
    original = write_rows(tmp_path / "a.jsonl", [{"messages": dialogue} for dialogue in dialogues])
    copy = write_rows(tmp_path / "b.jsonl", [{"messages": TRANSFORMS[transform](dialogue)} for dialogue in dialogues])
    with pytest.raises(UserError, match="100% of the eval split is in the training data"):
        _ = Text(original, eval_source=copy).train_size
    write_rows(tmp_path / "own/train.jsonl", [{"messages": create_dialogue(99)}])
    copy.rename(tmp_path / "own/val.jsonl")
    with pytest.raises(UserError, match=r"mixed with .*a\.jsonl: 9\d% of the eval split"):
        _ = Text({tmp_path / "own": 1, original: 1}).train_size


def test_only_targets_count_as_overlap(tmp_path):
    dialogues = [create_dialogue(number) for number in range(20)]
    train = write_rows(tmp_path / "a.jsonl", [{"messages": dialogue} for dialogue in dialogues])
    scored = write_rows(tmp_path / "b.jsonl", [{"messages": dialogue[:2]} for dialogue in dialogues])
    assert "overlap" not in Text(train, 256, eval_source=scored, train_on="last").description
    continued = [{"messages": dialogue[:2] + create_dialogue(-n, 3)} for n, dialogue in enumerate(dialogues, 1)]
    assert "overlap: 25% of eval" in Text(train, 256, eval_source=write_rows(scored, continued)).description


def test_a_mixture_compares_conversations_with_documents(tmp_path):
    answers = [
        f'Line {number} is long, and it has a "quoted" word,\nand line {number} goes on for 32 bytes.'
        for number in range(40)
    ]
    chat = write_rows(tmp_path / "chat.jsonl", [create_row(f"Q{n}", answer) for n, answer in enumerate(answers)])
    documents = write_rows(tmp_path / "documents.jsonl", [{"text": answer} for answer in answers])
    with pytest.raises(UserError, match=r"chat\.jsonl, mixed with .* in the training data too"):
        _ = Text({chat: 1, documents: 1}, held_out=0.25).train_size


def test_a_mixture_finds_copies_of_short_documents(tmp_path):
    rows = [{"text": f"Note {number}."} for number in range(40)]
    whole = write_rows(tmp_path / "whole.jsonl", rows)
    write_rows(tmp_path / "own/train.jsonl", [{"text": "Other."}])
    write_rows(tmp_path / "own/val.jsonl", rows)
    with pytest.raises(UserError, match="95% of the eval split"):
        _ = Text({tmp_path / "own": 1, whole: 1}).train_size


@pytest.mark.parametrize("seed", range(20))
def test_connected_components_match_scipy(seed):
    sources, targets = np.random.default_rng(seed).integers(200, size=(2, 10 * (seed + 1)))
    size = max(sources.max(), targets.max()) + 1
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (size, size))
    expected = sparse.csgraph.connected_components(graph, directed=False)[1]
    np.testing.assert_array_equal(_label_components(sources, targets), expected)
