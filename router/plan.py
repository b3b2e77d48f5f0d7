"""Which gradients and buffers a route touches. Every rank knows this before the backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from . import private
from .engine import Engine
from .forward import Forward
from .switch import Part, Switch


@dataclass
class Touched:
    """Parameters and buffers, by their index in a `Map`, and the routes that led there."""

    parameters: set[int] = field(default_factory=set)
    buffers: set[int] = field(default_factory=set)
    routes: list[object] = field(default_factory=list)

    def add(self, other: Touched) -> None:
        self.parameters |= other.parameters
        self.buffers |= other.buffers
        self.routes += other.routes


class Map:
    """A forecast only: a gradient that it misses is still averaged, just later."""

    def __init__(self, model: nn.Module, ignored: set[str]) -> None:
        named = model.named_parameters()
        self.parameters: list[Tensor] = [p for name, p in named if name not in ignored and _differentiable(p)]
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.names = {self.index[id(p)]: name for name, p in model.named_parameters() if id(p) in self.index}
        # By place, since a module may assign a new tensor to its buffer.
        self.buffers: list[tuple[dict[str, Any], str]] = []
        self._buffers_of: dict[nn.Module, list[int]] = {}
        for path, module in model.named_modules():
            own = private.own_buffers(module)
            names = [name for name in own if f"{path}.{name}".lstrip(".") not in ignored]
            self._buffers_of[module] = list(range(len(self.buffers), len(self.buffers) + len(names)))
            self.buffers += [(own, name) for name in names]
        gates = [module for module in model.modules() if isinstance(module, Switch)]
        self.logits = self.indices(gate.logits for gate in gates if gate.learns)  # type: ignore[misc]
        # What a `Gate` owns lies outside it, so the walk has to be told where to stop.
        self._owned = {
            id(part) for gate in gates if not list(gate.children()) for branch in gate.branches() for part in branch
        }
        self._always = self._reach([model])
        self._branches = {gate: [self._reach(branch) for branch in gate.branches()] for gate in gates}
        self._weights: dict[nn.Module, set[int]] = {}

    def indices(self, parameters: Iterable[Tensor]) -> set[int]:
        return {self.index[id(p)] for p in parameters if id(p) in self.index}

    def _reach(self, parts: Iterable[Part]) -> Touched:
        """All under `parts` that no further gate switches."""
        touched, waiting = Touched(), list(parts)
        for part in waiting:
            if isinstance(part, Tensor):
                touched.parameters |= self.indices([part])
                continue
            touched.buffers.update(self._buffers_of.get(part, ()))
            below: list[Any] = [*part.children(), *part.parameters(recurse=False)]
            if isinstance(part, Switch):
                switched = [item for branch in part.branches() for item in branch]
                below = [] if part.learns else [item for item in below if all(item is not s for s in switched)]
            waiting += [item for item in below if id(item) not in self._owned]
        return touched

    def touched(self, forwards: list[tuple[Engine, nn.Module, Forward]]) -> Touched:
        touched = Touched()
        touched.add(self._always)
        for forward in {id(forward): forward for _, _, forward in forwards}.values():
            touched.routes.append((forward.route, forward.mode.phase or "weights", forward.pairs))
            for gate in forward.taken:
                if gate in self._branches and forward.route:
                    touched.add(self._branches[gate][forward.route[gate.index]])
        training = {module for _, module, forward in forwards if forward.mode.trains_weights}
        for engine, module, forward in forwards:
            if module not in training:
                if module not in self._weights:
                    self._weights[module] = self.indices(module.parameters()) - self.logits
                touched.parameters -= self._weights[module]
            if forward.mode.trains_logits:
                touched.parameters |= self.indices(choice.logits for choice in engine.choices)
        touched.parameters = {index for index in touched.parameters if self.parameters[index].requires_grad}
        return touched


def _differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()
