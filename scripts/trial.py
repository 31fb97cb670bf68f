"""Trains a config in this process, with no run directory, for the benchmarks that compare losses."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from measure import Stepper

from sketchax.config import BuiltConfig
from sketchax.config.flags import ConfigArgs, format_binding
from sketchax.planning.memory import count_bytes, count_elements
from sketchax.step import Trainer
from sketchax.sweeps._runner import Runner
from sketchax.training import experiment

Settings = Mapping[str, object]  # Each is applied as if by --gin.NAME=VALUE.

_RUNNER = Runner()


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """The held-out metrics at the end of a run."""

    steps: int
    loss: float
    accuracy: float
    state_bytes_per_parameter: float


def load_config(files: Sequence[str], settings: Settings) -> BuiltConfig[experiment.Experiment]:
    """Returns the experiment of the gin `files` and `settings`, together with its bindings."""
    bindings = tuple(format_binding(name, str(value)) for name, value in settings.items())
    return experiment.load_experiment(ConfigArgs(tuple(files), bindings))


def load_experiment(files: Sequence[str], settings: Settings) -> experiment.Experiment:
    """Returns the experiment of the gin `files` and `settings`."""
    return load_config(files, settings).value


def create_stepper(trainer: Trainer) -> Stepper:
    """Returns a `Stepper` that trains on one batch repeatedly, for timing."""
    batch = next(trainer.iterate_batches(0))
    return Stepper(lambda state: trainer.step(state, batch)[0], trainer.init(0), compiled=True)


def tune_learning_rate[T](
    train: Callable[[float], T], initial_rate: float, get_loss: Callable[[T], float]
) -> tuple[float, T]:
    """Searches by factors of 2 until the best learning rate is bracketed.

    Args:
        train: Trains at a learning rate, and returns a result.
        initial_rate: The first learning rate.
        get_loss: Returns a result's loss. NaN counts as infinite.

    Returns:
        The best learning rate, and its result.
    """
    results: dict[float, T] = {}
    losses: dict[float, float] = {}
    best_rate = initial_rate
    while new_rates := [rate for rate in (best_rate, best_rate / 2, best_rate * 2) if rate not in results]:
        for rate in new_rates:
            results[rate] = train(rate)
            loss = get_loss(results[rate])
            losses[rate] = math.inf if math.isnan(loss) else loss
        best_rate = min(losses, key=losses.__getitem__)
    return best_rate, results[best_rate]


def train_steps(trainer: Trainer, seed: int, step_count: int) -> Any:
    """Returns the training state after `step_count` steps."""
    state = trainer.init(seed)
    batches = trainer.iterate_batches(seed)
    for _ in range(step_count):
        state, _metrics = trainer.step(state, next(batches))
    return state


def run_trial(files: Sequence[str], settings: Settings) -> TrialResult:
    """Trains a config to its last step. Like a sweep's trials, runs share data and compiled programs if they can."""
    config = load_config(files, settings)
    run = config.value
    trainer = _RUNNER.get_trainer(config)[1]
    state = train_steps(trainer, run.seed, run.steps)
    metrics = trainer.evaluate(state.best_weights, run.eval_examples)
    state_bytes_per_parameter = count_bytes(state.slots) / count_elements(state.weights)
    return TrialResult(run.steps, metrics["loss"], metrics["accuracy"], state_bytes_per_parameter)
