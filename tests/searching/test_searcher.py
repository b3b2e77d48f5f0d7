"""`zoo.Searcher` in a loop of one's own."""

import copy
import io
import itertools
import json
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import router
import zoo
from tests.ranks import run_cases
from tests.searching.planted import ROUTES, model_and_costs, train, what_runs
from zoo.costs import CostTable
from zoo.searching import ESTIMATORS

INFORMED = [name for name in ESTIMATORS if name != "random"]
STEPS = 200


@pytest.mark.parametrize("estimator", INFORMED)
def test_an_estimator_finds_the_planted_route_and_another_when_the_data_changes(estimator):
    for planted in ROUTES:
        model, costs = model_and_costs()
        searcher = zoo.Searcher(model, costs, budget=22, steps=STEPS, estimator=estimator)
        train(model, searcher, planted, range(STEPS))
        assert what_runs(searcher.best()) == what_runs(planted)
        assert searcher.decided_by() == "data"
        assert all(model.router.likeliest()[name] == planted[name] for name in ("first", "second"))


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x + self.gain


def chain(gains, costs):
    """A model whose output is the sum of its candidates' gains."""
    model = router.attach(nn.Sequential(*(router.Choice(map(Gain, row)) for row in gains)), 0)
    return model, CostTable.additive("ms", {str(at): row for at, row in enumerate(costs)}, fixed=1.0)


def searched(model, costs, budget, steps=80, noise=0.0, **options):
    searcher, generator = zoo.Searcher(model, costs, budget, steps, **options), torch.Generator().manual_seed(0)
    for _ in range(steps):
        searcher.step(lambda: 5 - model(torch.zeros(())) + noise * torch.randn((), generator=generator))
    return searcher


def every_route(costs):
    picks = itertools.product(*map(range, costs.options.values()))
    return [dict(zip(costs.options, each, strict=True)) for each in picks]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_budget_is_kept_and_spent_and_others_are_served_afterwards(estimator):
    model, costs = chain([[0, 0.3, 0.5]] * 5, [[0, 1, 2]] * 5)
    searcher = searched(model, costs, 7, estimator=estimator)
    assert [costs(searcher.best(budget)) for budget in (None, 1, 3.5)] == [7, 1, 3]
    assert costs(searcher.best(11)) > 7
    assert searcher.expected_cost() <= 7 * 1.05
    with pytest.raises(zoo.InputError, match="below the cheapest"):
        searcher.best(0.5)


@pytest.mark.parametrize("estimator", ["compare", "full", "two-path", "reinforce", "evolution"])
def test_one_dear_option_that_helps_much_beats_three_cheap_ones_that_help_little(estimator):
    model, costs = chain([[0, 0.05, 0.05]] * 3 + [[0, 0.05, 1]], [[0, 1, 3]] * 4)
    assert list(searched(model, costs, 4.2, estimator=estimator).best().values()) == [0, 0, 0, 2]


@pytest.mark.parametrize("estimator", INFORMED)
def test_a_budget_is_not_spent_where_that_harms(estimator):
    model, costs = chain([[0, 1, -1]] * 3, [[0, 1, 2]] * 3)
    assert list(searched(model, costs, 100, estimator=estimator).best().values()) == [1, 1, 1]


def test_a_latency_weight_makes_the_budget_a_target_or_turns_the_steering_off():
    def expected(gain, weight):
        model, costs = chain([[0, gain]] * 8, [[0, 1]] * 8)
        return searched(model, costs, 5, estimator="full", latency_weight=weight).expected_cost()

    assert [expected(-0.01, weight) for weight in (None, 2)] == pytest.approx([1, 5], abs=0.1)
    assert [expected(0.01, weight) for weight in (None, 2, 0)] == pytest.approx([5, 5, 9], abs=0.1)
    assert expected(1, 2) == pytest.approx(5, abs=0.5)  # The weight is too weak, but the best route gains the lead.


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_frozen_choices_and_masked_candidates_are_left_alone(estimator):
    model, costs = chain([[1, 0, -1], [0, 1, 2], [0, 1, 2]], [[1, 2, 3]] * 3)
    model[0].logits.requires_grad_(False).copy_(torch.tensor([0.0, 0.0, 3.0]))
    model[1].logits.data[2] = -math.inf
    searcher = searched(model, costs, 8, steps=40, estimator=estimator)
    assert model[0].logits.tolist() == [0, 0, 3] and model[1].logits[2] == -math.inf
    assert costs(searcher.best()) == 8
    assert all(route["0"] == 2 and route["1"] != 2 for route in [searcher.best(), *searcher.front()])


def test_the_prior_or_the_start_decides_where_the_data_does_not():
    def result(gain=0.0, **options):
        model, costs = chain([[0, 0, 0], [0, gain, 0], [0, 0, 0]], [[1, 2, 3]] * 3)
        searcher = searched(model, costs, 10, noise=0.1, **options)
        return list(searcher.best().values()), searcher.decided_by()

    start = {"0": 1, "1": 0, "2": [0, 0, 2]}
    assert result() == ([2, 2, 2], "prior")
    assert result(prior={"0": [3, 2, 1]}) == ([0, 2, 2], "prior")
    assert result(start=start) == ([1, 0, 2], "prior")
    assert result(1.0, start=start) == ([1, 1, 2], "data")
    assert result(0.1)[0][1] == 2 and result(0.1, prior=False)[0][1] == 1


def test_a_second_search_overturns_the_first():
    model, costs = chain([[0, 1]] * 2, [[1, 1]] * 2)
    assert list(searched(model, costs, 3).best().values()) == [1, 1]
    model[0].candidates[0].gain = 2
    assert list(searched(model, costs, 3).best().values()) == [0, 1]


def test_the_front_is_that_of_brute_force_as_routes_rows_and_a_plot(tmp_path):
    gains = [[0, 0.4, 0.3], [0, 1, 1.7], [0.1, 0, 0.9]]
    model, costs = chain(gains, [[0, 1, 2], [0, 2, 5], [1, 2, 4]])
    searcher = searched(model, costs, 7, prior=False)

    def gain(route):
        return sum(row[pick] for row, pick in zip(gains, route.values(), strict=True))

    routes = sorted(every_route(costs), key=lambda route: (costs(route), -gain(route)))
    unbeaten = [route for at, route in enumerate(routes) if all(gain(route) > gain(other) for other in routes[:at])]
    front = searcher.front()
    assert front == unbeaten and front.costs == list(map(costs, unbeaten))
    assert len(searcher.front(most=3)) == 3
    measured = searcher.front(lambda route: min(gain(route), 1.2))
    assert measured == unbeaten[: len(measured)] and measured.scores[-2] < measured.scores[-1] == 1.2
    assert json.loads(json.dumps(measured.rows()))[0] == {"ms": 2, "score": 0.1, "route": unbeaten[0]}
    pytest.importorskip("matplotlib").use("agg")
    (line,) = front.plot(tmp_path / "front.png").lines
    assert line.get_xydata().T.tolist() == [front.costs, front.scores]
    assert (tmp_path / "front.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_search_goes_on_from_its_state_dict_exactly(estimator):
    def begin(seed):
        model, costs = model_and_costs(seed)
        return model, zoo.Searcher(model, costs, 19, 24, estimator=estimator, seed=seed)

    model, searcher = begin(0)
    train(model, searcher, ROUTES[0], range(14))
    torch.save((model.state_dict(), searcher.state_dict()), file := io.BytesIO())
    train(model, searcher, ROUTES[0], range(14, 24))
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other, resumed = begin(1)
    other.load_state_dict(weights)
    resumed.load_state_dict(state)
    train(other, resumed, ROUTES[0], range(14, 24))
    assert resumed.state_dict() == searcher.state_dict()
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("estimator", ["compare", "full"])
def test_a_step_changes_no_weight_statistic_or_waiting_gradient_and_routes_share_their_dropout(estimator):
    choice = router.Choice([nn.Linear(4, 4), nn.Linear(4, 4)])
    model = router.attach(nn.Sequential(nn.Dropout(), choice, nn.BatchNorm1d(4)))
    searcher = zoo.Searcher(model, CostTable.additive("ms", {"1": [1, 2]}), 2, 10, estimator=estimator, warmup=0)
    model(x := torch.randn(8, 4)).square().mean().backward()
    masks = []
    model[0].register_forward_hook(lambda *call: masks.append(tuple(call[2].flatten().tolist())))

    def state():
        tensors = model.state_dict() | {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        return copy.deepcopy({key: value for key, value in tensors.items() if key not in ("1.logits", "router.stream")})

    before = state()
    for _ in range(5):
        searcher.step(lambda: model(x)[0].sum())
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert len(set(masks)) == 5


def step_under_a_parent(estimator, wrap=lambda model: model):
    """The parent has no router. Its decoder has BatchNorm, and a weight that is tied to one of the backbone's."""
    backbone = router.attach(nn.Sequential(nn.Linear(4, 4), router.Choice([nn.Linear(4, 4), nn.Linear(4, 4)])), 0)
    model = nn.Sequential(backbone, nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = backbone[0].weight
    net, x = wrap(model), torch.randn(8, 4)
    searcher = zoo.Searcher(net, CostTable.additive("ms", {"1": [1, 2]}), 2, 10, estimator=estimator, warmup=0)

    def state():
        tensors = model.state_dict() | {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        return copy.deepcopy({key: value for key, value in tensors.items() if not key.endswith(("logits", "stream"))})

    for _ in range(2):  # With no gradients, and with some that wait.
        before = state()
        searcher.step(lambda: net(x)[0].sum())
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        net(x)[0].sum().backward()
        assert model[1].bias.grad.any()


@pytest.mark.parametrize("estimator", ["compare", "full", "two-path", "gumbel"])
def test_a_step_leaves_no_trace_in_a_parent_without_a_router(estimator):
    step_under_a_parent(estimator)


def test_a_step_leaves_no_trace_in_a_wrapped_parent():
    wrappers = {"ours": router.distribute, "stock": partial(DistributedDataParallel, gradient_as_bucket_view=True)}
    results = run_cases({name: partial(step_under_a_parent, "full", wrap) for name, wrap in wrappers.items()})
    assert not results.failed


@pytest.mark.parametrize("estimator", ["compare", "full", "reinforce", "evolution"])
def test_a_loss_that_is_not_finite_is_skipped_and_never_passes_for_a_result(estimator):
    model, costs = chain([[0, 1]], [[1, 1]])
    searcher = zoo.Searcher(model, costs, 2, 20, estimator=estimator)
    assert math.isnan(searcher.step(lambda: model(torch.zeros(())) * math.nan))
    with pytest.raises(FloatingPointError, match="not finite in all 1 steps"):
        searcher.best()
    for _ in range(19):
        assert math.isfinite(searcher.step(lambda: -model(torch.zeros(()))))
    assert searcher.best() == {"0": 1}


@pytest.mark.parametrize("estimator", ["compare", "reinforce", "evolution"])
def test_a_closure_may_return_a_plain_number_and_infinity_for_a_route_that_fails(estimator):
    model, costs = chain([[1, 2, 3]], [[1, 2, 3]])
    searcher = zoo.Searcher(model, costs, 9, 40, estimator=estimator)
    for _ in range(40):
        searcher.step(lambda: {1: 0.5, 2: 0.1, 3: math.inf}[int(model(torch.zeros(())))])
    assert searcher.best() == {"0": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(1, 1)}, "router.attach"),
        ({"costs": {"0": [1, 2]}}, "must be a CostTable"),
        ({"costs": CostTable.additive("ms", {"0": [1, 2, 3]})}, "no gate '0' with 3 options"),
        ({"budget": 1.5}, "below the cheapest"),
        ({"budget": 2.5, "start": {"0": [-math.inf, 0]}}, "below the cheapest"),
        ({"steps": -1}, "steps"),
        ({"estimator": "gumble"}, "did you mean gumbel"),
        ({"population": 4}, "'compare' has an option 'population'"),
        ({"start": {"0": 2}}, "an index below 2"),
        ({"start": {"other": 0}}, "no priced gate"),
        ({"closure": lambda: torch.zeros(2)}, r"one number.*shape \(2,\)"),
        ({"closure": torch.zeros(())}, "takes a function"),
        ({"closure": lambda: 1.0, "estimator": "full"}, "differentiable"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    model, costs = chain([[0, 1]], [[1, 2]])
    closure = (options := {"model": model, "costs": costs, "budget": 3, "steps": 5} | options).pop("closure", None)
    with pytest.raises(zoo.InputError, match=message):
        zoo.Searcher(**options).step(closure)


def test_a_model_that_is_frozen_whole_and_another_searchs_state_are_refused():
    model, costs = chain([[0, 1]], [[1, 2]])
    with pytest.raises(zoo.InputError, match="'full', not 'compare'"):
        zoo.Searcher(model, costs, 3, 5).load_state_dict(
            zoo.Searcher(model, costs, 3, 5, estimator="full").state_dict()
        )
    with pytest.raises(zoo.InputError, match="every choice is frozen"):
        zoo.Searcher(model.requires_grad_(False), costs, 3, 5)


WRAPPERS = {
    "distribute": router.distribute,
    "stock": partial(DistributedDataParallel, static_graph=True),
    "shard": router.shard,
}
CASES = [(name, "distribute") for name in ESTIMATORS] + [*itertools.product(["compare", "full"], ["stock", "shard"])]


def search_on_ranks(estimator, wrapper):
    rank, world = (dist.get_rank(), dist.get_world_size()) if wrapper else (0, 1)
    model, costs = model_and_costs()
    costs.fixed += rank  # As when each rank times its own table.
    model = WRAPPERS[wrapper](model) if wrapper else model
    searcher = zoo.Searcher(model, costs, 19, 24, estimator=estimator, seed=rank)
    train(model, searcher, ROUTES[0], range(24), rank=rank, world=world)
    return searcher.best(), searcher.merits()


@pytest.fixture(scope="module")
def on_two_ranks():
    return run_cases({case: partial(search_on_ranks, *case) for case in CASES})


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_two_ranks_find_what_one_process_does(case, on_two_ranks):
    (first, second), (route, merits) = on_two_ranks[case], search_on_ranks(case[0], None)
    assert first == second and first[0] == route
    assert first[1] == {name: pytest.approx(row, abs=1e-3) for name, row in merits.items()}
