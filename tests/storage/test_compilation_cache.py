"""JAX's persistent cache, as the commands enable it."""

import os

import pytest

from sketchax.errors import UserError
from sketchax.storage import enable_compilation_cache, get_cache_directory


def test_unwritable_cache_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for cache_path in (str(tmp_path / "file/cache"), "~no-such-user/cache"):
        monkeypatch.setattr(os, "environ", {"SKETCHAX_CACHE": cache_path})
        enable_compilation_cache()
        assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
    with pytest.raises(UserError, match="no home directory"):
        get_cache_directory("tokens")


def test_entry_that_a_kill_truncated_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SKETCHAX_CACHE": str(tmp_path)})
    directory = tmp_path / "compiled"
    directory.mkdir()
    for name in ("complete-cache", "complete-atime", "truncated-cache"):
        (directory / name).touch()
    enable_compilation_cache()
    assert {path.name for path in directory.iterdir()} == {"complete-cache", "complete-atime"}
