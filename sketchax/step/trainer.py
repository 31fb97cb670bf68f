"""A task and an optimizer on a mesh: the state's layout, and the compiled programs over it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sketchax.errors import UserError, check_choice, check_integer
from sketchax.optimizers import Schedule
from sketchax.planning import memory
from sketchax.step import forms, sharding
from sketchax.step.optimizer import StepOptimizer
from sketchax.step.state import State
from sketchax.step.train_step import Metrics, TrainStep
from sketchax.tasks import Batch, Task, Totals, Weights


class Trainer:
    """Chooses the form of the step, and compiles it. Nothing is allocated until `init`.

    Args:
        task: The model, its loss and its data.
        optimizer: The result of `create_step_optimizer`.
        mesh: The devices.
        batch_size: The examples in a step, over all devices.
        schedules: The factor of each scheduled key of `opt_params`.
        microbatches: The number of parts over which a batch's gradient is accumulated.
        update_in_backward: Whether to update each block inside the backward pass, or None to choose.
        row_updates: Which tables to update by rows: where it is "exact", also where it is "lazy", or none ("dense").
        polyak_decay: The decay of an average of the weights, or None for no average.
        max_skipped_steps: After this many consecutive skipped steps, every later step is skipped too.

    Attributes:
        abstract_state: The state's shapes, dtypes and shardings.
        train_step: The form of the step.
        notes: What a user should know about these choices.
    """

    def __init__(
        self,
        task: Task,
        optimizer: StepOptimizer,
        mesh: Mesh,
        batch_size: int,
        *,
        schedules: Mapping[str, Schedule] | None = None,
        microbatches: int = 1,
        update_in_backward: bool | None = None,
        row_updates: str = "exact",
        polyak_decay: float | None = None,
        max_skipped_steps: int = 10,
    ) -> None:
        _check_batch_size(batch_size, microbatches, mesh)
        check_integer("most_skipped", max_skipped_steps, minimum=1)
        check_choice("row_updates", row_updates, ("exact", "lazy", "dense"))
        if polyak_decay is not None and not 0 < polyak_decay < 1:
            raise UserError(f"polyak_decay must be between 0 and 1, not {polyak_decay}.")
        self.task = task
        self.optimizer = optimizer
        self.mesh = mesh
        self.batch_size = batch_size
        self.notes: list[str] = []
        self._options: dict[str, Any] = {
            "schedules": schedules,
            "microbatches": microbatches,
            "update_in_backward": update_in_backward,
            "row_updates": row_updates,
            "polyak_decay": polyak_decay,
            "max_skipped_steps": max_skipped_steps,
        }
        self._programs: dict[str, jax.stages.Compiled] = {}
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(mesh, sharding.BATCH_SPEC)
        self._local_rows = self._list_local_rows()
        self._abstract_batch = self._create_abstract_batch()

        train_step = TrainStep(task, optimizer, microbatches, polyak_decay, max_skipped_steps)
        state_shapes = jax.eval_shape(self._bind_mesh(train_step.init_state), 0, optimizer.opt_params, None)
        self._state_shardings = self._get_state_shardings(state_shapes)
        self.abstract_state: State = _attach_shardings(state_shapes, self._state_shardings)
        if schedules and optimizer.is_schedule_free(state_shapes.weights):
            self.notes.append("The optimizer is schedule-free, so Experiment.schedules does not apply to it.")
            schedules = None
        self._schedules = jax.tree.map(np.float32, _resolve_schedules(schedules or {}, state_shapes.opt_params))
        train_step = dataclasses.replace(
            train_step,
            constant_params=self._list_constant_params(),
            sparse_tables=self._choose_sparse_tables(row_updates),
        )

        self._forms = forms.list_forms(train_step, mesh, self._abstract_batch["weights"].size, update_in_backward)
        self.train_step = self._forms[0].train_step
        for note in self._forms[0].notes:  # The other notes wait until compilation has chosen a form.
            if all(note in form.notes for form in self._forms):
                self.notes.append(note)

    def replace_optimizer(self, optimizer: StepOptimizer) -> "Trainer":
        """Returns a new trainer with these settings and another `optimizer`."""
        return Trainer(self.task, optimizer, self.mesh, self.batch_size, **self._options)

    def share_programs(self, other: "Trainer") -> bool:
        """Uses another trainer's compiled programs, if they are the same as this one's.

        Args:
            other: A trainer that may differ in the values of its `opt_params` and of its schedules.

        Returns:
            Whether the programs are now shared.
        """
        if self._get_program_key() != other._get_program_key():
            return False
        self._programs = other._programs
        return True

    def init(self, seed: int, weights: Weights | None = None) -> State:
        """Creates the state before the first step, directly in its shards.

        Args:
            seed: Determines the initial weights and the run's random key.
            weights: Replace the task's own weights, and are donated.

        Returns:
            The state.
        """
        weights = weights or self.task.load_pretrained_weights(self.abstract_state.weights, seed)
        arguments = self.replicate_tree((np.int32(seed), self.optimizer.opt_params))
        return self.compiled_init(takes_weights=weights is not None)(*arguments, weights)

    def iterate_batches(self, seed: int, position: int = 0) -> Iterator[Batch]:
        """Reads the training batches. Each host reads only the rows that its devices hold.

        Args:
            seed: Determines the order.
            position: The number of examples to skip.

        Returns:
            An endless iterator.
        """
        local_batches = self.task.data.train_batches(self.batch_size, seed, position, rows=self._local_rows)
        return map(self._create_global_batch, local_batches)

    def step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Takes one training step.

        Args:
            state: The state before the step, which is donated.
            batch: A batch from `iterate_batches`.

        Returns:
            The new state, and the step's metrics.
        """
        return self.compiled_step(state, batch, self._device_schedules)

    def evaluate(self, weights: Weights, limit: int | None, split: str = "eval") -> dict[str, float]:
        """Scores held-out data.

        Args:
            weights: Usually `State.best_weights`.
            limit: The maximum number of examples, or None for all.
            split: "eval" or "test".

        Returns:
            The loss, the accuracy and the task's metrics.
        """
        batch_totals = []
        for batch in self.task.data.eval_batches(self.batch_size, limit, split, rows=self._local_rows):
            totals = self.compiled_evaluation(weights, self._create_global_batch(batch))
            batch_totals.append(jax.tree.map(float, totals))
        scores = functools.reduce(Totals.merge, batch_totals).compute()
        return {name: float(value) for name, value in scores.items()}

    def compute_diagnostics(self, slots: Any) -> dict[str, float]:
        """Returns the optimizer's diagnostics of its `slots`, with a layer's index after a stacked weight's name."""
        diagnose = functools.partial(self.optimizer.diagnostics, self.abstract_state.weights)
        program = jax.jit(diagnose, out_shardings=self._replicated)
        compiled = self._compile_once("diagnostics", lambda: program.lower(self.abstract_state.slots))
        diagnostics = {}
        for name, values in jax.device_get(compiled(slots)).items():
            for index, value in np.ndenumerate(values):
                diagnostics["/".join([name, *map(str, index)])] = float(value)
        return diagnostics

    def is_finite(self, state: State) -> bool:
        """Returns whether all of `state` is finite. A finite gradient can still overflow a weight or a slot."""
        program = jax.jit(_is_tree_finite, out_shardings=self._replicated)
        compiled = self._compile_once("is_finite", lambda: program.lower(self.abstract_state))
        return bool(compiled(state))

    def replicate_tree(self, tree: Any) -> Any:
        """Copies a `tree` of small values, which are equal on all hosts, to every device."""

        def replicate_leaf(leaf: Any) -> Array:
            return jax.make_array_from_process_local_data(self._replicated, np.asarray(leaf))

        return jax.tree.map(replicate_leaf, tree)

    @property
    def weight_shardings(self) -> Weights:
        """The sharding of each weight."""
        return self._state_shardings.weights

    @functools.cached_property
    def compiled_step(self) -> jax.stages.Compiled:
        """`step`, compiled. With `remat='auto'`, this chooses its form, and sets `train_step` and `notes` to match."""
        if len(self._forms) == 1:
            return self._compile_step("step", self.lower_step)
        limit = memory.get_memory_limit(self.mesh)
        rejections = {}
        for index, form in enumerate(self._forms):
            self.train_step = form.train_step
            program_name = f"step {index}"
            needed_bytes = self._measure_form(index, program_name, limit)
            if needed_bytes <= limit or form is self._forms[-1]:
                break
            rejections[form.remat] = forms.describe_rejection(form, needed_bytes, limit, self.mesh.devices.flat[0])
        self.notes += [note for note in form.notes if note not in self.notes]
        self.notes += [note for remat, note in rejections.items() if remat != form.remat]
        return self._programs[program_name]

    @property
    def compiled_evaluation(self) -> jax.stages.Compiled:
        """The evaluation of one batch, compiled."""
        program = jax.jit(self._bind_mesh(self.train_step.evaluate_batch), out_shardings=self._replicated)
        weights = self.abstract_state.best_weights
        return self._compile_once("evaluation", lambda: program.lower(weights, self._abstract_batch))

    def compiled_init(self, takes_weights: bool = False) -> jax.stages.Compiled:
        """Returns `init`, compiled for given weights if `takes_weights`, and otherwise for the task's own."""
        state = self.abstract_state
        init_state = self._bind_mesh(self.train_step.init_state)
        program = jax.jit(init_state, out_shardings=self._state_shardings, donate_argnums=2)
        weights = state.weights if takes_weights else None
        return self._compile_once(f"init {takes_weights}", lambda: program.lower(state.step, state.opt_params, weights))

    def lower_step(self, platform: str | None = None) -> jax.stages.Lowered:
        """Returns the step lowered for `platform`, which by default is that of the mesh."""
        return self._trace_step().lower(lowering_platforms=(platform,) if platform else None)

    def _trace_step(self) -> jax.stages.Traced:
        out_shardings = (self._state_shardings, self._replicated)
        program = jax.jit(self._bind_mesh(self.train_step.apply), out_shardings=out_shardings, donate_argnums=0)
        schedules = _attach_shardings(self._schedules, self._replicated)
        return program.trace(self.abstract_state, self._abstract_batch, schedules)

    def _measure_form(self, index: int, program_name: str, limit: float) -> int:
        """Compiles the current form and returns its peak bytes, or returns a lower bound that is over `limit`."""
        if program_name not in self._programs:
            traced = self._trace_step()
            if index + 1 < len(self._forms):  # The last form is compiled even if it does not fit.
                min_bytes = memory.count_bytes(self.abstract_state, per_device=True)
                min_bytes += memory.count_stacked_bytes(traced.jaxpr.jaxpr) // self.mesh.size
                # Of two forms with one `remat` mode, the first stores the whole gradient.
                if self._forms[index + 1].remat == self._forms[index].remat:
                    min_bytes += memory.count_bytes(self.abstract_state.weights, per_device=True)
                if min_bytes > limit:
                    return min_bytes
            self._compile_step(program_name, traced.lower)
        return memory.get_peak_bytes(self._programs[program_name])

    def _compile_step(self, name: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        model = getattr(self.train_step.task, "model", None)
        return self._compile_once(name, lower, may_rematerialize=getattr(model, "remat", None) != "products")

    def _compile_once(
        self, name: str, lower: Callable[[], jax.stages.Lowered], may_rematerialize: bool = True
    ) -> jax.stages.Compiled:
        if name not in self._programs:
            options = sharding.get_compiler_options(self.abstract_state.weights, may_rematerialize)
            self._programs[name] = lower().compile(options)
        return self._programs[name]

    @functools.cached_property
    def _device_schedules(self) -> dict[str, Schedule]:
        return self.replicate_tree(self._schedules)

    def _get_program_key(self) -> tuple:
        """Returns a value that is equal for trainers with the same compiled programs."""
        settings = vars(self.train_step) | {
            "task": self.task,
            "optimizer": self.optimizer.structure,
            "in_backward": [(form.remat, form.train_step.in_backward) for form in self._forms],
        }
        return settings, self.abstract_state, self._abstract_batch, jax.tree.structure(self._schedules)

    def _list_local_rows(self) -> np.ndarray:
        """Returns the rows of a batch that this host's devices hold."""
        indices = self._batch_sharding.addressable_devices_indices_map((self.batch_size,))
        all_rows = np.arange(self.batch_size)
        return np.unique([all_rows[index] for index in indices.values()])

    def _create_abstract_batch(self) -> dict[str, jax.ShapeDtypeStruct]:
        example = next(self.task.data.eval_batches(self.batch_size, 1, rows=np.arange(1)))
        abstract_batch = {}
        for name, array in example.items():
            shape = (self.batch_size, *array.shape[1:])
            abstract_batch[name] = jax.ShapeDtypeStruct(shape, array.dtype, sharding=self._batch_sharding)
        return abstract_batch

    def _create_global_batch(self, local_batch: Batch) -> Batch:
        if self._batch_sharding.is_fully_addressable:
            return local_batch
        return {
            name: jax.make_array_from_process_local_data(self._batch_sharding, rows, self._abstract_batch[name].shape)
            for name, rows in local_batch.items()
        }

    def _bind_mesh(self, function: Callable) -> Callable:
        @functools.wraps(function)
        def call_on_mesh(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*args)

        return call_on_mesh

    def _get_state_shardings(self, shapes: State) -> State:
        weight_shardings = sharding.get_weight_shardings(self.mesh, shapes.weights, self.task.weight_axes)
        slot_shardings = self.optimizer.slot_shardings(_attach_shardings(shapes.weights, weight_shardings))
        average_shardings = None if shapes.average is None else weight_shardings
        replicated = jax.tree.map(lambda _: self._replicated, shapes)
        return replicated._replace(weights=weight_shardings, slots=slot_shardings, average=average_shardings)

    def _list_constant_params(self) -> tuple[str, ...]:
        """Returns the keys of the weight decays that are 0 and have no schedule."""
        decay_keys = [key for key in self.abstract_state.opt_params if key.endswith("weight_decay")]
        return tuple(key for key in decay_keys if key not in self._schedules and not self.optimizer.opt_params[key])

    def _choose_sparse_tables(self, row_updates: str) -> tuple[str, ...]:
        tables = jax.eval_shape(self.task.lookups, self._abstract_batch)
        kinds = {table: self.optimizer.row_updates(table, self.abstract_state.weights) for table in tables}
        allowed_kinds = []
        if row_updates == "lazy":
            if not kinds or not all(kinds.values()):
                raise UserError(
                    "Lazy row updates need an untied table, and a Sketchax optimizer that uses no curvature."
                )
            allowed_kinds = ["lazy", "exact"]
        elif row_updates == "exact" and all(key.endswith("learning_rate") for key in self._schedules):
            allowed_kinds = ["exact"]  # Another schedule could change a value on which the exactness depends.
        sparse_tables = tuple(table for table, kind in kinds.items() if kind in allowed_kinds)
        if sparse_tables:
            self.notes.append(f"Row-sparse updates ({row_updates}) for {', '.join(sparse_tables)}.")
        return sparse_tables


def _check_batch_size(batch_size: int, microbatches: int, mesh: Mesh) -> None:
    check_integer("BATCH_SIZE", batch_size, minimum=1)
    check_integer("microbatches", microbatches, minimum=1)
    shard_count = mesh.shape["data"] * mesh.shape["fsdp"]
    if batch_size % (microbatches * shard_count):
        raise UserError(
            f"BATCH_SIZE {batch_size} must be a multiple of {microbatches * shard_count}: {microbatches} "
            f"microbatches over the {shard_count} devices of the mesh's data and fsdp axes."
        )


def _is_tree_finite(tree: Any) -> Array:
    # A product with 0 is NaN for exactly the values that are not finite, and its sum needs no temporary.
    float_leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.isfinite(sum((0 * leaf.astype(jnp.float32)).sum() for leaf in float_leaves))


def _attach_shardings(tree: Any, shardings: Any) -> Any:
    """Returns `tree` as abstract arrays with `shardings`, which may be a prefix of it."""

    def create_abstract_array(leaf: Any, leaf_sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(leaf), sharding=leaf_sharding)

    return jax.tree.map(create_abstract_array, tree, jax.tree.broadcast(shardings, tree))


def _resolve_schedules(schedules: Mapping[str, Schedule], opt_params: Mapping[str, Any]) -> dict[str, Schedule]:
    """Returns the schedule of each `opt_params` key. One for "momentum" serves every group that has none of its own."""
    short_names = {key: key.rpartition("/")[2] for key in opt_params}
    valid_names = dict.fromkeys([*opt_params, *short_names.values()])
    for name, schedule in schedules.items():
        check_choice("The key of a schedule", name, valid_names)
        if not isinstance(schedule, Schedule):
            raise UserError(f"The schedule of {name!r} must be a @Schedule(), not {schedule!r}.")
    resolved = {}
    for key, short_name in short_names.items():
        if key in schedules:
            resolved[key] = schedules[key]
        elif short_name in schedules:
            resolved[key] = schedules[short_name]
    return resolved
