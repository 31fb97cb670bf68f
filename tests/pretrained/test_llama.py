"""Configs that the Transformer cannot compute, and Transformers that no config describes."""

import json

import pytest

from sketchax.errors import UserError
from sketchax.models import MLP, Block, Transformer
from sketchax.pretrained import Pretrained, export_llama, find_llama_mismatch
from tests.support.published_models import LLAMA_CONFIG


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen3_moe"}, "model_type 'qwen3_moe' is not implemented"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window=4096"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type="yarn"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be a number"),
        ({"model_type": "mistral"}, "sliding_window=4096"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"hidden_size": "16"}, "hidden_size must be an integer"),
    ],
)
def test_an_unsupported_option_is_rejected_by_name(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG | change))
    with pytest.raises(UserError, match=f"config.json: .*{message}"):
        Pretrained(str(tmp_path)).read_architecture()


def test_find_llama_mismatch_names_the_difference(tmp_path):
    class Parallel(Block):
        pass

    assert find_llama_mismatch(Transformer(dropout=0.1)) is None
    assert find_llama_mismatch(Transformer(causal=False, gated=False)) == "it is not causal and its MLP is not gated"
    assert "not the Transformer" in find_llama_mismatch(MLP())
    assert find_llama_mismatch(Transformer(biases=["up"])) == "no Llama or Qwen has biases = ('up',)"
    assert find_llama_mismatch(Transformer(block=Parallel())) == "its block is a Parallel"
    with pytest.raises(UserError, match="it has an encoder"):
        export_llama(Transformer(encoder_layers=1), {}, tmp_path, {}, bos=1, eos=2, max_positions=8)
