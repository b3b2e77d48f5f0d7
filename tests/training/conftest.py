import pytest

from .jobs import Jobs, before_step, train_here, write_shapes


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    yield started
    started.kill_all()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small image folder with train, val and test. Tests that change it take a copy."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture
def train(shapes, tmp_path, monkeypatch, capsys):
    """`train(code, *flags)` trains into the folder `run`, checks the exit code, and returns all that was said."""
    monkeypatch.chdir(tmp_path)

    def call(code, *flags, at_step=None, data=shapes):
        with monkeypatch.context() as patches:
            if at_step:
                before_step(*at_step, patches.setattr)
            found = train_here("--data", data, "--output", "run", *flags)
        said = "".join(capsys.readouterr())
        assert found == code and "Traceback" not in said, said
        return said

    return call
