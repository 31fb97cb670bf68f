"""The Transformer against a direct implementation of it, differentiated by JAX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax.errors import UserError
from sketchax.models import Block, Context, Transformer, linen
from sketchax.models.layers import create_normal_initializer
from sketchax.utils.trees import named_leaves
from tests.support.weights import create_random_weights

TOKENS = np.random.default_rng(0).integers(0, 37, (3, 11))
KEY = jax.random.key(0)


def compute_reference_logits(model, weights, tokens):
    head_size = model.width // model.heads
    frequencies = 10000 ** (-np.arange(0, head_size, 2) / head_size)
    rotations = np.exp(1j * np.arange(tokens.shape[1])[:, None, None] * frequencies)

    def apply_norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    def apply_rotary(x):
        rotated = (x[..., : head_size // 2] + 1j * x[..., head_size // 2 :]) * rotations
        return jnp.concatenate([rotated.real, rotated.imag], -1)

    x = weights["embedding"][tokens]
    for layer in range(model.layers):
        attention = {name: stack[layer] for name, stack in weights["blocks"]["attention"].items()}
        mlp = {name: stack[layer] for name, stack in weights["blocks"]["mlp"].items()}
        y = apply_norm(x, attention["norm"])
        q, k, v = ((y @ attention[name]).reshape(*tokens.shape, -1, head_size) for name in ("query", "key", "value"))
        attended = jax.nn.dot_product_attention(apply_rotary(q), apply_rotary(k), v, is_causal=True)
        x += attended.reshape(x.shape) @ attention["out"]
        y = apply_norm(x, mlp["norm"])
        up = y @ mlp["up"]
        hidden = jax.nn.silu(y @ mlp["gate"]) * up if model.gated else jax.nn.gelu(up)
        x += hidden @ mlp["down"]
    table = weights["embedding" if model.tied else "output"]
    return apply_norm(x, weights["final_norm"]) @ table.T


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"kv_heads": 2, "gated": False, "tied": True, "remat": "full", "loss_chunk": 8}, 1e-4),
        ({"kv_heads": 1, "remat": "products", "vocab_size": 48, "loss_chunk": 16}, 1e-4),
        ({"compute_dtype": "bfloat16", "loss_chunk": 16}, 3e-2),
    ],
)
def test_logits_loss_and_gradient_match_the_reference(options, tolerance):
    sizes = {"vocab_size": 37, "width": 32, "layers": 2, "heads": 4, "mlp_width": 24, "compute_dtype": "float32"}
    model = Transformer(**sizes | options)
    weights = create_random_weights(model)
    targets = np.roll(TOKENS, 1)

    def compute_actual(weights):
        def compute_losses(bound):
            return bound.losses(bound.features(weights["embedding"][TOKENS], Context()), targets)

        losses = model.apply({"params": weights}, method=compute_losses)
        return losses.loss.mean(), (model.apply({"params": weights}, TOKENS), losses.correct)

    def compute_expected(weights):
        logits = compute_reference_logits(model, weights, TOKENS)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
        return loss, (logits, logits.argmax(-1) == targets)

    def compute_leaves(function):
        results = jax.jit(jax.value_and_grad(function, has_aux=True))(weights)
        return [np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(results)]

    for actual, expected in zip(compute_leaves(compute_actual), compute_leaves(compute_expected), strict=True):
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def test_model_is_causal_and_dropout_needs_a_key():
    model = Transformer(37, 16, 2, 2, dropout=0.5)
    variables = {"params": create_random_weights(model)}
    apply_model = jax.jit(model.apply)
    logits = np.asarray(apply_model(variables, TOKENS))
    changed_logits = np.asarray(apply_model(variables, np.where(np.arange(11) >= 6, 0, TOKENS)))
    np.testing.assert_array_equal(logits[:, :6], changed_logits[:, :6])
    assert not np.allclose(logits[:, 6:], changed_logits[:, 6:])
    assert not np.allclose(logits, apply_model(variables, TOKENS, rngs={"dropout": jax.random.key(1)}))


def test_weights_have_their_stored_names_shapes_and_axes():
    model = Transformer(37, 8, 2, 4, 2, 6, encoder_layers=3, mlp_width=10)
    attention = {"norm": (8,), "query": (8, 24), "key": (8, 12), "value": (8, 12), "out": (24, 8)}
    mlp = {"norm": (8,), "gate": (8, 10), "up": (8, 10), "down": (10, 8)}
    expected = {"embedding": (37, 8), "output": (37, 8), "final_norm": (8,), "encoder_norm": (8,)}
    for prefix, layer_count, shapes in [
        ("blocks/attention", 2, attention),
        ("blocks/cross", 2, attention),
        ("blocks/mlp", 2, mlp),
        ("encoder/attention", 3, attention),
        ("encoder/mlp", 3, mlp),
    ]:
        expected |= {f"{prefix}/{name}": (layer_count, *shape) for name, shape in shapes.items()}
    variables = jax.eval_shape(model.init, KEY, TOKENS, TOKENS)
    assert variables.keys() == {"params"}
    assert {name: weight.shape for name, weight in named_leaves(variables["params"]).items()} == expected
    axes = linen.get_logical_axes(jax.eval_shape(lambda: linen.init(model, KEY, TOKENS, TOKENS)))
    assert axes.keys() == expected.keys()
    assert axes["output"] == ("vocab", "width")
    assert axes["encoder/mlp/down"] == (None, "hidden", "width")
    assert axes["blocks/cross/key"] == (None, "width", "heads")


@pytest.mark.slow
def test_initial_weights_are_independent_and_scaled_by_fan_in_and_depth():
    model = Transformer(64, 64, 2, mlp_width=256)
    weights = named_leaves(jax.device_get(jax.jit(model.init)(KEY, TOKENS)["params"]))
    stddevs = {"embedding": 1, "output": 1 / 16, "blocks/attention/out": 1 / 16, "blocks/mlp/down": 1 / 32}
    for name, weight in weights.items():
        expected = 0 if "norm" in name else pytest.approx(stddevs.get(name, 1 / 8), rel=0.05)
        assert np.std(weight) == expected
    matrices = [matrix.ravel() for name in ("query", "key") for matrix in weights[f"blocks/attention/{name}"]]
    np.testing.assert_allclose(np.corrcoef(matrices), np.eye(4), atol=0.06)


@pytest.mark.slow
def test_large_weight_drawn_in_two_chunks_repeats_no_row():
    weight = np.asarray(jax.jit(lambda key: create_normal_initializer(2)(key, (3, 1367, 1024)))(KEY))
    assert weight.std() == pytest.approx(2, rel=0.01)
    assert len(np.unique(weight[..., :2].reshape(-1, 2), axis=0)) == 3 * 1367


def test_dropout_has_its_rate_and_an_independent_mask_for_each_call_and_layer():
    class MaskRecorder(Block):
        @nn.compact
        def __call__(self, x, context):
            masks = [self.dropout(jnp.ones_like(x)) for _ in range(2)]
            self.sow("intermediates", "masks", jnp.stack(masks))
            return self.norm("norm", x)

    model = Transformer(37, 128, 2, dropout=0.25, block=MaskRecorder)

    @jax.jit
    def record_masks(weights):
        return model.apply({"params": weights}, TOKENS, rngs={"dropout": KEY}, mutable="intermediates")[1]

    masks = np.reshape(jax.tree.leaves(record_masks(create_random_weights(model))), (4, -1))
    np.testing.assert_allclose((masks == 0).mean(1), 0.25, atol=0.02)
    np.testing.assert_allclose(masks.mean(1), 1, atol=0.08)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.06)


@pytest.mark.slow
def test_lora_equals_its_merged_matrices_and_only_adapters_get_a_gradient():
    base_model = Transformer(37, 16, 1, 2, compute_dtype="float32")
    model = base_model.clone(lora_rank=2, lora_alpha=3)
    weights = create_random_weights(model)
    merged = jax.tree.map(np.array, weights)
    for layer in merged["blocks"].values():
        adapted_names = [name.removesuffix("_lora_a") for name in layer if name.endswith("_lora_a")]
        for name in adapted_names:
            layer[name] += 1.5 * layer.pop(f"{name}_lora_a") @ layer.pop(f"{name}_lora_b")
    loss, grads = jax.jit(jax.value_and_grad(lambda weights: model.apply({"params": weights}, TOKENS).var()))(weights)
    merged_logits = np.asarray(jax.jit(base_model.apply)({"params": merged}, TOKENS))
    np.testing.assert_allclose(loss, merged_logits.var(), rtol=1e-4)
    for name, gradient in named_leaves(jax.device_get(grads)).items():
        assert np.any(gradient) == ("lora" in name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block", nn.Dense(1)),
        ("biases", "query"),
        ("biases", ["qeury"]),
        ("z_loss", -1),
        ("width", 10**7),
        ("head_size", 3),
    ],
)
def test_invalid_option_is_named_in_the_error(name, value):
    with pytest.raises(UserError, match=name):
        Transformer(**{name: value})
