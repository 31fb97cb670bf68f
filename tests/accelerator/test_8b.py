"""The fine-tuning config on a Llama of 8B, as JAX's CUDA build compiles it for an H100."""

import json

import pytest

from sketchax.config.flags import ConfigArgs
from sketchax.training import planning
from tests.support.cuda import require_cuda_build  # noqa: F401 - skips without that build

SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


def plan_llama(tmp_path, corpus, settings):
    config = {"model_type": "llama", **SIZES, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    documents = tmp_path / "documents.jsonl"  # They are packed, as conversations are.
    documents.write_text("".join(json.dumps({"text": line}) + "\n" for line in corpus.read_text().splitlines()))
    settings = {"MODEL": str(tmp_path), "DATA": str(documents), "Text.sequence_length": 2048} | settings
    bindings = tuple(f"{name} = {value!r}" for name, value in settings.items())
    target = "rtx4090" if settings.get("SM3.momentum") else "h100"
    plan = planning.compute_plan(ConfigArgs(("configs/sm3_finetune_smollm2.gin",), bindings), target)
    assert plan["parameters"] == 8_030_261_248
    return plan


def test_auto_recomputes_each_block_to_fit_a_24_gb_card(tmp_path, corpus):
    plan = plan_llama(tmp_path, corpus, {"SM3.momentum": 0.8})
    assert plan["peak_bytes"] <= 21e9
    assert plan["fits"]
    assert any("chose 'full'" in note for note in plan["notes"])


def test_full_recomputation_takes_an_estimated_430_ms_in_18_5_gb(tmp_path, corpus):
    plan = plan_llama(tmp_path, corpus, {"Transformer.remat": "full"})
    assert plan["estimated_step_seconds"] <= 0.430
    assert plan["peak_bytes"] <= 18.5e9


def test_auto_trains_an_estimated_12_000_tokens_per_second_on_an_h100(tmp_path, corpus):
    plan = plan_llama(tmp_path, corpus, {"BATCH_SIZE": 8})
    assert 8 * 2048 / plan["estimated_step_seconds"] >= 12_000
    assert plan["peak_bytes"] <= 80e9
    assert "Updating each block inside the backward pass." in plan["notes"]
