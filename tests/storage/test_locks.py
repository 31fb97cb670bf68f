"""The lock on a local directory. test_gcs.py covers the lease in a bucket."""

import subprocess
import sys

import pytest

from sketchax.errors import UserError
from sketchax.storage import lock_directory
from tests.support.paths import ROOT

HOLD_LOCK = """
import sys
from sketchax.storage import lock_directory
with lock_directory(sys.argv[1]):
    print("jax" in sys.modules, flush=True)
    input()
"""


def test_second_writer_is_rejected_until_the_first_is_killed(tmp_path):
    directory = tmp_path / "runs" / "one"
    command = [sys.executable, "-c", HOLD_LOCK, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        assert holder.stdout.readline() == b"False\n"
        with pytest.raises(UserError, match="Another run is writing"), lock_directory(directory):
            pass
        holder.kill()
    for _ in range(2):
        with lock_directory(directory):
            pass


@pytest.mark.parametrize("name", ["file", "file/run"])
def test_locking_a_file_raises(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"{name} as a run directory"), lock_directory(tmp_path / name):
        pass


def test_exception_removes_only_the_directories_that_the_lock_created(tmp_path):
    with pytest.raises(KeyError), lock_directory(tmp_path / "runs" / "one"):
        raise KeyError
    assert list(tmp_path.iterdir()) == []
