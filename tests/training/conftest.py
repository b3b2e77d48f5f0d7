import pytest

from tests.ranks import CONTEXT

from .jobs import Jobs, write_shapes

# Jobs are forked from a server that has done their imports.
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed", "zoo.cli.train"])


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small image folder with train, val and test. Tests that change it take a copy."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")
