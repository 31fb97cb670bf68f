"""The protocols of sampling, previews and exports, and the output of a sample."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from sketchax.data import Text
from sketchax.errors import UserError
from sketchax.pretrained import ExportOptions
from sketchax.tasks import (
    SampleRequest,
    Task,
    export_task,
    preview_task,
    sample_task,
)
from sketchax.tasks.sampling import create_requested_sampler, write_or_format


class ConstantTask(Task):
    """Implements only what training needs."""

    data = Text()

    def init(self, key):
        return {"logits": np.arange(2, dtype=np.float32)}

    def outputs(self, weights, batch, key):
        return weights["logits"]


class ConstantTaskWithProtocols(ConstantTask):
    def sample(self, weights, request):
        return " ".join(request.prompts)

    def generate_preview(self, weights, key):
        return str(weights["logits"])

    def export(self, weights, directory):
        np.savez(directory / "weights.npz", **weights)
        return "a NumPy archive"


def test_a_task_needs_none_of_the_protocols(tmp_path):
    task = ConstantTask()
    weights = task.init(None)
    assert preview_task(task, weights, None) == ""
    with pytest.raises(UserError, match="nothing to sample from a run of ConstantTask"):
        sample_task(task, weights, SampleRequest())
    with pytest.raises(UserError, match="--dtype apply only to a LanguageModel"):
        export_task(task, weights, tmp_path, ExportOptions(dtype="bfloat16"))
    assert export_task(task, weights, tmp_path) == "the weights under their own names"
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), weights)


def test_a_task_implements_a_protocol_by_defining_its_method(tmp_path):
    task = ConstantTaskWithProtocols()
    weights = task.init(None)
    assert sample_task(task, weights, SampleRequest(prompts=("a", "b"))) == "a b"
    assert preview_task(task, weights, None) == "[0. 1.]"
    assert export_task(task, weights, tmp_path) == "a NumPy archive"
    assert [path.name for path in tmp_path.iterdir()] == ["weights.npz"]


def test_an_output_file_is_created_and_then_replaced(tmp_path):
    path = tmp_path / "directory/out.txt"
    for text in ("old", "new"):
        write_or_format(text, path)
        assert path.read_text() == f"{text}\n"


def test_printing_replaces_only_control_characters():
    assert write_or_format("a\xa0b\u200cc\u3000\t\n\x1b\r\x9b", None) == "a\xa0b\u200cc\u3000\t\n" + "\ufffd" * 3


def test_a_count_above_one_selects_random_sampling():
    assert create_requested_sampler(SampleRequest(count=1)) is None
    assert create_requested_sampler(SampleRequest(count=2)).temperature == 1
