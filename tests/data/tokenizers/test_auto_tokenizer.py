"""`Published` against the ids that `transformers` gave for the same files."""

import json

import pytest
import tokenizers

from sketchax.data import Published, Text
from sketchax.data.tokenizers.auto_tokenizer import loads_unchanged, pin_tokenizer_files
from sketchax.data.tokenizers.tokenizer import load_tokenizer
from sketchax.errors import UserError
from tests.support.published_tokenizers import REFERENCE_PATH, generate_files, hash_ids, write_files

EXPECTED_HASHES = json.loads(REFERENCE_PATH.read_text())["hashes"]


def hash_tokenizer(tokenizer):
    library = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    return hash_ids(lambda text: library.encode(text).ids, tokenizer.eos)


def find_files_that_resolve_differently(directory):
    for seed in range(len(EXPECTED_HASHES)):
        files = generate_files(seed)
        resolved = Published(write_files(directory / str(seed), files)).build(None)
        if '"Prepend"' in files["tokenizer.json"] and '"Prepend"' not in resolved.files["tokenizer.json"]:
            return files, resolved
    raise AssertionError("No case replaces the Prepend normalizer.")


def test_ids_equal_those_of_transformers(tmp_path):
    for seed, expected in enumerate(EXPECTED_HASHES):
        tokenizer = Published(write_files(tmp_path / str(seed), generate_files(seed))).build(None)
        assert hash_tokenizer(tokenizer) == expected, seed


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_pinned_files_resolve_to_the_same_tokenizer(tmp_path, model_type):
    for seed in range(40):
        tokenizer = Published(write_files(tmp_path / f"in{seed}", generate_files(seed))).build(None)
        pinned = pin_tokenizer_files(tokenizer.files, model_type)
        assert loads_unchanged(pinned, model_type)
        pinned["config.json"] = json.dumps({"model_type": model_type})
        assert Published(write_files(tmp_path / f"out{seed}", pinned)).build(None).digest == tokenizer.digest, seed


def test_a_stored_run_keeps_its_unresolved_tokenizer(tmp_path):
    files, resolved = find_files_that_resolve_differently(tmp_path)
    stored = load_tokenizer(files, "the run")
    assert stored.digest != resolved.digest
    artifacts = stored.files | {"sketchax_data.json": '{"format": 2, "has_documents": true}'}
    data = Text(tokenizer=Published("never/requested"))
    data.use_artifacts(artifacts)
    write_files(tmp_path / "run/artifacts", artifacts)
    assert data.tokenizer.digest == Published(tmp_path / "run").build(None).digest == stored.digest
    exported = pin_tokenizer_files(stored.files, "llama")
    assert exported["tokenizer.json"] == files["tokenizer.json"]
    assert loads_unchanged(exported, "llama")


def test_pinning_removes_an_unmodelled_class_and_keeps_the_templates_variables():
    files = Text().tokenizer.files | {"chat_template.jinja": "{{ sep_token }}"}
    config = {"tokenizer_class": "BertTokenizer", "eos_token": "<eos>", "sep_token": "<absent>"}
    pinned = pin_tokenizer_files(files | {"tokenizer_config.json": json.dumps(config)}, "llama")
    config = json.loads(pinned["tokenizer_config.json"])
    assert (config["tokenizer_class"], config["eos_token"]) == ("PreTrainedTokenizerFast", "<eos>")
    assert config["sep_token"] is None
    assert pinned["chat_template.jinja"] == '{% set sep_token = "<absent>" %}\n{{ sep_token }}'


def test_the_tool_use_template_file_is_read(tmp_path):
    templates = {"chat_template.jinja": "A", "additional_chat_templates/tool_use.jinja": "B"}
    files = Published(write_files(tmp_path, Text().tokenizer.files | templates)).build(None).files
    expected = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    assert json.loads(files["tokenizer_config.json"])["chat_template"] == expected
    assert "chat_template.jinja" not in files


@pytest.mark.parametrize("decoder", [[], {"x": {"content": "a"}}, {"1": {}}, {"1": 2}])
def test_an_invalid_added_tokens_decoder_is_rejected(tmp_path, decoder):
    files = Text().tokenizer.files | {"tokenizer_config.json": json.dumps({"added_tokens_decoder": decoder})}
    with pytest.raises(UserError, match="Cannot use the tokenizer"):
        Published(write_files(tmp_path, files)).build(None)
