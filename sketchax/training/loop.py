"""The training loop: the host's side of a run."""

import dataclasses
import json
import math
import time
from collections.abc import Callable

import jax

from sketchax import hosts
from sketchax.checkpoint import Checkpoints
from sketchax.errors import DivergenceError, RunInterrupted, check_integer
from sketchax.step import State, Trainer
from sketchax.step.sharding import gather_to_host
from sketchax.step.train_step import Metrics
from sketchax.tasks import Weights
from sketchax.training.evaluation import compute_held_out_scores, format_scores
from sketchax.training.loop_state import LoopState
from sketchax.training.profiler import Profiler
from sketchax.training.progress import Progress
from sketchax.training.throughput import Throughput
from sketchax.training.writers import RunLog

OnEvaluation = Callable[[int, dict[str, float]], None]


@dataclasses.dataclass(frozen=True)
class LoopIntervals:
    """The length of a run and its intervals, in steps. The last step always evaluates, saves and logs.

    Attributes:
        steps: The last step.
        eval_every: The steps between evaluations.
        checkpoint_every: The steps between checkpoints.
        log_every: The steps between lines of metrics.jsonl.
        eval_examples: The maximum number of examples in an evaluation, or None for all.
    """

    steps: int
    eval_every: int
    checkpoint_every: int
    log_every: int
    eval_examples: int | None

    def __post_init__(self) -> None:
        check_integer("STEPS", self.steps, minimum=1, maximum=2**31 - 1)
        check_integer("EVAL_EVERY", self.eval_every, minimum=1)
        check_integer("CHECKPOINT_EVERY", self.checkpoint_every, minimum=1)
        check_integer("LOG_EVERY", self.log_every, minimum=1)
        if self.eval_examples is not None:
            check_integer("eval_examples", self.eval_examples, minimum=1)


class TrainingLoop:
    """One launch of a run: from a state to the last step, or to a stop signal.

    Args:
        trainer: The compiled step and its data.
        state: The state to start from, which is donated.
        loop_state: Advances with `state`, and is saved with it.
        intervals: When to evaluate, save and log.
        checkpoints: Where to save.
        log: Where to log. Only the primary host has one.
        throughput: Converts examples and seconds to rates.
        on_evaluation: Gets the step and the scores of each evaluation, and may end the run by raising.

    Attributes:
        state: The latest state.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: State,
        loop_state: LoopState,
        intervals: LoopIntervals,
        checkpoints: Checkpoints,
        log: RunLog | None,
        throughput: Throughput,
        on_evaluation: OnEvaluation | None = None,
    ) -> None:
        self.state = state
        self._trainer = trainer
        self._loop_state = loop_state
        self._intervals = intervals
        self._checkpoints = checkpoints
        self._log = log
        self._throughput = throughput
        self._on_evaluation = on_evaluation
        self._launch_step = int(state.step)
        self._launch_position = loop_state.position
        self._launch_seconds = loop_state.train_seconds
        self._progress = Progress(self._launch_step, intervals.steps, trainer.task.unit)
        self._restart_timer(self._launch_step)

    def score_initial_weights(self) -> None:
        """Logs the held-out scores as step 0, so that a fine-tune shows what it gained."""
        scores = self._score_split("eval")
        self._write_metrics(0, scores)
        print(f"step 0: {format_scores(scores)}", flush=True)

    def train_to_end(self, profiler: Profiler) -> None:
        """Trains to the last step and saves it. `score_last_step` then evaluates and logs it.

        Args:
            profiler: Captures some of the steps.

        Raises:
            RunInterrupted: A stop signal came, and the run has saved.
            DivergenceError: The loss or the state is not finite.
        """
        intervals = self._intervals
        batches = self._trainer.iterate_batches(self._loop_state.seed, self._loop_state.position)
        with self._progress, hosts.StopSignals() as stop_signals, profiler:
            self._toggle_profiler(profiler, self._launch_step)
            self._restart_timer(self._launch_step)
            batch = next(batches)
            pending_metrics = None
            for step in range(self._launch_step + 1, intervals.steps + 1):
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    self.state, metrics = self._trainer.step(self.state, batch)
                self._loop_state.position += self._trainer.batch_size
                batch = next(batches)
                self._toggle_profiler(profiler, step)
                self._checkpoints.raise_if_failed()
                if pending_metrics:  # Fetched only now, so that the device has its next step queued meanwhile.
                    self._write_metrics(step - 1, self._check_metrics(step - 1, pending_metrics))
                    pending_metrics = None

                is_last = step == intervals.steps
                should_log = step % intervals.log_every == 0 and not is_last
                should_evaluate = step % intervals.eval_every == 0 and not is_last
                should_save = step % intervals.checkpoint_every == 0 or is_last
                stop_signal = stop_signals.poll_after_step(metrics["train/loss"])
                if not (should_evaluate or should_save or stop_signal):
                    if should_log:
                        pending_metrics = metrics
                    if step == self._launch_step + 1:
                        self._fetch_metrics(step, metrics)
                    continue

                rates = self._stop_timer(step)
                values = self._check_metrics(step, metrics)
                scores = self._score_state(["eval"]) if should_evaluate else {}
                is_logged = should_log or should_evaluate
                if is_logged:
                    self._write_metrics(step, values | scores)
                if should_evaluate:
                    self._progress.print_line(f"step {step}: {format_scores(scores)}")
                self._record_timing(step, rates)
                stop_signal = stop_signal or stop_signals.poll_signal()
                if stop_signal or should_save:
                    self._save_checkpoint(step, values, is_logged)
                if stop_signal or is_last:
                    self._checkpoints.wait()
                    stop_signal = stop_signal or stop_signals.poll_signal()
                if stop_signal:
                    message = f"Stopped and saved at step {step}. The same command on this directory resumes."
                    raise RunInterrupted(message, stop_signal)
                if should_evaluate and self._on_evaluation:
                    self._on_evaluation(step, scores)
                self._restart_timer(step)

    def score_last_step(self) -> Weights | None:
        """Logs the last step with all its scores. They may be slow, which is why the step is saved first.

        Returns:
            The result of `collect_best_weights`, which consumes `state`.
        """
        task = self._trainer.task
        task.check_model(self.state.best_weights)  # Again, since a head that starts at zero initially hides a leak.
        splits = ["eval", "test"] if task.data.test_size else ["eval"]
        scores = self._score_state(splits)
        weights = collect_best_weights(self._trainer, self.state)

        def measure_task() -> dict[str, float]:
            measured = {}
            for split in splits:
                if weights is not None and math.isfinite(scores[f"{split}/loss"]):
                    for name, value in task.measure(weights, split).items():
                        measured[f"{split}/{name}"] = float(value)
            return measured

        scores |= hosts.run_on_primary_host(measure_task)
        self._write_metrics(self._intervals.steps, self._loop_state.metrics | scores)
        if self._on_evaluation:
            self._on_evaluation(self._intervals.steps, scores)
        return weights

    def _restart_timer(self, step: int) -> None:
        self._timer_start = time.perf_counter()
        self._timer_step = step

    def _stop_timer(self, step: int) -> dict[str, float]:
        """Waits for the device, adds the elapsed time to the run's, and returns the rates since the timer started."""
        jax.block_until_ready(self.state)
        seconds = time.perf_counter() - self._timer_start
        loop_state = self._loop_state
        loop_state.train_seconds += seconds
        loop_state.throughput = self._throughput.compute_rates(
            loop_state.position - self._launch_position, loop_state.train_seconds - self._launch_seconds
        )
        return self._throughput.compute_rates((step - self._timer_step) * self._trainer.batch_size, seconds)

    def _toggle_profiler(self, profiler: Profiler, step: int) -> None:
        """Starts or stops the profiler if that is due. The timer excludes the time that this takes."""
        if not profiler.is_due(step):
            return
        jax.block_until_ready(self.state)
        start = time.perf_counter()
        if note := profiler.toggle_trace():
            self._progress.print_line(note)
        self._timer_start += time.perf_counter() - start

    def _fetch_metrics(self, step: int, metrics: Metrics) -> dict[str, float]:
        """Copies a step's metrics from the device, and updates the progress display."""
        batch_size = self._trainer.batch_size
        values = {name: float(value) for name, value in metrics.items()}
        target_count = values.pop("train/targets")
        units_per_step = self._throughput.row_tokens * batch_size or target_count
        rate = units_per_step * (step - self._timer_step) / (time.perf_counter() - self._timer_start)
        self._progress.update(step, values["train/loss"], rate)
        example_count = self._launch_position + (step - self._launch_step) * batch_size
        return values | self._throughput.count_tokens(example_count)

    def _check_metrics(self, step: int, metrics: Metrics) -> dict[str, float]:
        """Returns the values to log, or logs them and raises if too many consecutive steps were skipped."""
        values = self._fetch_metrics(step, metrics)
        streak = int(values.pop("train/streak"))
        if streak >= min(self._trainer.train_step.max_skipped_steps, self._intervals.steps):
            self._write_metrics(step, values)
            raise DivergenceError(f"the loss or gradient was not finite in step {step - streak + 1} and those after it")
        return values

    def _write_metrics(self, step: int, values: dict[str, float]) -> None:
        if self._log:
            self._log.write(step, values)
        if not math.isfinite(values.get("eval/loss", 0)):
            raise DivergenceError(f"the held-out loss after step {step} is not finite")

    def _score_state(self, splits: list[str]) -> dict[str, float]:
        scores = self._trainer.compute_diagnostics(self.state.slots)
        for split in splits:
            scores |= self._score_split(split)
        return scores

    def _score_split(self, split: str) -> dict[str, float]:
        scores = compute_held_out_scores(self._trainer, self.state.best_weights, self._intervals.eval_examples, split)
        return {f"{split}/{name}": value for name, value in scores.items()}

    def _record_timing(self, step: int, rates: dict[str, float]) -> None:
        """Rewrites timing.jsonl. Times are kept out of metrics.jsonl, which is then the same after any resume."""
        self._loop_state.add_timing(step, rates)
        if not self._log:
            return
        lines = []
        for entry in self._loop_state.timing:
            record = {"step": entry.step, "train_seconds": entry.train_seconds, **entry.rates}
            lines.append(json.dumps(record) + "\n")
        self._log.replace("timing.jsonl", "".join(lines))

    def _save_checkpoint(self, step: int, values: dict[str, float], is_logged: bool) -> None:
        if not self._trainer.is_finite(self.state):
            if not is_logged:
                self._write_metrics(step, values)
            raise DivergenceError(f"the state after step {step} is not finite")
        if self._log:
            self._log.flush()
        loop_state = self._loop_state
        loop_state.metrics = values
        loop_state.iterator_state = self._trainer.task.data.get_iterator_state(loop_state.position)
        self._checkpoints.save(step, self.state, loop_state.to_json())


def collect_best_weights(trainer: Trainer, state: State) -> Weights | None:
    """Gets the weights to evaluate onto one host, for sampling. Every host must call it.

    Args:
        trainer: The run's trainer.
        state: The final state. With several hosts, its weights and slots are deleted.

    Returns:
        The weights. Of several hosts, only the primary one gets them, and only if they fit its devices.
    """
    if hosts.get_process_count() == 1:
        return state.best_weights
    unused_weights = None if state.average is None else state.weights
    for leaf in jax.tree.leaves((state.slots, unused_weights)):
        leaf.delete()
    weights = gather_to_host(state.best_weights, trainer.task.weight_axes, hosts.is_primary_host())
    if weights is None and hosts.is_primary_host():
        print("The weights do not fit one host's devices, so there is no sample, and no score that needs one.")
    return weights
