"""A pool of local worker processes.

Unlike `ProcessPoolExecutor`, it gives each worker its own environment, lets the caller choose the worker of a task,
and survives the death of a worker.
"""

import contextlib
import dataclasses
import multiprocessing.connection
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sketchax.errors import RunError
from sketchax.jobs._errors import deserialize_error

_POLL_SECONDS = 0.2


class Worker:
    """The pool's handle of one worker process.

    Attributes:
        environment: The variables that the process has in addition to those of its parent.
        is_ready: Whether the process has created its handler.
        task: The task in progress, or None.
    """

    def __init__(self, create_handler: Callable[[], object], environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.is_ready = False
        self.task: Any = None
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "sketchax.jobs._worker_main", str(descriptor)],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        self._send_request(create_handler)

    @property
    def is_idle(self) -> bool:
        return self.is_ready and self.task is None

    def submit_task(self, task: object, method_name: str, *arguments: Any) -> None:
        """Starts a call of the handler's method.

        Args:
            task: Identifies the call in its `TaskResult`. It must not be None.
            method_name: The method to call.
            *arguments: Its picklable arguments.
        """
        self.task = task
        self._send_request((method_name, arguments))

    def receive_response(self) -> Any:
        """Returns the value of the pending request.

        Raises:
            UserError: The handler raised it.
            RunError: The handler raised any other exception, or the process died.
        """
        self.task = None
        try:
            value, serialized_error = self.connection.recv()
        except (EOFError, OSError):
            raise RunError(_describe_exit(self.process.wait())) from None
        if serialized_error is not None:
            raise deserialize_error(serialized_error)
        self.is_ready = True
        return value

    def close(self) -> None:
        """Kills the process."""
        self.process.kill()
        self.process.wait()
        self.connection.close()

    def _send_request(self, request: object) -> None:
        with contextlib.suppress(OSError):  # `receive_response` reports that the process died.
            self.connection.send(request)


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """The `value` that `worker` returned for `task`, or the `error` that ended it."""

    worker: Worker
    task: Any
    value: Any = None
    error: Exception | None = None


class ProcessPool:
    """Worker processes that each hold one handler object. They start on demand.

    Args:
        create_handler: A picklable function that each worker calls once.
        environments: The additional environment variables of each worker. Its length limits the number of workers.
        check_signals: Called while waiting. It may raise to interrupt the wait.

    Attributes:
        workers: The workers that have been started.
    """

    def __init__(
        self,
        create_handler: Callable[[], object],
        environments: Sequence[Mapping[str, str]],
        check_signals: Callable[[], None] = lambda: None,
    ) -> None:
        self.workers: list[Worker] = []
        self._create_handler = create_handler
        self._environments = list(environments)
        self._check_signals = check_signals

    def set_environments(self, environments: Sequence[Mapping[str, str]]) -> None:
        """Replaces the `environments`, and removes each worker that has none of them."""
        self._environments = list(environments)
        for worker in list(self.workers):
            if worker.environment not in environments:
                self.remove_worker(worker)

    def start_workers(self, task_count: int) -> None:
        """Starts workers until `task_count` of them have no task, or until the pool is full."""
        for worker in list(self.workers):
            if worker.is_idle and worker.process.poll() is not None:
                self.remove_worker(worker)
        free_environments = list(self._environments)
        for worker in self.workers:
            free_environments.remove(worker.environment)
        available_count = sum(worker.task is None for worker in self.workers)
        for environment in free_environments[: max(0, task_count - available_count)]:
            self.workers.append(Worker(self._create_handler, environment))

    def list_idle_workers(self) -> list[Worker]:
        """Returns the workers that can take a task now."""
        return [worker for worker in self.workers if worker.is_idle]

    def call_method(self, method_name: str, *arguments: Any) -> Any:
        """Calls a method of the handler in a worker that has no task, and waits for it. The pool must have room.

        Args:
            method_name: The method to call.
            *arguments: Its picklable arguments.

        Returns:
            The method's return value.
        """
        self.start_workers(1)
        available_workers = [worker for worker in self.workers if worker.task is None]
        worker = max(available_workers, key=lambda worker: worker.is_ready)
        if not worker.is_ready:
            self._wait_for_response(worker)
        worker.submit_task(method_name, method_name, *arguments)
        try:
            return self._wait_for_response(worker)
        except BaseException:
            if worker.task is not None:  # The wait was interrupted, and the response would reach the next caller.
                self.remove_worker(worker)
            raise

    def collect_results(self) -> list[TaskResult]:
        """Waits a fraction of a second for responses.

        Returns:
            The results of the tasks that have ended.

        Raises:
            RunError: A worker failed to start.
        """
        responding_workers = _poll_workers([worker for worker in self.workers if not worker.is_idle])
        self._check_signals()
        for worker in responding_workers:
            if not worker.is_ready:
                worker.receive_response()
        return [_receive_result(worker) for worker in responding_workers if worker.task is not None]

    def interrupt_tasks(self) -> Iterator[TaskResult]:
        """Sends SIGTERM to the busy workers until their tasks have ended, and yields the results."""
        while busy_workers := [worker for worker in self.workers if worker.task is not None]:
            for worker in busy_workers:
                worker.process.terminate()
            for worker in _poll_workers(busy_workers):
                yield _receive_result(worker)

    def remove_worker(self, worker: Worker) -> None:
        """Kills `worker`. A new one can start in its environment."""
        self.workers.remove(worker)
        worker.close()

    def close(self) -> None:
        """Kills all workers."""
        for worker in list(self.workers):
            self.remove_worker(worker)

    def _wait_for_response(self, worker: Worker) -> Any:
        while True:
            has_response = worker.connection.poll(_POLL_SECONDS)
            self._check_signals()
            if has_response:
                return worker.receive_response()


def _poll_workers(workers: Sequence[Worker]) -> list[Worker]:
    """Returns the `workers` that respond or die within the polling interval."""
    readable = multiprocessing.connection.wait([worker.connection for worker in workers], _POLL_SECONDS)
    return [worker for worker in workers if worker.connection in readable]


def _receive_result(worker: Worker) -> TaskResult:
    task = worker.task
    try:
        return TaskResult(worker, task, value=worker.receive_response())
    except Exception as error:
        return TaskResult(worker, task, error=error)


def _describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"The worker process exited with status {return_code}."
    signal_number = -return_code
    message = f"The worker process was killed by signal {signal_number} ({signal.strsignal(signal_number)})."
    if signal_number == signal.SIGKILL:
        message += " It may have run out of memory: try fewer --workers."
    return message
