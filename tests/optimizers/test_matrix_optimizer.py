"""Which weights are hidden matrices, and what the optimizers of hidden matrices share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax import optimizers as so
from sketchax.errors import UserError
from sketchax.utils.platform import override_platform
from tests.support.optimizers import compute_deltas, draw_normal, run_updates


def describe_hidden_matrices(optimizer, weights):
    """Returns the "as" column of `describe`, for each weight that gets the optimizer's own rule."""
    lines = optimizer.describe(weights).splitlines()[1:]
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in lines]
    return {row[0]: row[3] for row in rows if row[2] == type(optimizer).__name__}


def create_abstract_weights(shapes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2, name="mix")(nn.LayerNorm()(x))
        return x + nn.Dense(8, name="output_proj")(nn.Dense(32)(x)), None


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)(name="tower")
        x, _ = stack(nn.Embed(50, 8, name="wte")(tokens), None)
        return nn.Dense(50)(x)


def test_a_linen_model_with_stacked_layers_heads_and_an_unnamed_output_layer():
    weights = jax.eval_shape(GPT().init, jax.random.key(0), jnp.zeros((1, 4), int))["params"]
    expected = {f"tower/mix/{name}/kernel": "3 of 8 × 8" for name in ("query", "key", "value", "out")}
    expected |= {"tower/Dense_0/kernel": "3 of 8 × 32", "tower/output_proj/kernel": "3 of 32 × 8"}
    assert describe_hidden_matrices(so.Muon(stacked="tower"), weights) == expected
    with pytest.raises(UserError, match="name it in `stacked`"):
        so.Muon().tree_init(weights)


def test_an_equinox_model_is_classified_by_its_module_types():
    eqx = pytest.importorskip("equinox")

    def create_model():
        key = jax.random.key(0)
        return {
            "a": eqx.nn.Embedding(50, 8, key=key),
            "b": eqx.nn.MultiheadAttention(2, 8, key=key),
            "c": eqx.nn.Conv1d(8, 8, 3, key=key),
            "d": eqx.nn.Linear(8, 50, key=key),
        }

    expected = {f"b/{name}_proj/weight" for name in ("query", "key", "value", "output")}
    assert describe_hidden_matrices(so.Muon(), eqx.filter_eval_shape(create_model)).keys() == expected


@pytest.mark.parametrize(
    ("name", "shape", "is_hidden"),
    [
        *((name, (8, 6), False) for name in ("wpe", "Embed_0/embedding", "lm_head/weight", "mlp/output/kernel")),
        *((name, (8, 6), False) for name in ("table", "classifier/kernel", "attn/q_norm", "query/bias")),
        *((name, (8, 6), True) for name in ("output_proj/kernel", "layer/0/attention/output/dense/kernel")),
        *((name, (8, 6), True) for name in ("h_3/output/kernel", "hidden0/kernel", "block/heads/w", "lora/b")),
        *((name, (8, 6), False) for name in ("pos_encoding", "register_tokens", "score/kernel", "head/Dense_0/kernel")),
        *((f"{name}/layers_0/mlp/kernel", (8, 6), True) for name in ("text_embedder", "stable")),
        ("cls", (1, 8), False),
        ("cls", (1, 1, 8), False),
        ("stem_conv/kernel", (3, 3, 4, 8), False),
        ("Conv_0/kernel", (3, 4, 8), False),
    ],
)
def test_a_weight_is_classified_by_its_conventional_name(name, shape, is_hidden):
    assert bool(describe_hidden_matrices(so.Muon(), create_abstract_weights({name: shape}))) == is_hidden


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"experts": (4, 8, 6)}, {}, "matrix_axes"),
        ({"converter/kernel": (4, 8, 6)}, {}, "matrix_axes"),
        ({"experts": (4, 8, 6)}, {"matrix_axes": {"experts": (1, 1)}}, "row axes, column axes"),
        ({"experts": (4, 8, 6)}, {"matrix_axes": {"expert": (1, 2)}}, "matches no weight"),
        ({"attn/qkv_einsum/w": (3, 4, 8, 2)}, {}, "matrix_axes"),
        ({"wte/embedding": (50, 8), "k": (8, 8)}, {"not_hidden": ["embed"]}, "matches no weight"),
        ({"moe/experts/kernel": (4, 4, 8, 6)}, {}, "matrix_axes"),
        ({"stem/kernel": (3, 3, 4, 8)}, {}, "None for a convolution"),
        ({"Dense_0/kernel": (2, 16), "Dense_1/kernel": (16, 40)}, {}, "not_hidden"),
        ({"layers/0/weight": (8, 20), "layers/1/weight": (20, 8)}, {}, "not_hidden"),
        ({"pos_embed": (9, 8), "a/kernel": (12, 8), "b/kernel": (8, 12)}, {}, "not_hidden"),
        ({"tower/kernel": (3, 8, 8), "Dense_0/kernel": (8, 8)}, {"stacked": "tower"}, "not_hidden"),
        ({"w1": (20, 16), "w2": (16, 3)}, {}, "w2 could be the output layer"),
        ({"wte": (50, 8), "one": (8, 50), "other": (8, 50)}, {}, "could be the output layer"),
    ],
)
def test_an_ambiguous_model_is_rejected(shapes, options, message):
    with pytest.raises(UserError, match=message):
        so.Muon(**options).tree_init(create_abstract_weights(shapes))


@pytest.mark.parametrize(
    ("shapes", "not_hidden"),
    [
        ({"Dense_0/kernel": (20, 16), "Dense_1/kernel": (16, 16), "Dense_2/kernel": (16, 3)}, {"Dense_2/kernel"}),
        (
            {"tok_emb/weight": (99, 8), "fc/weight": (32, 8), "fc_out/weight": (99, 32)},
            {"tok_emb/weight", "fc_out/weight"},
        ),
        ({"layers/0/weight": (16, 20), "layers/1/weight": (16, 16), "layers/2/weight": (3, 16)}, {"layers/2/weight"}),
        ({"layers/0/kernel": (20, 16), "layers/2/kernel": (16, 3)}, {"layers/2/kernel"}),
        ({"a/kernel": (1, 16), "b/kernel": (16, 16), "c/kernel": (16, 1)}, {"a/kernel", "c/kernel"}),
        ({"mlp/~/linear_0/w": (20, 16), "mlp/~/linear_1/w": (16, 3)}, {"mlp/~/linear_1/w"}),
        ({"wte": (50, 8), "Block_0/Dense_0/kernel": (8, 32), "Block_0/Dense_1/kernel": (32, 8)}, {"wte"}),
        ({"a/query/kernel": (8, 4, 2), "a/value/kernel": (8, 1, 2), "a/attn_out_proj/kernel": (4, 2, 8)}, set()),
    ],
)
def test_tables_and_output_layers_are_found_by_name_or_size(shapes, not_hidden):
    assert describe_hidden_matrices(so.Muon(), create_abstract_weights(shapes)).keys() == shapes.keys() - not_hidden


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"not_hidden": "decoder"}, {"encoder/kernel"}),
        ({"not_hidden": ()}, {"encoder/kernel", "decoder/kernel"}),
        ({"groups": {"decoder": so.Adam()}}, {"encoder/kernel"}),
        ({"matrix_axes": {"decoder": None}}, {"encoder/kernel"}),
    ],
)
def test_any_option_resolves_an_ambiguous_output_layer(options, expected):
    autoencoder = create_abstract_weights({"encoder/kernel": (20, 8), "decoder/kernel": (8, 20)})
    assert describe_hidden_matrices(so.Muon(**options), autoencoder).keys() == expected


class MatrixSGD(so.MatrixOptimizer):
    def __init__(self, rest=None):
        super().__init__({"learning_rate": 0.1, "weight_decay": 0.0, "momentum": 0.5})
        if rest is not None:
            self.rest = rest

    def slots(self, shape):
        return {}

    def rule(self, x, p):
        x.descend(p["learning_rate"] * x.g @ (x.g.T @ x.g))


def test_rest_defaults_to_adam_with_the_shared_hyperparameters():
    w, *grads = draw_normal((4, 5))
    actual = run_updates(MatrixSGD(), w, grads).weights
    expected = run_updates(so.Adam(0.1, 0.5), w, grads).weights
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    with pytest.raises(UserError, match="Add these keys to them: second_moment_averaging, eps"):
        MatrixSGD(so.Adam()).tree_init(w)


@pytest.mark.parametrize(
    "optimizer", [so.SOAP(), so.GaLore(rank=2), so.Muon(), MatrixSGD()], ids=lambda value: type(value).__name__
)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_matmuls_have_the_highest_precision_exactly_if_they_are_float32(optimizer, platform):
    w = jax.ShapeDtypeStruct((6, 10), jnp.float32)
    with override_platform(platform), jax.default_matmul_precision(None):
        program = jax.jit(optimizer.tree_update).lower(0, w, w, jax.eval_shape(optimizer.init, w), {}).as_text()
    matmuls = [line for line in program.splitlines() if "dot_general" in line]
    assert matmuls
    assert all(("HIGHEST" in line) != ("bf16" in line) for line in matmuls)


@pytest.mark.parametrize("axes", [((0,), (1, 2)), ((2,), (0,)), ((1, 0), (2,))])
def test_matrix_axes_match_the_dimension_numbers_of_optax(axes):
    w, *grads = ({"w": array} for array in draw_normal((3, 4, 6, 5)))
    dimension_numbers = {"w": optax.contrib.MuonDimensionNumbers(*axes)}
    reference = optax.contrib.muon(0.02, consistent_rms=0.2, muon_weight_dimension_numbers=dimension_numbers)
    update = jax.jit(reference.update)
    expected = w
    state = reference.init(w)
    for g in grads:
        updates, state = update(g, state, expected)
        expected = optax.apply_updates(expected, updates)
    actual = run_updates(so.Muon(0.02, matrix_axes={"w": axes}), w, grads).weights
    np.testing.assert_allclose(actual["w"], expected["w"], atol=2e-5)


@pytest.mark.parametrize("unusable_value", [np.nan, 0.0])
@pytest.mark.parametrize(
    "optimizer",
    [so.GaLore(1.0, 0.0, 0.0, rank=2, stacked="*"), so.SOAP(1.0, 0.0, 0.0, eps=0.1, refresh_every=99, stacked="*")],
    ids=["galore", "soap"],
)
def test_the_first_usable_gradient_initializes_the_basis(optimizer, unusable_value):
    # With no averaging there is no bias correction, so the deltas do not depend on the step numbers.
    grads = draw_normal((6, 2, 5, 5))
    delayed_grads = np.concatenate([np.full_like(grads[:3], unusable_value), grads])
    second_layer_steps = slice(3, 9)
    if unusable_value == 0:  # The second layer starts in step 0, and the first must not reset its basis.
        second_layer_steps = slice(0, 6)
        delayed_grads[second_layer_steps, 1] = grads[:, 1]
    expected = compute_deltas(optimizer, np.concatenate([grads, grads[:3]]))
    actual = compute_deltas(optimizer, delayed_grads)
    assert np.abs(expected[1:6]).max((1, 2, 3)).min() > 0.1
    np.testing.assert_array_equal(actual[:3, 0], 0)
    np.testing.assert_allclose(actual[3:, 0], expected[:6, 0], atol=1e-3)
    np.testing.assert_allclose(actual[second_layer_steps, 1], expected[:6, 1], atol=1e-3)


@pytest.mark.parametrize(("optimizer", "primitive"), [(so.GaLore(stacked="*"), "svd"), (so.SOAP(stacked="*"), "eigh")])
def test_a_stack_decomposes_its_matrices_only_inside_a_conditional(optimizer, primitive):
    def list_unconditional_primitives(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            if equation.primitive.name == "jit":
                yield from list_unconditional_primitives(equation.params["jaxpr"])

    w = jax.ShapeDtypeStruct((3, 5, 9), jnp.float32)
    jaxpr = jax.make_jaxpr(optimizer.update)(0, w, w, jax.eval_shape(optimizer.init, w), {})
    assert f"{primitive}[" in str(jaxpr)
    assert "cond" in list_unconditional_primitives(jaxpr)
    assert primitive not in list_unconditional_primitives(jaxpr)
