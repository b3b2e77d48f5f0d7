import gc

import pytest
import torch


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
