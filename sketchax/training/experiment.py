"""Assembles a run from gin: the configurables, and the root object that refers to them."""

import dataclasses
import inspect
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from sketchax import config, data, models, optimizers, pretrained, rl, tasks, timeseries
from sketchax.config.flags import ConfigArgs
from sketchax.errors import UserError, check_integer
from sketchax.optimizers import Optimizer, Schedule
from sketchax.step import Trainer, create_step_optimizer
from sketchax.step.sharding import count_mesh_devices, make_mesh
from sketchax.training.loop import LoopIntervals
from sketchax.training.throughput import get_row_length

# Each is several times what the largest published runs use.
_MAX_BATCH_SIZE = 2**24
_MAX_TARGETS_PER_STEP = 2**28
_MAX_DEVICES = 2**17


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The root object of a config. docs/configs.md describes the fields."""

    task: tasks.Task
    optimizer: Any
    steps: int
    batch_size: int
    seed: int = 0
    schedules: Mapping[str, Schedule] | None = None
    groups: Mapping[str, Optimizer | None] | None = None
    mesh: Mapping[str, int] | None = None
    microbatches: int = 1
    update_in_backward: bool | None = None
    row_updates: str = "exact"
    polyak_decay: float | None = None
    eval_every: int = 500
    checkpoint_every: int = 500
    log_every: int = 10
    eval_examples: int | None = None
    keep_checkpoints: int = 3
    most_skipped: int = 10
    reserve_test: bool = False
    init_from: str | None = None

    may_change: ClassVar[dict[str, str]] = {
        "batch_size": "training",
        "schedules": "training",
        "init_from": "training",
        "steps": "always",
        "mesh": "always",
        "microbatches": "always",
        "update_in_backward": "always",
        "row_updates": "always",
        "eval_every": "always",
        "checkpoint_every": "always",
        "log_every": "always",
        "eval_examples": "always",
        "keep_checkpoints": "always",
        "polyak_decay": "always",
        "most_skipped": "always",
        "reserve_test": "reading",
    }

    def __post_init__(self) -> None:
        check_integer("SEED", self.seed, minimum=0, maximum=2**31 - 1)
        check_integer("BATCH_SIZE", self.batch_size, minimum=1, maximum=_MAX_BATCH_SIZE)
        check_integer("Experiment.microbatches", self.microbatches, minimum=1, maximum=_MAX_BATCH_SIZE)
        if self.mesh:
            check_integer("The size of MESH", count_mesh_devices(self.mesh), minimum=1, maximum=_MAX_DEVICES)
        if not isinstance(self.task, tasks.Task):
            raise UserError(f"Experiment.task must be a task such as @LanguageModel(), not {self.task!r}.")
        for name in ("schedules", "groups"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise UserError(f"Experiment.{name} must be a dict.")
        self.opt_param_names  # noqa: B018 - checks the optimizer and its groups

    @property
    def opt_param_names(self) -> set[str]:
        """The optimizer's parameters that do not affect the structure of its state."""
        # The base class stands in for the task, which must not trace its model before it has a run's tokenizer.
        optimizer = create_step_optimizer(self.optimizer, cast(tasks.Task, tasks.Task), self.groups)
        return {key.rpartition("/")[2] for key in optimizer.opt_params}

    def get_intervals(self) -> LoopIntervals:
        """Returns when the loop evaluates, saves and logs. Raises a `UserError` if an interval is invalid."""
        return LoopIntervals(self.steps, self.eval_every, self.checkpoint_every, self.log_every, self.eval_examples)

    def create_trainer(self, devices: Sequence[Any] | None = None) -> Trainer:
        """Puts the task and the optimizer on a mesh.

        Args:
            devices: The devices of the mesh. The default is JAX's.

        Returns:
            The trainer, which has compiled nothing yet.
        """
        mesh = make_mesh(self.mesh, devices)
        if self.reserve_test:
            self.task.data.reserve_test()
        row_length = get_row_length(self.task.data)
        if self.batch_size * row_length > _MAX_TARGETS_PER_STEP:
            raise UserError(
                f"BATCH_SIZE {self.batch_size:,} times {row_length:,} targets in a row is over the limit of "
                f"{_MAX_TARGETS_PER_STEP:,} in a step."
            )
        return Trainer(
            self.task,
            create_step_optimizer(self.optimizer, self.task, self.groups),
            mesh,
            self.batch_size,
            schedules=self.schedules,
            microbatches=self.microbatches,
            update_in_backward=self.update_in_backward,
            row_updates=self.row_updates,
            polyak_decay=self.polyak_decay,
            max_skipped_steps=self.most_skipped,
        )


def load_experiment(args: ConfigArgs) -> config.BuiltConfig[Experiment]:
    """Reads and checks a config, and builds its objects.

    Args:
        args: The gin files and bindings.

    Returns:
        The config, whose `value` is the experiment.
    """
    if not args.files:
        raise UserError("Give a config, such as --gin_file=configs/sm3_transformer.gin.")
    return config.build(args, Experiment)


def load_stored_experiment(content: bytes, changes: ConfigArgs) -> config.BuiltConfig[Experiment]:
    """Calls `load_experiment` on a stored config.

    Args:
        content: The content of a run's config.gin.
        changes: Files and bindings that override it.

    Returns:
        The config, whose `value` is the experiment.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "config.gin")
        path.write_bytes(content)
        return load_experiment(dataclasses.replace(changes, files=(str(path), *changes.files)))


def _register_public_names() -> None:
    """Registers with gin every class and function that these packages export."""
    config.register(Experiment)
    for package in (data, models, optimizers, pretrained, rl, tasks, timeseries):
        for name in package.__all__:
            member = getattr(package, name)
            if _is_configurable(member):
                config.register(member)


def _is_configurable(member: Any) -> bool:
    if not callable(member) or not getattr(member, "__module__", "").startswith("sketchax."):
        return False
    is_exception = isinstance(member, type) and issubclass(member, Exception)
    return not is_exception and not inspect.isabstract(member)


_register_public_names()
