"""Which models are exactly the published Llama architecture."""

import flax.linen as nn
import pytest

from sketchax.models import Block, FeedForward, Transformer, block
from sketchax.models.llama_reference import find_architecture_mismatch


class BlockSubclass(Block):
    pass


class TransformerSubclass(Transformer):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True, "tied": True, "rotary_scaling": (8, 1, 4, 64)},
        {"biases": ["query", "key", "value"], "rotary_base": 100.0, "z_loss": 0.1, "dropout": 0.1},
        {"biases": True, "layers": 40, "weight_dtype": "bfloat16"},
    ],
)
def test_each_option_matches_the_published_architecture(options):
    assert find_architecture_mismatch(Transformer(**options)) is None


@pytest.mark.parametrize(
    "model",
    [
        nn.Dense(1),
        TransformerSubclass(),
        Transformer(gated=False),
        Transformer(causal=False),
        Transformer(encoder_layers=1),
        Transformer(lora_rank=1),
        Transformer(block=BlockSubclass()),
    ],
)
def test_other_architectures_are_mismatches(model):
    assert find_architecture_mismatch(model)


def test_edited_source_is_a_mismatch(monkeypatch):
    class ScaledFeedForward(FeedForward):
        def __call__(self, x):
            return 1.01 * super().__call__(x)

    monkeypatch.setattr(block, "FeedForward", ScaledFeedForward)
    model = Transformer(layers=3, norm_eps=2e-6)  # No other test has cached a result for these options.
    assert find_architecture_mismatch(model) == "its code has been changed"
