"""Decoding under a generation config."""

import numpy as np

from sketchax.data import Published, Text
from sketchax.models import Transformer
from sketchax.models.decoding import Sampler
from sketchax.pretrained import Pretrained
from sketchax.tasks import (
    LanguageModel,
    SampleRequest,
    generation,
)
from sketchax.tasks.generation import Generation, find_unsupported_settings
from tests.support.exports import write_documents
from tests.support.published_models import GENERATION_CONFIG, write_chat_model


def test_flags_override_the_generation_config():
    def create_sampler(config, **flags):
        return Generation.from_config(config, SampleRequest(**flags), 9, [0]).sampler

    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    assert create_sampler(config) == Sampler(0.6, 50, 0.9)
    assert create_sampler(config, temperature=0, top_k=3) == Sampler(0, 3, 0.9)
    assert create_sampler(config | {"do_sample": False}) == Sampler(0)
    assert create_sampler({}, top_p=0.5) == Sampler(1, None, 0.5)
    assert create_sampler({}, count=2) == Sampler(1)
    actual = Generation.from_config(GENERATION_CONFIG, SampleRequest(length=3), 9, [0])
    assert actual == Generation(Sampler(0), length=3, stop_ids={0, 262, 264}, repetition_penalty=1.5)


def test_an_unsupported_setting_is_reported_unless_it_has_no_effect():
    assert find_unsupported_settings({"num_beams": 1, "min_p": 0.1}) == ["min_p"]


def test_sampling_applies_the_stop_strings_of_the_generation_config(tmp_path, monkeypatch):
    source = write_chat_model(tmp_path / "model")
    (source / "generation_config.json").write_text('{"stop_strings": "é!", "do_sample": false}')
    data = Text(write_documents(tmp_path), tokenizer=Published(source))

    def generate_fixed_text(model, weights, tokens, is_generated, choose_tokens, **_):
        for position, token in enumerate(data.tokenizer.encode("a!é!b"), is_generated[0].argmax()):
            choose_tokens(np.eye(model.vocab_size)[[token]], position)

    monkeypatch.setattr(generation, "generate", generate_fixed_text)
    task = LanguageModel(Transformer(), data, pretrained=Pretrained(str(source)))
    assert task.sample({}, SampleRequest(prompts=("x",))) == "xa!é!"
