"""Which gradients and buffers a route touches. Every rank knows this before the backward pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from ... import torch_internals as internals
from ...engine import Engine, Forward
from ...gate_base import BaseChoice, BaseGate, Part, named_gates


@dataclass
class ActiveSet:
    """Parameters and buffers, by their index in a `ParameterIndex`, and the routes that led there."""

    parameters: set[int] = field(default_factory=set)
    buffers: set[int] = field(default_factory=set)
    routes: list[object] = field(default_factory=list)

    def add(self, other: "ActiveSet") -> None:
        self.parameters |= other.parameters
        self.buffers |= other.buffers
        self.routes += other.routes


class ParameterIndex:
    """Numbers the parameters and buffers, and forecasts which a route uses. A gradient it misses is sent later."""

    def __init__(self, model: nn.Module, ignored: set[str]) -> None:
        named = model.named_parameters()
        self.parameters: list[Tensor] = [p for name, p in named if name not in ignored and _differentiable(p)]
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

    def active(self, forwards: list[tuple[Engine, nn.Module, Forward]]) -> ActiveSet:
        active = ActiveSet()
        active.add(self._always)
        for forward in {id(forward): forward for _, _, forward in forwards}.values():
            active.routes.append((forward.route, forward.mode.phase or "weights", forward.pairs))
            for gate in forward.taken:
                if gate in self._branches and forward.route:
                    active.add(self._branches[gate][forward.route[gate.index]])
        training = {module for _, module, forward in forwards if forward.mode.trains_weights}
        for engine, module, forward in forwards:
            if module not in training:
                if module not in self._weights:
                    self._weights[module] = self.indices(module.parameters()) - self.logits
                active.parameters -= self._weights[module]
            if forward.mode.trains_logits:
                active.parameters |= self.indices(choice.logits for choice in engine.choices)
        active.parameters = {index for index in active.parameters if self.parameters[index].requires_grad}
        return active


def _differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()
