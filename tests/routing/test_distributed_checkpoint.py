"""`torch.distributed.checkpoint` resumes a run bit for bit, through any wrapper."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import router

from . import nets
from .test_shard import whole
from .twin import OPTIMIZERS, WRAPPERS, batch

SPEC = ("seq", nets.LIN, ("skip", 0.5, nets.LIN), ("choice", *[nets.LIN] * 4))
WRAP = {name: WRAPPERS[name] for name in ("distribute", "static")} | {"shard": router.shard}


class Job:
    def __init__(self, wrapper, seed, optimizer="adamw"):
        torch.manual_seed(seed)
        self.model = router.attach(nets.Net(SPEC, router).double(), seed)
        self.wrapped = WRAP[wrapper](self.model)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.wrapped, self.optimizer), strict=True))

    def train(self, steps):
        routes = []
        for step in steps:
            self.wrapped(batch(step, dist.get_rank(), 0))[0].square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            routes.append(self.model.router.route)
        return routes


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("wrapper", "optimizer"), [*((name, "adamw") for name in WRAP), ("shard", "sgd")])
def test_a_run_resumes_although_some_candidates_have_never_run(wrapper, optimizer, tmp_path):
    first, second = Job(wrapper, 1, optimizer), Job(wrapper, 2, optimizer)
    before = first.train(range(2))
    dcp.save(first.state(), checkpoint_id=tmp_path)
    after = first.train(range(2, 8))
    assert {route["body.2"] for route in after} - {route["body.2"] for route in before}
    state = second.state()
    router.drop_unsaved_state(state["optimizer"], tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        second.wrapped, second.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert second.train(range(2, 8)) == after
    for ours, theirs in zip(second.model.parameters(), first.model.parameters(), strict=True):
        assert torch.equal(whole(ours), whole(theirs))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", WRAP)
def test_the_stream_of_a_state_that_rank_0_alone_holds_reaches_all(wrapper):
    first, second = Job(wrapper, 1), Job(wrapper, 2)
    first.train(range(2))
    state = copy.deepcopy(get_model_state_dict(first.wrapped, options=StateDictOptions(full_state_dict=True)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(second.wrapped, {} if dist.get_rank() else state, options=options)
    assert second.train(range(4)) == first.train(range(4))


def test_the_stream_loads_through_a_compiled_parent_and_may_be_missing():
    def build(seed):
        child = nets.Net(SPEC, router)
        child.router = nn.Linear(2, 2)
        return router.attach(child, seed), torch.compile(nn.Sequential(child), backend="eager")

    (first, saved), (second, loaded) = build(1), build(2)
    set_model_state_dict(loaded, router.strip(get_model_state_dict(saved)))
    assert not torch.equal(*(model.state_dict()["gate_router.stream"] for model in (first, second)))
    set_model_state_dict(loaded, get_model_state_dict(saved))
    assert torch.equal(*(model.state_dict()["gate_router.stream"] for model in (first, second)))
