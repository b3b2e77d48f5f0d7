"""The cost table and its allocator, against trying every route."""

import itertools
import json
import math
import random

import numpy as np
import pytest
import torch

from zoo import InputError
from zoo.costs import Budget, CostTable


def tangled(seed):
    """A table with terms over none to three of five gates, the same costs as a function, and merits."""
    draws = random.Random(seed)
    options = {name: draws.randint(1, 4) for name in "abcde"}
    terms = []
    for _ in range(draws.randint(1, 6)):
        gates = draws.sample(list(options), draws.randint(0, 3))
        terms.append((gates, np.random.default_rng(seed).integers(0, 9, [options[gate] for gate in gates]) / 10))
    merits = {name: [draws.choice([0, 1, draws.random()]) for _ in range(count)] for name, count in options.items()}
    routes = [dict(zip(options, picks, strict=True)) for picks in itertools.product(*map(range, options.values()))]

    def cost(route):
        return math.fsum([0.7, *(costs[tuple(route[gate] for gate in gates)] for gates, costs in terms)])

    return CostTable("ms", options, terms, 0.7), cost, merits, routes


def merit_of(merits, route):
    return round(sum(merits[gate][pick] for gate, pick in route.items()), 9)


@pytest.mark.parametrize("seed", range(30))
def test_cost_range_expectation_and_best_route_are_those_of_trying_all(seed):
    table, cost, merits, routes = tangled(seed)
    assert [table(route) for route in routes] == [cost(route) for route in routes]
    assert table.range() == pytest.approx((min(map(cost, routes)), max(map(cost, routes))))
    chances = {gate: torch.tensor(row, dtype=torch.float64).softmax(0) for gate, row in merits.items()}
    mean = sum(cost(route) * math.prod(float(chances[gate][pick]) for gate, pick in route.items()) for route in routes)
    assert float(table.expected(chances)) == pytest.approx(mean)
    assert table.mean({gate: row.tolist() for gate, row in chances.items()}) == pytest.approx(mean)
    for budget in (table.range()[0], *(cost(route) + 1e-6 for route in routes[::17])):
        best = table.best(merits, budget)
        assert cost(best) <= budget
        if budget > table.range()[0]:
            want = max((merit_of(merits, r), -round(cost(r), 9)) for r in routes if cost(r) <= budget)
            assert (merit_of(merits, best), -round(cost(best), 9)) == want
    front = [(cost(route), merit_of(merits, route)) for route in table.front(merits)]
    assert all(any(c <= cost(r) + 1e-9 and m >= merit_of(merits, r) for c, m in front) for r in routes)


def test_a_long_chain_of_widths_is_solved_whatever_the_order_of_its_gates():
    widths, layers = np.array([8, 16, 24, 32]), range(1, 40)
    options = {f"k{i}": 2 for i in layers} | {f"w{i}": 4 for i in range(40)}
    terms = [((f"k{i}",), [0, 1]) for i in layers]
    terms += [((f"w{i - 1}", f"w{i}", f"k{i}"), np.einsum("a,b,c->abc", widths, widths, [1, 9])) for i in layers]
    table = CostTable("macs", options, terms)
    assert table.range() == (39 * 64, 39 * (1 + 9 * 1024))
    merits = {gate: np.sqrt(np.arange(count)) for gate, count in options.items()}
    assert 0.98 * 50_000 < table(table.best(merits, 50_000)) <= 50_000


def test_the_expected_cost_has_a_gradient_and_takes_a_batch():
    table = CostTable("macs", {"a": 2, "b": 3}, [(("a", "b"), [[1, 2, 3], [10, 20, 30]]), ("a", [0, 5])], 1)
    a, b = torch.tensor([0.5, 0.5], requires_grad=True), torch.eye(3)
    costs = table.expected({"a": a, "b": b})
    assert costs.tolist() == [9, 14.5, 20]
    assert torch.autograd.grad(costs[1], a)[0].tolist() == [2, 25]


def test_a_forbidden_option_is_never_taken_and_the_error_names_the_range():
    table = CostTable.additive("macs", {"a": [1e6, 3e6], "b": [1e6, 2e6]})
    assert table.best({"a": [-math.inf, 0], "b": [0, 1], "unpriced": [0, 2, 1]}, 4e6) == {"a": 1, "b": 0, "unpriced": 1}
    with pytest.raises(InputError, match=r"budget of 3 MMACs is below the cheapest network.* 4 to 5 MMACs"):
        table.best({"a": [-math.inf, 0]}, 3e6)
    with pytest.raises(InputError, match="the budget is 3 ms, but these costs are in MMACs"):
        table.best({}, Budget(3, "ms"))
    with pytest.raises(InputError, match="gate 'b' an index from 0 to 1, not None"):
        table({"a": 0})


def test_millions_of_macs_convert_exactly():
    assert Budget.from_shown(4.1, "macs") == Budget(4_100_000, "macs") and Budget(4_100_000, "macs").shown == 4.1


@pytest.mark.parametrize("seed", range(3))
def test_a_table_comes_back_from_its_file(seed, tmp_path):
    table, _, _, routes = tangled(seed)
    again = CostTable.from_dict(json.loads(table.save(tmp_path / "t.json").read_text()))
    assert again == table and [again(route) for route in routes] == [table(route) for route in routes]
