"""What would stall a GPU, counted on the CPU: reads of a tensor by the host, and kernels for idle tensors."""

import json
import os
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from router import logits
from zoo.training.trainer import PhaseTrainer

from .jobs import SEARCH

READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__", "__format__"}


class Reads(TorchFunctionMode):
    """A dispatch mode would miss `.cpu()` and `.tolist()` here."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Kernels(TorchDispatchMode):
    """Also runs in the backward pass."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.addresses.update(leaf.data_ptr() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf))
        return function(*args, **(kwargs or {}))


def count(path, fault=None):
    original = PhaseTrainer.step
    # As on a GPU, where the logits' bytes cannot be compared for free.
    logits._stamp = lambda tensor: (tensor.data_ptr(), tensor._version)

    def step(self, at):
        with Reads() as reads, Kernels() as kernels:
            row = original(self, at)
            if fault:
                fault(self.model, row)
        idle = [
            tensor
            for name, way in (self.model.router.route if "expected_cost" in row else {}).items()
            for other, candidate in enumerate(self.model.get_submodule(name).candidates)
            if other != way
            for tensor in candidate.state_dict().values()
        ]
        touched = sum(tensor.data_ptr() in kernels.addresses for tensor in idle)
        with open(f"{path}.{os.environ.get('RANK', 0)}", "a") as file:
            print(json.dumps([at, "arch_skipped" in row, reads.seen, len(idle), touched]), file=file)
        return row

    PhaseTrainer.step = step


def counted(jobs, shapes, *flags, fault=None):
    options = ["--arch-every", 4, "--finetune-epochs", 1, "--epochs", 3, "--data", shapes, "--output", "run"]
    jobs.run(*SEARCH, "--estimator", "full", *options, *flags, patch=partial(count, jobs.folder / "counts", fault))
    return [json.loads(line) for line in (jobs.folder / "counts.1").read_text().splitlines()]


@pytest.mark.parametrize(
    "flags", [[], ["--estimator", "two-path", "--optimizer", "nesterov", "--clip-grad", 1, "--accumulate", 2]]
)
def test_the_host_reads_only_the_logits_once_an_update_and_idle_tensors_get_no_kernel(jobs, shapes, flags):
    steps, after_update = counted(jobs, shapes, *flags), False
    first_update = next(index for index, step in enumerate(steps) if step[1])
    settling = 0
    for index, (at, updates, reads, _, touched) in enumerate(steps):
        # A phase begins by reading the logits. Until the first update, the router cannot tell who will step them.
        if at and index != first_update and reads != ["tolist"] * after_update:
            assert updates and [read for read in reads if read != "tolist"] == ["cpu"]  # The rest read its copy.
            settling += 1
        assert updates or not touched
        after_update = updates
    assert settling == 1  # The knapsack is solved on the host, once in a search.
    assert sum(updates for _, updates, *_ in steps) >= 3
    assert sum(idle for *_, idle, _ in steps) > 100


def read_the_loss_and_decay_everything(model, row):
    row["loss"].cpu().item()
    torch._foreach_mul_([parameter.detach() for parameter in model.parameters()], 1)


def test_both_counts_see_a_fault(jobs, shapes):
    _, _, reads, _, touched = counted(jobs, shapes, fault=read_the_loss_and_decay_everything)[1]
    assert reads == ["cpu", "item"]
    assert touched > 0


def test_a_comparison_reads_the_device_only_in_its_own_step_and_the_next(jobs, shapes):
    steps = counted(jobs, shapes, "--estimator", "compare")
    quiet = [reads for (_, before, *_), (at, updates, reads, *_) in pairwise(steps) if at and not (before or updates)]
    assert len(quiet) > 10
    assert not any(quiet)
