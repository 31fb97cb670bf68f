"""An exported language model has its run's ids and stop conditions."""

import jax
import numpy as np
import pytest
import tokenizers

from sketchax.data import Published, Subwords, Text
from sketchax.errors import UserError
from sketchax.pretrained import Pretrained
from tests.support.exports import (
    GGUF,
    QWEN2_BIASES,
    export_language_model,
    load_model,
    read_json,
    write_conversations,
    write_documents,
)
from tests.support.published_models import TOKENS, create_tiny_tokenizer_files, write_chat_model
from tests.support.published_tokenizers import write_files

TEXT_MARKER_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}[end]\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def test_a_qwen2_with_another_tokenizer_is_exported_as_an_equal_llama(tmp_path):
    documents = write_documents(tmp_path)
    data = Text(documents, tokenizer=Subwords(270))
    model, weights, _ = export_language_model(tmp_path / "out", data, biases=QWEN2_BIASES)
    assert read_json(tmp_path / "out/config.json")["model_type"] == "llama"
    loaded_tokenizer = Published(tmp_path / "out").build(None)
    text = "The cat 12 sat.\ne\u0301"
    assert loaded_tokenizer.encode(text).tolist() == data.tokenizer.encode(text).tolist()
    loaded, loaded_weights = load_model(tmp_path / "out")
    logits = jax.jit(loaded.apply)({"params": loaded_weights}, TOKENS)
    np.testing.assert_allclose(logits, jax.jit(model.apply)({"params": weights}, TOKENS), atol=1e-5)

    description = export_language_model(tmp_path / "plain", data, biases=QWEN2_BIASES, heads=3, head_size=4)[2]
    assert "would replace a Qwen2 model's tokenizer" in description
    with pytest.raises(UserError, match="need a Llama or Qwen model"):
        export_language_model(tmp_path / "rejected", data, GGUF, gated=False)


def test_a_published_qwen2_keeps_its_family_and_gets_the_runs_bos_and_eos(tmp_path):
    documents = write_documents(tmp_path)
    source = write_chat_model(tmp_path / "model", "qwen2")
    (source / "generation_config.json").write_text('{"eos_token_id": 7}')
    data = Text(documents, tokenizer=Published(source))
    export_language_model(tmp_path / "out", data, pretrained=Pretrained(str(source)))
    assert read_json(tmp_path / "out/config.json")["model_type"] == "qwen2"
    assert read_json(tmp_path / "out/generation_config.json")["eos_token_id"] == [7, data.tokenizer.eos]
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert exported.encode("the cat").ids == [data.tokenizer.bos, *data.tokenizer.encode("the cat")]


def test_an_end_marker_of_several_tokens_becomes_a_stop_string(tmp_path):
    conversations = write_conversations(tmp_path)
    export_language_model(tmp_path / "token", Text(conversations))
    assert "stop_strings" not in read_json(tmp_path / "token/generation_config.json")
    write_files(tmp_path, {"chat.jinja": TEXT_MARKER_TEMPLATE})
    data = Text(conversations, chat_template=tmp_path / "chat.jinja")
    export_language_model(tmp_path / "text", data)
    assert read_json(tmp_path / "text/generation_config.json")["stop_strings"] == ["[end]"]
    with pytest.raises(UserError, match=r"cannot store the stop string '\[end\]'"):
        export_language_model(tmp_path / "gguf", data, GGUF)


def test_an_eos_token_that_no_config_names_is_named_for_the_template(tmp_path):
    conversations = write_conversations(tmp_path)
    source = write_files(tmp_path / "tokenizer", {"tokenizer.json": create_tiny_tokenizer_files()["tokenizer.json"]})
    export_language_model(tmp_path / "out", Text(conversations, tokenizer=Published(source)))
    assert read_json(tmp_path / "out/tokenizer_config.json")["eos_token"] == "</s>"
