"""The backend for stock DDP, which needs a gradient for every parameter in every step.

Idle branches are tied to the output, so they report at once. Any other parameter that a backward missed reports when
it ends. DDP averages zeros for both kinds, and those are taken back afterwards.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals as internals
from ..engine import Backend, Engine, Forward, Frame, register_backend
from ..errors import OutOfStepError, name_ranks
from ..gate_base import BaseGate
from ..handshake import several_ranks
from ..references import WeakList
from ..sync import agree, share_after_join
from ..tensors import digest, tensors_in
from ..tie import Grads, anchor, tie
from .channel import Channel
from .ignored_outputs import IgnoredCheckpoints
from .proxies import use_proxies
from .step_check import CHANGED, TRAINS, Header, require_same_route, sides, step_of
from .stock_reducer import StockReducer, not_averaged

_backends: weakref.WeakKeyDictionary[DistributedDataParallel, StockDDPBackend] = weakref.WeakKeyDictionary()
_SECOND_BACKWARD = (
    "stock DDP averages only the first backward after a forward, so this one would leave the ranks with different "
    "gradients. Sum the losses and call backward once, alternate forward and backward, or use router.distribute(model)."
)
_COST_ALONE = (
    "stock DDP does not average a backward through expected_cost() alone. Move the latency loss inside the model's "
    "forward, add it to the task loss, or use router.distribute(model)."
)
_UNFINISHED = (
    "static_graph did not average this backward: a parameter got fewer gradients than in the first step. Either a "
    "layer outside the routed model is skipped, or a weight serves several reentrant checkpoints or forwards. Attach "
    "the whole model, use the other kind of checkpoint, or use router.distribute(model)."
)


@register_backend
def _find(*_: object) -> StockDDPBackend | None:
    if (ddp := internals.active_ddp()) is None or isinstance(ddp, internals.BareDDP):
        return None
    return _backends.get(ddp) or _backends.setdefault(ddp, StockDDPBackend(ddp))


@dataclass
class _Call:
    """What the node on a routed call's outputs knows of it."""

    module: weakref.ref[nn.Module]
    logits: Sequence[Tensor]
    tied: list[Tensor]
    reductions: int  # How many had finished when it was made.
    sources: list[Any]  # Each output's autograd node.
    extra: list[Tensor]  # Gradients for the first of the tied tensors.


@dataclass
class _Pass:
    """What one backward pass has met so far."""

    calls: list[_Call] = field(default_factory=list)
    is_full: bool = False  # A plain `backward()`, with no `inputs`.
    is_late: bool = False  # DDP has already averaged a backward of its forward.
    outside_cost: bool = False
    ignored: IgnoredCheckpoints = field(default_factory=IgnoredCheckpoints)


class StockDDPBackend(Backend):
    """The router's state for one stock wrapper, which it holds weakly."""

    ties_branches = True

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp, self._reducer = weakref.ref(ddp), StockReducer(ddp, self._on_gradient)
        self._engines: WeakList[Engine] = WeakList()
        self._idle: weakref.WeakKeyDictionary[BaseGate, dict[int, list[Tensor]]] = weakref.WeakKeyDictionary()
        self._forwards: deque[Forward] = deque(maxlen=256)  # Since the last reduction.
        self._channel: Channel | None = None
        self._header: Header | None = None  # It leaves with a step's first gradient, and is read after its last.
        self._pass: _Pass | None = None
        self._armed = self._was_armed = False  # Whether DDP will average the next backward.
        self._reductions = 0
        internals.after_join(ddp, share_after_join)
        weakref.finalize(ddp, self._close)

    def _close(self) -> None:
        """Lets go of everything: the forwards in an engine's history keep this object."""
        self._reducer.close()
        if self._channel is not None:
            self._channel.drain()
        self._channel = self._header = self._pass = None
        self._forwards.clear()
        self._idle.clear()

    def begin(self, engine: Engine, frame: Frame) -> None:
        ddp = self._ddp()
        assert ddp is not None
        self._reducer.begin(ddp)
        if self._pass is not None:  # The last backward raised.
            self._end_pass()
        engine.backend = weakref.ref(self)
        if engine not in self._engines and any(gate.training for gate in engine.gates):
            agree([engine], ddp.process_group, ddp.device, by_store=internals.joining(ddp))
            self._engines.append(engine)
        group = ddp.process_group
        if self._channel is None and self._engines and several_ranks(group) and not internals.joining(ddp):
            self._channel = Channel(group, ddp.device, internals.timeout_of(group, ddp.device))
        if frame.forward not in self._forwards and any(gate.training for gate in engine.gates):
            self._forwards.append(frame.forward)
        self._was_armed, self._armed = self._armed, self._armed or ddp.require_backward_grad_sync

    def abort(self, engine: Engine) -> None:
        self._armed = self._was_armed
        if (ddp := self._ddp()) is not None:  # Or a second try would broadcast the buffers again, on this rank alone.
            ddp.require_forward_param_sync = False

    def idle_parameters(self, engine: Engine, gate: BaseGate, taken: int) -> list[Tensor]:
        known = self._idle.setdefault(gate, {})  # They last, since DDP's parameters cannot change.
        if taken not in known:
            known[taken] = super().idle_parameters(engine, gate, taken)
        return known[taken]

    def finish(self, engine: Engine, frame: Frame, output: Any, tensors: list[Tensor]) -> Any:
        if not tensors and frame.outermost and not frame.is_recompute:
            raise RuntimeError(
                f"under DDP, a routed {type(frame.module).__name__} must be called from a forward or forward_* "
                "method that returns tensors (alone, or in tuples, lists, dicts or dataclasses)"
            )
        idle = self.idle_tensors(engine, frame) + frame.frozen
        if not tensors or not frame.outermost:
            return tie(output, tensors, idle) if tensors and idle else output
        # One node for all outputs and all logits, so that the graph is the same whatever ran and the loss uses.
        forward, choices = frame.forward, list(engine.choices)
        if not frame.method:
            inside = set(internals.modules_of([frame.module]))
            choices = [choice for choice in choices if choice in inside]
        choices = [choice for choice in choices if choice.logits.requires_grad]
        logits, tokens = [choice.logits for choice in choices], []
        if forward.needs_proxies and forward.mode.trains_logits and logits and not frame.is_recompute:
            tokens = [use_proxies(forward, choices)]
        if self._reducer.finds_unused:  # All of them, so that DDP declares none unused that may report later.
            idle += [p for p in internals.parameters_of([frame.module]) if p.requires_grad]
        idle += [tensor for tensor in tensors_in(frame.inputs) if tensor.requires_grad]  # For the layers before it.
        if not (idle or logits or tensors[0].requires_grad or self.may_hide_weights(engine, frame)):
            return output
        # A gradient on the token's device keeps its node in that device's queue, behind the recomputes.
        sources, extra = [tensor.grad_fn for tensor in tensors], [torch.zeros_like(token) for token in tokens]
        tied = [tensor for tensor in idle if tensor.is_leaf] if self._reducer.finds_unused else []
        call = _Call(weakref.ref(frame.module), logits, tied, self._reductions, sources, extra)
        return tie(output, tensors, tokens + logits + idle, partial(self._on_outputs, call))

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        """Watches the cost's backward: DDP averages it only along with the model's output."""
        ddp = self._ddp()
        return anchor(cost, self._on_outside_cost) if ddp is not None and ddp.require_backward_grad_sync else cost

    def _syncs(self) -> bool:
        """A backward inside the wrapper's forward, as in Lightning's manual optimization, arms DDP by itself."""
        ddp = self._ddp()
        return ddp is not None and (self._armed or (internals.active_ddp() is ddp and ddp.require_backward_grad_sync))

    def _running(self) -> _Pass:
        if self._pass is None:
            self._pass = _Pass()
            internals.after_backward(self._after_backward)
        return self._pass

    def _on_outputs(self, call: _Call, grads: Grads) -> Grads:
        running = self._running()
        running.calls.append(call)
        running.is_full |= internals.backward_accumulates()
        running.is_late |= call.reductions < self._reductions and not self._armed and internals.active_ddp() is None
        if running.is_late and running.is_full:
            raise RuntimeError(_SECOND_BACKWARD)
        running.ignored.watch(node for node, grad in zip(call.sources, grads, strict=True) if grad is None)
        if torch.is_grad_enabled():  # With `create_graph`, a penalty on this gradient may be a backward of its own.
            again = partial(self._on_outputs, replace(call, sources=[None], extra=[]))
            grads = [None if grad is None else anchor(grad, again) for grad in grads]
        return [*grads, *call.extra]

    def _on_outside_cost(self, _: Grads) -> None:
        self._running().outside_cost |= internals.backward_accumulates()

    def _on_gradient(self, index: int, grads: Grads) -> Grads | None:
        running = self._pass or self._running()
        if running.is_late:
            raise RuntimeError(_SECOND_BACKWARD)
        reducer, is_ignored = self._reducer, running.ignored.depth
        if not reducer.reported and self._syncs():
            self._send_header()
        reducer.report(index, grads[0] is not None and not is_ignored, bool(running.calls))
        return (None,) if is_ignored else None

    def _send_header(self) -> None:
        """Not under `join`, where a rank that has run out of inputs sends nothing."""
        if self._channel is None or self._header is not None or (ddp := self._ddp()) is None or internals.joining(ddp):
            return
        drawn = [(f.route, f.mode.phase or "weights", f.pairs) for f in self._forwards if f.drawn_at]
        # With `find_unused_parameters`, DDP copes with ranks that replay other routes or freeze other weights.
        routes, frozen = (None, 0) if self._reducer.finds_unused else (drawn, digest(self._reducer.frozen))
        streams, status = [e.stream.get() for e in self._engines], CHANGED if self._reducer.stray(ddp) else TRAINS
        self._header = Header(self._channel, step_of(streams, routes, status=status, parameters=frozen))

    def _after_backward(self) -> None:
        running, ddp, waiting = self._pass, self._ddp(), False
        try:
            if running is not None and running.outside_cost and not running.is_full:
                raise RuntimeError(_COST_ALONE)
            if running is not None and ddp is not None and (self._reducer.reported or _should_train(running)):
                waiting = not self._complete(ddp, running)
        finally:
            self._pass = None
            if not waiting:
                self._end_pass()

    def _missed(self, ddp: DistributedDataParallel, running: _Pass) -> list[int]:
        """The parameters of the routed calls that this backward reached, if they have yet to report."""
        reducer = self._reducer
        if len(reducer.reported) == len(reducer.parameters) or not running.calls:
            return []
        logits = reducer.unreported(logits for call in running.calls for logits in call.logits)
        if logits and not running.is_full and not ddp.static_graph:
            return []  # As with `backward(inputs=weights)`, which one for the logits may follow.
        if reducer.finds_unused:
            return sorted(reducer.unreported(p for call in running.calls for p in (*call.logits, *call.tied)))
        elsewhere = reducer.unreported(internals.parameters_of([ddp.module])) - reducer.unreported(_weights(running))
        return sorted(reducer.unreported(reducer.parameters) - elsewhere)  # With those that have left the model.

    def _complete(self, ddp: DistributedDataParallel, running: _Pass) -> bool:
        """Brings DDP's reduction to its end, and checks it. False if another backward may bring the rest."""
        reducer, missed = self._reducer, self._missed(ddp, running)
        if not self._syncs():
            if reducer.is_first_step and running.calls:
                reducer.report_unused(missed)
                reducer.finish_first_step(ddp, keep_gradients=True)
            return True
        self._send_header()
        reducer.report_unused(missed)
        reducer.finish_first_step(ddp, keep_gradients=False)
        if internals.is_reducing(ddp):
            if ddp.static_graph:  # DDP would say so only after the optimizer has used these gradients.
                raise RuntimeError(_UNFINISHED)
            return False
        header, self._header, self._armed = self._header, None, False
        self._reductions += 1
        self._forwards.clear()
        if header is not None:
            self._compare(ddp, header)
        elif several_ranks(ddp.process_group):
            if stray := reducer.stray(ddp):
                raise not_averaged(stray)
            reducer.zeroed -= reducer.nonzero()  # The ranks then agree, whatever routes they took.
        return True

    def _compare(self, ddp: DistributedDataParallel, header: Header) -> None:
        """Raises if the ranks' steps differ. Otherwise keeps the gradients that only other ranks had."""
        assert self._channel is not None
        reducer, steps = self._reducer, header.steps()
        if strays := [rank for rank, step in steps.items() if step.status == CHANGED]:
            raise not_averaged(f"on {name_ranks(strays)}, {reducer.stray(ddp) or 'a parameter'}")
        require_same_route(steps)
        if who := sides(steps, "parameters"):
            raise OutOfStepError(
                f"{who} train different parameters. Freeze the same ones on all, or use router.distribute(model)."
            )
        if not reducer.finds_unused:  # Where DDP does the same by itself.
            marks = bytearray(b"\1" * len(reducer.parameters))
            for index in reducer.zeroed:
                marks[index] = 0
            used = self._channel.send_bytes(marks).receive_bytes()
            reducer.zeroed = {index for index in reducer.zeroed if not used[index]}

    def _end_pass(self) -> None:
        self._pass = None
        self._reducer.take_back()


def _weights(running: _Pass) -> list[Tensor]:
    return internals.parameters_of({module for call in running.calls if (module := call.module()) is not None})


def _should_train(running: _Pass) -> bool:
    """False for a backward that only passes through a frozen model, or only asks for gradients of its inputs."""
    return running.is_full and any(parameter.requires_grad for parameter in _weights(running))
