"""The update inside the backward pass equals the ordinary step, for any model, in less memory."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

from sketchax import optimizers as so
from sketchax.errors import UserError
from sketchax.optimizers import scan_blocks
from sketchax.utils.platform import override_platform
from tests.support.optimizers import assert_finite, assert_trees_close

TOKENS = np.random.default_rng(0).integers(0, 11, (4, 5))
TOWER_SHAPES = {"kernel": (3, 8, 8), "bias": (3, 8)}
SHAPES = {"table": (11, 8), "tower": TOWER_SHAPES}


def draw_weights(shapes):
    rng = np.random.default_rng(0)

    def draw_weight(shape):
        return jnp.asarray(rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32))

    return jax.tree.map(draw_weight, shapes, is_leaf=lambda node: type(node) is tuple)


def apply_block(w, x):
    return x + jnp.tanh(x @ w["kernel"] + w["bias"])


def compute_cross_entropy(x, table, tokens):
    log_probabilities = jax.nn.log_softmax(x @ table.T)
    return -jnp.take_along_axis(log_probabilities, tokens[..., None], -1).mean()


def compute_tied_loss(w, tokens):
    x = scan_blocks(apply_block, w["table"][tokens], w["tower"])
    return compute_cross_entropy(x, w["table"], tokens)


def compute_two_stack_dropout_loss(w, tokens):
    memory = scan_blocks(apply_block, w["table"][tokens], w["tower2"])

    def apply_decoder_block(layer, carry, key):
        x, count = carry
        mask = jax.random.bernoulli(key, 0.8, x.shape)
        return apply_block(layer, x * memory * w["gain"]) * mask, count + 1

    keys = jax.random.split(jax.random.key(0), 3)
    x, _ = scan_blocks(apply_decoder_block, (w["table"][tokens], 0), w["tower"], keys)
    return compute_cross_entropy(x, w["table"], tokens)


def compute_reverse_scan_loss_in_jit_and_vmap(w, tokens):
    def run_layer(x, layer):
        return apply_block(layer, x), x.var()

    def compute_example_loss(tokens):
        x, variances = lax.scan(run_layer, w["table"][tokens], w["tower"], reverse=True)
        return compute_cross_entropy(x, w["table"], tokens) + variances.sum()

    return jax.jit(jax.vmap(compute_example_loss))(tokens).mean()


def compute_loss_with_cast_stack(w, tokens):
    def apply_float32_block(layer, x):
        return apply_block(jax.tree.map(jnp.float32, layer), x)

    rounded = jax.tree.map(lambda x: x.astype(jnp.float16), w)
    x = scan_blocks(apply_float32_block, w["table"][tokens], rounded["tower"])
    return compute_cross_entropy(x, w["table"], tokens)


def compute_loss_with_nondifferentiable_metrics(w, tokens):
    def apply_block_with_metric(layer, carry):
        x, metric = carry
        return apply_block(layer, x), metric + jnp.sqrt(0 * x).sum()

    x, metric = scan_blocks(apply_block_with_metric, (w["table"][tokens], 0.0), w["tower"])
    metrics = {"metric": metric, "root": jnp.sqrt(0 * x.sum()), "constant": 3}
    return compute_cross_entropy(x, w["table"], tokens), metrics


def compute_unrolled_loss(w, tokens):
    x = scan_blocks(lambda layer, x: jnp.tanh(x @ layer), w["wide"][tokens], w["list"])
    teacher = lax.stop_gradient(x)
    for layer in w["loop"]:
        x = jnp.tanh(x @ layer)
    halved = lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: x / 2, teacher)  # It has no reverse mode.
    return compute_cross_entropy(x + halved, w["wide"], tokens)


def compute_regularized_loss(w, tokens):
    return compute_tied_loss(w, tokens) + jnp.square(w["tower"]["kernel"]).sum()


def run_steps(train_step, optimizer, weights):
    slots, opt_params = optimizer.tree_init(weights)
    train_step = jax.jit(train_step)
    for step in range(3):
        weights, slots, loss, stats = train_step(step, weights, slots, opt_params, TOKENS)
    return weights, slots, loss, stats


def run_ordinary_steps(optimizer, loss_fn, weights, has_aux=False):
    def take_step(step, weights, slots, opt_params, *args):
        loss, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(weights, *args)
        weights, slots, stats = optimizer.tree_update(step, grads, weights, slots, opt_params)
        return weights, slots, loss, stats

    return run_steps(take_step, optimizer, weights)


def compare_with_ordinary_steps(optimizer, loss_fn, weights, has_aux=False, expected=None):
    """Asserts that `minimize` gives the ordinary step's results, and returns its `WholeGradientWarning`s as text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", so.WholeGradientWarning)
        actual = run_steps(optimizer.minimize(loss_fn, has_aux=has_aux), optimizer, weights)
    if expected is None:
        expected = run_ordinary_steps(optimizer, loss_fn, weights, has_aux)
    assert_trees_close(actual, expected, rtol=2e-3, atol=2e-5)
    assert_finite(actual)
    return " ".join(str(warning.message) for warning in caught if warning.category is so.WholeGradientWarning)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "shapes"),
    [
        (compute_tied_loss, SHAPES | {"unused": (3,)}),
        (compute_two_stack_dropout_loss, SHAPES | {"tower2": TOWER_SHAPES, "gain": (8,)}),
        (compute_reverse_scan_loss_in_jit_and_vmap, SHAPES),
        (compute_loss_with_cast_stack, SHAPES),
        (compute_loss_with_nondifferentiable_metrics, SHAPES),
        (compute_unrolled_loss, {"wide": (512, 256), "list": [(256, 256)] * 2, "loop": [(256, 256)] * 2}),
    ],
)
def test_any_model_gives_the_ordinary_result_on_every_backend(loss_fn, shapes):
    stacked = [name for name in shapes if "tower" in name]
    optimizer = so.Momentum(0.1, weight_decay=0.1, clip_tensor_norm=0.1, stacked=stacked)
    weights = draw_weights(shapes)
    has_aux = loss_fn is compute_loss_with_nondifferentiable_metrics
    expected = run_ordinary_steps(optimizer, loss_fn, weights, has_aux)
    for platform in ("cpu", "gpu"):
        with override_platform(platform):
            assert not compare_with_ordinary_steps(optimizer, loss_fn, weights, has_aux, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        so.SM3(second_moment_averaging=0.9, momentum_dtype="bfloat16", stacked="tower"),
        so.Muon(stacked="tower", groups={"*/bias": None, "table": so.Adam()}),
        so.SOAP(stacked="tower", refresh_every=2),
        so.GaLore(stacked="tower", refresh_every=2, rank=2),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_any_rule_gives_the_ordinary_result(optimizer):
    assert not compare_with_ordinary_steps(optimizer, compute_tied_loss, draw_weights(SHAPES))


@pytest.mark.parametrize(
    ("optimizer", "loss_fn", "reason"),
    [
        (so.SM3(stacked="tower", clip_grad_norm=0.1), compute_tied_loss, "global-norm clipping"),
        (so.SM3(), compute_tied_loss, "`stacked` does not name it"),
        (so.SM3(stacked="tower"), compute_regularized_loss, "'tower/kernel': it is also read outside its scan"),
    ],
)
def test_a_step_that_needs_the_whole_gradient_is_correct_and_warns(optimizer, loss_fn, reason):
    assert reason in compare_with_ordinary_steps(optimizer, loss_fn, draw_weights(SHAPES))


MLP_SHAPES = {"tower": {"in": (3, 8, 6), "down": (3, 6, 8)}}
MLP_SPECS = {"tower": {"in": jax.P(None, None, "x"), "down": jax.P(None, "x")}}


def apply_mlp(w, x):
    # Unlike a matmul, the second product needs no annotation on an Explicit mesh.
    return x + (jnp.tanh(x @ w["in"])[..., None] * w["down"]).sum(-2)


def embed_tokens(tokens):
    return jnp.sin(tokens[..., None] * np.arange(8.0))


def compute_mlp_loss(w, tokens):
    return scan_blocks(apply_mlp, embed_tokens(tokens), w["tower"]).var()


def shard_mlp_weights(mesh):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), MLP_SPECS)
    return jax.device_put(draw_weights(MLP_SHAPES), shardings)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", [so.SM3, so.Muon])
def test_a_mesh_of_either_axis_type_gives_the_single_device_result(optimizer_class):
    optimizer = optimizer_class(stacked="tower")
    expected, *_ = run_ordinary_steps(optimizer, compute_mlp_loss, draw_weights(MLP_SHAPES))
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",), axis_types=(axis_type,))
        with jax.set_mesh(mesh):
            weights = shard_mlp_weights(mesh)
            actual, *_ = run_steps(optimizer.minimize(compute_mlp_loss), optimizer, weights)
        assert_trees_close(actual, expected, atol=1e-5)
        assert actual["tower"]["in"].sharding.is_equivalent_to(weights["tower"]["in"].sharding, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("reverse", "wrap_layer"), [(True, jax.checkpoint), (False, lambda function: function)])
def test_gathering_one_layer_ahead_gives_the_ordinary_result(reverse, wrap_layer):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",), axis_types=(AxisType.Auto,))

    def run_layer(x, layer):
        gathered = lax.with_sharding_constraint(layer, NamedSharding(mesh, jax.P()))
        return apply_mlp(gathered, x), x.mean()

    def compute_loss(w, tokens):
        x, means = lax.scan(wrap_layer(run_layer), embed_tokens(tokens), w["tower"], reverse=reverse)
        return x.var() + means.sum()

    with jax.set_mesh(mesh), override_platform("gpu"):
        assert not compare_with_ordinary_steps(so.Momentum(0.1, stacked="tower"), compute_loss, shard_mlp_weights(mesh))


@pytest.mark.slow
def test_vsgd_computes_its_curvature_from_the_loss():
    optimizer = so.VSGD(burn_in_steps=1, slow_start=1)
    weights = draw_weights(SHAPES)
    with pytest.warns(so.WholeGradientWarning, match="curvature"):
        _, _, loss, stats = run_steps(optimizer.minimize(compute_tied_loss), optimizer, weights)
    assert loss < jax.jit(compute_tied_loss)(weights, TOKENS)
    assert 0 < stats["step_share"] <= 1


def test_a_non_scalar_loss_is_rejected():
    optimizer = so.SM3()
    w = jnp.ones(3)
    with pytest.raises(UserError, match="has_aux=True"):
        optimizer.minimize(lambda w: (w.sum(), w))(0, w, *optimizer.tree_init(w))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(512)(nn.gelu(nn.Dense(512)(x))), None


class ScannedModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=16)
        x, _ = stack(name="tower")(x, None)
        return x


class UnrolledModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(16):
            x, _ = Layer()(x)
        return x


@pytest.mark.slow
@pytest.mark.parametrize(("model", "stacked"), [(ScannedModel(), "*/tower"), (UnrolledModel(), ())])
def test_the_whole_gradient_of_a_plain_linen_model_is_never_materialized(model, stacked):
    optimizer = so.Momentum(stacked=stacked)
    x = jnp.ones((2, 512))
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    train_step = jax.jit(optimizer.minimize(lambda w, x: model.apply(w, x).var()), donate_argnums=(1, 2))
    compiled = train_step.lower(0, weights, *jax.eval_shape(optimizer.tree_init, weights), x).compile()
    gradient_bytes = sum(4 * w.size for w in jax.tree.leaves(weights))
    assert compiled.memory_analysis().temp_size_in_bytes < 0.35 * gradient_bytes


@pytest.mark.parametrize(
    ("remat", "unroll", "matmul_count"), [("full", False, 4), ("products", True, 3 * 3), ("none", False, 3)]
)
def test_minimize_recomputes_only_what_the_model_rematerializes(remat, unroll, matmul_count):
    def compute_loss(w, tokens):
        x = scan_blocks(apply_block, w["table"][tokens], w["tower"], remat=remat, unroll=unroll)
        return jnp.square(x).mean()

    optimizer = so.Momentum(0.1, stacked="tower")
    weights = draw_weights(SHAPES)
    expected = run_ordinary_steps(optimizer, compute_loss, weights)
    for platform in ("cpu", "gpu"):
        with override_platform(platform):
            assert not compare_with_ordinary_steps(optimizer, compute_loss, weights, expected=expected)
            lowered = jax.jit(optimizer.minimize(compute_loss)).lower(0, weights, *optimizer.tree_init(weights), TOKENS)
        assert lowered.as_text().count("stablehlo.dot_general") == matmul_count
