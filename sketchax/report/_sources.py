"""Which runs executed the same source code."""

from collections import defaultdict
from collections.abc import Sequence

from sketchax.report._runs import Run
from sketchax.utils.source_digests import UNRECORDED, compute_source_version, is_user_file


def find_edited_files(runs: Sequence[Run]) -> list[str]:
    """Lists the files that have different digests in two of the runs."""
    digests = defaultdict(set)
    for run in runs:
        for path, digest in run.sources.items():
            digests[path].add(digest)
    return sorted(path for path, found in digests.items() if len(found) > 1)


def assign_source_keys(runs: Sequence[Run]) -> None:
    """Sets each run's `source_key`, which is equal for runs of one config that may be averaged.

    The key covers the user's files, and those of Sketchax that differ among `runs`. A run that recorded no source
    therefore joins those that did only if it imported no module of the user's and they agree on Sketchax's source.
    """
    edited_files = set(find_edited_files(runs))
    for run in runs:
        digests = {path: digest for path, digest in run.sources.items() if is_user_file(path) or path in edited_files}
        if digests:
            run.source_key = compute_source_version(digests)
        elif run.has_imports and not run.sources:
            run.source_key = UNRECORDED
