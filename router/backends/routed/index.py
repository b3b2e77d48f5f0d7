"""Which gradients and buffers a route touches. Every rank knows this before the backward pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import is_

from torch import Tensor, nn

from ... import torch_internals as internals
from ...engine import Engine, Forward, engine_of, engines_of
from ...gate_base import BaseChoice, BaseGate, Part, named_gates

Call = tuple[Engine, nn.Module | None, Forward]  # A forward, and the module at which it came in.


@dataclass
class ActiveSet:
    """Parameters and buffers, by their index in a `ParameterIndex`, and the routes that led there."""

    parameters: set[int] = field(default_factory=set)
    buffers: set[int] = field(default_factory=set)
    routes: list[object] = field(default_factory=list)
    frozen: set[int] = field(default_factory=set)  # On the route, but not training.
    # Each pair that the two-path estimator drew, and whether its choice ran here.
    pairs: list[tuple[Engine, BaseChoice, tuple[int, int], bool]] = field(default_factory=list)

    def add(self, other: "ActiveSet") -> None:
        self.parameters |= other.parameters
        self.buffers |= other.buffers
        self.routes += other.routes
        self.frozen |= other.frozen
        self.pairs += other.pairs


class ParameterIndex:
    """Numbers the parameters and buffers, and forecasts which a route uses. A gradient it misses is sent later."""

    def __init__(self, model: nn.Module, ignored: set[str]) -> None:
        named = {name: p for name, p in model.named_parameters() if name not in ignored and _differentiable(p)}
        self.names = list(named)
        self.parameters: list[Tensor] = list(named.values())
        self.engines = engines_of(model)
        self._ids = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        # By place, since a module may assign a new tensor to its buffer.
        self.buffers: list[tuple[dict[str, Tensor | None], str]] = []
        self._buffers_of: dict[nn.Module, list[int]] = {}
        for path, module in model.named_modules():
            own = internals.own_buffers(module)
            names = [name for name in own if f"{path}.{name}".lstrip(".") not in ignored]
            self._buffers_of[module] = list(range(len(self.buffers), len(self.buffers) + len(names)))
            self.buffers += [(own, name) for name in names]
        gates = named_gates(model).values()
        self.logits = self.indices(gate.logits for gate in gates if isinstance(gate, BaseChoice))
        # What a `Gate` owns lies outside it, so the walk has to be told where to stop.
        self._owned = {
            id(part) for gate in gates if not list(gate.children()) for branch in gate.branches() for part in branch
        }
        self._always = self._reach([model])
        self._branches = {gate: [self._reach(branch) for branch in gate.branches()] for gate in gates}
        self._weights: dict[nn.Module, set[int]] = {}
        self._views = internals.live_parts(model)
        self._parts = list(chain.from_iterable(self._views))
        self._contents = internals.identities(self.parameters)
        self._engine_of = [engine_of(gate) for gate in self._branches]

    def is_current(self) -> bool:
        """Whether the model still has the modules, parameters and routers that were numbered. The loops run in C."""
        parts = list(chain.from_iterable(self._views))
        return (
            len(parts) == len(self._parts)
            and all(map(is_, parts, self._parts))
            and internals.identities(self.parameters) == self._contents
            and all(map(is_, map(engine_of, self._branches), self._engine_of))
        )

    def moved_to(self, new: "ParameterIndex") -> dict[int, int]:
        """The number in `new` of each parameter that it still has."""
        numbers = {content: index for index, content in enumerate(new._contents)}
        return {
            old: numbers[content]
            for old, content in enumerate(self._contents)
            if content in numbers and new.parameters[numbers[content]] is self.parameters[old]
        }

    def indices(self, parameters: Iterable[Tensor]) -> set[int]:
        return {self._ids[id(p)] for p in parameters if id(p) in self._ids}

    def _reach(self, parts: Iterable[Part]) -> ActiveSet:
        """The parameters and buffers under `parts` that no further gate switches."""
        active, waiting = ActiveSet(), list(parts)
        for part in waiting:
            if isinstance(part, Tensor):
                active.parameters |= self.indices([part])
                continue
            active.buffers.update(self._buffers_of.get(part, ()))
            below: list[Part] = [*part.children(), *part.parameters(recurse=False)]
            if isinstance(part, BaseGate):
                switched = [item for branch in part.branches() for item in branch]
                below = [] if part.learns else [item for item in below if all(item is not s for s in switched)]
            waiting += [item for item in below if id(item) not in self._owned]
        return active

    def active(self, calls: list[Call]) -> ActiveSet:
        active = ActiveSet()
        active.add(self._always)
        for engine in self.engines:  # In one order, whichever this rank called first.
            for forward in dict.fromkeys(forward for owner, _, forward in calls if owner is engine):
                if forward.route is not None:
                    self._add_route(active, engine, forward, forward.route)
        training = {module for _, module, forward in calls if forward.mode.trains_weights}
        for engine, module, forward in calls:
            if module is not None and module not in training:
                if module not in self._weights:
                    self._weights[module] = self.indices(module.parameters()) - self.logits
                active.parameters -= self._weights[module]
            if forward.mode.trains_logits:
                active.parameters |= self.indices(choice.logits for choice in engine.choices)
        active.frozen = {index for index in active.parameters if not self.parameters[index].requires_grad}
        active.parameters -= active.frozen
        return active

    def _add_route(self, active: ActiveSet, engine: Engine, forward: Forward, route: list[int]) -> None:
        taken = set(forward.taken)
        if forward.drawn_at is not None:  # In eval mode a route is no draw, and only some ranks may need it.
            active.routes.append((route, forward.mode.phase or "weights", forward.pairs))
            if forward.pairs:
                active.pairs += [(engine, gate, forward.pairs[gate.index], gate in taken) for gate in engine.choices]
        for gate in taken:
            if gate in self._branches:
                active.add(self._branches[gate][route[gate.index]])


def _differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()
