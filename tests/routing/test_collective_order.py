"""Every rank starts each all-reduce at the same point of its backward pass, and on gradients that have been written."""

import copy
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import router

from .means import assert_same_gradients
from .twin import assert_same_everywhere, batch

WIDTH = 6
NCCL = "nccl", 2 if torch.cuda.device_count() > 1 else 1


def on(device, backend="gloo", world=2):
    marks = [pytest.mark.ranks(world, backend), *[pytest.mark.gpu] * (device == "cuda")]
    return pytest.param(device, marks=marks, id=f"{device}-{backend}-{world}")


class Summed(torch.autograd.Function):
    """Sums its gradient over the ranks, as SyncBatchNorm and a gathered loss do. Then it waits for the device."""

    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        if grad.is_cuda:
            torch.cuda.synchronize()
        return grad


class Program(nn.ModuleList):
    """Runs the layers that it is told to. "sum" is the collective, and a negative number a reentrant checkpoint."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(6))

    def forward(self, x, program):
        for part in program:
            if part == "sum":
                x = Summed.apply(x)
            else:
                x = (checkpoint(self[-part], x, use_reentrant=True) if part < 0 else self[part](x)).tanh()
        return x


def at_random(step, rank):
    draws = random.Random(f"{step} {rank}")
    program = [draws.choice([1, 1, 1, -1]) * draws.randint(1, 5) for _ in range(5)]
    program.insert(draws.randint(0, 5), "sum")
    return [0, *program]


SAME = [0, 1, "sum", 2, 3, 4]
PROGRAMS = {  # Of rank 1, after a first step in which it too runs `SAME`.
    "fewer heads": [0, 1, "sum", 2, 3],
    "another head": [0, 1, "sum", 2, 3, 5],
    "a layer less in the middle": [0, 1, "sum", 2, 4],
    "another order": [0, 2, "sum", 1, 4, 3],
    "the collective elsewhere": [0, 1, 2, 3, "sum", 4],
    "a layer again, before the collective": [0, 1, 4, "sum", 2, 3, 4],
    "a layer again, in a checkpoint": [0, 1, -4, "sum", 2, 3, 4],
    "at random": None,
}


def logged_steps(programs, device, batches=1, steps=4):
    """Checks each step against plain all-reduces. Returns, for the last, the sizes of the all-reduces in order."""
    model, rank, log, all_reduce = Program().to(device), dist.get_rank(), [], dist.all_reduce
    ddp = router.distribute(model, bucket_cap_mb=1e-4, timeout=30)
    plain = copy.deepcopy(model)

    def logged(tensor, *args, **kwargs):
        log.append(tuple(tensor.shape))
        return all_reduce(tensor, *args, **kwargs)

    for step in range(steps):
        log.clear(), model.zero_grad(), plain.zero_grad()
        for number in range(batches):
            x, program = batch(step, rank, number).to(device), programs(step * batches + number, rank)
            with (
                mock.patch.object(dist, "all_reduce", logged),
                ddp.no_sync() if number < batches - 1 else nullcontext(),
            ):
                ddp(x, program).square().mean().backward()
            plain(x, program).square().mean().backward()
        assert_same_everywhere(log)
        for parameter in plain.parameters():
            is_used = router.any_rank(parameter.grad is not None)
            all_reduce(grad := torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = grad / dist.get_world_size() if is_used else None
        assert_same_gradients(model, plain)
    return log


@pytest.mark.parametrize("device", [on("cpu"), on("cuda"), on("cuda", *NCCL)])
@pytest.mark.parametrize("batches", [1, 2])
def test_the_models_own_collectives_meet_each_other_whatever_the_ranks_run(device, batches):
    for other in PROGRAMS.values():

        def programs(step, rank, other=other):
            return at_random(step, rank) if other is None else other if step and rank else SAME

        logged_steps(programs, device, batches, steps=2 if other else 12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", [SAME, PROGRAMS["another head"]])
def test_what_all_ranks_use_leaves_while_the_backward_pass_runs(other):
    log = logged_steps(lambda step, rank: other if rank else SAME, "cpu", steps=1)
    assert sum(size for (size,) in log[: log.index((5, WIDTH))]) >= WIDTH * WIDTH


@pytest.mark.ranks(2)
def test_a_collective_between_two_forwards_meets_itself_when_ranks_use_a_layer_in_different_ones():
    model, rank, log, all_reduce = Program(), dist.get_rank(), [], dist.all_reduce
    ddp, plain = router.distribute(model, bucket_cap_mb=1e-4, timeout=30), copy.deepcopy(model)

    def logged(tensor, *args, **kwargs):
        log.append(tuple(tensor.shape))
        return all_reduce(tensor, *args, **kwargs)

    def summed(_, grad):  # Only logged, so that a wrong order fails the test rather than the process.
        log.append("sum")
        return grad

    with mock.patch.object(dist, "all_reduce", logged), mock.patch.object(Summed, "backward", summed):
        for net in (plain, ddp):
            programs = [[0, 5] if number != rank else [0] for number in range(2)]
            outputs = [Summed.apply(net(batch(0, rank, number), program)) for number, program in enumerate(programs)]
            sum(outputs).square().mean().backward()
    assert_same_everywhere(log)
    for parameter in plain.parameters():
        if parameter.grad is not None:
            all_reduce(parameter.grad.div_(2))
    assert_same_gradients(model, plain)


class Slow(torch.autograd.Function):
    """A product whose weight gradient is written late: its stream is busy for some milliseconds first."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        torch.cuda._sleep(30_000_000)
        return grad @ weight.T, x.T @ grad


class Towers(nn.Module):
    """The slow tower runs on a side stream, and nothing after it in the backward pass waits for that stream."""

    def __init__(self):
        super().__init__()
        self.fast, self.slow = (nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.float64)) for _ in range(2))

    def forward(self, x, side=None):
        fast = x @ self.fast
        if side is None:
            return fast + x @ self.slow
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            slow = Slow.apply(x, self.slow)
        main.wait_stream(side)
        slow.record_stream(main)
        return fast + slow


@pytest.mark.parametrize("device", [on("cuda"), on("cuda", *NCCL)])
@pytest.mark.parametrize("cap", [16 * 400 / 2**20, None])  # Both gradients in one bucket, in or after the backward.
def test_a_gradient_from_a_side_stream_is_averaged_after_it_is_written(device, cap):
    ddp = router.distribute(model := Towers().to(device), bucket_cap_mb=cap)
    plain, side, world = copy.deepcopy(model).cpu(), torch.cuda.Stream(), dist.get_world_size()
    for step in range(5):
        model.zero_grad(), plain.zero_grad()
        ddp(x := batch(step, dist.get_rank(), 0).to(device), side).square().mean().backward()
        x.record_stream(side)
        for rank in range(world):
            (plain(batch(step, rank, 0)).square().mean() / world).backward()
        assert_same_gradients(model, plain)
