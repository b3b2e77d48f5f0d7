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
from ..gate_base import BaseGate
from ..handshake import several_ranks
from ..references import WeakList
from ..sync import agree, share_after_join
from ..tensors import digest, tensors_in
from ..tie import Grads, anchor, is_inert, tie
from .proxies import use_proxies
from .step_check import StepCheck, header_row, not_averaged
from .stock_reducer import StockReducer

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
    inert: list[bool]  # For each output, whether it surely reaches no weight.
    extra: list[Tensor]  # Gradients for the first of the tied tensors.


@dataclass
class _Pass:
    """What one backward pass has met so far."""

    calls: list[_Call] = field(default_factory=list)
    is_full: bool = False  # A plain `backward()`, with no `inputs`.
    is_late: bool = False  # DDP has already averaged a backward of its forward.
    outside_cost: bool = False


class StockDDPBackend(Backend):
    """The router's state for one stock wrapper, which it holds weakly."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp, self._reducer = weakref.ref(ddp), StockReducer(ddp, self._on_gradient)
        self._engines: WeakList[Engine] = WeakList()
        self._idle: weakref.WeakKeyDictionary[BaseGate, dict[int, list[Tensor]]] = weakref.WeakKeyDictionary()
        self._forwards: deque[Forward] = deque(maxlen=256)  # Since the last reduction.
        self._check: StepCheck | None = None
        self._pass: _Pass | None = None
        self._armed = self._was_armed = False  # Whether DDP will average the next backward.
        self._connected = not several_ranks(ddp.process_group)
        self._departed = False  # Whether gradients that the routes call for have failed to come.
        self._reductions = 0
        internals.after_join(ddp, share_after_join)
        weakref.finalize(ddp, self._close)

    def _close(self) -> None:
        """Lets go of everything: the forwards in an engine's history keep this object."""
        self._reducer.close()
        if self._check is not None:
            self._check.channel.drain()
        self._check = self._pass = None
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
        if not self._connected and self._engines and not internals.joining(ddp):
            self._connected, self._check = True, StepCheck.connect(ddp, len(self._reducer.parameters))
        if frame.forward not in self._forwards and any(gate.training for gate in engine.gates):
            self._forwards.append(frame.forward)
        self._was_armed, self._armed = self._armed, self._armed or ddp.require_backward_grad_sync

    def abort(self, engine: Engine) -> None:
        self._armed = self._was_armed
        if (ddp := self._ddp()) is not None:  # Or a second try would broadcast the buffers again, on this rank alone.
            ddp.require_forward_param_sync = False

    def idle_parameters(self, gate: BaseGate, taken: int) -> list[Tensor]:
        known = self._idle.setdefault(gate, {})  # They last, since DDP's parameters cannot change.
        if taken not in known:
            known[taken] = super().idle_parameters(gate, taken)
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
        inert, extra = [is_inert(tensor) for tensor in tensors], [torch.zeros_like(token) for token in tokens]
        tied = [tensor for tensor in idle if tensor.is_leaf] if self._reducer.finds_unused else []
        call = _Call(weakref.ref(frame.module), logits, tied, self._reductions, inert, extra)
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
        self._departed |= any(grad is None and not inert for grad, inert in zip(grads, call.inert, strict=True))
        if torch.is_grad_enabled():  # With `create_graph`, a penalty on this gradient may be a backward of its own.
            again = partial(self._on_outputs, replace(call, inert=[True], extra=[]))
            grads = [None if grad is None else anchor(grad, again) for grad in grads]
        return [*grads, *call.extra]

    def _on_outside_cost(self, _: Grads) -> None:
        self._running().outside_cost |= internals.backward_accumulates()

    def _on_gradient(self, index: int, grads: Grads) -> None:
        running = self._running()
        if running.is_late:
            raise RuntimeError(_SECOND_BACKWARD)
        if not self._reducer.reported and self._syncs():
            self._send_header()
        self._reducer.report(index, grads[0] is not None, routed=bool(running.calls))

    def _checker(self) -> StepCheck | None:
        """None under `join`, where a rank that has run out of inputs sends nothing."""
        return None if (ddp := self._ddp()) is None or internals.joining(ddp) else self._check

    def _send_header(self) -> None:
        if (check := self._checker()) is not None and not check.is_open and (ddp := self._ddp()) is not None:
            drawn = [(f.route, f.mode.phase or "weights", f.pairs) for f in self._forwards if f.drawn_at]
            # With `find_unused_parameters`, DDP copes with ranks that replay other routes or freeze other weights.
            routes, frozen = (None, 0) if self._reducer.finds_unused else (drawn, digest(self._reducer.frozen))
            row = header_row([engine.stream.get() for engine in self._engines], routes, frozen)
            check.send_header(row, self._reducer.stray(ddp))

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
        reducer, check, missed = self._reducer, self._checker(), self._missed(ddp, running)
        self._departed |= bool(missed)
        if not self._syncs():
            if reducer.is_first_step and running.calls:
                reducer.report_unused(missed)
                reducer.finish_first_step(ddp, keep_gradients=True)
            return True
        self._send_header()
        if check is not None and missed and len(reducer.reported) + len(missed) == len(reducer.parameters):
            check.send_trailer(reducer.lacking(missed), will_read=True)  # Ahead of the gradients that it waits with.
        reducer.report_unused(missed)
        reducer.finish_first_step(ddp, keep_gradients=False)
        if internals.is_reducing(ddp):
            if ddp.static_graph:  # DDP would say so only after the optimizer has used these gradients.
                raise RuntimeError(_UNFINISHED)
            return False
        departed, self._departed, self._armed = self._departed, False, False
        self._reductions += 1
        self._forwards.clear()
        if check is not None:
            check.send_trailer(reducer.zeroed, will_read=departed)
            reducer.zeroed -= check.finish(read_trailer=departed and bool(reducer.zeroed))
        elif several_ranks(ddp.process_group):
            if stray := reducer.stray(ddp):
                raise not_averaged(stray)
            if departed:  # Reading the averaged zeros waits for the device, so it takes a reason.
                reducer.zeroed -= reducer.nonzero()
        return True

    def _end_pass(self) -> None:
        self._pass = None
        self._reducer.take_back()


def _weights(running: _Pass) -> list[Tensor]:
    return internals.parameters_of({module for call in running.calls if (module := call.module()) is not None})


def _should_train(running: _Pass) -> bool:
    """False for a backward that only passes through a frozen model, or only asks for gradients of its inputs."""
    return running.is_full and any(parameter.requires_grad for parameter in _weights(running))
