"""Random gate trees, routes and training patterns match the reference. A failure's seed repeats it."""

import contextlib
import random

import pytest

from . import patterns as p
from .nets import BN, LIN, PACKS, SAME, ZERO
from .twin import OPTIMIZERS, Twin

# Stock DDP wants one pattern throughout, and has limits of its own: see `test_stock_limits.py`.
STOCK = [p.search, p.architecture_first, p.backward_after_the_phase, p.accumulate_after_step_0, p.two_forwards]
ANY = [
    *STOCK,
    p.accumulate,
    p.two_phases_one_loss,
    p.cost_outside,
    p.cost_outside_alone,
    p.separate_backwards,
    p.forwards_then_backwards,
    p.backward_twice_without_zero_grad,
    p.ignores_an_output,
    p.ranks_use_different_outputs,
    p.penalty_on_all_weights,
]


def tree(rng, depth, wraps):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([LIN, LIN, BN, ("frozen", LIN), ("shared", rng.randrange(2))])

    def below():
        return tree(rng, depth - 1, wraps)

    kind = rng.choice(["seq", "skip", "gate", "choice", "choice", "twice", *wraps])
    if kind in ("skip", "gate"):
        return kind, rng.choice([0.2, 0.5, 0.8, 1.0]), below()
    if kind == "choice":
        return "res", ("choice", below(), *[rng.choice([below(), SAME, ZERO]) for _ in range(rng.randrange(3))])
    return (kind, below(), below()) if kind == "seq" else (kind, below())


def with_route(pattern, rng):
    """Sometimes holds one route for the step: a fresh one, or the one that drops all that it can."""
    how = rng.choice(["drawn", "drawn", "drawn", "held", "least"])

    def run(side):
        route = side.sample()
        if route and how == "least":
            route = dict.fromkeys(route, 0)
        with contextlib.nullcontext() if how == "drawn" else side.replay(route):
            pattern(side)

    return run


def check_seed(seed):
    rng = random.Random(seed)
    wrapper = rng.choice(
        ["default", "find-unused", "static", "static-views", *["distribute", "distribute-small-chunks"] * 2]
    )
    routed = wrapper.startswith("distribute")
    patterns = rng.sample(ANY, 4) if routed else [rng.choice(STOCK)]
    wraps = ["ours", "plain"]
    if routed and not {p.ignores_an_output, p.ranks_use_different_outputs} & set(patterns):
        wraps += ["ours-reentrant", "reentrant"]
    spec = ("seq", LIN, *[tree(rng, 3, wraps) for _ in range(3)], ("res", ("choice", LIN, ZERO)))
    twin = Twin(wrapper, spec, rng.choice(list(OPTIMIZERS)), rng.choice(list(PACKS)))
    set_to_none = rng.random() < 0.8
    try:
        for _ in range(8):
            twin.step(with_route(pattern := rng.choice(patterns), rng), set_to_none)
        twin.check()
    except Exception as error:
        raise AssertionError(f"{wrapper}, {pattern.__name__}, {twin.pack}, {spec}") from error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(40))
def test_a_random_network_trained_in_a_random_way_matches_the_reference(seed):
    check_seed(seed)
