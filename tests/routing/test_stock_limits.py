"""What stock PyTorch does without the router, and still cannot do with it. The docs quote these messages."""

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn

import router

from . import nets, reference
from . import patterns as p
from .nets import BN, CHOICE, LIN, WIDTH
from .twin import WRAPPERS, assert_same_everywhere, train


class Unrouted(nn.Module):
    """Skips with a plain `if`."""

    def __init__(self, reentrant=False, pack=lambda y: y):
        super().__init__()
        self.first, self.branch, self.reentrant, self.pack = nn.Linear(3, 3), nn.Linear(3, 3), reentrant, pack

    def forward(self, keep=True):
        x = self.first(torch.randn(4, 3))
        if keep and self.reentrant:
            return torch.utils.checkpoint.checkpoint(self.branch, x, use_reentrant=True)
        return self.pack(self.branch(x) if keep else x)


def drifted(model):
    dist.all_gather_object(grads := [None, None], model.first.weight.grad.tolist())
    return grads[0] != grads[1]


UNFINISHED = "Expected to have finished reduction in the prior iteration"
CHANGED = "Your training graph has changed in this iteration"
TWICE = "Expected to mark a variable ready only once"
UNARMED = "expect_autograd_hooks_ INTERNAL ASSERT FAILED"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("wrapper", "reentrant", "keeps", "message"),
    [
        ("default", False, (1, 0, 1), UNFINISHED),
        ("static", False, (1, 1, 0, 1), UNFINISHED),
        ("static", False, (0, 0, 1), CHANGED),
        ("find-unused", True, (1, 1), TWICE),
    ],
)
def test_a_plain_skip_raises_even_if_all_ranks_agree(wrapper, reentrant, keeps, message):
    ddp = WRAPPERS[wrapper](Unrouted(reentrant))
    with pytest.raises(RuntimeError, match=message):
        for keep in keeps:
            ddp(keep).sum().backward()


def test_masking_a_branch_with_zero_moves_its_weights_and_statistics_and_lets_overflow_through():
    branch, x = nets.build(BN, reference, {}), torch.randn(4, WIDTH)
    before = {name: value.clone() for name, value in branch.state_dict().items()}
    (x + 0 * branch(x)).sum().backward()
    torch.optim.AdamW(branch.parameters()).step()
    assert not any(torch.equal(before[name], branch.state_dict()[name]) for name in ("0.weight", "2.running_mean"))
    nn.init.constant_(branch[2].weight, torch.inf)
    assert (x + 0 * branch[:3](x)).isnan().all()


@pytest.mark.ranks(2)
def test_a_fixed_model_drifts_silently_when_static_graph_cannot_see_its_output():
    ddp = WRAPPERS["static"](Unrouted(pack=lambda y: nets.Result(y, y)))
    ddp().y.sum().backward()
    assert drifted(ddp.module)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("one_forward", [True, False])
def test_a_fixed_model_drifts_silently_on_two_backwards_in_a_row(one_forward):
    ddp = WRAPPERS["default"](Unrouted())
    with ddp.no_sync():
        first = ddp()
    second = ddp()
    (second if one_forward else first).sum().backward(retain_graph=True)
    second.square().sum().backward()
    assert drifted(ddp.module)


@pytest.mark.ranks(2)
def test_a_fixed_model_cannot_begin_under_no_sync_with_static_graph():
    ddp = WRAPPERS["static"](Unrouted())
    with pytest.raises(RuntimeError, match=UNARMED), ddp.no_sync():
        ddp().sum().backward()


def test_a_reentrant_checkpoint_loses_tensors_in_lists():
    layer, x = nn.Linear(2, 2), torch.randn(2, requires_grad=True)
    (y,) = torch.utils.checkpoint.checkpoint(lambda x: [layer(x)], x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="element 0 of tensors does not require grad"):
        y.sum().backward()
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad=True"):
        torch.utils.checkpoint.checkpoint(lambda xs: layer(xs[0]), [x], use_reentrant=True)


def test_a_recompute_that_draws_again_does_not_match_its_forward():
    layers, x = iter([nn.Linear(2, 2), nn.Sequential(nn.Tanh(), nn.Tanh())]), torch.randn(3, 2, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: next(layers)(x), x, use_reentrant=False)
    with pytest.raises(torch.utils.checkpoint.CheckpointError, match="have different metadata"):
        y.sum().backward()


EACH = ("seq", LIN, ("ours-reentrant", ("skip", 0.5, LIN)), ("ours-reentrant", CHOICE))
SHARED = ("seq", ("shared", 0), ("ours-reentrant", ("skip", 0.5, ("shared", 0))), CHOICE)
FIRST_ONLY = "averages only the first backward.*router.distribute"
LIMITS = {
    "separate backwards": ("static", p.separate_backwards, nets.MIXED, FIRST_ONLY),
    "separate backwards, default": ("default", p.separate_backwards, nets.MIXED, FIRST_ONLY),
    "separate backwards, find-unused": ("find-unused", p.separate_backwards, nets.MIXED, FIRST_ONLY),
    "a backward of its own for the cost": ("static", p.cost_outside_alone, nets.MIXED, "Move the latency loss inside"),
    "forwards, then backwards": ("default", p.forwards_then_backwards, nets.MIXED, FIRST_ONLY),
    "reentrant, find-unused": ("find-unused", p.plain, EACH, TWICE),
    "reentrant, two forwards": ("default", p.two_forwards, EACH, TWICE),
    "reentrant, two forwards, two phases": (
        "static",
        p.two_forwards,
        EACH,
        "static_graph did not average this backward",
    ),
    "reentrant, shared weights": ("static", p.search, SHARED, "static_graph did not average this backward"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LIMITS)
def test_a_stock_limit_raises_with_a_routed_model_and_distribute_lifts_it(name):
    wrapper, pattern, spec, message = LIMITS[name]
    with pytest.raises(RuntimeError, match=message):
        train(wrapper, pattern, steps=10, spec=spec)
    train("distribute", pattern, steps=4, spec=spec)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["default", "static", "distribute"])
def test_a_trainable_layer_that_never_runs_keeps_no_gradient_in_a_search(wrapper):
    model = nets.Net(nets.MIXED, router)
    model.spare = nn.Linear(2, 2)
    ddp = WRAPPERS[wrapper](router.attach(model))
    for phase in ("weights", "weights", "architecture") * 2:
        model.zero_grad()
        with model.router.phase(phase):
            ddp(torch.randn(4, WIDTH))[0].sum().backward()
        assert model.spare.weight.grad is None
        assert_same_everywhere([p.grad is None or p.grad.tolist() for p in model.parameters()])


@pytest.mark.ranks(2)
def test_two_routed_models_in_one_wrapper_may_each_have_their_backward_as_fixed_ones_may():
    class Pair(nn.ModuleList):
        def forward(self, x):
            return [model(x).sum() for model in self]

    pair = Pair(router.attach(nets.build(("seq", LIN, ("skip", 0.5, LIN)), router, {}), seed) for seed in (0, 1))
    ddp = WRAPPERS["default"](pair)
    for _ in range(6):
        pair.zero_grad()
        for loss in ddp(torch.randn(4, WIDTH)):
            loss.backward()
        assert [model[1].branch[0].weight.grad is not None for model in pair] == [m.router.route["1"] for m in pair]
        assert_same_everywhere([p.grad is None or p.grad.tolist() for p in pair.parameters()])
