"""Every optimizer works wherever `optax.adamw` does: in Linen, NNX and Equinox, on any mesh, in any dtype."""

import contextlib
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

from sketchax import optimizers as so
from tests.support.optimizers import draw_normal

TRANSFORMATIONS = {
    "optax.adamw": lambda: optax.adamw(1e-2),
    "sm3": lambda: so.SM3(1e-2).as_optax(),
    "sm3-int8": lambda: so.SM3(1e-2, second_moment_averaging=0.9, momentum_dtype="int8").as_optax(),
    "adam": lambda: so.Adam(1e-2, weight_decay=1e-4).as_optax(),
    "adafactor": lambda: so.Adafactor(0.05).as_optax(),
    "adagrad": lambda: so.AdaGrad(1e-2).as_optax(),
    "adadelta": lambda: so.AdaDelta().as_optax(),
    "smorms3": lambda: so.SMORMS3(1e-2).as_optax(),
    "momentum": lambda: so.Momentum(0.1).as_optax(),
    "muon": lambda: so.Muon(1e-2).as_optax(),
    "soap": lambda: so.SOAP(1e-2, refresh_every=3).as_optax(),
    "galore": lambda: so.GaLore(3e-2, rank=8).as_optax(),
    "vsgd": lambda: so.VSGD(burn_in_steps=1, slow_start=1).as_optax(),
}
# Large enough for the CPU's multipass update.
INPUT_SIZE = 128
OUTPUT_SIZE = 256
INPUTS = draw_normal((8, INPUT_SIZE))


def init_kernel(_key, shape, dtype):
    """A LeCun normal initializer in NumPy, which saves compiling a random generator for each mesh and dtype."""
    return jnp.asarray((draw_normal(shape, seed=1) / np.sqrt(INPUT_SIZE)).astype(dtype))


def compute_dense_loss(kernel, bias):
    # Unlike a matmul, this product needs no annotation on an Explicit mesh.
    outputs = (INPUTS[..., None] * kernel).sum(1) + bias
    return jnp.square(outputs.astype(jnp.float32) - 1).mean()


def set_up_linen(transformation, shard_array, dtype):
    params = nn.Dense(OUTPUT_SIZE, param_dtype=dtype, kernel_init=init_kernel).init(jax.random.key(0), INPUTS)
    params["params"]["kernel"] = nn.Partitioned(params["params"]["kernel"], ("a", "b"))
    params = jax.tree.map(shard_array, params)
    state = transformation.init(params)
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nn.Partitioned))
    assert all(len(box.names) == box.value.ndim for box in leaves if isinstance(box, nn.Partitioned))
    assert nn.get_partition_spec(state)

    def compute_loss(params):
        return compute_dense_loss(params["params"]["kernel"].value, params["params"]["bias"])

    def take_step(params, state):
        loss, grads = jax.value_and_grad(compute_loss)(params)
        updates, state = transformation.update(grads, state, params, value_fn=compute_loss)
        return optax.apply_updates(params, updates), state, loss

    return take_step, params, state


def set_up_nnx(transformation, shard_array, dtype):
    from flax import nnx  # If Flax and JAX are incompatible, the NNX cases fail and the others still run.

    kernel_init = nnx.with_partitioning(init_kernel, ("a", "b"))
    model = nnx.Linear(INPUT_SIZE, OUTPUT_SIZE, param_dtype=dtype, kernel_init=kernel_init, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(shard_array, nnx.state(model)))
    optimizer_graph, state = nnx.split(nnx.Optimizer(model, transformation, wrt=nnx.Param))
    model_graph, params = nnx.split(model)

    def compute_loss(params):
        bias, kernel = jax.tree.leaves(params)
        return compute_dense_loss(kernel, bias)

    def update_with_loss(*args):
        return transformation.update(*args, value_fn=compute_loss)

    def take_step(params, state):
        model = nnx.merge(model_graph, params, copy=True)
        optimizer = nnx.merge(optimizer_graph, state, copy=True)
        loss, grads = jax.value_and_grad(compute_loss)(params)
        optimizer.tx = optax.GradientTransformation(transformation.init, update_with_loss)
        optimizer.update(model, grads)
        return nnx.state(model), nnx.state(optimizer), loss

    return take_step, params, state


def set_up_equinox(transformation, shard_array, dtype):
    eqx = pytest.importorskip("equinox")
    abstract = eqx.filter_eval_shape(eqx.nn.Linear, INPUT_SIZE, OUTPUT_SIZE, dtype=dtype, key=jax.random.key(0))
    model = jax.tree.map(lambda x: shard_array(init_kernel(None, x.shape, x.dtype)), abstract)

    def compute_loss(model):
        return compute_dense_loss(model.weight.T, model.bias)

    def take_step(model, state):
        loss, grads = eqx.filter_value_and_grad(compute_loss)(model)
        updates, state = transformation.update(grads, state, model, value_fn=compute_loss)
        return eqx.apply_updates(model, updates), state, loss

    return take_step, model, transformation.init(eqx.filter(model, eqx.is_array))


def describe_shards(tree):
    return [(x.shape, x.dtype, x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(tree)]


LIBRARIES = {"linen": set_up_linen, "nnx": set_up_nnx, "equinox": set_up_equinox}


def list_cases():
    """Covers every library, both axis types and both dtypes in 3 cases an optimizer. The baseline gets all 12."""
    settings = list(itertools.product([AxisType.Auto, AxisType.Explicit], [jnp.float32, jnp.bfloat16]))
    cases = []
    for name_index, name in enumerate(TRANSFORMATIONS):
        for library_index, library in enumerate(LIBRARIES):
            selected = settings if name == "optax.adamw" else [settings[(name_index + library_index) % 4]]
            for axis_type, dtype in selected:
                case_id = f"{name}-{library}-{axis_type.name}-{dtype.__name__}"
                cases.append(pytest.param(name, library, axis_type, dtype, id=case_id))
    return cases


@pytest.mark.slow
@pytest.mark.parametrize(("name", "library", "axis_type", "dtype"), list_cases())
def test_training_in_every_library_mesh_and_dtype(name, library, axis_type, dtype):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    matrix_specs = {(INPUT_SIZE, OUTPUT_SIZE): jax.P("a", "b"), (OUTPUT_SIZE, INPUT_SIZE): jax.P("b", "a")}

    def shard_array(x):
        return jax.device_put(x, NamedSharding(mesh, matrix_specs.get(x.shape, jax.P("b"))))

    with jax.set_mesh(mesh):
        take_step, params, state = LIBRARIES[library](TRANSFORMATIONS[name](), shard_array, dtype)
        take_step = jax.jit(take_step)
        initial_shards = describe_shards(params)
        full_size_slots = [x for x in jax.tree.leaves(state) if x.size == INPUT_SIZE * OUTPUT_SIZE]
        assert all(x.addressable_shards[0].data.size == x.size // 4 for x in full_size_slots)
        losses = []
        for _ in range(6):
            params, state, loss = take_step(params, state)
            losses.append(float(loss))
    assert describe_shards(params) == initial_shards
    assert losses[-1] < 0.98 * losses[0]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("in_mesh_context", [False, True])
def test_slots_are_created_sharded_also_under_jit_and_each_sketch_follows_its_axis(axis_type, in_mesh_context):
    mesh = jax.make_mesh((1, jax.device_count()), ("a", "b"), axis_types=(axis_type,) * 2)
    w = jax.device_put(np.ones((8, 64), np.float32), NamedSharding(mesh, jax.P("a", "b")))
    optimizer = so.SM3()
    with jax.set_mesh(mesh) if in_mesh_context else contextlib.nullcontext():
        eager_slots = optimizer.init(w)
        jitted_slots = jax.jit(optimizer.init, keep_unused=not in_mesh_context)(w)
        new_w, _ = jax.jit(optimizer.update)(0, w, w, eager_slots, optimizer.opt_params)
    assert eager_slots["v0"].sharding.spec == jax.P("a")
    assert eager_slots["v1"].sharding.spec == jax.P("b")
    assert all(x.sharding.is_equivalent_to(w.sharding, 2) for x in (eager_slots["m"], jitted_slots["m"], new_w))


@pytest.mark.parametrize("optimizer_class", [so.SM3, so.Adam, so.Muon])
def test_a_replicated_update_inside_shard_map_equals_the_one_outside(optimizer_class):
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    transformation = optimizer_class().as_optax()
    w = jnp.asarray(draw_normal((INPUT_SIZE, OUTPUT_SIZE)))
    state = transformation.init(w)

    def compute_update(w, state):
        return transformation.update(jax.lax.pmean(w * w, "data"), state, w)[0]

    actual = jax.jit(jax.shard_map(compute_update, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))(w, state)
    expected, _ = transformation.update(w * w, state, w)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_each_shard_is_its_own_weight_inside_shard_map():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    transformation = so.Adam(0.1).as_optax()

    def compute_update(w):
        return transformation.update(w, transformation.init(w), w)[0]

    sharded_update = jax.jit(jax.shard_map(compute_update, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))
    np.testing.assert_allclose(sharded_update(jnp.ones((INPUT_SIZE * mesh.size, OUTPUT_SIZE))), -0.1, rtol=1e-4)


def test_an_equinox_model_with_functions_among_its_leaves():
    eqx = pytest.importorskip("equinox")
    model = eqx.filter_jit(eqx.nn.MLP)(2, 2, 4, 1, key=jax.random.key(0))
    transformation = so.Momentum(0.5).as_optax()
    arrays = eqx.filter(model, eqx.is_array)
    updates, _ = transformation.update(arrays, transformation.init(arrays), model)
    new_model = eqx.apply_updates(model, updates)
    np.testing.assert_allclose(new_model.layers[0].weight, model.layers[0].weight / 2)
