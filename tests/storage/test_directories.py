"""Resolving output directories, and writing whole files to them."""

import pytest

from sketchax.errors import RunError, UserError
from sketchax.storage import append_local_file, get_local_directory, resolve_run_directory, write_atomically


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert str(resolve_run_directory("~/a/")) == f"{tmp_path}/home/a"
    assert str(resolve_run_directory("runs/../10:30")) == f"{tmp_path}/10:30"


@pytest.mark.parametrize(
    "name", ["", "s3://b/run", "https://b/run", "gs://", "gs:/b/run", "gs://bb/lr=[1]", "/gs/b/run"]
)
def test_invalid_run_directories_raise(name):
    with pytest.raises(UserError, match="run directory"):
        resolve_run_directory(name)


def test_failed_write_preserves_the_old_content(tmp_path):
    path = tmp_path / "config.gin"
    write_atomically(path, "ρ = 1")
    with pytest.raises(UnicodeError):
        write_atomically(path, "\ud800")
    assert path.read_bytes() == "ρ = 1".encode()
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(RunError, match="Cannot write to"):
        write_atomically(path / "file", "")


def test_local_directory_of_a_url_is_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SKETCHAX_CACHE", str(tmp_path / "cache"))
    assert get_local_directory(tmp_path, "jobs", ".jobs") == tmp_path / ".jobs"
    first = get_local_directory("gs://bucket/a", "jobs", ".jobs")
    second = get_local_directory("gs://bucket/b", "jobs", ".jobs")
    assert first.parent == second.parent == tmp_path / "cache" / "jobs"
    assert first != second


def test_append_local_file_moves_the_content_unless_both_paths_are_equal(tmp_path):
    source = tmp_path / "local.txt"
    destination = resolve_run_directory(tmp_path) / "log.txt"
    for text in ("first\n", "second\n"):
        source.write_text(text)
        append_local_file(source, destination)
        assert not source.exists()
    append_local_file(source, destination)
    append_local_file(tmp_path / "log.txt", destination)
    assert destination.read_text() == "first\nsecond\n"
