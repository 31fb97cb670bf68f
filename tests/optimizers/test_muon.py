"""Muon's options, and its orthogonalization on a mesh."""

import jax
import numpy as np

from sketchax.optimizers import Muon
from sketchax.utils.platform import override_platform
from tests.support.optimizers import draw_normal, run_updates


def test_scale_columns_equalizes_the_columns_at_the_same_norm():
    g = draw_normal((128, 300)) * np.linspace(0.1, 1, 300, dtype=np.float32)
    unscaled = np.asarray(run_updates(Muon(), 0 * g, [g]).weights)
    scaled = run_updates(Muon(scale_columns=True), 0 * g, [g]).weights
    unit_columns = unscaled / np.linalg.norm(unscaled, axis=0)
    expected = unit_columns * np.linalg.norm(unscaled) / np.linalg.norm(unit_columns)
    np.testing.assert_allclose(scaled, expected, atol=1e-6)


def test_embeddings_the_output_layer_and_vectors_go_to_sm3():
    weights = dict.fromkeys(("Embed_0", "output", "hidden"), np.ones((4, 4), np.float32))
    weights["bias"] = np.ones(4, np.float32)
    slots, _ = Muon().tree_init(weights)
    assert [name for name in slots if "v0" not in slots[name]] == ["hidden"]


def test_bfloat16_orthogonalization_distributed_over_a_mesh_is_close_to_float32():
    optimizer = Muon(stacked="*")
    g = draw_normal((3, 64, 96))
    expected = np.asarray(run_updates(optimizer, 0 * g, [g]).weights)
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    zeros, g = jax.device_put((0 * g, g), jax.NamedSharding(mesh, jax.P(None, "x")))
    with override_platform("gpu"):
        actual = np.asarray(run_updates(optimizer, zeros, [g]).weights)
    assert 0 < np.linalg.norm(actual - expected) < 0.04 * np.linalg.norm(expected)


def test_whitening_moves_the_stored_momentum_towards_its_orthogonal_factor_and_keeps_the_step():
    g = draw_normal((8, 12)) * np.logspace(0, -1, 8, dtype=np.float32)[:, None]
    plain_delta = np.asarray(run_updates(Muon(1.0, 0.5), 0 * g, [g]).weights)
    whitened_delta, slots, _ = run_updates(Muon(1.0, 0.5, whitening=0.25), 0 * g, [g])
    np.testing.assert_allclose(whitened_delta, plain_delta, atol=1e-5)
    momentum = g / 2
    orthogonal_factor = -plain_delta * np.linalg.norm(momentum) / np.linalg.norm(plain_delta)
    np.testing.assert_allclose(slots["m"], 0.75 * momentum + 0.25 * orthogonal_factor, atol=1e-5)


def test_momentum_none_keeps_no_momentum_for_any_weight():
    weights = {"embedding": np.ones((9, 4), np.float32), "w": np.ones((4, 4), np.float32)}
    slots, opt_params = Muon(momentum=None).tree_init(weights)
    assert {name: set(arrays) for name, arrays in slots.items()} == {"embedding": {"v0", "v1"}, "w": set()}
    assert "momentum" not in opt_params
