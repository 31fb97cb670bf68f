"""A run's `checkpoints` directory, in which each step appears and disappears atomically."""

import itertools

from etils import epath

from sketchax.storage import list_directory, open_staged_directories

_QUARANTINE_SUFFIX = ".damaged"


class StepDirectory:
    """The steps of one run. Only one process may modify them.

    Attributes:
        path: The `checkpoints` directory.
        steps: Its subdirectories, by step.
    """

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.steps = open_staged_directories(path)

    def publish(self, step: int) -> None:
        """Makes the staged checkpoint of `step` durable and visible."""
        self.steps.publish_staged(step)

    def delete_oldest(self, keep_count: int) -> None:
        """Deletes all but the newest `keep_count` steps."""
        for step in self.steps.list_published()[:-keep_count]:
            self.steps.delete_published(step)

    def quarantine_step(self, step: int) -> str:
        """Moves the checkpoint of `step` to a name that nothing reads or deletes, and returns its new path."""
        existing_names = list_directory(self.path)
        name = f"{step}{_QUARANTINE_SUFFIX}"
        for copy_number in itertools.count(2):
            if name not in existing_names:
                break
            name = f"{step}{_QUARANTINE_SUFFIX}-{copy_number}"
        self.steps.move_published(step, self.path / name)
        return str(self.path / name)

    def list_quarantined(self) -> list[epath.Path]:
        """Returns the checkpoints that `quarantine_step` has moved."""
        return [self.path / name for name in list_directory(self.path) if _QUARANTINE_SUFFIX in name]
