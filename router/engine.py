"""The state behind `model.router`, the records of the forwards in flight, and the interface of a backend."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import torch_internals as internals
from .gate_base import BaseChoice, BaseGate, named_gates
from .handshake import Mailbox
from .history import History
from .logits import HostLogits
from .references import WeakList
from .stream import Stream
from .tensors import tensors_in
from .tie import tie


@dataclass(frozen=True)
class Mode:
    """What the user's `phase` and `replay` blocks have asked for."""

    phase: str | None = None  # None outside any block, which means "weights".
    estimator: str = "full"
    replayed: dict[int, int] = field(default_factory=dict)
    # The states of the copies that were made of the model in this block. They replay its route until it ends.
    copies: list[ThreadState] = field(default_factory=list, compare=False)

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
    held: dict[int, int] = field(default_factory=dict)  # The branches that were read before it was drawn, by gate.
    pairs: dict[int, tuple[int, int]] = field(default_factory=dict)  # The two-path estimator's, by gate.
    drawn_at: tuple[int, int] | None = None  # The seed and step, if it advanced the stream.
    taken: WeakList[BaseGate] = field(default_factory=WeakList)  # The gates that ran, if it has `pairs`.
    entered: set[int] = field(default_factory=set)  # The modules at which it came in, by id.
    recorded: bool = False  # Whether a tracer or a CUDA graph is recording it.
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
    inputs: object = None  # The call's arguments.
    taken: list[tuple[BaseGate, int]] = field(default_factory=list)  # The gates that ran in it, with their branches.
    frozen: list[Tensor] = field(default_factory=list)  # The weights that this call froze.


class Backend:
    """The hooks by which a way of distributing a model follows its forwards. As they are, they serve one process."""

    ties_branches = False  # Whether `finish` must see each gate's call, even if its output has a gradient.

    def begin(self, engine: Engine, frame: Frame) -> None:
        """Called as an outermost frame with gradients opens, before its route is drawn. Not for a recompute."""

    def end(self, engine: Engine) -> None:
        """Called as that frame closes, even if it raised."""

    def abort(self, engine: Engine) -> None:
        """Called before `end` if it raised."""

    def finish(self, engine: Engine, frame: Frame, output: Any, tensors: list[Tensor]) -> Any:
        """What a frame with gradients returns in place of `output`, whose differentiable tensors are `tensors`."""
        if not tensors or tensors[0].requires_grad or torch.jit.is_tracing():  # A trace cannot store a tie.
            return output
        idle = frame.frozen or self.idle_tensors(engine, frame) or self.may_hide_weights(engine, frame)
        if idle or (isinstance(frame.module, BaseGate) and any(t.requires_grad for t in tensors_in(frame.inputs))):
            return tie(output, tensors, [])  # `backward()` must work even if all that trains was skipped.
        return output

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        """What `expected_cost()` returns for a cost that was computed outside any forward."""
        return cost

    def release(self, module: nn.Module) -> None:
        """Called when an estimator has run this idle candidate in backward."""

    def idle_parameters(self, engine: Engine, gate: BaseGate, taken: int) -> list[Tensor]:
        """The weights of the gate's other branches, without the logits."""
        parts = [part for index, branch in enumerate(gate.branches()) if index != taken for part in branch]
        modules = [part for part in parts if isinstance(part, nn.Module)]
        tensors = internals.parameters_of(modules) + [part for part in parts if isinstance(part, Tensor)]
        logits = {id(choice.logits) for choice in engine.choices} if tensors else ()
        return [tensor for tensor in tensors if id(tensor) not in logits]

    def idle_tensors(self, engine: Engine, frame: Frame) -> list[Tensor]:
        """The trainable weights of the frame's idle branches."""
        found = (self.idle_parameters(engine, gate, branch) for gate, branch in frame.taken)
        return [tensor for tensors in found for tensor in tensors if tensor.requires_grad]

    def may_hide_weights(self, engine: Engine, frame: Frame) -> bool:
        """Whether the frame's module has trainable weights that a gate may leave idle without owning them."""
        if not frame.outermost or all(gate.owns_branches for gate in engine.gates):
            return False
        return any(parameter.requires_grad for parameter in internals.parameters_of([frame.module]))


@dataclass
class ThreadState:
    """What one thread is doing with a model. As with `torch.no_grad`, a block in one thread leaves the others alone."""

    mode: Mode = Mode()
    frames: list[Frame] = field(default_factory=list)
    history: History[Forward] = field(default_factory=History)  # Autograd numbers each thread's nodes apart.
    piecewise: dict[bool, Forward] = field(default_factory=dict)  # Forwards that came in below the model, by grad mode.
    route: list[int] | None = None  # Its last training forward's.
    whole: Forward | None = None  # Its last forward, if that was a call of the routed model itself.
    callers: list[CodeType] = field(default_factory=list)  # The code that made that call.
    read: dict[int, tuple[int, int]] = field(default_factory=dict)  # Index and branch of the gates read since, by id.

    def follow(self, original: Mode) -> None:
        """Makes this copy of a model replay what the model does, until that block ends."""
        self.mode = Mode()
        if original.replayed:
            self.mode = Mode(replayed=original.replayed, copies=original.copies)
            original.copies.append(self)


class _Replay:
    """Hands a running `replay` block to a deep copy of the model, as an exporter makes. A pickle does not keep it."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode

    def __deepcopy__(self, _: object) -> _Replay:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


LOCAL = Backend()
FINDERS: list[Callable[[Engine, nn.Module], Backend | None]] = []
# Decorates a function that is asked at each forward with gradients: it returns its backend, if that runs the module.
register_backend = FINDERS.append


class Engine:
    """The state that the gates of one attached model share. They hold it, and it holds them weakly."""

    def __init__(self, gates: list[BaseGate], stream: Stream, group: dist.ProcessGroup | None) -> None:
        self.stream = stream
        self.route: list[int] | None = None  # The last training forward's, in any thread.
        self._start_afresh(gates)
        self.group, self.mailbox = group, Mailbox(self.layout(), group)
        self.mailbox.post(self.stream)

    def _start_afresh(self, gates: Sequence[BaseGate | None]) -> None:
        self.gates = WeakList(gates)
        self.choices = WeakList(gate for gate in gates if isinstance(gate, BaseChoice))
        self.has_readable_gates = any(gate is not None and not gate.runs_branch for gate in gates)
        self.group = None
        self.logits = HostLogits(self.choices)
        self.threads: dict[int, ThreadState] = {}
        self.backend = weakref.ref(LOCAL)  # The one that last took this model on.
        self.trained_logits = False  # Whether the last forward with gradients did.
        self.failures = 0, 0  # The last step whose forward raised, and how often it did.
        self.nested_in: weakref.ref[Engine] | None = None  # Another model that may rightly call this one.
        self._frozen: list[Tensor] = []
        self._last_backward: tuple[int, ThreadState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {"gates": self.gates.slots(), "stream": self.stream, "mailbox": self.mailbox, "route": self.route}
        return state | {"replay": _Replay(mode)} if (mode := self.thread.mode).replayed else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.stream, self.mailbox, self.route = state["stream"], state["mailbox"], state["route"]
        self._start_afresh(state["gates"])
        if replay := state.get("replay"):
            self.thread.follow(replay.mode)

    @property
    def thread(self) -> ThreadState:
        """The calling thread's state."""
        return self.threads.get(ident := threading.get_ident()) or self.threads.setdefault(ident, ThreadState())

    def backward_history(self) -> History[Forward]:
        """The history of the thread whose forward the running backward belongs to. A device has a thread of its own."""
        if self._last_backward is not None and self._last_backward[0] == internals.backward_id():
            return self._last_backward[1].history
        last = [] if self._last_backward is None else [self._last_backward[1]]
        states = [self.thread, *last, *self.threads.values()]
        return next((state.history for state in states if state.history), self.thread.history)

    def layout(self) -> list[str]:
        """A line for each gate, which must be the same on all ranks."""
        return [f"{type(g).__name__} {g.path!r} ({g.num_branches if g.learns else g.extra_repr()})" for g in self.gates]

    def freeze(self, module: nn.Module) -> list[Tensor]:
        """Takes the module's weights out of the graph, so that an architecture step computes no gradient for them."""
        internals.guard_on_requires_grad()
        logits = {id(choice.logits) for choice in self.choices}
        weights = [p for p in internals.parameters_of([module]) if p.requires_grad and id(p) not in logits]
        set_trainable(weights, False)
        return weights

    def begin_backward(self, mode: Mode, module: nn.Module | None, thread: ThreadState | None) -> None:
        """Freezes the weights as the forward did: a checkpoint's recompute must find them the same."""
        if thread is not None:
            self._last_backward = internals.backward_id(), thread
        self.unfreeze()
        if not mode.trains_weights and module is not None:
            self._frozen = self.freeze(module)
            internals.after_backward(self.unfreeze)
        if mode.trains_logits and not self.logits.has_optimizer:  # They may be stepped by hand, through `.data`.
            self.logits.forget()

    def unfreeze(self) -> None:
        set_trainable(self._frozen, True)
        self._frozen = []


def set_trainable(tensors: Sequence[Tensor], trainable: bool) -> None:
    for tensor in tensors:
        tensor.requires_grad = trainable


def engine_of(module: nn.Module) -> Engine | None:
    """A gate's engine. None for a gate that is not attached, and for any other module."""
    return engine if isinstance(engine := vars(module).get("engine"), Engine) else None


def engines_of(model: nn.Module) -> list[Engine]:
    """The engines of the model and of every routed model inside it."""
    return list(dict.fromkeys(filter(None, map(engine_of, named_gates(model).values()))))
