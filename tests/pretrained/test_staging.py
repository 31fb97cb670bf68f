"""A failed, killed or concurrent export does not corrupt or block its directory."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from sketchax.errors import UserError
from sketchax.pretrained import _tensors, export_plain


@pytest.mark.parametrize("name", [".", "new"])
def test_a_failed_export_leaves_no_files(tmp_path, monkeypatch, name):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_tensors, "_read_whole", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        export_plain({"a": np.ones(2)}, tmp_path / name, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("move_count", [0, 1, 2])
def test_a_killed_export_does_not_block_the_next(tmp_path, monkeypatch, move_count):
    output_directory = tmp_path / "out"
    snapshot = tmp_path / "snapshot"  # The directory as a kill after `move_count` moves would leave it.
    files = {"a.txt": "a", "b.txt": "b"}
    original_rename = Path.rename
    moved_paths = []

    def snapshot_and_rename(path, target):
        if len(moved_paths) == move_count:
            shutil.copytree(output_directory, snapshot)
        moved_paths.append(original_rename(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", snapshot_and_rename)
        export_plain({"w": np.zeros(2)}, output_directory, files)
    assert not (snapshot / "model.safetensors").exists()
    edited_snapshot = shutil.copytree(snapshot, tmp_path / "edited")

    export_plain({"w": np.ones(2)}, snapshot, {"c.txt": "c"})
    assert {path.name for path in snapshot.iterdir()} == {"model.safetensors", "c.txt"}
    assert load_file(snapshot / "model.safetensors")["w"].tolist() == [1, 1]

    for name in files:
        (edited_snapshot / name).write_text("the user's")
    with pytest.raises(UserError, match="not an empty directory"):
        export_plain({"w": np.ones(2)}, edited_snapshot, files)
    assert (edited_snapshot / "a.txt").read_text() == "the user's"


def test_a_concurrent_export_to_the_same_directory_is_rejected(tmp_path):
    class ArrayThatStartsAnExport:
        shape = (1,)
        dtype = np.dtype(np.float32)

        def __array__(self, *_, **__):
            with pytest.raises(UserError, match="Another export"):
                export_plain({"second": np.ones(1)}, tmp_path, {})
            return np.ones(self.shape, self.dtype)

    export_plain({"first": ArrayThatStartsAnExport()}, tmp_path, {})
    assert list(load_file(tmp_path / "model.safetensors")) == ["first"]
