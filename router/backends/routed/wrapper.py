"""`distribute`: data parallelism that sends only the gradients of the route."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from ... import torch_internals as internals
from ...distributed_checkpoint import follow_set_state_dict
from ...engine import Backend, Engine, Forward, Frame, engines_of, register_backend
from ...gate_base import BaseGate
from ...handshake import gather, require_same
from ...sampling import draw
from ...sync import agree, broadcast, shapes, share_after_join
from ...tensors import digest
from ..channel import Channel
from .buckets import Buckets
from .header import require_same_change
from .index import ActiveSet, Call, ParameterIndex
from .reducer import ReducerState
from .tracker import BackwardTracker

_CHUNK_MB = 4
_REDUCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TWICE = "the model is wrapped twice, by distribute and by another DistributedDataParallel: keep distribute alone"
_UNSUPPORTED = ("mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce")


def distribute(
    model: nn.Module,
    reduce_dtype: torch.dtype | None = None,
    *,
    timeout: float | timedelta | None = None,
    **ddp_options: Any,
) -> DistributedDataParallel:
    """Collective. Wraps any model in a `DistributedDataParallel` that averages only the gradients that ranks have.

    Gradients travel as `reduce_dtype`, by default their own type. A rank waits `timeout` (seconds; by default the
    process group's) for the others, then raises, naming them.
    """
    if isinstance(model, RoutedDataParallel) and reduce_dtype is None and timeout is None and not ddp_options:
        return model
    if reduce_dtype is not None and reduce_dtype not in _REDUCE_DTYPES:
        raise ValueError(f"reduce_dtype is one of {_REDUCE_DTYPES} or None, not {reduce_dtype!r}")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("distribute needs a process group: call torch.distributed.init_process_group first")
    for option in _UNSUPPORTED:
        if ddp_options.get(option) is not None:
            raise ValueError(f"distribute does not take {option}: stock DistributedDataParallel does")
    if not ddp_options.pop("static_graph", True):
        raise ValueError("distribute always has static_graph=True")
    if timeout is not None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout <= timedelta(0):
            raise ValueError(f"the timeout must be positive, not {timeout.total_seconds():g} s")
    return RoutedDataParallel(model, timeout, ddp_options, reduce_dtype)


def _refusal(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            return _TWICE
        if internals.is_sharded(module):
            return "FSDP has sharded this model and averages its gradients, so it needs no distribute"
        if isinstance(module, BaseGate) and module.engine is None:
            return f"gate {name!r} has no router: call router.attach(model) before distribute"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            return f"{name!r} has sparse gradients: set sparse=False, or use stock DistributedDataParallel"
    return "" if any(p.requires_grad for p in model.parameters()) else "the model has no parameter to train"


class RoutedDataParallel(internals.BareDDP):
    """What `distribute` returns: DDP's interface, with a `BackwardTracker` in place of its reducer."""

    _tracker: BackwardTracker | None = None
    reduce_dtype: torch.dtype | None = None

    def __init__(
        self, model: nn.Module, timeout: timedelta | None, options: dict[str, Any], reduce_dtype: torch.dtype | None
    ) -> None:
        engines = engines_of(model)
        if options.get("device_mesh") is not None:
            group = options["device_mesh"].get_group(0)
        else:
            given = [options.get("process_group"), *(engine.group for engine in engines), dist.group.WORLD]
            group = options["process_group"] = next(group for group in given if group is not None)
        # Before DDP's own checks, which raise on some ranks and leave the rest waiting.
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        answers = gather((_refusal(model), [*shapes(model), f"reduce_dtype={reduce_dtype}"]), group, device)
        for refusal, _ in answers:
            if refusal:
                raise RuntimeError(refusal)
        agree(engines, group, device)
        require_same([layout for _, layout in answers], group, "the ranks built different models")
        super().__init__(model, **options)
        self.static_graph, self.reduce_dtype = True, reduce_dtype
        self.timeout = timeout or internals.timeout_of(group, device)
        self.forwards: list[Call] = []  # Those inside the running call.
        self._chunk_bytes = int((options.get("bucket_cap_mb") or _CHUNK_MB) * 2**20)
        self._connect()
        if engines:
            follow_set_state_dict()
        internals.after_join(self, share_after_join)

    @cached_property
    def _backend(self) -> RoutedBackend:
        return RoutedBackend(self)

    def _connect(self) -> BackwardTracker:
        """The tracker. Making it is a collective, so a copy of the wrapper waits until it first trains."""
        if self._tracker is None:
            channel = Channel(self.process_group, self.device, self.timeout)
            index = ParameterIndex(self.module, self.parameters_to_ignore)
            state = ReducerState(index, self.process_group, channel, Buckets(self._chunk_bytes, self.reduce_dtype))
            self._tracker = BackwardTracker(state, self._backend.before_reduction, self._backend.untracked)
            self._backend.take_on(index.engines)
        return self._tracker

    def _follow_change(self, tracker: BackwardTracker) -> None:
        """Takes on what was added or replaced since the last forward. As at the start, rank 0's weights count."""
        old, new = tracker.state.index, ParameterIndex(self.module, self.parameters_to_ignore)
        if not all(isinstance(parameter, nn.Parameter) for parameter in new.parameters):
            return  # Stand-ins, as in `functional_call`. Gradients reach the real ones through them.
        moved = old.moved_to(new)
        fresh = sorted(set(range(len(new.parameters))) - set(moved.values()))
        same_numbers = moved == {index: index for index in range(len(old.parameters))}
        if fresh or not same_numbers or len(old.buffers) != len(new.buffers) or old.engines != new.engines:
            refusal = _refusal(self.module)
            require_same_change(tracker.state.channel, digest((shapes(self.module), fresh, len(new.buffers), refusal)))
            if refusal:
                raise RuntimeError(refusal)
            agree([engine for engine in new.engines if engine not in old.engines], self.process_group, self.device)
            for index in fresh:
                broadcast(new.parameters[index], [self.process_group], self.device)
            self._backend.take_on(new.engines)
        tracker.reindex(new)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"forwards": []}
        return {name: value for name, value in state.items() if name not in ("_tracker", "_backend")}

    @internals.eager_frame
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._begin(args, kwargs)
        with self.running():
            output = self.module(*args, **kwargs)
        return self._end(output)

    @internals.eager
    def _begin(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.forwards.clear()
        if torch.is_grad_enabled():
            if (outer := internals.active_ddp()) is not None and outer is not self and self in outer.modules():
                raise RuntimeError(_TWICE)
            if (tracker := self._tracker) is not None:
                tracker.recover()
                if not tracker.state.index.is_current():
                    self._follow_change(tracker)
                self._backend.begin_call(tracker.state.index.engines)
            if internals.join_throws(self):  # Before SyncBatchNorm's collectives, which a joined rank cannot match.
                Join.notify_join_context(self)
        if self.device_ids:
            moved_args, moved_kwargs = self.to_kwargs(args, kwargs, self.device_ids[0])
            return moved_args[0], moved_kwargs[0]
        return args, kwargs

    @internals.eager
    def _end(self, output: Any) -> Any:
        if not torch.is_grad_enabled() or (self._tracker is None and not self.module.training):
            return output
        tracker = self._connect()
        return tracker.track(output, self._backend.active(tracker.state.index), self.require_backward_grad_sync)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """A backward in this block averages the gradients, even if its forward ran under `no_sync`."""
        tracker = self._connect()
        before, tracker.always_syncs = tracker.always_syncs, True
        try:
            yield
        finally:
            tracker.always_syncs = before

    def register_comm_hook(self, state: object, hook: Any) -> None:
        raise RuntimeError(
            "distribute sends other tensors in each step, so it takes no communication hook. "
            "Stock DistributedDataParallel(model, static_graph=True) does."
        )

    def join_hook(self, **kwargs: Any) -> Any:
        tracker = self._connect()
        tracker.state.divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        return SimpleNamespace(main_hook=tracker.shadow, post_hook=self.end_join)  # All that `Join` asks of a hook.


@register_backend
def _find(*_: object) -> RoutedBackend | None:
    return ddp._backend if isinstance(ddp := internals.active_ddp(), RoutedDataParallel) else None


class RoutedBackend(Backend):
    """Tells a wrapper which forwards ran inside it. It holds the wrapper weakly, since models and hooks hold it."""

    def __init__(self, wrapper: RoutedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._drew: set[int] = set()  # The engines that have drawn a route in the running call, by id.

    def take_on(self, engines: list[Engine]) -> None:
        for engine in engines:
            engine.backend = weakref.ref(self)
            engine.logits.forget()

    def begin_call(self, engines: list[Engine]) -> None:
        self._drew.clear()
        for engine in engines:  # A model that is called part by part may not come round to the same part again.
            engine.thread.piecewise.pop(True, None)

    def active(self, index: ParameterIndex) -> ActiveSet:
        """What the running call has used. A router none of whose gates ran draws too: other ranks may call them."""
        wrapper = self._wrapper()
        calls = [] if wrapper is None else wrapper.forwards
        for engine in index.engines:
            forwards = [forward for owner, _, forward in calls if owner is engine]
            is_due = bool(forwards) or id(engine) not in self._drew
            if is_due and all(f.route is None for f in forwards) and any(gate.training for gate in engine.gates):
                if not forwards:
                    forwards = [Forward(engine.thread.mode, True, True, self)]
                    calls.append((engine, None, forwards[0]))
                draw(engine, forwards[0])
            self._drew.add(id(engine))
        return index.active(calls)

    def begin(self, engine: Engine, frame: Frame) -> None:
        if (wrapper := self._wrapper()) is not None:
            wrapper.forwards.append((engine, frame.module, frame.forward))

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        if (wrapper := self._wrapper()) is None or (tracker := wrapper._tracker) is None or not cost.requires_grad:
            return cost
        active = ActiveSet(tracker.state.index.indices(p for p in logits if p.requires_grad))
        return tracker.track(cost, active, wrapper.require_backward_grad_sync)

    def before_reduction(self) -> bool:
        """Tells `join` that a reduction begins. Returns whether it sends buffers."""
        if (wrapper := self._wrapper()) is not None and not internals.join_throws(wrapper):
            Join.notify_join_context(wrapper)  # Once for each reduction, which is what a joined rank must match.
        return wrapper is not None and wrapper.broadcast_buffers

    def untracked(self) -> tuple[ActiveSet, bool] | None:
        """What has run since the last backward, and whether to sync, for a backward inside the wrapper's forward."""
        if (wrapper := self._wrapper()) is None or wrapper._tracker is None or internals.active_ddp() is not wrapper:
            return None
        active = self.active(wrapper._tracker.state.index)
        if internals.backward_accumulates():
            wrapper.forwards.clear()
        return active, wrapper.require_backward_grad_sync
