import pytest

from tests.training.conftest import jobs, shapes  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def brief_timing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.exits.costs.SECONDS", 0)
        patch.setattr("zoo.inference.compare.SECONDS", 0)
        yield
