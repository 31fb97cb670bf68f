"""Every kind of source gives the fingerprint and the batches that it gave at commit 728c548."""

import json
from pathlib import Path

import pytest

from tests.support import pinned_sources
from tests.support.corpora import force_streaming, shrink_units

EXPECTED_HASHES = json.loads((Path(__file__).parents[1] / "stored/batches.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def _in_source_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sources"))
        pinned_sources.write_sources()
        yield


def compute_hashes(name):
    return pinned_sources.compute_hashes(pinned_sources.DATASETS[name]())


@pytest.mark.parametrize("name", pinned_sources.DATASETS)
def test_batches_are_unchanged(name):
    assert compute_hashes(name) == EXPECTED_HASHES["default"][name]


@pytest.mark.parametrize("name", pinned_sources.STREAMABLE)
def test_streamed_batches_are_unchanged(name, monkeypatch):
    force_streaming(monkeypatch)
    assert compute_hashes(name) == EXPECTED_HASHES["streamed"][name]

    shrink_units(monkeypatch)
    assert compute_hashes(name) == EXPECTED_HASHES["streamed in small units"][name]
