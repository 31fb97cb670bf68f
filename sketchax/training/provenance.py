"""What a run's result depends on besides its config and data fingerprint: source code, initial weights, test data."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping

from etils import epath

from sketchax import config
from sketchax.data import Dataset
from sketchax.data.token_store.digests import compute_array_digest
from sketchax.errors import UserError
from sketchax.pretrained import Pretrained
from sketchax.storage import write_atomically
from sketchax.training.bindings import Change
from sketchax.training.experiment import Experiment
from sketchax.training.stored import StoredRun
from sketchax.utils.source_digests import (
    SOURCE_CHANGE,
    compute_source_version,
    find_changed_files,
    format_file_list,
    is_user_file,
)

_EDITABLE_FILE = "sketchax/models/block.py"  # docs/extending.md invites edits of it.
_HASH_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class SourceSnapshot:
    """The source files of a config, by import path."""

    files: Mapping[str, config.SourceFile]

    @property
    def digests(self) -> dict[str, str]:
        """The hash of each file's code."""
        return {path: file.digest for path, file in self.files.items()}

    def list_task_files(self, experiment: Experiment) -> list[str]:
        """Lists the user's files that define the class of `experiment.task`, and so what its scores mean."""
        modules = {base.__module__ for base in type(experiment.task).__mro__}
        return [path for path, file in self.files.items() if is_user_file(path) and file.module in modules]

    def list_changes(self, stored: Mapping[str, str]) -> list[Change]:
        """Returns the entry for a run's `changes` if the source differs from the `stored` digests, or else none."""
        changed_files = find_changed_files(stored, self.digests)
        if not changed_files:
            return []
        old_version = compute_source_version(stored)
        new_version = compute_source_version(self.digests)
        return [Change(name=SOURCE_CHANGE, old=old_version, new=new_version, files=changed_files)]

    def require_unchanged(self, stored: Mapping[str, str], directory: epath.Path) -> None:
        """Raises a `UserError` if the finished run in `directory` recorded other source digests than these."""
        if stored and (changed_files := find_changed_files(stored, self.digests)):
            raise UserError(
                f"{directory} holds a finished run, and the source has changed since: "
                f"{format_file_list(changed_files)}. Use another --output_dir, or raise STEPS."
            )

    def write_copies(self, directory: epath.Path) -> None:
        """Copies the user's files into the run directory. The copies of earlier source versions remain."""
        version_directory = directory / "artifacts" / "source" / compute_source_version(self.digests)
        for path, file in self.files.items():
            if is_user_file(path) or path == _EDITABLE_FILE:
                write_atomically(version_directory / path, file.content)


def hash_test_split(data: Dataset, limit: int | None) -> str:
    """Hashes the test examples that a run scores. The data's fingerprint leaves out a separate test file.

    Args:
        data: The run's data.
        limit: The value of `Experiment.eval_examples`.

    Returns:
        The hash, or "" if there is no test split.
    """
    if not data.test_size:
        return ""
    digest = ""
    for batch in data.eval_batches(_HASH_BATCH_SIZE, limit, "test"):
        digest = compute_array_digest(digest, *(batch[name] for name in sorted(batch)))
    return digest


def identify_published_weights(experiment: Experiment) -> str:
    """Returns a hash of the published model that the task of `experiment` starts from, or "" if it has none."""
    pretrained = getattr(experiment.task, "pretrained", None)
    return pretrained.hash_weights() if isinstance(pretrained, Pretrained) else ""


def identify_checkpoint(parent: StoredRun) -> str:
    """Identifies the weights behind `Experiment.init_from`, which change if that run trains on or is replaced.

    Args:
        parent: The run that another starts from.

    Returns:
        The step of its checkpoint, and a hash of how it was trained.
    """
    state = parent.loop_state
    dependencies = [state.bindings, state.data_fingerprint, state.changes, state.source_digests, state.initial_weights]
    digest = hashlib.sha256(json.dumps(dependencies, sort_keys=True).encode()).hexdigest()
    return f"step {parent.step} of {digest[:8]}"
