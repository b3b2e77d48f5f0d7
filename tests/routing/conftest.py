"""A test marked `ranks(n)` runs on each of n real processes. All such tests share their launches."""

import inspect
from functools import partial

import pytest
import torch

from tests.ranks import Ranks

_launches = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(world=2, backend='gloo', alone=False): runs on real processes")


def _ranks(world=2, backend="gloo"):
    return _launches.setdefault((world, backend), Ranks(world, backend))


@pytest.fixture(scope="package", autouse=True)
def ranks():
    """`ranks(world).run(case)` returns what each rank returned."""
    yield _ranks
    for launch in _launches.values():
        launch.close()


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The tensors are tiny.
    yield
    torch.set_num_threads(threads)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("ranks")) is None:
        return None
    options = dict(mark.kwargs)
    alone = options.pop("alone", False)  # For a test that leaves the processes unfit for the next.
    launch = _ranks(*mark.args, **options)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    launch.run(partial(pyfuncitem.obj, **arguments), timeout=200)
    if alone:
        launch.close()
    return True
