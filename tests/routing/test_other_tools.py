"""Routed models with other parts of PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import router
from router import logits

from .twin import WRAPPERS


def chooser(seed=0):
    return router.attach(nn.Sequential(*(router.Choice(nn.Linear(3, 3) for _ in range(4)) for _ in range(3))), seed)


def test_routes_follow_a_fused_step_on_gradients_that_were_set_by_hand(monkeypatch):
    monkeypatch.setattr(logits, "_stamp", lambda tensor: (tensor.data_ptr(), tensor._version))  # As on a GPU.
    model = chooser()
    model.router.sample()
    model[0].logits.grad = torch.tensor([1.0, 1, -1, 1])
    torch.optim.Adam([model[0].logits], lr=20, fused=True).step()
    assert {model.router.sample()["0"] for _ in range(50)} == {2}


def test_a_write_through_data_is_seen_within_100_steps(monkeypatch):
    monkeypatch.setattr(logits, "_stamp", lambda tensor: (tensor.data_ptr(), tensor._version))  # As on a GPU.
    model, x, picks = chooser(), torch.ones(3), []
    model(x)
    model[0].logits.data[2] = 100
    for _ in range(120):
        model(x)
        picks.append(model.router.route["0"])
    assert set(picks[98:]) == {2}


@pytest.mark.ranks(2)
def test_two_path_under_zero_gives_the_logits_of_a_plain_optimizer():
    results = []
    for sharded in (False, True):
        torch.manual_seed(dist.get_rank())
        ddp = router.distribute(model := chooser())
        parameters = [choice.logits for choice in model]
        optimizer = torch.optim.Adam(parameters, lr=0.3)
        if sharded:
            optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.3)
        for _ in range(12):
            with model.router.phase("architecture", "two-path"):
                ddp(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(torch.cat(parameters))
    assert torch.equal(*results)


def test_distributed_checkpoint_carries_the_stream():
    model, other = chooser(1), chooser(2)
    set_model_state_dict(other, get_model_state_dict(model))
    assert [other.router.sample() for _ in range(5)] == [model.router.sample() for _ in range(5)]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.choice, self.head = router.Choice(nn.Embedding(2, 3, sparse=True) for _ in range(2)), nn.Linear(3, 1)

    def forward(self, words):
        return self.head(self.choice(words))


@pytest.mark.ranks(2)
def test_stock_ddp_averages_the_sparse_gradient_of_the_drawn_candidate():
    ddp = WRAPPERS["default"](model := router.attach(Lookup(), 0))
    for _ in range(8):
        model.zero_grad()
        ddp(torch.tensor([dist.get_rank()])).sum().backward()
        way = model.router.route["choice"]
        assert model.choice.candidates[1 - way].weight.grad is None
        torch.testing.assert_close(
            model.choice.candidates[way].weight.grad.to_dense(), model.head.weight.expand(2, 3) / 2
        )
