"""The checkpoints of one run: choosing the one to read, and saving in the background."""

import contextlib
import copy
import functools
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from etils import epath

from sketchax.checkpoint._directory import StepDirectory
from sketchax.checkpoint._reading import Checkpoint, CheckpointRemovedError, CorruptCheckpointError
from sketchax.checkpoint._writing import CheckpointWriter
from sketchax.errors import RunError, UserError, check_integer
from sketchax.hosts import HostGroup
from sketchax.storage import resolve_run_directory, wrap_storage_errors


class Checkpoints:
    """The checkpoints of one run. Only `save` and `quarantine_corrupt_steps` modify its directory.

    Leaving the context waits for the last save, and raises a `RunError` if it failed. Under `jax.distributed`, all
    processes must make the same calls in the same order, and they get the same results.

    Args:
        directory: The run directory, local or `gs://`.
        keep: How many of the newest checkpoints `save` keeps. At least 2.
        step: The step to read. None is the newest valid one: corrupt ones are then reported on stderr, and reading
            raises a `RunError` if all are corrupt.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int = 3, step: int | None = None) -> None:
        check_integer("The number of checkpoints to keep", keep, minimum=2)
        self._directory = StepDirectory(resolve_run_directory(directory) / "checkpoints")
        self._keep_count = keep
        self._selected_step = step
        self._is_own_save = False  # Whether this object saved the selected step, which then needs no verification.
        self._verification_results: dict[int, Checkpoint | CorruptCheckpointError] = {}
        self._skipped_steps: list[int] = []
        self._pending_save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self.wait()
        except RunError as save_error:
            if not isinstance(error, Exception):
                raise
            error.add_note(str(save_error))  # The first failure is the one to report.

    @property
    def steps(self) -> list[int]:
        """The complete steps in ascending order, whether valid or corrupt."""
        self.wait()
        return HostGroup().run_on_primary_host(self._directory.steps.list_published)

    @property
    def quarantined_paths(self) -> list[epath.Path]:
        """The corrupt checkpoints that `quarantine_corrupt_steps` has moved."""
        return self._directory.list_quarantined()

    @property
    def latest_step(self) -> int | None:
        """The step that is read, or the one that is being saved. None if the run has no checkpoint."""
        if self._selected_step is None:
            self._selected_step = self._find_newest_valid_step()
        elif not self._is_own_save:
            self.verify(self._selected_step)
        return self._selected_step

    def get_path(self, step: int) -> epath.Path:
        """Returns the directory of the checkpoint of `step`."""
        return self._directory.steps.get_path(step)

    def verify(self, step: int) -> Checkpoint:
        """Checks a checkpoint's files against their checksums. Only the first call for a step reads them.

        Args:
            step: One of `steps`.

        Returns:
            The checkpoint.

        Raises:
            CorruptCheckpointError: A file differs or is missing.
            CheckpointRemovedError: A live run deleted the checkpoint meanwhile.
        """
        if step not in self._verification_results:
            self._verification_results[step] = self._verify_files(step)
        result = self._verification_results[step]
        if isinstance(result, CorruptCheckpointError):
            raise result
        return result

    def info(self) -> dict[str, Any]:
        """Returns a copy of the `info` that the checkpoint of `latest_step` was saved with."""
        return copy.deepcopy(self._get_selected_checkpoint().info)

    def has(self, field: str) -> bool:
        """Returns whether the stored state has arrays under the top-level `field`, such as "average"."""
        return bool(self._get_selected_checkpoint().get_field_leaves(field))

    def restore(self, abstract: Any, only: str | None = None) -> Any:
        """Restores the checkpoint of `latest_step`, on any mesh.

        Args:
            abstract: A pytree of `jax.ShapeDtypeStruct`, which must match the stored names, shapes and dtypes.
            only: The top-level field that `abstract` describes, such as "weights", or None for the whole state.

        Returns:
            The arrays, with the structure and the shardings of `abstract`.
        """
        return self._get_selected_checkpoint().restore(abstract, only)

    def quarantine_corrupt_steps(self) -> None:
        """Moves each corrupt checkpoint that is newer than `latest_step` to `<step>.damaged`."""
        if self.latest_step is None:
            return
        hosts = HostGroup()
        while self._skipped_steps:
            step = self._skipped_steps.pop()
            with wrap_storage_errors(f"Cannot move {self.get_path(step)}"):
                new_path = hosts.run_on_primary_host(functools.partial(self._directory.quarantine_step, step))
            del self._verification_results[step]
            _print_warning(hosts, f"Moved the damaged checkpoint of step {step} to {new_path}.")

    def save(self, step: int, state: Any, info: dict[str, Any]) -> None:
        """Starts to write a checkpoint in the background.

        Args:
            step: Greater than all of `steps`.
            state: A pytree of arrays. They may be donated as soon as this returns.
            info: A JSON object. It may be modified as soon as this returns.
        """
        self.quarantine_corrupt_steps()  # Otherwise a corrupt step could be kept instead of a valid one.
        step = int(step)
        existing_steps = self.steps
        error_prefix = f"Cannot save step {step} in {self._directory.path}"
        if existing_steps and step <= existing_steps[-1]:
            raise RunError(f"{error_prefix}: it already contains step {existing_steps[-1]}.")

        hosts = HostGroup()
        staged_steps = self._directory.steps
        # Orbax runs its own event loop, which the caller's thread may not allow.
        executor = ThreadPoolExecutor(1)
        try:
            with wrap_storage_errors(error_prefix):
                writer = CheckpointWriter(staged_steps.get_staging_path(step), state, info, error_prefix)
                hosts.run_on_primary_host(lambda: staged_steps.start_staging(step))
                executor.submit(hosts.run_on_all_hosts, writer.start_writing).result()
            self._pending_save = executor.submit(self._finish_save, step, writer, hosts, error_prefix)
        finally:
            executor.shutdown(wait=False)
        self._selected_step = step
        self._is_own_save = True
        if writer.borrows_state:
            self.wait()

    def raise_if_failed(self) -> None:
        """Raises a `RunError` if the last save has already failed. It neither blocks nor involves another process."""
        if self._pending_save is not None and self._pending_save.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is complete and visible, or raises a `RunError` if it failed."""
        pending_save = self._pending_save
        if pending_save is None:
            return
        self._pending_save = None
        try:
            pending_save.result()
        except RunError:
            self._selected_step = None
            self._is_own_save = False
            raise

    def _finish_save(self, step: int, writer: CheckpointWriter, hosts: HostGroup, error_prefix: str) -> None:
        with wrap_storage_errors(error_prefix):
            try:
                writer.finish_writing(hosts)
            except Exception:
                if hosts.index == 0:
                    with contextlib.suppress(Exception):  # This frees a full disk. The next save retries it.
                        self._directory.steps.delete_incomplete()
                raise
            hosts.run_on_primary_host(lambda: self._directory.publish(step))
        with wrap_storage_errors(f"Cannot remove an old checkpoint from {self._directory.path}"):
            hosts.run_on_primary_host(lambda: self._directory.delete_oldest(self._keep_count))

    def _verify_files(self, step: int) -> Checkpoint | CorruptCheckpointError:
        steps = self.steps
        if step not in steps:
            message = f"There is no checkpoint of step {step} in {self._directory.path}."
            if steps:
                message += f" It has {', '.join(map(str, steps))}."
            raise UserError(message)
        try:
            return Checkpoint.open_verified(self.get_path(step))
        except RunError as error:
            if step not in self.steps:
                raise CheckpointRemovedError(self.get_path(step)) from None
            if isinstance(error, CorruptCheckpointError):
                return error
            raise

    def _find_newest_valid_step(self) -> int | None:
        hosts = HostGroup()
        steps = self.steps
        if not steps:
            return None
        for step in reversed(steps):
            try:
                self.verify(step)
                return step
            except CheckpointRemovedError:
                return self._find_newest_valid_step()
            except CorruptCheckpointError as error:
                if step not in self._skipped_steps:
                    self._skipped_steps.append(step)
                    _print_warning(hosts, f"warning: {error}")
        raise RunError(
            f"Every checkpoint in {self._directory.path} is damaged. Restore a valid copy of one, "
            "or start again in another directory."
        )

    def _get_selected_checkpoint(self) -> Checkpoint:
        step = self.latest_step
        if step is None:
            raise UserError(f"There is no checkpoint in {self._directory.path}.")
        return self.verify(step)


def _print_warning(hosts: HostGroup, message: str) -> None:
    if hosts.index == 0:
        print(message, file=sys.stderr, flush=True)
