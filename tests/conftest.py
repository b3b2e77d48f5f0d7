import gc
import os
import sys
from contextlib import suppress

import pytest
import torch

# Containers often turn bytecode caches off. Each new interpreter would then compile the project again, for a second.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


def pytest_collection_finish():
    gc.freeze()  # A full collection would walk every imported library again, for a third of a second.


def pytest_configure():
    """Two workers and their ranks share the cores, and the tensors are tiny."""
    torch.set_num_threads(1)
    # Inherited by every rank. Otherwise gloo's thread, on waking, displaces the one whose lock it then spins for.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
