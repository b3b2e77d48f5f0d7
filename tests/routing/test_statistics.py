"""Under `distribute`, a layer's buffers come from the lowest rank that ran it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router

from .test_collective_order import on
from .twin import assert_same_everywhere, batch

WIDTH = 6


class Average(nn.Module):
    """Keeps a moving average of its input, as a codebook does."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("mask", torch.ones(300, 300, dtype=torch.bool))

    def forward(self, x):
        new = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        if self.how == "assigned":
            self.mean = new
        else:
            (self.mean.data if self.how == "through .data" else self.mean).copy_(new)
        return x


LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm1d(WIDTH),
    "no weights": lambda: nn.BatchNorm1d(WIDTH, affine=False, momentum=None),
    "frozen": lambda: nn.BatchNorm1d(WIDTH).requires_grad_(False),
    "InstanceNorm": lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True)),
    **{how: lambda how=how: Average(how) for how in ("in place", "assigned", "through .data")},
}


class Heads(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.trunk, self.heads = nn.Linear(WIDTH, WIDTH), nn.ModuleList(layer() for _ in range(3))

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


@pytest.mark.parametrize("device", [on("cpu", world=3), on("cuda", world=3)])
def test_each_head_takes_the_buffers_of_the_lowest_rank_that_ran_it(device):
    for name, layer in LAYERS.items():
        ddp, rank = router.distribute(model := Heads(layer).to(device, torch.float64)), dist.get_rank()
        plain = copy.deepcopy(model)
        for step, tasks in enumerate([(0, 1, 2), (0, 1, 1), (2, 2, 0), (1, 1, 1), (2, 0, 1)]):
            if step == 2:  # As when a job resumes. This touches every buffer on every rank.
                model.load_state_dict(copy.deepcopy(model.state_dict()))
            decay = sum(p.square().sum() for p in model.parameters())  # It gives the idle heads gradients too.
            (ddp(batch(step, rank, 0).to(device), tasks[rank]).square().mean() + decay).backward()
            for task in set(tasks):
                plain(batch(step, tasks.index(task), 0).to(device), task)
            ours, theirs = dict(model.named_buffers()), dict(plain.named_buffers())
            torch.testing.assert_close(ours, theirs, msg=lambda text, where=(name, step): f"{where}: {text}")


@pytest.mark.ranks(2)
def test_statistics_go_on_from_the_ranks_that_still_have_inputs():
    ddp, rank = router.distribute(model := Heads(LAYERS["BatchNorm"]).double()), dist.get_rank()
    with ddp.join():
        for step in range(1 + 3 * rank):
            ddp(batch(step, rank, 0), rank).square().mean().backward()
    assert [int(head.num_batches_tracked) for head in model.heads] == [1, 4, 0]


@pytest.mark.ranks(2)
def test_a_buffer_that_rank_0_sets_reaches_the_others_unless_broadcasts_are_off():
    for broadcasts in (True, False):
        model = Heads(LAYERS["BatchNorm"]).double()
        model.register_buffer("temperature", torch.ones(1))
        ddp, rank = router.distribute(model, broadcast_buffers=broadcasts), dist.get_rank()
        if rank == 0:
            model.temperature.data.fill_(2), model.heads[2].running_mean.fill_(3)
        ddp(batch(0, rank, 0), 0).square().mean().backward()
        arrived = model.temperature.item() == 2, model.heads[2].running_mean[0].item() == 3
        assert arrived == (broadcasts or rank == 0,) * 2
        if broadcasts:
            assert_same_everywhere([buffer.tolist() for buffer in model.buffers()])
