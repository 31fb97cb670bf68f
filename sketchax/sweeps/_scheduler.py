"""Runs a sweep from start to end: its checks, its trials and its report."""

import contextlib
import signal
from typing import TYPE_CHECKING

from etils import epath

from sketchax.errors import RunError, UserError, format_suggestion
from sketchax.storage import lock_directory
from sketchax.sweeps._cluster_executor import ClusterExecutor, stop_earlier_jobs
from sketchax.sweeps._local_executor import LocalExecutor
from sketchax.sweeps._registry import TrialRegistry
from sketchax.sweeps._signals import DeferredSignals
from sketchax.sweeps._spec import Sweep
from sketchax.sweeps._trial import LOG_FILE, RunOptions, SourceMismatchError, Trial
from sketchax.sweeps._values import Settings
from sketchax.utils import extras
from sketchax.utils.metric import Metric

if TYPE_CHECKING:
    from sketchax.report import Run
    from sketchax.sweeps._designs import Design

type _Executor = LocalExecutor | ClusterExecutor


def run_sweep(sweep: Sweep, directory: epath.Path, dry_run: bool = False) -> None:
    """Runs the trials that `directory` lacks, and writes the report.

    Args:
        sweep: The sweep.
        directory: Its output directory, which may hold trials of earlier launches.
        dry_run: Whether to only check and list the trials.

    Raises:
        UserError: A trial's config is invalid, or `directory` is locked or has trials of other settings or source.
        RunError: No trial reached its last step, or the source was edited during the sweep.
        RunInterrupted: SIGTERM or SIGINT arrived. The running trials have saved.
    """
    _require_extras(sweep)
    with DeferredSignals(signal.SIGTERM, signal.SIGINT) as signals, contextlib.ExitStack() as stack:
        directory_existed = directory.exists()
        if directory_existed and not dry_run:
            stack.enter_context(lock_directory(directory))
        with contextlib.closing(_create_executor(sweep, directory, signals)) as executor:
            from sketchax import report  # This import is slow, so it overlaps with the start of the first worker.

            report.check_output_directory(directory)
            scheduler = _Scheduler(sweep, directory, executor)
            if not directory_existed and not dry_run:  # After the checks, so that an error creates no directory.
                stack.enter_context(lock_directory(directory))
            scheduler.load_stored_trials()
            if dry_run:
                scheduler.print_trials()
                return
            stop_earlier_jobs(directory)
            print(f"Sweep directory: {directory}")
            runs = scheduler.run_trials()
        table = report.write_report([directory], directory, sweep.metric, baseline=sweep.baseline)
        print(f"\n{table}\n\nWrote results.csv and report.html in {directory}")
    if not any(run.status == "done" for run in runs):
        raise RunError("No trial reached its last step.")


def _require_extras(sweep: Sweep) -> None:
    extras.require_extra("report", suggested_extra="sweep")
    if sweep.has_search:
        extras.import_optional("optuna")
    if sweep.cluster:
        extras.import_optional("submitit")
    if sweep.wandb_project:
        extras.import_optional("wandb")


def _create_executor(sweep: Sweep, directory: epath.Path, signals: DeferredSignals) -> _Executor:
    if sweep.cluster:
        return ClusterExecutor(signals, sweep.create_pool_options(), directory)
    return LocalExecutor(signals)


class _Scheduler:
    """Passes trials from the designs to the executor. The constructor checks every trial that is known in advance."""

    def __init__(self, sweep: Sweep, directory: epath.Path, executor: _Executor) -> None:
        from sketchax.sweeps import _designs

        self._sweep = sweep
        self._executor = executor
        self._registry = TrialRegistry(sweep, directory, executor.check_config)
        self._queue: list[Trial] = []
        self._runs: dict[Trial, Run | None] = {}  # None until the trial has ended.
        self._rounds: dict[Design, list[Trial]] = {}  # The trials that each unfinished design waits for.
        if sweep.baseline:
            _designs.check_baseline(sweep)
        for cell in _designs.list_cells(sweep):
            design = _designs.create_design(sweep, cell, self._resolve_values)
            self._rounds[design] = next(design)
            known_trials = [*_designs.generate_probes(sweep, cell), *self._rounds[design]]
            budgets = [self._registry.check_trial(trial).budget for trial in known_trials]
            _designs.check_budgets(cell, budgets)

    def load_stored_trials(self) -> None:
        self._registry.load_stored_trials(self._list_awaited_trials())

    def print_trials(self) -> None:
        trials = dict.fromkeys(map(self._registry.register_trial, self._list_awaited_trials()))
        for trial in trials:
            print(f"{trial.status:9}{trial.directory.name}")
        noun = "trial" if len(trials) == 1 else "trials"
        summary = f"{len(trials)} {noun}, all checked."
        if self._sweep.rates or self._sweep.has_search:
            summary += " More follow from their results."
        print(summary)

    def run_trials(self) -> list["Run"]:
        """Runs all designs to their end, and returns the runs of their trials."""
        allocation = self._executor.allocate_workers(self._registry.check_results.values(), self._sweep.workers)
        for design, trials in self._rounds.items():
            self._rounds[design] = [self._schedule_trial(trial) for trial in trials]
        self._advance_designs()
        summary = f"Trials: {len(self._queue)} to run, {self._count_ended_trials()} from earlier."
        if self._queue:
            summary += f" {allocation}"
        print(summary, flush=True)

        metric = Metric(self._sweep.metric)
        options = RunOptions(str(metric), metric.sign, self._sweep.wandb_project)
        while self._rounds:
            ended_trials = self._executor.poll_trials(self._queue, options)
            for trial in ended_trials:
                self._finish_trial(trial)
            if ended_trials:
                self._advance_designs()
        return [run for run in self._runs.values() if run]

    def _resolve_values(self, trial: Trial) -> Settings:
        result = self._registry.check_trial(trial)
        return result.macros | result.bindings

    def _list_awaited_trials(self) -> list[Trial]:
        return [trial for trials in self._rounds.values() for trial in trials]

    def _count_ended_trials(self) -> int:
        return sum(run is not None for run in self._runs.values())

    def _finish_trial(self, trial: Trial) -> None:
        if trial.has_source_mismatch:  # Every later trial would fail too.
            message = str(trial.error)
            trial.save_status("pending")
            raise SourceMismatchError(message)
        run = self._read_run(trial)
        self._runs[trial] = run
        progress = f"[{self._count_ended_trials()}/{len(self._runs)}]"
        print(f"{progress} {trial.directory.name}: {_describe_result(trial, run, self._sweep.metric)}", flush=True)

    def _advance_designs(self) -> None:
        """Sends each design the runs of its round once all have ended, and schedules its next round."""
        for design in list(self._rounds):
            while all(self._runs[trial] for trial in self._rounds[design]):
                runs = [run for trial in self._rounds[design] if (run := self._runs[trial])]
                try:
                    trials = design.send(runs)
                except StopIteration:
                    del self._rounds[design]
                    break
                self._rounds[design] = [self._schedule_trial(trial) for trial in trials]
        for trial in self._registry.outdated_trials:
            trial.save_status(trial.status, trial.error)
        self._registry.outdated_trials.clear()

    def _schedule_trial(self, trial: Trial) -> Trial:
        """Queues `trial` unless it has a final result already. Returns the registered trial that equals it."""
        check_error = None
        try:
            self._registry.check_trial(trial)
        except SourceMismatchError:
            raise
        except (UserError, RunError) as error:  # A point inside valid ranges can still be invalid.
            check_error = str(error)
        trial = self._registry.register_trial(trial)
        if trial in self._runs:
            return trial
        if check_error:
            trial.save_status("crashed", check_error)
            print(f"{trial.directory.name}: crashed, {check_error.splitlines()[-1]}", flush=True)

        final_statuses = ["done", "diverged"]
        if trial.is_searched or check_error:  # A search's later rounds depend on these results, so none is retried.
            final_statuses += ["pruned", "crashed"]
        self._runs[trial] = None
        if trial.status in final_statuses and not trial.has_source_mismatch:
            run = self._read_run(trial)
            if run.status in final_statuses:
                self._runs[trial] = run
        if self._runs[trial] is None:
            self._queue.append(trial)
        return trial

    def _read_run(self, trial: Trial) -> "Run":
        from sketchax.report import read_runs

        metric = self._sweep.metric
        [run] = read_runs([trial.directory], metric)
        if run.status == "done" and metric not in run.values:
            raise UserError(f"{run.name} has no metric {metric!r}.{format_suggestion(metric, run.values)}")
        return run


def _describe_result(trial: Trial, run: "Run", metric: str) -> str:
    if trial.status == "done":
        return f"done, {metric} {run.get_value(metric):.5g}"
    last_line = (trial.error or "").rpartition("\n")[2]
    description = f"{trial.status}, {last_line.removeprefix('The run diverged: ')}"
    log_path = trial.directory / LOG_FILE
    if trial.status == "crashed" and log_path.exists():
        description += f" (see {log_path})"
    return description
