"""`distribute`: data parallelism that sends only the gradients that some rank has."""

from __future__ import annotations

import gc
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
from ...engine import Backend, Engine, Forward, Frame, engines_of, register_backend, set_trainable
from ...handshake import gather, require_same
from ...sampling import draw
from ...sync import agree, broadcast, shapes, share_after_join
from ...tensors import digest
from ..channel import Channel
from ..power_sgd import refuse_if_zeros_break
from .buckets import Layouts
from .buffers import Buffers
from .header import require_same_change
from .index import Draws, ParameterIndex, is_differentiable
from .options import PLAIN_HOOKS, REDUCE_DTYPES, TWICE, bucket_caps, takes_ddps_arguments, why_refused
from .reducer import ReducerState
from .tracker import BackwardTracker
from .transfer import CommHook


@takes_ddps_arguments
def distribute(
    model: nn.Module,
    reduce_dtype: torch.dtype | None = None,
    *,
    timeout: float | timedelta | None = None,
    **ddp_options: Any,
) -> DistributedDataParallel:
    """Collective. Wraps any model in a `DistributedDataParallel` that averages only the gradients that ranks have.

    It takes DDP's arguments, by name or by position. Gradients travel as `reduce_dtype`, by default their own type.
    A rank waits `timeout` (seconds; by default the process group's) for the others, then raises, naming them.
    """
    if isinstance(model, RoutedDataParallel) and reduce_dtype is None and timeout is None and not ddp_options:
        return model
    if (precision := ddp_options.get("mixed_precision")) is not None:
        reduce_dtype = reduce_dtype or precision.reduce_dtype
    if reduce_dtype is not None and reduce_dtype not in REDUCE_DTYPES:
        raise ValueError(f"reduce_dtype is one of {REDUCE_DTYPES} or None, not {reduce_dtype!r}")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("distribute needs a process group: call torch.distributed.init_process_group first")
    if timeout is not None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout <= timedelta(0):
            raise ValueError(f"the timeout must be positive, not {timeout.total_seconds():g} s")
    return RoutedDataParallel(model, timeout, ddp_options, reduce_dtype)


class RoutedDataParallel(internals.BareDDP):
    """What `distribute` returns: DDP's interface, with a `BackwardTracker` in place of its reducer."""

    _tracker: BackwardTracker | None = None
    reduce_dtype: torch.dtype | None = None
    comm_hook: tuple[Any, object] | None = None  # The function and its state.
    bucket_sizes: tuple[float | None, list[float] | None] = None, None  # In MB, as given.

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
        refusal, trains = why_refused(model), any(parameter.requires_grad for parameter in model.parameters())
        layout = [] if refusal else [*shapes(model), f"reduce_dtype={reduce_dtype}"]
        refusals, training, layouts = zip(*gather((refusal, trains, layout), group, device), strict=True)
        if any(refusals) or not any(training):
            raise RuntimeError(max(refusals) or "the model has no parameter to train")
        agree(engines, group, device)
        require_same(layouts, group, "the ranks built different models")
        # These steer DDP's own reducer. Every gradient is averaged without them.
        static_graph, precision = options.pop("static_graph", True), options.pop("mixed_precision", None)
        options.pop("delay_all_reduce_named_params", None)
        options.pop("param_to_hook_all_reduce", None)
        frozen: list[Tensor] = [p for p in model.parameters() if not p.requires_grad and is_differentiable(p)]
        set_trainable(frozen, True)  # DDP wants the same ones frozen on every rank.
        try:
            super().__init__(model, **options)
        finally:
            set_trainable(frozen, False)
        self.static_graph, self.mixed_precision, self.reduce_dtype = static_graph, precision, reduce_dtype
        self.timeout = timeout or internals.timeout_of(group, device)
        self.bucket_sizes = options.get("bucket_cap_mb"), options.get("bucket_cap_mb_list")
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
            group, index = self.process_group, ParameterIndex(self.module, self.parameters_to_ignore)
            buffers = Buffers(self.module, self.parameters_to_ignore, index.numbers)
            channel = Channel(group, self.device, self.timeout)
            state = ReducerState(index, Layouts(index.parameters), buffers, group, channel, [], None)
            self._configure(state)
            self._tracker = BackwardTracker(state, self._backend)
            self._backend.take_on(index.engines)
        return self._tracker

    def _configure(self, state: ReducerState) -> None:
        state.hook = None if self.comm_hook is None else CommHook(*self.comm_hook)
        # A hook gets buckets as large as DDP's, for which it was written.
        state.caps = bucket_caps(*self.bucket_sizes, on_cpu=self.device_type == "cpu" and state.hook is None)
        state.reduce_dtype = self.reduce_dtype

    def _follow_changes(self, tracker: BackwardTracker) -> None:
        """Takes on what was added, replaced or cast since the last step. As at the start, rank 0's weights count."""
        state, old = tracker.state, tracker.state.index
        if old.is_current():
            if state.layouts.follow():
                state.drop_guards()  # An accumulator that is kept would insist on the old shape.
            return
        new = ParameterIndex(self.module, self.parameters_to_ignore)
        if not all(isinstance(parameter, nn.Parameter) for parameter in new.parameters):
            return  # Stand-ins, as in `functional_call`. Gradients reach the real ones through them.
        buffers, moved = Buffers(self.module, self.parameters_to_ignore, new.numbers), old.moved_to(new)
        fresh = sorted(set(range(len(new.parameters))) - set(moved.values()))
        same_numbers = moved == {index: index for index in range(len(old.parameters))}
        if fresh or not same_numbers or len(state.buffers.layers) != len(buffers.layers) or old.engines != new.engines:
            refusal = why_refused(self.module)
            change = digest((refusal or shapes(self.module), fresh, len(buffers.layers)))
            require_same_change(state.channel, change, len(old.parameters))
            if refusal:
                raise RuntimeError(refusal)
            agree([engine for engine in new.engines if engine not in old.engines], self.process_group, self.device)
            for index in fresh:
                broadcast(new.parameters[index], [self.process_group], self.device)
            self._backend.take_on(new.engines)
        tracker.reindex(new, buffers)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_tracker", "_backend")}

    @internals.eager_frame
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._begin(args, kwargs)
        with self.running():
            if self.mixed_precision is None:
                output = self.module(*args, **kwargs)
            else:
                with torch.autocast(self.device_type, self.mixed_precision.param_dtype):
                    output = self.module(*args, **kwargs)
        return self._end(output)

    @internals.eager
    def _begin(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._backend.forwards.clear()
        if torch.is_grad_enabled():
            if (outer := internals.active_ddp()) is not None and outer is not self and self in outer.modules():
                raise RuntimeError(TWICE)
            if (tracker := self._tracker) is not None:
                tracker.recover()
                tracker.state.optimizers.check(tracker.state.index.numbers)
                if tracker.state.running is None:  # Not in a checkpoint's recompute.
                    self._follow_changes(tracker)
                self._backend.begin_call(tracker.state.index.engines)
                if self.broadcast_buffers and len(tracker.state.channel.ranks) > 1:
                    tracker.state.buffers.before_forward()
            if internals.join_throws(self):  # Before SyncBatchNorm's collectives, which a joined rank cannot match.
                Join.notify_join_context(self)
        if self.device_ids:
            moved_args, moved_kwargs = self.to_kwargs(args, kwargs, self.device_ids[0])
            return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)
        return args, kwargs

    @internals.eager
    def _end(self, output: Any) -> Any:
        if not torch.is_grad_enabled() or (self._tracker is None and not self.module.training):
            return output
        tracker = self._connect()
        draws = self._backend.draws(tracker.state.index.engines)
        return tracker.track(output, draws, self.require_backward_grad_sync, self.module.training)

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
        """As in DDP. A hook gets the same buckets in every step, with zeros for the gradients that this rank lacks."""
        if not callable(hook):
            raise TypeError(f"a communication hook is a function of a state and a bucket, not {hook!r}")
        if self.comm_hook is not None:
            raise RuntimeError("register_comm_hook can only be called once")
        if hook in PLAIN_HOOKS and (state or dist.group.WORLD) is self.process_group:
            self.reduce_dtype = PLAIN_HOOKS[hook] or self.reduce_dtype
        else:
            if engines_of(self.module):
                refuse_if_zeros_break(hook, state, self.parameters())
            self.comm_hook = hook, state
        if self._tracker is not None:
            self._configure(self._tracker.state)

    def join_hook(self, **kwargs: Any) -> Any:
        tracker = self._connect()
        tracker.state.divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        return SimpleNamespace(main_hook=tracker.shadow, post_hook=self.end_join)  # All that `Join` asks of a hook.


@register_backend
def _find(*_: object) -> RoutedBackend | None:
    return ddp._backend if isinstance(ddp := internals.active_ddp(), RoutedDataParallel) else None


class RoutedBackend(Backend):
    """Joins a wrapper to its routers and to its tracker. It holds the wrapper weakly, since those hold it."""

    def __init__(self, wrapper: RoutedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)
        self.forwards: list[tuple[Engine, Forward]] = []  # Those inside the running call.
        self._drew: set[int] = set()  # The engines that have drawn a route in it, by id.
        self._has_collected = False

    def take_on(self, engines: list[Engine]) -> None:
        for engine in engines:
            engine.backend = weakref.ref(self)
            engine.logits.forget()

    def begin_call(self, engines: list[Engine]) -> None:
        self._drew.clear()
        for engine in engines:  # A model that is called part by part may not come round to the same part again.
            engine.thread.piecewise.pop(True, None)

    def begin(self, engine: Engine, frame: Frame) -> None:
        self.forwards.append((engine, frame.forward))

    def draws(self, engines: list[Engine]) -> Draws:
        """What the running call has drawn. A router none of whose gates ran draws too: other ranks may call them."""
        draws = Draws()
        for engine in engines:  # In one order, whichever this rank called first.
            forwards = list(dict.fromkeys(forward for owner, forward in self.forwards if owner is engine))
            is_due = bool(forwards) or id(engine) not in self._drew
            if is_due and all(f.route is None for f in forwards) and any(gate.training for gate in engine.gates):
                if not forwards:
                    forwards = [Forward(engine.thread.mode, True, True, self)]
                    self.forwards.append((engine, forwards[0]))
                draw(engine, forwards[0])
            self._drew.add(id(engine))
            for forward in forwards:
                draws.record(engine, forward)
        return draws

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        if (wrapper := self._wrapper()) is None or (tracker := wrapper._tracker) is None or not cost.requires_grad:
            return cost
        return tracker.track(cost, Draws(), wrapper.require_backward_grad_sync)

    def before_reduction(self) -> bool:
        if (wrapper := self._wrapper()) is not None and not internals.join_throws(wrapper):
            Join.notify_join_context(wrapper)  # Once for each reduction, which is what a joined rank must match.
        return wrapper is not None and wrapper.broadcast_buffers

    def running_forward(self) -> tuple[Draws, bool] | None:
        if (wrapper := self._wrapper()) is None or wrapper._tracker is None or internals.active_ddp() is not wrapper:
            return None
        draws = self.draws(wrapper._tracker.state.index.engines)
        if internals.backward_accumulates():
            self.forwards.clear()
        return draws, wrapper.require_backward_grad_sync

    def bypassed(self) -> bool | None:
        if not self._has_collected:  # A wrapper that was dropped in a cycle lingers, and for longer on some ranks.
            self._has_collected = True
            gc.collect()
        if (wrapper := self._wrapper()) is None or wrapper._tracker is None or not wrapper.require_backward_grad_sync:
            return None
        try:
            dist.get_backend(wrapper.process_group)
        except ValueError:  # The group has been destroyed, and this rank goes on alone.
            return None
        wrapper._follow_changes(wrapper._tracker)
        return wrapper.module.training
