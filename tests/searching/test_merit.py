"""The fit of merits to comparisons, on losses whose true terms are known."""

import numpy as np
import pytest

from tests.searching.planted import model_and_costs
from tests.searching.test_searcher import chain
from zoo.searching.merit import fit, prior_merits
from zoo.searching.space import SearchSpace

COUNTS = [3, 3, 2, 4, 3]


def space_of(model, costs):
    return SearchSpace(model.router.gates, costs, 99, {name: np.zeros(n) for name, n in costs.options.items()})


def measured_merits(found, counts):
    rows = [[0] * count for count in counts]
    named = [[({str(at): pick for at, pick in enumerate(path)}, loss) for path, loss in each] for each in found]
    return list(fit(named, space_of(*chain(rows, rows))).proved.values())


def comparisons(effects, count, noise, seed):
    """Each batch is harder or easier by far more than any candidate's effect."""
    draws, found = np.random.default_rng(seed), []
    for _ in range(count):
        paths, batch = [[int(draws.integers(n)) for n in COUNTS] for _ in range(4)], draws.normal(2, 1)
        terms = [sum(effects.get(pair, 0) for pair in enumerate(path)) for path in paths]
        found.append([(path, batch + term + draws.normal(0, noise)) for path, term in zip(paths, terms, strict=True)])
    return found


def test_a_real_difference_is_found_with_its_size_in_units_of_the_noise():
    merits = measured_merits(comparisons({(0, 0): 0.3, (3, 2): -0.2}, 80, 0.03, 0), COUNTS)
    assert merits[0][1] - merits[0][0] == pytest.approx(0.3 / (3 * 0.03), rel=0.2)
    assert merits[3][2] - merits[3][0] == pytest.approx(0.2 / (3 * 0.03), rel=0.2)


@pytest.mark.parametrize("noise", [0.003, 0.3])
def test_noise_alone_seldom_gives_a_merit(noise):
    merits = [np.concatenate(measured_merits(comparisons({}, 40, noise, seed), COUNTS)) for seed in range(30)]
    assert np.count_nonzero(merits) < 0.04 * np.size(merits)
    assert np.abs(merits).max() < 0.15


@pytest.mark.parametrize("count", [0, 2])
def test_too_few_comparisons_prove_nothing(count):
    assert not np.concatenate(measured_merits(comparisons({(0, 0): 1}, count, 0.1, 0), COUNTS)).any()


def test_the_prior_has_diminishing_returns_and_favours_places_that_cannot_be_left_out():
    required, optional = prior_merits({"a": [1, 2, 5], "b": [0, 1, 4]}).values()
    assert required == pytest.approx([0, 0.5, 1])
    assert optional == pytest.approx(required / 2)
    assert not prior_merits({"a": [3, 3]})["a"].any()


def test_a_candidate_that_holds_a_choice_is_worth_its_best_and_not_its_mean():
    space, draws = space_of(*model_and_costs()), np.random.default_rng(0)

    def drawn():
        route = {name: int(draws.integers(len(row))) for name, row in space.start.items()}
        return route, [1, 2, [0, 4][route["second.candidates.2"]]][route["second"]] + draws.normal(0, 0.01)

    estimate, _, unit = fit([[drawn() for _ in range(4)] for _ in range(60)], space)
    assert unit * (estimate["second"] - estimate["second"][0]) == pytest.approx([0, -1, 1], abs=0.05)
