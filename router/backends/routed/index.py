"""Numbers a model's parameters, notices when they change, and records the routes of a step."""

from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_
from typing import NamedTuple

from torch import Tensor, nn

from ... import torch_internals as internals
from ...engine import Engine, Forward, engines_of
from ...gate_base import BaseChoice, named_gates

_engine = attrgetter("engine")


def is_differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


class Pair(NamedTuple):
    """Two candidates that the two-path estimator drew for a choice."""

    engine: Engine
    choice: BaseChoice
    branches: tuple[int, int]
    ran: bool  # Whether this rank called the choice.


@dataclass
class Draws:
    """The routes that some forwards drew, which must be the same on all ranks."""

    routes: list[object] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)

    def add(self, other: "Draws") -> None:
        self.routes += other.routes
        self.pairs += other.pairs

    def record(self, engine: Engine, forward: Forward) -> None:
        if forward.drawn_at is not None:  # In eval mode a route is no draw, and only some ranks may need it.
            self.routes.append((forward.route, forward.mode.phase or "weights", forward.pairs))
            if forward.pairs:
                taken = set(forward.taken)
                self.pairs += [Pair(engine, gate, forward.pairs[gate.index], gate in taken) for gate in engine.choices]


class ParameterIndex:
    """The parameters that the ranks share, frozen or not, in an order that is the same on all."""

    def __init__(self, model: nn.Module, ignored: set[str]) -> None:
        self.parameters: list[Tensor] = [
            parameter
            for name, parameter in model.named_parameters()
            if name not in ignored and is_differentiable(parameter)
        ]
        self.numbers = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.engines = engines_of(model)
        self._gates = list(named_gates(model).values())
        self._engine_of = list(map(_engine, self._gates))
        self._views = internals.live_parts(model)
        self._parts = list(chain.from_iterable(self._views))
        self._contents = internals.identities(self.parameters)

    def is_current(self) -> bool:
        """Whether the model still has the modules, parameters and routers that were numbered. The loops run in C."""
        parts = list(chain.from_iterable(self._views))
        return (
            len(parts) == len(self._parts)
            and all(map(is_, parts, self._parts))
            and internals.identities(self.parameters) == self._contents
            and all(map(is_, map(_engine, self._gates), self._engine_of))
        )

    def moved_to(self, new: "ParameterIndex") -> dict[int, int]:
        """The number in `new` of each parameter that it still has."""
        numbers = {content: index for index, content in enumerate(new._contents)}
        return {
            old: numbers[content]
            for old, content in enumerate(self._contents)
            if content in numbers and new.parameters[numbers[content]] is self.parameters[old]
        }
