"""Lets `sketchax eval` and `sketchax sample` read a model in Hugging Face's format like a run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from sketchax.config import BuiltConfig
from sketchax.config.flags import ConfigArgs
from sketchax.pretrained import Pretrained
from sketchax.step.sharding import make_mesh
from sketchax.training.experiment import Experiment, load_experiment

_FINE_TUNING_CONFIG = "configs/sm3_finetune_smollm2.gin"
_MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".jinja")


class PublishedModel:
    """A model as step 0 of fine-tuning it. It has the methods of `StoredRun` that those commands use.

    Args:
        source: A directory, or a name on the Hugging Face hub.
        overrides: The user's gin flags.

    Attributes:
        experiment: The fine-tuning experiment.
        has_data: Whether `overrides` give it data.
    """

    step = 0

    def __init__(self, source: str, overrides: ConfigArgs) -> None:
        self._directory = Path(source).expanduser()
        pretrained = Pretrained(source)
        settings = {
            "MODEL": source,
            "MESH": {"data": 1},
            "Transformer.weight_dtype": pretrained.read_weight_dtype(),
            "Experiment.eval_examples": None,
            "LanguageModel.sample_length": 400,
        }
        default_data: Any = _build_config(settings, ConfigArgs()).value.task.data
        context_length = pretrained.read_context_length()
        if default_data.sequence_length > context_length:
            settings["Text.sequence_length"] = context_length
        built = _build_config(settings, overrides)
        self.experiment = built.value
        self.has_data = built.bindings.get("Text.source", "None") != "None"

    def depends_on_file(self, path: Path) -> bool:
        """Returns whether `path` is one of the model's own files."""
        if path.suffix not in _MODEL_FILE_SUFFIXES or not path.exists() or not self._directory.exists():
            return False
        return path.parent.samefile(self._directory)

    def restore_best_weights(self, task: Any, shardings: Any = None) -> Any:
        """Returns the published weights of `task` with `shardings`, by default on one device."""
        shapes = jax.eval_shape(task.init, jax.random.key(0))
        shardings = shardings or jax.NamedSharding(make_mesh({"data": 1}), jax.P())
        leaf_shardings = jax.tree.broadcast(shardings, shapes)
        sharded_shapes = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, leaf_shardings)
        return task.load_pretrained_weights(sharded_shapes)


def _build_config(settings: Mapping[str, Any], overrides: ConfigArgs) -> BuiltConfig[Experiment]:
    bindings = [f"{name} = {value!r}" for name, value in settings.items()]
    files = (_FINE_TUNING_CONFIG, *overrides.files)
    return load_experiment(dataclasses.replace(overrides, files=files, bindings=(*bindings, *overrides.bindings)))
