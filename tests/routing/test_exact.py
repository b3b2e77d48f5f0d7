"""Gradients, weights and statistics on real ranks equal those of a reference that really skips."""

from functools import partial

import pytest
import torch.distributed as dist

from . import patterns as p
from .nets import BN, CHOICE, ELASTIC, LIN, MIXED, PACKS, SAME, ZERO
from .twin import OPTIMIZERS, WRAPPERS, train

ROUTED = ["distribute", "distribute-small-chunks"]  # These send after the backward pass, and during it.
STATIC = ["static", *ROUTED]
EVERY = ["default", "find-unused", *STATIC]
TIED = ["default", *STATIC]
VIEWS = ["static-views"]  # For where it matters which tensor a gradient is.
CASES = {}


def case(name, wrappers, pattern=p.search, **options):
    for wrapper in wrappers:
        CASES[f"{name}/{wrapper}"] = partial(train, wrapper, pattern, **options)


for optimizer in OPTIMIZERS:
    case(f"basic-{optimizer}", WRAPPERS, p.extremes, optimizer=optimizer, steps=7)
BASIC = dict(CASES)

for pattern in (
    p.search,
    p.architecture_first,
    p.backward_after_the_phase,
    p.two_forwards,
    p.two_phases_one_loss,
    p.cost_outside,
    p.ignores_an_output,
    p.ranks_use_different_outputs,
):
    case(pattern.__name__, EVERY, pattern)
for pattern in (
    p.accumulate,
    p.accumulate_after_step_0,
    p.accumulate_one_route,
    p.accumulate_with_different_outputs,
    p.backward_twice_without_zero_grad,
):
    case(pattern.__name__, EVERY + VIEWS, pattern, steps=5)
for pattern in (p.separate_backwards, p.cost_outside_alone, p.forwards_then_backwards):
    case(pattern.__name__, ROUTED, pattern)
case("unused_forward_first", EVERY, p.unused_forward_first)
case("gradient_penalty", EVERY, p.gradient_penalty)
SMOOTH = ("seq", LIN, ("skip", 0.6, LIN), ("gate", 0.5, LIN), ("res", ("choice", LIN, LIN, ZERO)))
for pattern in (p.r1_penalty, p.penalty_alone, p.adversarial):
    case(pattern.__name__, EVERY, pattern, spec=SMOOTH, steps=4)
for pattern in (p.sandwich, p.sandwich_in_one_loss, p.search, p.backward_to_listed_inputs):
    case(f"values-{pattern.__name__}", EVERY, pattern, spec=ELASTIC, steps=4)
case("penalty_on_all_weights", TIED, p.penalty_on_all_weights)
case("zeros_stay", EVERY + VIEWS, set_to_none=False)
case("clipping", EVERY + VIEWS, clip=0.05)
for pack in PACKS:
    case(f"output-{pack}", ["static", "distribute"], p.ignores_an_output, pack=pack)

SHAPES = {
    "frozen_parts": ("seq", ("frozen", LIN), ("skip", 0.5, ("frozen", LIN)), ("choice", ("frozen", LIN), LIN), CHOICE),
    "shared_weights": (
        "seq",
        ("shared", 0),
        ("choice", ("shared", 0), ("shared", 1), LIN),
        ("skip", 0.5, ("shared", 1)),
    ),
    "nested_gates": ("seq", LIN, ("skip", 0.7, ("gate", 0.6, ("choice", BN, CHOICE, ("skip", 0.5, BN))))),
    "called_twice": ("seq", LIN, ("twice", ("skip", 0.5, BN)), ("twice", CHOICE), ("twice", ("gate", 0.5, LIN))),
    "choice_first": ("seq", ("choice", LIN, SAME, ZERO), ("skip", 0.5, LIN)),
    "zero_cuts_the_graph": ("seq", LIN, ("choice", ZERO, ZERO, LIN), LIN),
    "survival_0_and_1": ("seq", ("skip", 0.0, BN), ("skip", 1.0, BN), ("gate", 0.0, LIN), ("gate", 1.0, LIN), CHOICE),
}
for name, spec in SHAPES.items():
    case(name, EVERY, spec=spec)

for how in ("forward", "attached", "features", "layers"):
    case(f"parent-{how}", EVERY, p.plain if how == "layers" else p.search, parent=how)
for how in ("reentrant", "plain"):
    case(f"parent-{how}", TIED, parent=how)
    case(f"parent-{how}-two_forwards", STATIC, p.two_forwards, parent=how)

for kind in ("reentrant", "plain", "ours", "ours-reentrant"):
    each = ("seq", LIN, *[(kind, layer) for layer in (LIN, *MIXED[2:])])
    case(f"checkpoint-{kind}", TIED, spec=each)
    nested, wrappers = ("seq", LIN, (kind, ("seq", LIN, ("skip", 0.7, each), each))), ["default", "static", ROUTED[1]]
    case(f"checkpoint-{kind}-all", wrappers, spec=("seq", LIN, (kind, MIXED)), steps=4)
    case(f"checkpoint-{kind}-nested", wrappers, spec=nested, steps=4)
    case(f"checkpoint-{kind}-layers", wrappers, p.plain, spec=each, parent="layers", steps=4)
    for pattern in (p.two_forwards, p.two_phases_one_loss, p.forwards_then_backwards):
        case(f"checkpoint-{kind}-{pattern.__name__}", ROUTED[1:], pattern, spec=each, steps=4)
    case(f"checkpoint-{kind}-ignores_an_output", ["default", "static", ROUTED[1]], p.ignores_an_output, spec=each)
    case(f"checkpoint-{kind}-twice", ROUTED[1:], spec=("seq", LIN, ("twice", (kind, MIXED))), steps=4)
    case(f"checkpoint-{kind}-two_weight_forwards", ["static"], p.two_weight_forwards, spec=each)
for kind in ("reentrant", "ours", "ours-reentrant"):
    layers = [(kind, LIN), (kind, ("sliced",)), (kind, ("depth", LIN, LIN))]
    case(
        f"values-checkpoint-{kind}", ["default", "static", "distribute"], spec=("seq", LIN, ("depth", *layers), CHOICE)
    )
for kind in ("gate", "skip"):
    spec = ("seq", LIN, ("side", kind, ("reentrant", LIN)), ("side", kind, ("ours-reentrant", LIN)))
    case(f"checkpoint-left-unused-by-a-{kind}", ["default", "static", "distribute"], p.plain, spec=spec)
case("checkpoint-first-layer", TIED, spec=("ours-reentrant", MIXED))


def subgroup(wrapper):
    group = dist.new_group([1, 2])
    return train(wrapper, p.search, group=group) if dist.get_rank() else None


THREE = {name: each for name, each in BASIC.items() if "sgd" in name}
THREE |= {f"subgroup/{wrapper}": partial(subgroup, wrapper) for wrapper in ("static", "distribute")}
THREE |= {
    name: CASES[name]
    for name in (
        "values-sandwich/static",
        "forwards_then_backwards/distribute",
        "ranks_use_different_outputs/distribute",
    )
}


def assert_varied(routes):
    assert len({tuple(route.values()) for route in routes}) > 1


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_the_reference(ranks, name):
    assert_varied(ranks(2).run(CASES[name])[-1])


@pytest.mark.parametrize("name", THREE)
def test_three_ranks_match_the_reference(ranks, name):
    assert_varied(ranks(3).run(THREE[name])[-1])


def test_routes_do_not_depend_on_the_wrapper_or_the_number_of_ranks(ranks):
    cases = [partial(train, wrapper, p.plain) for wrapper in ("default", "static-no-buffers", "distribute")]
    routes = [each for world in (1, 2, 3) for case in cases for each in ranks(world).run(case)]
    assert all(each == routes[0] for each in routes)
