"""The state behind `model.router`: the gates, the stream, and the forwards in flight."""

from __future__ import annotations

import random
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import private
from .forward import Forward, History, Mode
from .handshake import Mailbox
from .logits import HostLogits
from .stream import Stream, pick

if TYPE_CHECKING:
    from .scope import Scope
    from .stock import Stock
    from .switch import Switch
    from .tuned import RoutedDataParallel


class Engine:
    _STORED = ("gates", "choices", "stream", "mailbox", "route")

    def __init__(self, gates: list[Switch], seed: int, group: dist.ProcessGroup | None) -> None:
        self.gates = gates
        self.choices: list[Any] = [gate for gate in gates if gate.learns]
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
            private.guard_on_requires_grad()
        self.logits = HostLogits(self.choices)
        self.history = History()
        self.scopes: list[Scope] = []
        self.piecewise: dict[bool, Forward] = {}  # Forwards that came in below the model, by grad mode.
        self.wrapper: weakref.ref[RoutedDataParallel | Stock] | None = None
        self.trained_logits = False  # Whether the last forward with gradients did.
        self._frozen: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def layout(self) -> list[str]:
        """What must be the same on all ranks."""
        return [f"{type(g).__name__} {g.path!r} ({g.options if g.learns else g.extra_repr()})" for g in self.gates]

    def draw(self, forward: Forward) -> list[int]:
        """Gives the forward its route."""
        if forward.grad and any(map(private.is_sharded, self.gates)):
            raise RuntimeError(FSDP_REFUSAL)
        training = any(gate.training for gate in self.gates)
        if training:
            self.mailbox.collect(self.stream, must=forward.grad)
            generator = self.stream.advance() if forward.grad else self.stream.aside("no_grad")
            route = self.sample(generator)
        else:
            self.logits.forget()  # Eval can afford the wait, and so sees logits that were set by hand.
            generator, route = random.Random(0), [0] * len(self.gates)
        probabilities = self.logits.probabilities()
        for index, gate in enumerate(self.gates):
            if not gate.training:
                row = probabilities.get(index)
                route[index] = gate.likeliest() if row is None else row.index(max(row))
        for index, way in forward.mode.replayed.items():
            route[index] = way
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
        return [pick(probabilities.get(gate.index) or gate.chances(), generator.random()) for gate in self.gates]

    def _draw_pairs(self, forward: Forward, route: list[int], generator: random.Random) -> None:
        """Adds a second candidate to each drawn one, then draws between the two."""
        for index, row in self.logits.probabilities().items():
            first = route[index]
            rest = [0.0 if way == first else p for way, p in enumerate(row)]
            second = pick(rest, generator.random()) if any(rest) else (first + 1) % len(row)
            forward.pairs[index] = first, second
            if self.gates[index].training and index not in forward.mode.replayed:
                route[index] = (first, second)[pick([row[first], row[second]], generator.random())]

    def freeze(self, module: nn.Module) -> list[Tensor]:
        """Takes the module's weights out of the graph, so that an architecture step computes no gradient for them."""
        logits = {id(choice.logits) for choice in self.choices}
        weights = [p for p in private.parameters_of([module]) if p.requires_grad and id(p) not in logits]
        set_trainable(weights, False)
        return weights

    def begin_backward(self, mode: Mode, module: nn.Module) -> None:
        """A checkpoint's recompute must find the weights as frozen as its forward did."""
        self.thaw()
        if not mode.trains_weights:
            self._frozen = self.freeze(module)
            private.after_backward(self.thaw)
        if mode.trains_logits and not self.logits.has_optimizer:  # They may be stepped by hand, through `.data`.
            self.logits.forget()

    def thaw(self) -> None:
        set_trainable(self._frozen, True)
        self._frozen = []


FSDP_REFUSAL = "FSDP is not supported: it does not leave idle parameters alone. Use router.distribute(model) or DDP."


def set_trainable(tensors: list[Tensor], trainable: bool) -> None:
    for tensor in tensors:
        tensor.requires_grad = trainable


def engines_of(model: nn.Module) -> list[Engine]:
    """Of the model and of every routed model inside it."""
    found = [vars(module).get("engine") for module in model.modules()]
    return list({id(engine): engine for engine in found if isinstance(engine, Engine)}.values())


def wants_grad() -> bool:
    return torch.is_grad_enabled() or private.in_function_forward()
