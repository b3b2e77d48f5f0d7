"""The fit of merits to comparisons, on losses whose true terms are known."""

import numpy as np
import pytest

from zoo.nas.merit import measured_merits, prior_merits

COUNTS = [3, 3, 2, 4, 3]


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
    required, optional = prior_merits([[1, 2, 5], [0, 1, 4]])
    assert required == pytest.approx([0, 0.5, 1])
    assert optional == pytest.approx(required / 2)
    assert not prior_merits([[3, 3]])[0].any()
