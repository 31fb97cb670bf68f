"""Using a stored run: its task, and its weights. Nothing here writes to the run."""

import contextlib
import dataclasses
import os
from pathlib import Path

import jax
from etils import epath

from sketchax.checkpoint import Checkpoints
from sketchax.config import BuiltConfig
from sketchax.config.flags import ConfigArgs
from sketchax.data.chat.settings import prepare_warm_start
from sketchax.data.sources.listing import RUN_FILES, list_local_files
from sketchax.data.text import TextDataset
from sketchax.errors import UserError
from sketchax.migrations.data import open_for_reading
from sketchax.migrations.runs import infer_launch_directory
from sketchax.step.sharding import count_mesh_devices, make_mesh
from sketchax.tasks import Task, Weights
from sketchax.training import bindings, resume, run_files
from sketchax.training.data_paths import format_absolute_bindings, list_data_paths
from sketchax.training.experiment import Experiment, load_stored_experiment
from sketchax.training.loop_state import LoopState


class StoredRun:
    """One checkpoint of a run.

    Args:
        directory: The run directory.
        step: The checkpoint. The default is the newest valid one.

    Attributes:
        step: The checkpoint's step.
        loop_state: What it stores beside its arrays.
        bindings: The config that it was trained with.
        data_fingerprint: Identifies the data that it was trained on.
    """

    def __init__(self, directory: epath.Path, step: int | None = None) -> None:
        if not (directory / "config.gin").exists():
            raise UserError(f"{directory} is not a run directory: it has no config.gin.")
        self.directory = directory
        self.checkpoints = Checkpoints(directory, step=step)
        self.loop_state = LoopState.from_json(self.checkpoints.info())
        self.step = self.checkpoints.latest_step
        self.bindings = self.loop_state.bindings
        self.data_fingerprint = self.loop_state.data_fingerprint
        self._data_paths: list[str] = []
        self._has_changed_held_out = False

    def load_experiment(self, changes: ConfigArgs) -> Experiment:
        """Builds the run's experiment, with its artifacts.

        Args:
            changes: Files and bindings that override the run's config.

        Returns:
            The experiment. It uses one device if its mesh does not fit this machine.

        Raises:
            UserError: A change does not match the checkpoint.
        """
        config_text = (self.directory / "config.gin").read_bytes()
        no_changes = ConfigArgs(search_paths=changes.search_paths)
        original = load_stored_experiment(config_text, no_changes)
        launch_directory = self._find_launch_directory(config_text, original, no_changes)
        if launch_directory:
            config_text += format_absolute_bindings(original, launch_directory).encode()
        relocated = load_stored_experiment(config_text, no_changes)
        built = self._open_config(config_text, changes)
        experiment = built.value
        if isinstance(experiment.task.data, TextDataset):
            # The scores of a mixture keep the config's names for its sources, and not their absolute paths.
            absolute_names = getattr(relocated.value.task.data, "source_fractions", ())
            original_names = getattr(original.value.task.data, "source_fractions", ())
            experiment.task.data.rename_sources(dict(zip(absolute_names, original_names, strict=False)))

        allowed = bindings.find_optimizer_bindings(built.bindings, experiment.opt_param_names)
        allowed |= {name for name in built.bindings if bindings.get_change_policy(name) == "reading"}
        if forbidden := bindings.describe_forbidden_changes(self.bindings, built.bindings, allowed):
            raise UserError(f"The config does not match the checkpoint in {self.directory}: {forbidden}.")
        changed_names = [change["name"] for change in bindings.find_changes(self.bindings, built.bindings)]
        self._has_changed_held_out = any(name.endswith(".held_out") for name in changed_names)
        self._data_paths = list_data_paths(relocated) + list_data_paths(built)
        return _fit_to_local_devices(experiment)

    def may_have_trained_on_held_out(self, has_overrides: bool) -> bool:
        """Judges data whose fingerprint differs from the run's. Call `load_experiment` first.

        Args:
            has_overrides: Whether the user changed the config, and so may have asked for other data.

        Returns:
            Whether the run may have trained on the data that is held out now.
        """
        if self._has_changed_held_out:
            return True
        if has_overrides:
            return False
        # Release 0.1.0 recorded no launch directory. It may have split the data differently, and its runs must still
        # open. It did not for the default corpus, which differs only under another Python, with largely the same code.
        has_launch_directory = run_files.read_launch_directory(self.directory) is not None
        return has_launch_directory or bindings.uses_default_corpus(self.bindings)

    def depends_on_file(self, path: Path) -> bool:
        """Returns whether `path` is one of the run's own files or, after `load_experiment`, one of its data's."""
        run_directory = Path(os.path.realpath(self.directory))
        real_path = Path(os.path.realpath(path))
        if not os.path.isfile(real_path):  # noqa: PTH113 - Path.is_file raises in a directory that may not be read
            return False
        if real_path.is_relative_to(run_directory) and real_path.relative_to(run_directory).parts[0] in RUN_FILES:
            return True
        for data_path in self._data_paths:
            with contextlib.suppress(UserError):  # The data may be gone, or may not be files at all.
                if any(os.path.realpath(file) == str(real_path) for file in list_local_files(data_path)):
                    return True
        return False

    def prepare_warm_start(self, built: BuiltConfig[Experiment]) -> None:
        """Prepares the new run `built` to start from these weights. It must have this model, and gets the tokenizer."""
        resume.check_same_model(self.bindings, built, self.directory)
        built.value.task.use_artifacts(prepare_warm_start(self._read_artifacts()))
        print(f"Starting from the weights of {self.directory} at step {self.step}.")

    def restore_weights(self, abstract_weights: Weights) -> Weights:
        """Returns the trained weights, with the shardings of `abstract_weights`."""
        return self.checkpoints.restore(abstract_weights, only="weights")

    def restore_best_weights(self, task: Task, shardings: Weights | None = None) -> Weights:
        """Restores the weights to evaluate, which are an average if the run kept one.

        Args:
            task: The run's task.
            shardings: The sharding of each weight. The default is one device.

        Returns:
            The weights.
        """
        has_average = self.checkpoints.has("average")

        def create_abstract_weight(weight: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(weight.shape, "float32" if has_average else weight.dtype, sharding=sharding)

        shapes = jax.eval_shape(task.init, jax.random.key(0))
        sharding_prefix = shardings or jax.NamedSharding(make_mesh({"data": 1}), jax.P())
        abstract_weights = jax.tree.map(create_abstract_weight, shapes, jax.tree.broadcast(sharding_prefix, shapes))
        return self.checkpoints.restore(abstract_weights, only="average" if has_average else "weights")

    def _read_artifacts(self) -> dict[str, str]:
        return run_files.read_artifacts(self.directory, self.loop_state.artifact_digests)

    def _open_config(self, config_text: bytes, changes: ConfigArgs) -> BuiltConfig[Experiment]:
        built = load_stored_experiment(config_text, changes)
        built.value.task.use_artifacts(self._read_artifacts())
        open_for_reading(built.value.task.data, self.data_fingerprint)
        return built

    def _find_launch_directory(
        self, config_text: bytes, original: BuiltConfig[Experiment], no_changes: ConfigArgs
    ) -> Path | None:
        if recorded := run_files.read_launch_directory(self.directory):
            return Path(recorded)

        def has_data(directory: Path) -> bool:
            return format_absolute_bindings(original, directory) != ""

        def has_original_data(directory: Path) -> bool:
            relocated_text = config_text + format_absolute_bindings(original, directory).encode()
            try:
                data = self._open_config(relocated_text, no_changes).value.task.data
                return bool(data.fingerprint == self.data_fingerprint)
            except UserError:
                return False

        return infer_launch_directory(self.directory, has_data, has_original_data)


def _fit_to_local_devices(experiment: Experiment) -> Experiment:
    if experiment.mesh:
        fits = count_mesh_devices(experiment.mesh) <= jax.device_count()
    else:
        fits = experiment.batch_size % jax.device_count() == 0
    if not fits:
        experiment = dataclasses.replace(experiment, mesh={"data": 1})
    if experiment.batch_size % experiment.microbatches:
        experiment = dataclasses.replace(experiment, microbatches=1)
    return experiment
