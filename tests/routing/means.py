"""Compares a wrapped model that has no gates with one process that runs every rank's batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import router

from .twin import CLOSE, batch


def perceptron(*widths):
    """The same on all ranks."""
    torch.manual_seed(0)
    layers = [nn.Linear(a, b) for a, b in zip((6, *widths), (*widths, 1), strict=True)]
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers)).double()


def squares(call, step, rank):
    return call(batch(step, rank, 0)).square().mean()


def assert_same_gradients(model, plain, **tolerance):
    ours, theirs = ({name: p.grad for name, p in net.named_parameters()} for net in (model, plain))
    torch.testing.assert_close(ours, theirs, check_device=False, **CLOSE | tolerance)


def train_beside(model, loss=squares, steps=3, wrap=router.distribute, plain_loss=None, **tolerance):
    """`loss(call, step, rank)`. After each backward the gradients must be the mean over the ranks."""
    plain, world = copy.deepcopy(model), dist.get_world_size()
    ddp = wrap(model)
    plain.load_state_dict(model.state_dict())
    for step in range(steps):
        loss(ddp, step, dist.get_rank()).backward()
        for rank in range(world):
            ((plain_loss or loss)(plain, step, rank) / world).backward()
        assert_same_gradients(model, plain, **tolerance)
        for net in (model, plain):
            torch.optim.SGD(net.parameters(), 0.1).step()
            net.zero_grad()
    return ddp
