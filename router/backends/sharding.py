"""`shard`: FSDP2 with each branch as a unit, so that an idle one is never gathered."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import torch_internals as internals
from ..distributed_checkpoint import follow_set_state_dict
from ..engine import engine_of, engines_of
from ..gate_base import BaseChoice, Part, named_gates
from ..handshake import gather, require_same
from ..requirements import require
from ..sync import agree, broadcast, shapes
from ..tensors import is_distributed
from .fsdp import find_backend

M = TypeVar("M", bound=nn.Module)


def shard(model: M, **fully_shard_options: Any) -> M:
    """Collective. Calls `fully_shard` on each branch of each gate and then on the model, which it returns.

    All ranks take the first rank's weights and stream. The logits stay whole. Make the optimizers afterwards.
    With no `mesh`, it shards over all ranks' GPUs; under plain gloo, a model that is on the CPU stays there.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("shard needs a process group: call torch.distributed.init_process_group first")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    require("FSDP2")
    options = dict(fully_shard_options)
    if options.get("mesh") is None:
        options["mesh"] = init_device_mesh(_device_type(model), (dist.get_world_size(),))
    groups, kind = options["mesh"].get_all_groups(), options["mesh"].device_type
    device = torch.device(kind if kind == "cpu" else f"{kind}:{torch.accelerator.current_device_index()}")
    for group in groups:
        refusals, layouts = zip(*gather((_refusal(model), shapes(model)), group, device), strict=True)
        if refusal := max(refusals):
            raise RuntimeError(refusal)
        agree(engines_of(model), group, device)
        require_same(layouts, group, "the ranks built different models")
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta and not is_distributed(tensor):
            broadcast(tensor, groups, device)
    logits = {gate.logits for gate in named_gates(model).values() if isinstance(gate, BaseChoice)}
    for parameter in logits:  # FSDP moves only what it shards.
        if not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    options["ignored_params"] = ignored = logits | set(options.get("ignored_params") or ())
    for unit in _units(model):
        if unit := [module for module in unit if _has_weights_to_shard(module, ignored)]:
            fully_shard(unit if len(unit) > 1 else unit[0], **options)
    fully_shard(model, **options)
    for engine in engines_of(model):
        find_backend(engine, model)
        follow_set_state_dict()
    return model


def _device_type(model: nn.Module) -> str:
    """The accelerator, as for `fully_shard`. The CPU if the process group is for that, and the model lies there."""
    if not torch.accelerator.is_available() or (accelerator := torch.accelerator.current_accelerator()) is None:
        return "cpu"
    served = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if accelerator.type not in served:
        return "cpu"
    is_there = any(parameter.device.type == accelerator.type for parameter in model.parameters())
    return "cpu" if dist.get_backend() == "gloo" and not is_there else accelerator.type


def _refusal(model: nn.Module) -> str:
    if internals.is_sharded(model) or any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules()):
        return "the model is sharded or wrapped already: give shard the model itself, once"
    for name, gate in named_gates(model).items():
        if engine_of(gate) is None:
            return f"gate {name!r} has no router: call router.attach(model) before shard"
    return ""


def _units(model: nn.Module) -> list[list[nn.Module]]:
    """The modules of each branch, inner branches first. One that shares a weight is left to the unit around it."""
    everywhere = Counter(internals.parameters_of([model]))

    def is_private(module: nn.Module) -> bool:
        return all(everywhere[p] == count for p, count in Counter(internals.parameters_of([module])).items())

    branches = [branch for gate in named_gates(model).values() for branch in gate.branches()]
    units = [list(filter(is_private, _callable_modules(branch))) for branch in branches]
    return sorted(units, key=lambda unit: len(internals.modules_of(unit)))


def _callable_modules(parts: Iterable[Part]) -> list[nn.Module]:
    """FSDP gathers a unit when it is called, so a container stands for its items, and a bare parameter stays out."""
    found: list[nn.Module] = []
    for part in parts:
        if isinstance(part, nn.Module):
            found += _callable_modules(part.children()) if type(part).forward is nn.Module.forward else [part]
    return found


def _has_weights_to_shard(module: nn.Module, ignored: set[nn.Parameter]) -> bool:
    if internals.is_sharded(module):
        return False
    own = any(parameter not in ignored for parameter in module.parameters(recurse=False))
    return own or any(_has_weights_to_shard(child, ignored) for child in module.children())
