"""Random gate trees, routes and training patterns match the reference. A failure's seed repeats it."""

import contextlib
import random
import re

import pytest

from . import disturbances as d
from . import patterns as p
from .nets import BN, LIN, PACKS, SAME, SLICED, ZERO
from .twin import OPTIMIZERS, Twin, assert_same_everywhere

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
    return (kind, below(), below()) if kind in ("seq", "depth") else (kind, below())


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
    if routed:
        wraps += ["ours-reentrant", "reentrant"]
    spec = ("seq", LIN, *[tree(rng, 3, wraps) for _ in range(3)], ("res", ("choice", LIN, ZERO)))
    twin = Twin(wrapper, spec, rng.choice(list(OPTIMIZERS)), rng.choice(list(PACKS)))
    set_to_none = rng.random() < 0.8
    try:
        for _ in range(6):
            twin.step(with_route(pattern := rng.choice(patterns), rng), set_to_none)
        twin.check()
    except Exception as error:
        raise AssertionError(f"{wrapper}, {pattern.__name__}, {twin.pack}, {spec}") from error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(40))
def test_a_random_network_trained_in_a_random_way_matches_the_reference(seed):
    check_seed(seed)


HARMLESS = [d.monitor_in_a_thread, d.train_a_copy, d.failing_once]
HARMFUL = [d.extra_forward, d.later_stream, d.unfreeze, d.freeze, d.new_head, d.load_with_assign]
HARD = [p.search, p.accumulate, p.sandwich, p.two_forwards, p.r1_penalty, p.penalty_alone, p.adversarial]


def disturb(twin, disturbance, ranks):
    """Returns the context for the next step."""
    twin.same_buffers = False  # A further forward moves BatchNorm's statistics.
    if disturbance is d.failing_once:
        return d.failing_once(twin, twin.rank in ranks)
    if twin.rank in ranks:
        disturbance(twin)
    if disturbance in (d.new_head, d.load_with_assign):
        twin.optimizers = [OPTIMIZERS["sgd"](model.parameters()) for model in (twin.model, twin.plain)]
    return contextlib.nullcontext()


def run_disturbed(seed):
    rng = random.Random(seed)
    wrapper = ["default", "static", "distribute", "static-views", "distribute-small-chunks"][seed % 5]
    trees = [tree(rng, 2, ["depth", "ours"]) for _ in range(3)]
    twin = Twin(wrapper, ("seq", LIN, ("frozen", LIN), SLICED, *trees, ("res", ("choice", LIN, ZERO))))
    plan = {step: rng.choice(HARMLESS) for step in rng.sample(range(6), 2)} | {rng.randrange(6): rng.choice(HARMFUL)}
    seen = []
    for step in range(6):
        pattern, context, error = rng.choice(HARD), contextlib.nullcontext(), None
        if step in plan:
            ranks = rng.choice([[0], [1], [0, 1]])
            if plan[step] in (d.freeze, d.unfreeze) and wrapper.startswith("distribute"):
                ranks = [0, 1]  # It lets ranks freeze different weights, which `test_drop_in.py` has a reference for.
            seen.append((plan[step], ranks))
            context = disturb(twin, plan[step], ranks)
        try:
            with context:
                twin.step(pattern)
        except RuntimeError as raised:
            error = raised
        except AssertionError as wrong:
            raise AssertionError(f"{wrapper}, {pattern.__name__}, after {seen}, {trees}") from wrong
        assert_same_everywhere(error is None)
        if error is not None:
            assert any(disturbance in HARMFUL for disturbance, _ in seen), error
            assert re.search("rank|router.distribute", str(error)), error
            return
    twin.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(32))
def test_a_disturbed_run_is_exact_or_every_rank_raises(seed):
    run_disturbed(seed)
