"""Draws routes from an engine's stream."""

import random
from collections.abc import Mapping
from types import MappingProxyType

import torch

from .engine import Engine, Forward
from .stream import pick

_REREAD = 100  # Steps. On a GPU, only reading the logits again shows a write through `.data`.
_RETRIES = 8  # Then the stream moves on, in case the route itself is what fails.


def sample(engine: Engine, generator: random.Random, fixed: Mapping[int, int] = MappingProxyType({})) -> list[int]:
    """A branch for each gate. One that is `fixed` or freed still uses its number, so that the others draw the same."""
    learnt, route = _learnt(engine, fixed), []
    for index, gate in enumerate(engine.gates.slots()):
        uniform = generator.random()
        if index in fixed or gate is None:
            route.append(fixed.get(index, 0))
        else:
            route.append(pick(learnt[index], uniform) if index in learnt else gate.draw(uniform))
    return route


def _learnt(engine: Engine, fixed: Mapping[int, int]) -> dict[int, list[float]]:
    """The choices' probabilities. An export hides the logits' values, so there each choice must be `fixed`."""
    if not torch.compiler.is_exporting():
        return engine.logits.probabilities()
    for choice in engine.choices:
        if choice.index not in fixed:
            raise RuntimeError(
                f"an export cannot read the logits of {choice.path!r}, so name this routed model's route: "
                "`with model.router.replay(model.router.likeliest()):`"
            )
    return {}


def draw(engine: Engine, forward: Forward) -> list[int]:
    """Gives the forward its route."""
    gates, fixed = list(engine.gates), forward.held | forward.mode.replayed
    resting = [gate for gate in gates if not gate.training]
    if training := len(resting) < len(gates):
        engine.mailbox.collect(engine.stream, must=forward.grad)
        forward.drawn_at = engine.stream.get() if forward.grad else None
        if forward.drawn_at and (forward.drawn_at[1] + 1) % _REREAD == 0 and not forward.recorded:
            engine.logits.forget()
        generator = engine.stream.advance() if forward.grad else engine.stream.side_generator()
        route = sample(engine, generator, fixed)
    else:
        engine.logits.forget()  # Eval can afford the wait, and so sees logits that were set by hand.
        generator, route = random.Random(0), [fixed.get(index, 0) for index in range(len(engine.gates.slots()))]
    learnt = _learnt(engine, fixed) if resting else {}
    for gate in resting:
        if gate.index not in fixed:
            row = learnt.get(gate.index)
            route[gate.index] = gate.likeliest() if row is None else row.index(max(row))
    if forward.grad and forward.mode.trains_logits:
        engine.logits.drop_cleared_pairs()
        if forward.mode.estimator == "two-path":
            _draw_pairs(engine, forward, route, generator)
    if training:
        engine.route = engine.thread.route = route
    forward.route = route
    return route


def _draw_pairs(engine: Engine, forward: Forward, route: list[int], generator: random.Random) -> None:
    """Adds a second candidate to each drawn one, then draws between the two."""
    learnt = engine.logits.probabilities()
    for choice in engine.choices:
        row, first = learnt[choice.index], route[choice.index]
        rest = [0.0 if branch == first else p for branch, p in enumerate(row)]
        second = pick(rest, generator.random()) if any(rest) else (first + 1) % len(row)
        forward.pairs[choice.index] = first, second
        if choice.training and choice.index not in forward.mode.replayed:
            route[choice.index] = (first, second)[pick([row[first], row[second]], generator.random())]


def undraw(engine: Engine, forward: Forward, error: BaseException) -> None:
    """Takes back the step of a forward that raised, so that a rank that tries again stays with the others."""
    failed = isinstance(error, RuntimeError | MemoryError) or type(error).__module__ == "builtins"
    if forward.drawn_at is None or not failed or isinstance(error, StopIteration):
        return  # Any other exception may be a hook's way to end the forward early, with a backward to follow.
    seed, step = forward.drawn_at
    engine.failures = step, 1 + engine.failures[1] * (engine.failures[0] == step)
    if engine.failures[1] <= _RETRIES and engine.stream.get() == (seed, step + 1):
        engine.stream.set(seed, step)
        engine.thread.piecewise.clear()
        forward.drawn_at = None
