"""The parts of an architecture step, each against its formula."""

import math

import numpy as np
import pytest
import torch

import zoo
from tests.searching.test_searcher import chain
from tests.training.jobs import SEARCH, rows, summary, train_here
from zoo.searching import ESTIMATORS, Estimator
from zoo.searching.controller import BudgetController, Schedule
from zoo.searching.estimators.descent import score_gradient
from zoo.searching.space import SearchSpace, as_rows, softmax

CEILING = 0.0, math.inf
GAINS, LOGITS = [[-3.0, -1.0, 0.0], [0.0, -0.01]], {"0": [0.0, 2.0, -2.0], "1": [1.0, 0.0]}


def one_step(closure=lambda model: -model(torch.zeros(())), **options):
    """How far the merits move. The loss is linear in the gates, so their gradient is exact."""
    model, costs = chain(GAINS, [[1] * 3, [1] * 2])
    searcher = zoo.Searcher(model, costs, 3, 100, start=LOGITS, warmup=0, lr=0.1, **options)
    searcher.step(lambda: closure(model))
    return {name: np.array(row) - LOGITS[name] for name, row in searcher.merits().items()}


def effects():
    chances = [softmax(np.array(row)) for row in LOGITS.values()]
    return chances, [p @ gains - np.array(gains) for p, gains in zip(chances, GAINS, strict=True)]


def test_a_merit_moves_by_its_candidates_effect_however_likely_it_is():
    chances, moves = effects()
    spread = math.sqrt(np.mean([p @ row**2 for p, row in zip(chances, moves, strict=True)]))
    assert list(one_step(estimator="full").values()) == [pytest.approx(-0.1 * row / spread, rel=1e-4) for row in moves]


def test_the_papers_way_is_a_step_of_adam():
    logits = [torch.tensor(row, requires_grad=True) for row in LOGITS.values()]
    adam = torch.optim.Adam(logits, 0.1, betas=(0.0, 0.999))
    sum(-row.softmax(0) @ torch.tensor(gains) for row, gains in zip(logits, GAINS, strict=True)).backward()
    adam.step()
    for (name, move), row in zip(one_step(estimator="full", paper=True).items(), logits, strict=True):
        assert LOGITS[name] + move == pytest.approx(row.tolist(), abs=1e-5)


@pytest.mark.parametrize("paper", [False, True])
def test_two_paths_leave_the_third_candidate_its_probability(paper):
    move, before = one_step(estimator="two-path", paper=paper)["0"], np.array(LOGITS["0"])
    assert np.count_nonzero(move) == 2
    assert softmax(before + move)[move == 0] == pytest.approx(softmax(before)[move == 0])


def test_a_closure_may_call_backward_itself():
    def accumulating(model):
        for _ in range(2):
            (loss := -model(torch.zeros(())) / 2).backward()
        return 2 * loss.item()

    plain = one_step(estimator="full")
    assert one_step(accumulating, estimator="full") == {name: pytest.approx(row) for name, row in plain.items()}


def test_the_reinforce_gradient_is_that_of_its_objective():
    logits, excess = torch.randn(5, dtype=torch.float64, requires_grad=True), torch.randn(10, dtype=torch.float64)
    drawn = [0, 3, 3, 1, 4, 4, 4, 0, 2, 3]
    (excess * logits.log_softmax(0)[drawn]).mean().backward()
    assert score_gradient(logits.detach().softmax(0).numpy(), drawn, excess.numpy()) == pytest.approx(
        logits.grad.numpy()
    )


def controller(prices, budget, sharpen=1.0):
    model, costs = chain(prices, prices)
    start = {str(at): np.zeros(len(row)) for at, row in enumerate(prices)}
    return BudgetController(SearchSpace(model.router.gates, costs, budget, start), Schedule(), sharpen), start


@pytest.mark.parametrize(
    ("budget", "limits", "aims"),
    [(3, CEILING, [6, 5, 3, 3]), (11, CEILING, [7, 7, 7, 7]), (11, (-1e3, 1e3), [8, 9, 11, 11]), (3, (0, 0), [7] * 4)],
)
def test_the_expected_cost_moves_from_the_first_to_the_budget(budget, limits, aims):
    steering, merits = controller([[0, 2, 7], [1, 5]], budget)
    seen = [steering.expected(steering.logits(merits, progress, limits)) for progress in (0.125, 0.25, 0.5, 1)]
    assert seen == pytest.approx(aims, abs=1e-3)


def test_the_multiplier_stops_at_its_limit():
    steering, merits = controller([[0, 6]], 2)
    assert np.diff(steering.logits(merits, 1, (-0.5, 0.5))["0"]) == pytest.approx([-0.5 * 6 / 2])


def test_the_last_steps_train_the_route_that_a_multiplier_would_miss():
    # The first choice has most merit for its cost, but only the second fits.
    steering, merits = controller([[0, 4], [0, 3]], 4.5, sharpen=100)[0], as_rows({"0": [0, 8], "1": [0, 3]})
    likeliest = [[row.argmax() for row in steering.logits(merits, at, CEILING).values()] for at in (0.75, 1)]
    assert likeliest == [[1, 0], [0, 1]]


class Greedy(Estimator):
    """Tries one route in each step, and credits its options with minus its loss."""

    def __init__(self, space, prior, steps):
        super().__init__(space, prior, steps)
        self.credit = space.zeros()

    def step(self, trial):
        (loss,) = trial.losses([route := trial.draw()])
        for name, pick in route.items():
            self.credit[name][pick] = -loss
        return loss

    def evidence(self):
        return self.credit

    def state_dict(self):
        return {name: row.tolist() for name, row in self.credit.items()}

    def load_state_dict(self, state):
        self.credit = as_rows(state)


def test_a_new_estimator_takes_one_line_to_run_from_the_command(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "greedy", Greedy)
    assert (
        train_here(*SEARCH, "--finetune-epochs", 0, "--estimator", "greedy", "--data", shapes, "--output", tmp_path)
        == 0
    )
    assert summary(tmp_path)["predicted_macs"] <= summary(tmp_path)["target_macs"]
    assert len({str(row.get("probabilities")) for row in rows(tmp_path)}) > 3
