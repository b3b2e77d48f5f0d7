"""What would stall a GPU, counted on the CPU: reads of a tensor by the host, and kernels for idle tensors."""

import json
import os
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from router import logits
from zoo.training.trainer import PhaseTrainer

from .jobs import SEARCH

# Not `numpy`, which takes only a tensor that is on the host already.
READS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__", "__format__"}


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
    options = ["--arch-every", 4, "--finetune-epochs", 0.5, "--epochs", 3, "--data", shapes, "--output", "run"]
    jobs.run(*SEARCH, "--estimator", "full", *options, *flags, patch=partial(count, jobs.folder / "counts", fault))
    return [json.loads(line) for line in (jobs.folder / "counts.1").read_text().splitlines()]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--estimator", "two-path", "--optimizer", "nesterov", "--clip-grad", 1, "--accumulate", 2],
        ["--estimator", "compare"],
    ],
    ids=["full", "two-path", "compare"],
)
def test_the_host_reads_only_an_updates_result_and_its_logits_and_idle_tensors_get_no_kernel(jobs, shapes, flags):
    steps, after_update = counted(jobs, shapes, *flags), False
    for at, updates, reads, _, touched in steps:
        # The searcher reads its result. The router reads the logits after each backward that may have changed them,
        # and as a phase begins.
        assert not at or reads == ["tolist"] * (updates * (2 if "--accumulate" in flags else 1) + after_update)
        assert updates or not touched or "compare" in flags  # Its candidates share their weights.
        after_update = updates
    assert sum(updates for _, updates, *_ in steps) >= 3
    assert sum(idle for *_, idle, _ in steps) > 100


def read_the_loss_and_decay_everything(model, row):
    row["loss"].cpu().item()
    torch._foreach_mul_([parameter.detach() for parameter in model.parameters()], 1)


def test_both_counts_see_a_fault(jobs, shapes):
    _, _, reads, _, touched = counted(jobs, shapes, "--epochs", 1, fault=read_the_loss_and_decay_everything)[1]
    assert reads == ["cpu", "item"]
    assert touched > 0
