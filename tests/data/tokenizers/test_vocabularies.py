"""Training subwords, and finding a published or stored tokenizer."""

import shutil

import huggingface_hub.constants
import pytest

from sketchax.data import MaskedText, Pairs, Published, Subwords, Text
from sketchax.data.tokenizers import vocabularies
from sketchax.errors import UserError
from tests.support.conversations import write_rows
from tests.support.published_tokenizers import write_files


def test_subwords_are_deterministic_and_trained_only_on_the_training_split(text_path, tmp_path, monkeypatch):
    eval_path = tmp_path / "held.txt"
    eval_path.write_text("zebra " * 9999)
    tokenizer = Text(text_path, tokenizer=Subwords(290), eval_source=eval_path).tokenizer
    assert len(tokenizer.encode(" cat")) == 1
    assert len(tokenizer.encode(" zebra")) == 6
    monkeypatch.setenv("SKETCHAX_CACHE", str(tmp_path / "other"))
    assert Text(text_path, tokenizer=Subwords(290), eval_source=eval_path).tokenizer.files == tokenizer.files


def test_a_bounded_sample_spans_the_training_text(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabularies, "_MAX_SAMPLE_BYTES", 2**12)
    path = tmp_path / "a.txt"
    path.write_text("early " * 9000 + "later " * 9000)
    assert len(Text(path, tokenizer=Subwords(300)).tokenizer.encode(" early later")) == 2


@pytest.mark.parametrize("subpath", ["", "artifacts", "artifacts/tokenizer.json"])
def test_published_loads_the_tokenizer_of_a_run(text_data, text_path, tmp_path, subpath):
    write_files(tmp_path / "artifacts", text_data.artifacts())
    assert Text(text_path, 16, tokenizer=Published(tmp_path / subpath)).fingerprint == text_data.fingerprint


def test_artifacts_restore_the_tokenizer_without_the_data(text_path, tmp_path):
    source = write_rows(tmp_path / "data/a.jsonl", [{"text": f"n{index}"} for index in range(99)])
    original = Text(source, tokenizer=Subwords(270))
    artifacts = original.artifacts()
    resumed = Text(source, tokenizer=Published("never/requested"))
    resumed.use_artifacts(artifacts)
    assert resumed.fingerprint == original.fingerprint
    assert Text(source, tokenizer=Subwords(271)).fingerprint != original.fingerprint

    plain_data = Text(text_path, tokenizer=Subwords(270))
    plain_data.use_artifacts(artifacts)
    assert plain_data.train_size
    assert not plain_data.has_documents

    shutil.rmtree(source.parent)
    for dataset_type in (Text, MaskedText, Pairs):
        data = dataset_type(source, tokenizer=Subwords(270))
        data.use_artifacts(artifacts)
        data.reserve_test()
        assert (data.vocab_size, data.has_documents) == (270, True)
        assert data.tokenizer.encode("n12").tolist() == original.tokenizer.encode("n12").tolist()


def test_an_invalid_vocabulary_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="@Subwords"):
        Text(tokenizer="bytes")
    with pytest.raises(UserError, match="at least 259"):
        Subwords(100)
    with pytest.raises(UserError, match="a path or a hub name"):
        Published(None)
    with pytest.raises(UserError, match="neither"):
        _ = Text(tokenizer=Published(tmp_path / "x")).tokenizer
    with pytest.raises(UserError, match=r"Cannot fetch tokenizer\.json"):
        _ = Text(tokenizer=Published("no/such-model")).tokenizer


@pytest.mark.download
def test_smollm2_tokenizer_gives_its_published_ids():
    try:
        tokenizer = Text(tokenizer=Published("HuggingFaceTB/SmolLM2-135M-Instruct")).tokenizer
    except UserError as error:
        pytest.skip(f"the tokenizer cannot be downloaded: {error}")
    assert (tokenizer.vocab_size, tokenizer.bos, tokenizer.eos, tokenizer.mask) == (49152, 1, 2, None)
    assert tokenizer.encode("<|im_start|>Hello world").tolist() == [1, 19556, 905]
    assert "chat_template" in tokenizer.files["tokenizer_config.json"]
