"""Detecting corrupt checkpoints, and falling back to valid ones."""

import errno
import json
import os
import runpy
import shutil

import jax
import numpy as np
import pytest
from tensorboardX.crc32c import crc32c

from sketchax.checkpoint import FORMAT_VERSION, CheckpointRemovedError, Checkpoints, _checksums, _format, _reading
from sketchax.cli.inspection import inspect_run
from sketchax.errors import RunError, UserError
from tests.support.paths import ROOT

ABSTRACT_STATE = {"w": jax.ShapeDtypeStruct((40, 30), np.float32)}


def save_step(checkpoints, step):
    state = {"w": jax.device_put(np.full((40, 30), step, np.float32))}
    checkpoints.save(step, state, {"position": step})


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_entries(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def flip_array_bit(checkpoint_directory):
    """Flips one bit of the stored floats, and returns the name of their file."""
    name, content = max(read_files(checkpoint_directory).items(), key=lambda item: len(item[1]))
    corrupt_content = bytearray(content)
    corrupt_content[2000] ^= 1
    (checkpoint_directory / name).write_bytes(corrupt_content)
    return name


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    with Checkpoints(run_directory) as checkpoints:
        for step in (1, 2, 3):
            save_step(checkpoints, step)
    return run_directory


@pytest.fixture
def run_directory(read_only_run, tmp_path):
    return shutil.copytree(read_only_run, tmp_path / "run")


def test_size_and_crc32c_of_every_file_are_stored(read_only_run):
    files = read_files(read_only_run / "checkpoints/3")
    stored_checksums = json.loads(files.pop("checksums.json"))["files"]
    assert stored_checksums == {name: [len(content), crc32c(content)] for name, content in files.items()}


def test_every_bit_flip_and_truncation_of_the_checksums_file_is_detected():
    checksums = {"state/a": [10, 2**32 - 1]}
    content = _checksums.encode_checksums(checksums)
    assert _checksums.decode_checksums(content) == checksums
    for offset in range(len(content)):
        assert _checksums.decode_checksums(content[:offset]) is None
        for bit in range(8):
            corrupt_content = bytearray(content)
            corrupt_content[offset] ^= 1 << bit
            assert _checksums.decode_checksums(bytes(corrupt_content)) is None


def test_random_bit_flips_and_truncations_are_detected(read_only_run):
    count_damage_outcomes = runpy.run_path(str(ROOT / "scripts/damage_checkpoints.py"))["count_damage_outcomes"]
    assert count_damage_outcomes(read_only_run, 40, 0) == {"caught": 40, "harmless": 0, "missed": 0}


def test_any_missing_file_is_named_and_an_extra_file_is_ignored(run_directory, capsys):
    checkpoint_directory = run_directory / "checkpoints/3"
    for name, content in read_files(checkpoint_directory).items():
        (checkpoint_directory / name).unlink()
        assert Checkpoints(run_directory).latest_step == 2
        assert f"checkpoints/3 is damaged: {name} is missing" in capsys.readouterr().err
        (checkpoint_directory / name).write_bytes(content)
    (checkpoint_directory / ".DS_Store").touch()
    assert Checkpoints(run_directory).latest_step == 3


def test_reading_falls_back_without_changes_and_quarantine_preserves_the_files(run_directory, capsys):
    quarantine_names = ["3.damaged", "3.damaged-2"]
    for quarantine_name in quarantine_names:
        corrupt_name = flip_array_bit(run_directory / "checkpoints/3")
        original_files = read_files(run_directory)
        corrupt_files = read_files(run_directory / "checkpoints/3")
        with Checkpoints(run_directory, keep=2) as checkpoints:
            assert checkpoints.latest_step == 2
            assert checkpoints.info() == {"position": 2}
            np.testing.assert_array_equal(checkpoints.restore(ABSTRACT_STATE)["w"], np.full((40, 30), 2))
            assert capsys.readouterr().err.count(f"checkpoints/3 is damaged: {corrupt_name} does not match") == 1
            assert read_files(run_directory) == original_files

            checkpoints.quarantine_corrupt_steps()
            save_step(checkpoints, 3)
            assert checkpoints.steps == [2, 3]
            assert checkpoints.info() == {"position": 3}
        assert read_files(run_directory / "checkpoints" / quarantine_name) == corrupt_files
    assert [path.name for path in Checkpoints(run_directory).quarantined_paths] == quarantine_names


def test_corrupt_checkpoint_is_never_kept_instead_of_a_valid_one(run_directory):
    flip_array_bit(run_directory / "checkpoints/3")
    with Checkpoints(run_directory, keep=2) as checkpoints:
        save_step(checkpoints, 4)
    assert list_entries(run_directory) == ["2", "3.damaged", "4"]


def test_checkpoint_removed_between_opening_and_reading_is_not_read_as_zeros(run_directory, monkeypatch):
    read_sharded_array = _reading._read_sharded_array

    def remove_and_read(*args):
        shutil.rmtree(run_directory / "checkpoints/3")
        return read_sharded_array(*args)

    monkeypatch.setattr(_reading, "_read_sharded_array", remove_and_read)
    with pytest.raises(CheckpointRemovedError, match="checkpoints/3 was removed while it was being read"):
        Checkpoints(run_directory).restore(ABSTRACT_STATE)


def test_checkpoint_removed_during_verification_is_not_reported_as_corrupt(run_directory, monkeypatch, capsys):
    compute_checksums = _checksums.compute_checksums
    new_names = {"3": "4", "1": "removed"}

    def rename_and_compute(path, *args):
        if path.name in new_names:
            path.rename(path.parent / new_names[path.name])
        return compute_checksums(path, *args)

    monkeypatch.setattr(_checksums, "compute_checksums", rename_and_compute)
    assert Checkpoints(run_directory).latest_step == 4
    assert not capsys.readouterr().err
    rows = inspect_run(run_directory)["checkpoints"]
    assert [(row["step"], row["good"]) for row in rows] == [(2, True), (4, True)]


def test_every_read_raises_if_no_checkpoint_is_valid(run_directory):
    for step in "123":
        flip_array_bit(run_directory / "checkpoints" / step)
    original_files = read_files(run_directory)
    methods = [Checkpoints.info, Checkpoints.quarantine_corrupt_steps, Checkpoints.latest_step.fget]
    for method in methods * 2:
        with pytest.raises(RunError, match=r"Every checkpoint in .* is damaged"):
            method(Checkpoints(run_directory))
    assert read_files(run_directory) == original_files


def test_requested_step_has_no_fallback(run_directory):
    flip_array_bit(run_directory / "checkpoints/2")
    assert Checkpoints(run_directory, step=1).info() == {"position": 1}
    with pytest.raises(RunError, match="checkpoints/2 is damaged"):
        Checkpoints(run_directory, step=2).restore(ABSTRACT_STATE)
    with pytest.raises(UserError, match=r"no checkpoint of step 7 .* It has 1, 2, 3"):
        Checkpoints(run_directory, step=7).info()


@pytest.mark.parametrize("error_code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("name", ["checksums.json", "state/_METADATA"])
def test_read_error_is_not_reported_as_corruption(run_directory, monkeypatch, capsys, error_code, name):
    original_open = open

    def open_or_fail(path, *args, **options):
        if str(path).endswith(f"3/{name}"):
            raise OSError(error_code, os.strerror(error_code))
        return original_open(path, *args, **options)

    checkpoints = Checkpoints(run_directory)
    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"Cannot read .*{os.strerror(error_code)}"):
        patch.setattr("builtins.open", open_or_fail)
        checkpoints.quarantine_corrupt_steps()
    assert checkpoints.latest_step == 3
    assert not capsys.readouterr().err


@pytest.mark.parametrize("has_checksums_file", [True, False])
def test_newer_format_raises_and_is_not_quarantined(run_directory, monkeypatch, has_checksums_file):
    with monkeypatch.context() as patch, Checkpoints(run_directory) as checkpoints:
        patch.setattr(_format, "FORMAT_VERSION", FORMAT_VERSION + 1)
        save_step(checkpoints, 4)
    if not has_checksums_file:
        (run_directory / "checkpoints/4/checksums.json").unlink()
    original_files = read_files(run_directory)
    with pytest.raises(UserError, match="Upgrade"):
        Checkpoints(run_directory).quarantine_corrupt_steps()
    assert read_files(run_directory) == original_files


def test_modified_format_version_is_corruption(run_directory):
    path = run_directory / "checkpoints/3/manifest/metadata"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    assert Checkpoints(run_directory).latest_step == 2


def test_no_step_is_published_or_deleted_before_the_checksums_are_stored(run_directory, monkeypatch):
    entries_at_failure = []

    def raise_disk_full(_):
        entries_at_failure.extend(list_entries(run_directory))
        raise OSError(errno.ENOSPC, "No space left on device")

    original_files = read_files(run_directory)
    checkpoints = Checkpoints(run_directory, keep=2)
    assert checkpoints.latest_step == 3
    monkeypatch.setattr(_checksums, "encode_checksums", raise_disk_full)
    with pytest.raises(RunError, match=r"Cannot save step 4 .*No space left"), checkpoints:
        save_step(checkpoints, 4)
    assert entries_at_failure == ["1", "2", "3", "4.orbax-checkpoint-tmp"]
    assert read_files(run_directory) == original_files
