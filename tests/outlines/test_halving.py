"""The rules of a race, on made-up losses."""

import math

import numpy as np

from zoo.outlines.halving import Entrant, Standings, Trial


def entrant(*losses, prior=0.0, noise=0.1, guessing=3.0, mirrored=1.0):
    random = np.random.default_rng(int(1000 * abs(np.nan_to_num(losses[-1]))))

    def groups(mean):
        drawn = random.normal(0, noise, 60)
        return mean + drawn - drawn.mean()

    trials = [Trial(10, 0.5, groups(loss), groups(loss * mirrored), groups(guessing)) for loss in losses]
    return Entrant(str(losses), 1.0, prior, trials)


def test_a_lead_within_the_noise_goes_to_the_prior_and_one_beyond_it_to_the_data():
    favourite, close, clear = entrant(1.0, prior=0.01), entrant(0.97), entrant(0.8)
    assert (Standings([favourite, close]).winner(), Standings([favourite, close]).decided_by()) == (favourite, "prior")
    assert (Standings([favourite, clear]).winner(), Standings([favourite, clear]).decided_by()) == (clear, "data")
    assert Standings([favourite, entrant(1.3)]).decided_by() == "data"


def test_a_slow_starter_that_is_catching_up_beats_one_that_has_stalled():
    slow, stalled = entrant(2.2, 0.55, noise=0.01), entrant(0.52, 0.5, noise=0.01)
    assert Standings([stalled, slow]).winner() is slow


def test_the_favourite_always_goes_on_and_those_clearly_behind_it_never_do():
    favourite, others = entrant(1.0, prior=0.01), [entrant(loss) for loss in (0.5, 0.6, 1.01, 1.5)]
    assert Standings([*others, favourite]).survivors(2) == [favourite, others[0]]
    assert Standings([*others, favourite]).survivors(9) == [favourite, *others[:3]]


def test_where_nothing_beats_guessing_the_prior_decides():
    favourite = entrant(3.0, prior=0.01, guessing=3.0)
    standings = Standings([entrant(2.3, guessing=2.3), favourite])
    assert (standings.winner(), standings.decided_by(), standings.symmetric()) == (favourite, "prior", None)


def test_a_diverged_trial_loses_and_negative_losses_rank_as_any_others():
    diverged, sound = entrant(math.nan, prior=1.0), entrant(1.0)
    assert Standings([diverged, sound]).winner() is sound
    assert diverged.row("ms", False)["rounds"][0]["loss"] is None
    assert Standings([entrant(-0.2, noise=0.01), best := entrant(-0.9, noise=0.01)]).winner() is best


def test_flips_are_safe_only_where_mirrored_images_score_as_well():
    assert Standings([entrant(1.0, mirrored=1.03)]).symmetric() is True
    assert Standings([entrant(1.0, mirrored=1.5)]).symmetric() is False
