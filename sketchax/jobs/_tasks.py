"""Runs a fixed list of independent tasks. A cluster job runs its part of the list in a local pool."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from etils import epath

from sketchax.errors import RunError
from sketchax.jobs._cluster_pool import ClusterPool
from sketchax.jobs._errors import deserialize_error, serialize_error
from sketchax.jobs._options import PoolOptions, count_cpu_cores
from sketchax.jobs._process_pool import ProcessPool
from sketchax.storage import get_local_directory

type EnvironmentFunction[T] = Callable[[Sequence[T], int], Mapping[str, str]]

_ERROR_FILE = "error.json"


def run_tasks[T](
    run_task: Callable[[T], object],
    tasks: Sequence[T],
    options: PoolOptions,
    *,
    job_name: str,
    log_directory: epath.Path,
    on_task_done: Callable[[T], object] = lambda task: None,
    get_environment: EnvironmentFunction[T] | None = None,
) -> None:
    """Calls `run_task` on each of the `tasks`, and stops at the first error.

    Args:
        run_task: A picklable function, which is sent to each process once. It must be idempotent, since a requeued
            job runs all of its tasks again.
        tasks: Its picklable arguments.
        options: Where to run. The default is a process for each core. A single worker is this process.
        job_name: The name of the cluster jobs.
        log_directory: The parent directory of the cluster jobs' logs. One in a bucket is mapped into the cache.
        on_task_done: Called in this process with each completed task.
        get_environment: A picklable function from a machine's tasks and its number of worker processes to their
            additional environment variables.

    Raises:
        UserError: A task raised it, or submitit rejected `options.submitit`.
        RunError: A task failed, a worker was killed, or a job ended early.
    """
    runner = _TaskRunner(run_task, get_environment)
    if not options.cluster:
        runner.run_locally(tasks, options.worker_count, on_task_done)
        return
    local_log_directory = get_local_directory(log_directory, "jobs")
    with contextlib.closing(ClusterPool(options, local_log_directory, {"name": job_name})) as pool:
        runner.run_on_cluster(tasks, pool, on_task_done)


@dataclasses.dataclass(frozen=True)
class _TaskRunner[T]:
    """Distributes the tasks. Each worker process has a copy as its handler, and each job has one."""

    run_task: Callable[[T], object]
    get_environment: EnvironmentFunction[T] | None

    def run_locally(self, tasks: Sequence[T], worker_count: int | None, on_task_done: Callable[[T], object]) -> None:
        process_count = min(worker_count or count_cpu_cores(), len(tasks))
        if process_count <= 1:
            for task in tasks:
                self.run_task(task)
                on_task_done(task)
            return
        environment: Mapping[str, str] = {}
        if self.get_environment:
            environment = self.get_environment(tasks, process_count)
        create_handler = functools.partial(_TaskRunner, self.run_task, None)
        pending_indices = collections.deque(range(len(tasks)))
        with contextlib.closing(ProcessPool(create_handler, [environment] * process_count)) as pool:
            while pending_indices or any(worker.task is not None for worker in pool.workers):
                pool.start_workers(len(pending_indices))
                for worker in pool.list_idle_workers()[: len(pending_indices)]:
                    index = pending_indices.popleft()
                    worker.submit_task(index, "run_task", tasks[index])
                for result in pool.collect_results():
                    if result.error:
                        raise result.error
                    on_task_done(tasks[result.task])

    def run_on_cluster(self, tasks: Sequence[T], pool: ClusterPool, on_task_done: Callable[[T], object]) -> None:
        job_count = min(pool.max_job_count, len(tasks))
        specs = {}
        for index in range(job_count):
            spec = _JobSpec(self, tasks[index::job_count], pool.directory / f"{index}.done")
            specs[pool.submit_job(spec)] = spec
        error_path = pool.directory / _ERROR_FILE
        failed_count = 0
        while pool.jobs:
            ended_jobs = pool.collect_ended_jobs()
            if error_path.exists():
                raise deserialize_error(error_path.read_text())
            for job in ended_jobs:
                if specs[job].done_marker.exists():
                    for task in specs[job].tasks:
                        on_task_done(task)
                else:
                    failed_count += 1
        if failed_count:
            raise RunError(
                f"{failed_count} of {job_count} jobs ended early. See the logs in {pool.directory}. "
                "Run the same command again to resume."
            )


@dataclasses.dataclass(frozen=True)
class _JobSpec[T]:
    """The function of one job. It creates `done_marker` on success, and the error file beside it on failure."""

    runner: _TaskRunner[T]
    tasks: Sequence[T]
    done_marker: Path

    def __call__(self) -> None:
        try:
            self.runner.run_locally(self.tasks, None, lambda task: None)
        except Exception as error:
            temporary_path = self.done_marker.with_suffix(".error")
            temporary_path.write_text(serialize_error(error))
            temporary_path.replace(self.done_marker.with_name(_ERROR_FILE))
            raise
        self.done_marker.touch()
