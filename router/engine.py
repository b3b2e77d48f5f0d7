"""The state behind `model.router`, the records of the forwards in flight, and the interface of a backend."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from . import torch_internals as internals
from .gate_base import BaseChoice, BaseGate, named_gates
from .handshake import Mailbox
from .history import History
from .logits import HostLogits
from .stream import Stream, pick
from .tensors import tensors_in
from .tie import tie


@dataclass(frozen=True)
class Mode:
    """What the user's `phase` and `replay` blocks have asked for."""

    phase: str | None = None  # None outside any block, which means "weights".
    estimator: str = "full"
    replayed: dict[int, int] = field(default_factory=dict)

    @property
    def trains_logits(self) -> bool:
        return self.phase in ("architecture", "both")

    @property
    def trains_weights(self) -> bool:
        return self.phase != "architecture"


@dataclass(eq=False)
class Forward:
    """The record of one forward of a routed model. A checkpoint's recompute shares it."""

    mode: Mode
    grad: bool  # Whether a backward can follow.
    training: bool
    backend: Backend
    route: list[int] | None = None  # Drawn when the first gate asks.
    pairs: dict[int, tuple[int, int]] = field(default_factory=dict)  # The two-path estimator's, by gate.
    taken: list[BaseGate] = field(default_factory=list)
    entered: set[int] = field(default_factory=set)  # The modules at which it came in, by id.
    needs_proxies: bool = False  # Whether a reentrant checkpoint's recompute will use the logits.
    proxies: dict[int, Tensor] = field(default_factory=dict)  # What a backend has it use instead, by gate.


@dataclass(eq=False)
class Frame:
    """One call within a forward: of a routed model, of a gate, or of a module that calls a gate."""

    module: nn.Module
    method: str  # Its name, if this is a call of a routed model's `forward` or `forward_*`.
    forward: Forward = field(init=False)
    outermost: bool = False
    is_recompute: bool = False
    taken: list[tuple[BaseGate, int, object]] = field(default_factory=list)  # Gate, branch, and the gate's inputs.
    frozen: list[Tensor] = field(default_factory=list)  # The weights that this call froze.


class Backend:
    """The hooks by which a way of distributing a model follows its forwards. As they are, they serve one process."""

    def begin(self, engine: Engine, frame: Frame) -> None:
        """Called as an outermost frame with gradients opens, before its route is drawn. Not for a recompute."""

    def end(self, engine: Engine) -> None:
        """Called as that frame closes, even if it raised."""

    def finish(self, engine: Engine, frame: Frame, output: Any, tensors: list[Tensor]) -> Any:
        """What a frame with gradients returns in place of `output`, whose differentiable tensors are `tensors`."""
        if not tensors or tensors[0].requires_grad or not (frame.frozen or self.idle_tensors(engine, frame)):
            return output
        return tie(output, tensors, [])  # `backward()` must work even if all that trains was skipped.

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        """What `expected_cost()` returns for a cost that was computed outside any forward."""
        return cost

    def idle_parameters(self, gate: BaseGate, taken: int) -> list[Tensor]:
        """The parameters of the gate's other branches."""
        parts = [part for index, branch in enumerate(gate.branches()) if index != taken for part in branch]
        modules = [part for part in parts if isinstance(part, nn.Module)]
        return internals.parameters_of(modules) + [part for part in parts if isinstance(part, Tensor)]

    def idle_tensors(self, engine: Engine, frame: Frame) -> list[Tensor]:
        """The trainable weights and the inputs of the frame's idle branches, without the logits."""
        logits = {id(choice.logits) for choice in engine.choices}
        found = (self.idle_parameters(gate, branch) + tensors_in(inputs) for gate, branch, inputs in frame.taken)
        return [tensor for tensors in found for tensor in tensors if tensor.requires_grad and id(tensor) not in logits]


LOCAL = Backend()
FINDERS: list[Callable[[Engine, nn.Module], Backend | None]] = []
# Decorates a function that is asked at each forward with gradients: it returns its backend, if that runs the module.
register_backend = FINDERS.append


class Engine:
    """The state that the gates of one attached model share: the stream, the mode, and the forwards in flight."""

    _STORED = ("gates", "choices", "stream", "mailbox", "route")

    def __init__(self, gates: list[BaseGate], seed: int, group: dist.ProcessGroup | None) -> None:
        self.gates = gates
        self.choices = [gate for gate in gates if isinstance(gate, BaseChoice)]
        self.stream = Stream(seed)
        self.mailbox = Mailbox(self.layout(), group)
        self.route: list[int] | None = None  # The last training forward's.
        self._start_afresh()
        self.group = group
        self.mailbox.post(self.stream)

    def _start_afresh(self) -> None:
        self.group = None
        self.mode = Mode()
        if self.choices:  # The architecture phase freezes the weights.
            internals.guard_on_requires_grad()
        self.logits = HostLogits(self.choices)
        self.history: History[Forward] = History()
        self.frames: list[Frame] = []
        self.piecewise: dict[bool, Forward] = {}  # Forwards that came in below the model, by grad mode.
        self.backend = weakref.ref(LOCAL)  # The one that last took this model on.
        self.trained_logits = False  # Whether the last forward with gradients did.
        self._frozen: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def layout(self) -> list[str]:
        """A line for each gate, which must be the same on all ranks."""
        return [f"{type(g).__name__} {g.path!r} ({g.num_branches if g.learns else g.extra_repr()})" for g in self.gates]

    def draw(self, forward: Forward) -> list[int]:
        """Gives the forward its route."""
        training = any(gate.training for gate in self.gates)
        if training:
            self.mailbox.collect(self.stream, must=forward.grad)
            generator = self.stream.advance() if forward.grad else self.stream.side_generator("no_grad")
            route = self.sample(generator)
        else:
            self.logits.forget()  # Eval can afford the wait, and so sees logits that were set by hand.
            generator, route = random.Random(0), [0] * len(self.gates)
        probabilities = self.logits.probabilities()
        for index, gate in enumerate(self.gates):
            if not gate.training:
                row = probabilities.get(index)
                route[index] = gate.likeliest() if row is None else row.index(max(row))
        for index, branch in forward.mode.replayed.items():
            route[index] = branch
        if forward.grad and forward.mode.trains_logits:
            self.logits.drop_cleared_pairs()
            if forward.mode.estimator == "two-path":
                self._draw_pairs(forward, route, generator)
        if training:
            self.route = route
        forward.route = route
        return route

    def sample(self, generator: random.Random) -> list[int]:
        probabilities = self.logits.probabilities()
        return [pick(probabilities.get(gate.index) or gate.probabilities(), generator.random()) for gate in self.gates]

    def _draw_pairs(self, forward: Forward, route: list[int], generator: random.Random) -> None:
        """Adds a second candidate to each drawn one, then draws between the two."""
        for index, row in self.logits.probabilities().items():
            first = route[index]
            rest = [0.0 if branch == first else p for branch, p in enumerate(row)]
            second = pick(rest, generator.random()) if any(rest) else (first + 1) % len(row)
            forward.pairs[index] = first, second
            if self.gates[index].training and index not in forward.mode.replayed:
                route[index] = (first, second)[pick([row[first], row[second]], generator.random())]

    def freeze(self, module: nn.Module) -> list[Tensor]:
        """Takes the module's weights out of the graph, so that an architecture step computes no gradient for them."""
        logits = {id(choice.logits) for choice in self.choices}
        weights = [p for p in internals.parameters_of([module]) if p.requires_grad and id(p) not in logits]
        set_trainable(weights, False)
        return weights

    def begin_backward(self, mode: Mode, module: nn.Module) -> None:
        """Freezes the weights as the forward did: a checkpoint's recompute must find them the same."""
        self.unfreeze()
        if not mode.trains_weights:
            self._frozen = self.freeze(module)
            internals.after_backward(self.unfreeze)
        if mode.trains_logits and not self.logits.has_optimizer:  # They may be stepped by hand, through `.data`.
            self.logits.forget()

    def unfreeze(self) -> None:
        set_trainable(self._frozen, True)
        self._frozen = []


def set_trainable(tensors: list[Tensor], trainable: bool) -> None:
    for tensor in tensors:
        tensor.requires_grad = trainable


def engine_of(module: nn.Module) -> Engine | None:
    """A gate's engine. None for a gate that is not attached, and for any other module."""
    return engine if isinstance(engine := vars(module).get("engine"), Engine) else None


def engines_of(model: nn.Module) -> list[Engine]:
    """The engines of the model and of every routed model inside it."""
    return list(dict.fromkeys(filter(None, map(engine_of, named_gates(model).values()))))
