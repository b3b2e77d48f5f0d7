import pytest

from tests.models.conftest import seeded  # noqa: F401


@pytest.fixture(autouse=True)
def timed_briefly(monkeypatch):
    """No test depends on how well it times."""
    monkeypatch.setattr("zoo.costs.timing.MAX_SAMPLES", 150)
