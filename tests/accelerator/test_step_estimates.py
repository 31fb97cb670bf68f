"""The estimated time and the peak memory of pretraining steps, as JAX's CUDA build compiles them for an H100."""

import flax.linen as nn
import pytest

from sketchax.config import register
from sketchax.config.flags import ConfigArgs
from sketchax.models import Attention, Block, FeedForward
from sketchax.planning.summary import list_remarks
from sketchax.training import planning
from tests.support.cuda import require_cuda_build  # noqa: F401 - skips without that build

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
ADAM = ("configs/sm3_transformer.gin", "configs/optimizers/adam.gin")
GPT_124M = {
    "vocab_size": 50304,
    "width": 768,
    "layers": 12,
    "heads": 6,
    "mlp_width": 3072,
    "gated": False,
    "qk_norm": True,
}


@register
class HalvedResidualBlock(Block):
    @nn.compact
    def __call__(self, x, context):
        x += Attention(self.config, name="attention")(x, context) / 2
        return x + FeedForward(self.config, name="mlp")(x) / 2


def plan_step(corpus, files, batch_size, sizes, *bindings):
    settings = {"DATA": str(corpus), "BATCH_SIZE": batch_size, "Text.sequence_length": 1024}
    settings |= {f"Transformer.{name}": value for name, value in sizes.items()}
    bindings = (*(f"{name} = {value!r}" for name, value in settings.items()), *bindings)
    return planning.compute_plan(ConfigArgs(files, bindings), "h100", kernel_count=3)


def test_124m_takes_an_estimated_66_ms_in_11_gb_and_the_fast_recipe_4_ms_more(corpus):
    adam = plan_step(corpus, ADAM, 32, GPT_124M)
    assert adam["estimated_step_seconds"] <= 0.066
    assert adam["peak_bytes"] <= 11e9
    # 6 FLOPs for each token and each weight of a matmul, and 3.5 times attention's causal forward pass.
    weight_count = 12 * 12 * 768**2 + 50304 * 768
    assert adam["step_flops"] == pytest.approx(32768 * (6 * weight_count + 12 * 3.5 * 2 * 1024 * 768), rel=1e-3)
    assert adam["step_bytes"] <= 120e9
    assert len(adam["kernels"]) == 3
    assert any("not a measurement" in remark for remark in list_remarks(adam))
    fast = plan_step(corpus, ("configs/fast_transformer.gin",), 32, GPT_124M)
    assert fast["estimated_step_seconds"] <= adam["estimated_step_seconds"] + 0.004


def test_a_custom_block_in_a_deep_gated_model_is_as_fast(corpus):
    sizes = {"vocab_size": 32768, "width": 1024, "layers": 24, "heads": 16, "kv_heads": 4, "mlp_width": 2816}
    plan = plan_step(corpus, ADAM, 8, sizes, "Transformer.block = @HalvedResidualBlock()")
    assert plan["estimated_step_seconds"] <= 0.0662 / 1.45  # 66.2 ms is a plain scan that saves everything.
