import pytest

from .jobs import Jobs, write_shapes


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small image folder with train, val and test. Tests that change it take a copy."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")
