import pytest

from tests.support.sweeps import disable_figures


@pytest.fixture
def without_figures(monkeypatch):
    disable_figures(monkeypatch)
