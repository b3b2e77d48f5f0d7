"""The backend for FSDP2. That is exact when all ranks skip the same units; this sees to it that they do."""

import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import fsdp_internals
from .. import torch_internals as internals
from ..engine import Backend, Engine, Frame, Mode, register_backend
from ..references import WeakList
from ..sync import agree
from ..tie import anchor
from .channel import Channel
from .step_check import Header, step_of

_backends: "weakref.WeakKeyDictionary[Engine, FSDPBackend]" = weakref.WeakKeyDictionary()
_NO_UNIT = (
    "FullyShardedDataParallel is not supported, nor is fully_shard only around a routed model: they do not leave "
    "idle parameters alone. Use router.shard(model), or call fully_shard on each branch."
)
_SHARDED_LOGITS = (
    "an architecture step needs whole logits, and FSDP has sharded those of {!r}. Use router.shard(model), or give "
    "fully_shard the logits as ignored_params."
)
_TWO_PHASES = (
    "under FSDP one backward cannot serve a forward of the architecture phase and one that trains the weights. "
    "Give each its own backward, or use phase('both')."
)
_UNUSED = "set_reduce_scatter_unused_params gives idle branches zeros, so the optimizer would move them: leave it off"
_DEFERRED = (
    "with set_requires_all_reduce(False), FSDP never averages a branch that is idle in the last batch. Accumulate "
    "with set_requires_gradient_sync(False), or leave both on."
)


def find_backend(engine: Engine, module: nn.Module) -> "FSDPBackend | None":
    """Collective, the first time that it finds the module sharded."""
    if engine not in _backends:
        candidates = (candidate for choice in engine.choices for candidate in choice.candidates)
        if not fsdp_internals.is_unit(module) and not any(
            map(internals.is_sharded, [module, *engine.gates, *candidates])
        ):
            return None
        parts = [part for gate in engine.gates for branch in gate.branches() for part in branch]
        units = _units_in([module, *(part for part in parts if isinstance(part, nn.Module))])
        if not (groups := fsdp_internals.groups_of(units)):
            raise RuntimeError(_NO_UNIT)
        _backends[engine] = FSDPBackend(engine, units, groups[0].mesh_info.mesh, groups[0].device)
    return _backends[engine]


register_backend(find_backend)


def _units_in(modules: list[nn.Module]) -> list[Any]:
    return list(filter(fsdp_internals.is_unit, dict.fromkeys(internals.modules_of(modules))))


class FSDPBackend(Backend):
    """Averages the logits, which are not sharded, compares the ranks' routes, and refuses what FSDP would get wrong."""

    def __init__(self, engine: Engine, units: list[Any], mesh: Any, device: torch.device) -> None:
        """Collective."""
        self._engine, self._units, self._device = weakref.ref(engine), WeakList(units), device
        self._groups = [group for group in mesh.get_all_groups() if group.size() > 1]
        for group in self._groups:
            agree([engine], group, device)
        self._channels = [Channel(group, device, internals.timeout_of(group, device)) for group in self._groups]
        self._routes: list[object] = []  # Of the forwards since the last backward.
        self._modes: list[Mode] = []  # Of the forwards that the running backward has reached.
        engine.backend = weakref.ref(self)

    def begin(self, engine: Engine, frame: Frame) -> None:
        self._modes = []  # In case a backward raised.
        if frame.forward.mode.trains_logits:
            self._require_whole_logits(engine)

    def _require_whole_logits(self, engine: Engine) -> None:
        groups = fsdp_internals.groups_of(self._units)
        for choice in engine.choices:
            if fsdp_internals.shards(groups, choice.logits):
                raise RuntimeError(_SHARDED_LOGITS.format(choice.path))

    def finish(self, engine: Engine, frame: Frame, output: Any, tensors: list[Tensor]) -> Any:
        forward = frame.forward
        if frame.outermost and not frame.is_recompute:
            self._routes.append((forward.route, forward.mode.phase or "weights", forward.pairs))
            if not forward.mode.trains_weights:  # A unit that stayed gathered would stay frozen.
                for child in frame.module.children():
                    self.release(child)
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._on_backward, forward.mode))
        return super().finish(engine, frame, output, tensors)

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        if (engine := self._engine()) is not None:
            self._require_whole_logits(engine)
        return anchor(cost, self._on_cost_backward)

    def release(self, module: nn.Module) -> None:
        for unit in _units_in([module]):
            unit.reshard()

    def _on_cost_backward(self, _: object) -> None:
        if internals.backward_accumulates():
            internals.after_backward(self._average_logits)

    def _on_backward(self, mode: Mode, _: object) -> None:
        if self._modes and self._modes[0].trains_weights != mode.trains_weights:
            raise RuntimeError(_TWO_PHASES)
        self._modes.append(mode)
        if len(self._modes) > 1 or (engine := self._engine()) is None:
            return
        for group in fsdp_internals.groups_of(self._units):
            if getattr(group, "reduce_scatter_unused_params", False):
                raise RuntimeError(_UNUSED)
            if fsdp_internals.defers_all_reduce(group):
                raise RuntimeError(_DEFERRED)
            fsdp_internals.allow_idle_while_accumulating(group)
        # Branches of one shape would be gathered into each other with no error. The check travels during the backward.
        step, self._routes = step_of([engine.stream.get()], self._routes), []
        headers = [Header(channel, step) for channel in self._channels]
        internals.after_backward(partial(self._after_backward, headers, internals.backward_accumulates()))

    def _after_backward(self, headers: list[Header], accumulates: bool) -> None:
        modes, self._modes = self._modes, []
        for header in headers:
            header.check()
        if not all(mode.trains_weights for mode in modes):
            for unit in self._units:
                unit.reshard()
        if accumulates and any(mode.trains_logits for mode in modes):
            self._average_logits()

    @torch.no_grad()
    def _average_logits(self) -> None:
        """What earlier backward passes left in the gradients is the same on all ranks, so averaging keeps it."""
        engine = self._engine()
        logits = [] if engine is None else [choice.logits for choice in engine.choices]
        if not logits:
            return
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).to(self._device) for p in logits])
        for group in self._groups:
            dist.all_reduce(flat.div_(group.size()), group=group)
        for parameter, average in zip(logits, flat.split([len(p) for p in logits]), strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(average)
