"""The stand-in shows the faults that it is there to show."""

import threading
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import Ranks

from .standin import NAME


def holds_values_in_views_and_copies():
    host = torch.arange(6.0).view(2, 3)
    x = host.to(NAME)
    x.t()[1].mul_(2)
    assert (x.device.type, x.tolist(), host[0, 1]) == (NAME, [[0, 2, 2], [3, 8, 5]], 1)
    assert torch.accelerator.current_accelerator().type == NAME


def refuses_mixed_devices():
    x = torch.ones(2, device=NAME)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert (x + torch.tensor(1.0))[torch.tensor([0])].tolist() == [2]


def runs_backward_on_a_thread_of_its_own():
    x, threads = torch.ones(2, device=NAME, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()] and len(threads) == 1


def tells_when_the_host_waits():
    x = torch.ones(1, device=NAME)
    torch.standin.set_sync_debug_mode("error")
    for wait in (x.item, x.cpu, x.tolist, lambda: torch.ones(1).to(NAME)):
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait()
    torch.ones(1).to(NAME, non_blocking=True)
    torch.standin.set_sync_debug_mode("default")


def casts_under_autocast():
    with torch.autocast(NAME, torch.bfloat16):
        assert nn.Linear(2, 2).to(NAME)(torch.ones(2, device=NAME)).dtype == torch.bfloat16


def gives_sync_batchnorm_the_result_of_one_large_batch():
    whole, weights = torch.randn(2, 6, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    mine = slice(0, 2) if dist.get_rank() else slice(2, 6)
    plain, shared = nn.BatchNorm2d(3), nn.SyncBatchNorm(3).to(NAME)
    part = whole[mine].to(NAME).requires_grad_()
    (shared(part) * weights[mine].to(NAME)).square().sum().backward()
    (plain(whole.requires_grad_()) * weights).square().sum().backward()
    dist.all_reduce(shared.weight.grad)
    ours, theirs = (part.grad, shared.weight.grad, shared.running_var), (whole.grad[mine], plain.weight.grad)
    torch.testing.assert_close([tensor.cpu() for tensor in ours], [*theirs, plain.running_var])


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2, NAME)) as launch:
        yield launch


@pytest.mark.parametrize(
    "behaviour",
    [
        holds_values_in_views_and_copies,
        refuses_mixed_devices,
        runs_backward_on_a_thread_of_its_own,
        tells_when_the_host_waits,
        casts_under_autocast,
        gives_sync_batchnorm_the_result_of_one_large_batch,
    ],
)
def test_the_stand_in(ranks, behaviour):
    ranks.run(behaviour)
