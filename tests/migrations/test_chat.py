"""Runs on conversations that earlier versions stored.

Each line of `stored/chat_N/runs.jsonl` has a file's rows, and the fingerprint and the first batch's targets that the
version with format N gave for it.
"""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from sketchax.data import Text
from sketchax.data.chat.settings import prepare_warm_start
from sketchax.errors import UserError
from sketchax.migrations.data import migrate_dataset, open_for_reading
from tests.support.conversations import write_rows

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
# The files that format 1 misread, and the error on a resume. With None, the fingerprint differs.
MISREAD_FILES = {
    "padded_arguments.parquet": None,
    "string_arguments.jsonl": None,
    "reasoning.jsonl": "leave out the reasoning",
    "preference.jsonl": "preference data",
    "history.jsonl": "in the training data too",
}


def read_runs(chat_format):
    lines = (STORED_DIRECTORY / f"chat_{chat_format}/runs.jsonl").read_text().splitlines()
    return [pytest.param(chat_format, run, id=f"{chat_format}-{run['file']}") for run in map(json.loads, lines)]


def read_artifacts(chat_format):
    paths = [*(STORED_DIRECTORY / "data_2").iterdir(), *(STORED_DIRECTORY / f"chat_{chat_format}").iterdir()]
    return {path.name: path.read_text() for path in paths if path.name != "runs.jsonl"}


def open_data(directory, run, artifacts, chat_template="chat.jinja"):
    path = directory / run["file"]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(run["rows"]), path)
    else:
        write_rows(path, run["rows"])
    data = Text(path, 128, 0.25, chat_template=chat_template)
    data.use_artifacts(artifacts)
    migrate_dataset(data)
    return data


def get_identity(data):
    batch = next(data.train_batches(8, 0))
    return data.fingerprint, data.tokenizer.decode(batch["targets"][batch["weights"] > 0])


@pytest.mark.parametrize(("chat_format", "run"), read_runs(1) + read_runs(2))
def test_a_stored_run_opens_and_resumes_unless_it_was_misread(tmp_path, chat_format, run):
    artifacts = read_artifacts(chat_format)
    opened = open_data(tmp_path, run, artifacts)
    open_for_reading(opened, run["fingerprint"])
    assert get_identity(opened) == (run["fingerprint"], run["trained"])

    resumed = open_data(tmp_path, run, artifacts)
    assert resumed.artifacts() == artifacts
    if chat_format > 1 or run["file"] not in MISREAD_FILES:
        assert get_identity(resumed) == (run["fingerprint"], run["trained"])
    elif MISREAD_FILES[run["file"]] is None:
        assert resumed.fingerprint != run["fingerprint"]
    else:
        with pytest.raises(UserError, match=MISREAD_FILES[run["file"]]):
            get_identity(resumed)


def test_a_warm_start_splits_by_dialogue_and_reads_its_own_template(tmp_path):
    run = read_runs(2)[0].values[1]
    artifacts = read_artifacts(1)
    template = tmp_path / "chat.jinja"
    template.write_text(artifacts["chat_template.jinja"])
    assert open_data(tmp_path, run, prepare_warm_start(artifacts), template).fingerprint == run["fingerprint"]
    template.write_text("NEW" + artifacts["chat_template.jinja"])
    assert "«»: NEWuser:" in open_data(tmp_path, run, prepare_warm_start(artifacts), template).description
