"""The gradients that the logits get, against their formulas."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import router
from router import Choice

from . import nets
from .nets import BN, CHOICE, LIN, WIDTH, ZERO
from .spies import peak_bytes
from .twin import WRAPPERS, assert_same_everywhere


def make(spec=("choice", LIN, BN, LIN, ZERO)):
    model = router.attach(nets.Net(spec, router).double(), seed=0)
    for name, parameter in model.named_parameters():
        if name.endswith("logits"):
            nn.init.normal_(parameter, std=0.5)
    return model


def batch():
    return torch.randn(5, WIDTH, dtype=torch.float64)


def inner_products(model, x, drawn):
    """`G_j`, from plain copies of the candidates and the head."""
    outputs = [copy.deepcopy(candidate)(x).detach() for candidate in model.body.candidates]
    y = outputs[drawn].clone().requires_grad_()
    (dy,) = torch.autograd.grad(model.head(y).square().sum(), y)
    return torch.stack([(dy * output).sum() for output in outputs])


@pytest.mark.parametrize("drawn", range(4))
def test_the_full_estimator_follows_its_formula_even_for_a_drawn_zero(drawn):
    model, x = make(), batch()
    g, p = inner_products(model, x, drawn), model.body.logits.detach().softmax(0)
    with model.router.phase("architecture"), model.router.replay({"body": drawn}):
        model(x)[0].square().sum().backward()
    torch.testing.assert_close(model.body.logits.grad, p * (g - (p * g).sum()))
    assert model.body.logits.grad.all()
    assert model.body.candidates[1][2].num_batches_tracked == (drawn == 1)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_two_path_follows_its_formula_and_keeps_the_pairs_total(options):
    model, pairs = make(), set()
    logits = model.body.logits
    optimizer = torch.optim.Adam([logits], lr=0.1, betas=(0.0, 0.999), **options)
    for _ in range(20):
        x, before = batch(), logits.detach().clone()
        with model.router.phase("architecture", estimator="two-path"):
            model(x)[0].square().sum().backward()
        pair, drawn = logits.grad.nonzero().flatten(), model.router.route["body"]
        assert len(pair) == 2
        assert drawn in pair
        g, p = inner_products(model, x, drawn)[pair], before[pair].softmax(0)
        torch.testing.assert_close(logits.grad[pair], p * (g - (p * g).sum()))
        optimizer.step()
        optimizer.zero_grad()
        assert (logits != before).nonzero().flatten().tolist() == pair.tolist()
        torch.testing.assert_close(logits[pair].logsumexp(0), before[pair].logsumexp(0))
        pairs.add(tuple(pair.tolist()))
    assert len(pairs) > 3


def test_a_two_path_gradient_that_is_thrown_away_owes_no_shift():
    model = make()
    logits = model.body.logits
    optimizer = torch.optim.SGD([logits], lr=1)
    with model.router.phase("architecture", estimator="two-path"):
        model(batch())[0].square().sum().backward()
    optimizer.zero_grad()
    with model.router.phase("architecture"):
        model(batch())[0].square().sum().backward()
    expected = logits.detach() - logits.grad
    optimizer.step()
    torch.testing.assert_close(logits.detach(), expected)


@pytest.mark.parametrize("inside", [True, False])
def test_the_latency_gradient_matches_finite_differences(inside):
    model = make(("seq", CHOICE, ("choice", LIN, CHOICE, ZERO, LIN)))
    with model.router.phase("architecture"):
        (model(batch())[1] if inside else model.router.expected_cost()).backward()
    for logits in (p for name, p in model.named_parameters() if name.endswith("logits")):
        for index in range(len(logits)):
            costs = []
            for change in (1e-6, -2e-6, 1e-6):
                logits.data[index] += change
                costs.append(model.router.expected_cost().item())
            assert logits.grad[index].item() == pytest.approx((costs[0] - costs[1]) / 2e-6, abs=1e-8)


def test_a_larger_latency_weight_finds_a_cheaper_network():
    def search(weight):
        model = router.attach(Choice([nets.Zero(), nn.Identity()], costs=[0, 1]), seed=0)
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.5), torch.ones(3)
        with model.router.phase("architecture"):
            for _ in range(30):
                ((model(x) - x).square().mean() + weight * model.router.expected_cost()).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.router.expected_cost().item()

    assert search(5) < 0.1 < 0.7 < search(0.01)


@pytest.mark.parametrize("phase", [None, "weights", "architecture", "both"])
def test_a_phase_trains_only_its_own_parameters(phase):
    model = make(("seq", LIN, ("choice", LIN, LIN)))
    with model.router.phase(phase) if phase else contextlib.nullcontext():
        y, cost = model(batch())
        (y.sum() + cost).backward()
    trained = {name.endswith("logits") for name, p in model.named_parameters() if p.grad is not None}
    assert trained == {"architecture": {True}, "both": {True, False}}.get(phase, {False})
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(("estimator", "idle"), [("full", 3), ("two-path", 1)])
def test_an_architecture_step_computes_no_weight_gradient(estimator, idle):
    model = make(("choice", LIN, LIN, LIN, LIN))
    with FlopCounterMode(display=False) as counter, model.router.phase("architecture", estimator):
        model(batch())[0].sum().backward()
    candidate, head = 2 * 5 * WIDTH * WIDTH, 2 * 5 * WIDTH * 3
    # The drawn candidate and the head each run forward and pass a gradient back. Idle ones only run forward.
    assert counter.get_total_flops() <= 2 * (candidate + head) + idle * candidate


def test_the_full_estimator_needs_the_activation_memory_of_one_path():
    def peak(width, phase):
        def candidate():
            return nn.Sequential(nn.Linear(16, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 16))

        model = router.attach(nn.Sequential(*[Choice([candidate() for _ in range(width)]) for _ in range(12)]))
        x = torch.randn(512, 16)
        with model.router.phase(phase):
            return peak_bytes(lambda: model(x).sum().backward())

    one_path = peak(1, "weights")
    assert one_path > 12 * 2 * 512 * 96 * 4
    assert peak(7, "architecture") < 1.4 * one_path
    assert peak(7, "architecture") < 1.01 * peak(2, "architecture")


def test_a_latency_loss_after_its_phase_has_ended_is_refused_with_advice():
    model = make()
    with model.router.phase("architecture"):
        y, _ = model(batch())
    with pytest.raises(RuntimeError, match="Move the latency loss inside"):
        (y.sum() + model.router.expected_cost()).backward()


def test_candidates_of_different_shapes_are_named():
    model = router.attach(nn.Sequential(Choice([nn.Linear(2, 2), nn.Linear(2, 3)])))
    with model.router.phase("both"), pytest.raises(ValueError, match="of '0' returns shapes"):
        model(torch.randn(1, 2)).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
@pytest.mark.parametrize("estimator", ["full", "two-path"])
def test_logits_move_and_stay_identical_on_all_ranks(wrapper, estimator):
    model = make(nets.MIXED)
    ddp, logits = WRAPPERS[wrapper](model), [p for name, p in model.named_parameters() if name.endswith("logits")]
    optimizer, before = torch.optim.Adam(logits, lr=0.2), torch.cat(logits).detach()
    for _ in range(10):
        with model.router.phase("architecture", estimator):
            y, cost = ddp(batch())
        (y.square().mean() + 0.1 * cost).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (torch.cat(logits) != before).all()
    assert_same_everywhere((torch.cat(logits).tolist(), model.router.route))
