"""`distribute`: data parallelism that sends only the gradients of the route."""

from __future__ import annotations

import weakref
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from . import private
from .channel import Channel
from .checks import shapes
from .engine import FSDP_REFUSAL, Engine, engines_of
from .exchange import Exchange
from .forward import Forward
from .handshake import agree, gather, require_same, share_after_join
from .plan import Map, Touched
from .reduction import Link
from .switch import Switch

_CHUNK_MB = 4
_UNSUPPORTED = ("mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce")


def distribute(
    model: nn.Module, *, timeout: float | timedelta | None = None, **ddp_options: Any
) -> DistributedDataParallel:
    """Collective. Wraps the model in a `DistributedDataParallel` that averages only the active gradients.

    A rank waits `timeout` (seconds; by default the process group's) for the others, then raises, naming them.
    """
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
    return RoutedDataParallel(model, timeout, ddp_options)


def _refusal(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if private.is_sharded(module):
            return FSDP_REFUSAL
        if isinstance(module, Switch) and module.engine is None:
            return f"gate {name!r} has no router: call router.attach(model) before distribute"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            return f"{name!r} has sparse gradients: set sparse=False, or use stock DistributedDataParallel"
    return "" if any(p.requires_grad for p in model.parameters()) else "the model has no parameter to train"


class RoutedDataParallel(private.BareDDP):
    def __init__(self, model: nn.Module, timeout: timedelta | None, options: dict[str, Any]) -> None:
        engines = engines_of(model)
        if options.get("device_mesh") is not None:
            group = options["device_mesh"].get_group(0)
        else:
            given = [options.get("process_group"), *(engine.group for engine in engines), dist.group.WORLD]
            group = options["process_group"] = next(group for group in given if group is not None)
        # Before DDP's own checks, which raise on some ranks and leave the rest waiting.
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        answers = gather((_refusal(model), shapes(model)), group, device)
        for refusal, _ in answers:
            if refusal:
                raise RuntimeError(refusal)
        agree(engines, group, device)
        require_same([layout for _, layout in answers], group, "the ranks built different models")
        super().__init__(model, **options)
        self.static_graph = True
        self.timeout = timeout or private.timeout_of(group, device)
        self.forwards: list[tuple[Engine, nn.Module, Forward]] = []  # Those inside the running call.
        self._chunk_bytes = int((options.get("bucket_cap_mb") or _CHUNK_MB) * 2**20)
        self._exchange: Exchange | None = None
        self._connect()
        private.after_join(self, share_after_join)

    def _connect(self) -> Exchange:
        """Collective the first time. A copy of the wrapper connects when it first trains."""
        if self._exchange is None:
            engines = engines_of(self.module)
            channel = Channel(self.process_group, self.device, self.timeout)
            link = Link(
                Map(self.module, self.parameters_to_ignore), engines, self.process_group, channel, self._chunk_bytes
            )
            reference = weakref.ref(self)
            self._exchange = Exchange(link, partial(_before_reduction, reference), partial(_unclaimed, link, reference))
            for engine in engines:
                engine.wrapper = weakref.ref(self)
                engine.logits.forget()
        return self._exchange

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_exchange": None, "forwards": []}

    @private.eager_frame
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._begin(args, kwargs)
        with self.running():
            output = self.module(*args, **kwargs)
        return self._end(output)

    @private.eager
    def _begin(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.forwards.clear()
        if torch.is_grad_enabled():
            if self._exchange is not None:
                self._exchange.recover()
            if private.join_throws(self):  # Before SyncBatchNorm's collectives, which a joined rank cannot match.
                Join.notify_join_context(self)
        if self.device_ids:
            moved_args, moved_kwargs = self.to_kwargs(args, kwargs, self.device_ids[0])
            return moved_args[0], moved_kwargs[0]
        return args, kwargs

    @private.eager
    def _end(self, output: Any) -> Any:
        if not torch.is_grad_enabled() or (self._exchange is None and not self.module.training):
            return output
        exchange = self._connect()
        return exchange.claim(output, exchange.link.map.touched(self.forwards), self.require_backward_grad_sync)

    def average_after(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        """For an expected cost computed outside `forward`, which may get a backward of its own."""
        if self._exchange is None or not cost.requires_grad:
            return cost
        touched = Touched(self._exchange.link.map.indices(p for p in logits if p.requires_grad))
        return self._exchange.claim(cost, touched, self.require_backward_grad_sync)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        raise RuntimeError(
            "distribute sends other tensors in each step, so it takes no communication hook. "
            "Stock DistributedDataParallel(model, static_graph=True) does."
        )

    def join_hook(self, **kwargs: Any) -> Any:
        exchange = self._connect()
        exchange.link.divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _Shadow(self, exchange)


def _before_reduction(reference: weakref.ref[RoutedDataParallel]) -> bool:
    wrapper = reference()
    if wrapper is None:
        return False
    if not private.join_throws(wrapper):
        Join.notify_join_context(wrapper)  # Once for each reduction, which is what a joined rank must match.
    return wrapper.broadcast_buffers


def _unclaimed(link: Link, reference: weakref.ref[RoutedDataParallel]) -> tuple[Touched, bool] | None:
    """For a backward that begins inside the wrapper's forward: what has run since the last one."""
    wrapper = reference()
    if wrapper is None or private.active_ddp() is not wrapper:
        return None
    touched = link.map.touched(wrapper.forwards)
    if private.backward_is_whole():
        wrapper.forwards.clear()
    return touched, wrapper.require_backward_grad_sync


class _Shadow(JoinHook):
    def __init__(self, wrapper: RoutedDataParallel, exchange: Exchange) -> None:
        self._wrapper, self._exchange = wrapper, exchange

    def main_hook(self) -> None:
        self._exchange.shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._wrapper.end_join(is_last_joiner)
