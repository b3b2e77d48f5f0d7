"""The parts of a budgeted architecture step, each against its formula."""

import itertools
import random

import pytest
import torch
from torch import nn

import router
from zoo.models.knapsack import best_within
from zoo.models.searchable import Searchable
from zoo.nas.budget import BudgetController, NaturalGradient


def priced(costs, budget, logits=None, weight=None):
    model = Searchable()
    model.blocks = nn.ModuleList(router.Choice([nn.Identity() for _ in row], row) for row in costs)
    for choice, row in zip(model.blocks, logits or (), strict=False):
        choice.logits.data = torch.tensor(row, dtype=torch.float32)
    model.fixed_cost = 1.0
    model.steer(budget, latency_weight=weight)
    return router.attach(model, 0)


def expected(model):
    return 1 + sum(float(c.logits.detach().softmax(0) @ torch.tensor(c.costs).float()) for c in model.blocks)


def test_a_logit_moves_by_its_candidates_effect_however_likely_it_is():
    logits = [torch.tensor(row, requires_grad=True) for row in ([0.0, 2.0, -2.0], [1.0, 0.0])]
    losses, before = [torch.tensor([3.0, 1.0, 0.0]), torch.tensor([0.0, 0.01])], [t.detach().clone() for t in logits]
    optimizer = NaturalGradient(logits, 0.1)
    sum(row.softmax(0) @ loss for row, loss in zip(logits, losses, strict=True)).backward()
    optimizer.step()
    effects = [loss - row.softmax(0) @ loss for row, loss in zip(before, losses, strict=True)]
    spread = (sum(row.softmax(0) @ effect**2 for row, effect in zip(before, effects, strict=True)) / 2).sqrt()
    for new, old, effect in zip(logits, before, effects, strict=True):
        torch.testing.assert_close(new, old - 0.1 * effect / spread)


def test_a_skipped_update_leaves_no_trace():
    ends = []
    for gradients in ([0.5], [float("nan"), 0.5, float("inf")]):
        logits = torch.zeros(2, requires_grad=True)
        optimizer = NaturalGradient([logits], 0.1)
        for value in gradients:
            logits.grad = torch.tensor([value, -value])
            optimizer.found_inf = (~logits.grad.isfinite().all()).float()
            optimizer.step()
        ends.append([*logits.tolist(), float(optimizer.rate())])
    assert ends[0] == ends[1] == pytest.approx([-0.1, 0.1, 0.1])


@pytest.mark.parametrize(("budget", "rate"), [(4, 0.1), (4, 50), (9, 0.1), (9, 50), (6.4, 0.3)])
def test_a_pull_is_the_step_that_the_latency_loss_asks_for_where_it_ends(budget, rate):
    costs = [[0, 2, 6], [1, 4]]
    model = priced(costs, budget)
    BudgetController(model).step(torch.tensor(float(rate)), 1)
    with model.router.phase("architecture"):
        output = model.priced(torch.zeros(()))
    (slope,) = torch.autograd.grad(output.latency_loss, output.latency)
    assert slope != 0
    for choice, row in zip(model.blocks, costs, strict=True):
        torch.testing.assert_close(choice.logits, -rate * slope * torch.tensor(row), rtol=1e-3, atol=1e-5)


def test_the_aim_moves_from_the_first_expected_cost_to_the_budget():
    model = priced([[0, 2, 7], [1, 5]], 3)
    controller, seen = BudgetController(model), []
    for progress in (0.25, 0.5, 1, 2):
        controller.step(torch.tensor(1e3), progress)
        seen.append(expected(model))
    assert seen == pytest.approx([6, 5, 3, 3], abs=1e-3)


def test_a_weight_of_zero_steers_nothing():
    model = priced([[0, 6]], 2, [[0, 1]], weight=0)
    controller = BudgetController(model)
    controller.step(torch.tensor(1e3), 1)
    controller.settle()
    assert model.blocks[0].logits.tolist() == [0, 1]


def test_settling_spends_the_budget_that_a_price_would_leave():
    # The first choice has most merit for its cost, but only the second fits.
    model = priced([[0, 4], [0, 3]], 4.5, [[0, 80], [0, 30]])
    controller = BudgetController(model)
    controller.step(torch.tensor(1e3), 1)
    assert model.likeliest_path(4.5) == [0, 0]
    controller.settle()
    assert model.likeliest_path() == [0, 1]


def test_sharpening_keeps_merit_and_price_apart():
    model = priced([[0, 4], [0, 3]], 4.5, [[0, 80], [0, 30]])
    controller = BudgetController(model)
    controller.step(torch.tensor(1e3), 1)
    for choice in model.blocks:
        choice.logits.data *= 10
    controller.sharpened(10, settle=True)
    assert model.likeliest_path() == [0, 1]


@pytest.mark.parametrize(("pinned", "other"), [([0, 5], 0), ([5, 0], 1)])
def test_a_frozen_choice_stays_and_the_others_make_room(pinned, other):
    model = priced([[1, 5], [1, 4]], 7.1, [pinned, [0, 50]])
    model.blocks[0].logits.requires_grad_(False)
    controller = BudgetController(model)
    controller.step(torch.tensor(1e3), 1)
    controller.settle()
    assert model.blocks[0].logits.tolist() == pinned
    assert model.likeliest_path()[1] == other


def test_a_path_that_costs_exactly_the_budget_fits():
    assert best_within([[0, 1], [0, 1]], [[0, 1], [0, 2]], 0, 3) == [1, 1]


@pytest.mark.parametrize("seed", range(8))
def test_the_path_of_most_merit_is_that_of_brute_force(seed):
    draws = random.Random(seed)
    costs = [[draws.randrange(9) for _ in range(draws.randint(1, 4))] for _ in range(5)]
    merits, spare = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)), seed * 1.5
    fits = [
        path
        for path in itertools.product(*(range(len(row)) for row in costs))
        if sum(row[way] - min(row) for row, way in zip(costs, path, strict=True)) <= spare
    ]
    best = max(fits, key=lambda path: merits[range(5), list(path)].sum())
    rows = [scores[: len(row)] for scores, row in zip(merits.tolist(), costs, strict=True)]
    assert best_within(rows, costs, 0, sum(map(min, costs)) + spare) == list(best)
