"""Collectives that keep the ranks together: for the training loop, and for the backends."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import torch_internals as internals
from .engine import Engine, engines_of
from .errors import OutOfStepError, name_ranks
from .handshake import PATIENCE, Mailbox, gather, next_key, ranks_of, read, require_same, several_ranks, start_of, write
from .stream import Position
from .tensors import digest, is_distributed, raw_bytes


def collective_device(group: dist.ProcessGroup | None, tensors: Iterable[torch.Tensor] = ()) -> torch.device:
    on_host = "gloo" in dist.get_backend(group) or not torch.accelerator.is_available()
    if on_host or (accelerator := torch.accelerator.current_accelerator()) is None:
        return torch.device("cpu")
    current = torch.device(accelerator.type, torch.accelerator.current_device_index())
    return next((tensor.device for tensor in tensors if tensor.device.type == current.type), current)


def any_rank(flag: object, group: dist.ProcessGroup | None = None) -> bool:
    """Collective. True on every rank if `flag` is true on any: for stopping early together."""
    if not several_ranks(group):
        return bool(flag)
    vote = torch.tensor([int(bool(flag))], device=collective_device(group))
    dist.all_reduce(vote, dist.ReduceOp.MAX, group)
    return bool(vote.item())


def verify(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Collective. Raises `OutOfStepError` on every rank unless parameters and streams are the same, bit for bit.

    Parameters that DDP was told to ignore are not compared, nor are buffers: under stock DDP each rank has
    BatchNorm statistics of its own. Under FSDP, a shard is compared among the ranks that replicate it.
    """
    if isinstance(model, DistributedDataParallel):
        group = model.process_group if group is None else group
        model = model.module
    engines = engines_of(model)
    if group is None and engines:
        group = engines[0].group
    if not several_ranks(group):
        return
    parameters = _shared_parameters(model)
    layout = [line for engine in engines for line in engine.layout()] + shapes(model)
    sums = [_checksum(parameter) for parameter in parameters.values()]
    streams = [(engine.stream.position(), engine.mailbox.settled) for engine in engines]
    device = collective_device(group, parameters.values())
    layouts, all_sums, all_streams = zip(*gather((layout, sums, streams), group, device), strict=True)
    require_same(layouts, group, "the ranks built different models")
    ranks = ranks_of(group)
    for name, values in zip(parameters, zip(*all_sums, strict=True), strict=True):
        for shard in dict.fromkeys(shard for shard, _ in values):
            (first, value), *rest = [(rank, v) for rank, (s, v) in zip(ranks, values, strict=True) if s == shard]
            if others := [rank for rank, other in rest if other != value]:
                raise OutOfStepError(f"{name} on {name_ranks(others)} differs from rank {first}'s")
    for engine, states in zip(engines, zip(*all_streams, strict=True), strict=True):
        if any(settled for _, settled in states):
            # A rank that has yet to draw will take the first rank's stream.
            held = [stream if settled else states[0][0] for stream, settled in states]
            lines = [[f"seed {seed} at step {step}"] for seed, step, _ in held]
            require_same(lines, group, "the ranks' route streams (router.stream) differ")
        adopt([engine], [states[0][0]])


def _checksum(parameter: Any) -> tuple[tuple[int, ...], int]:
    """Which shard of the parameter this rank holds, and its digest."""
    if not is_distributed(parameter):
        return (), digest(raw_bytes(parameter))
    places = zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True)
    return tuple(at for at, placement in places if not placement.is_replicate()), digest(
        raw_bytes(parameter.to_local())
    )


@torch.no_grad()
def broadcast(tensor: torch.Tensor, groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
    """Collective. Gives `tensor` the first rank's values, in each group in turn. They travel on `device`."""
    values = tensor.to(device).contiguous()
    for group in groups:
        dist.broadcast(values, ranks_of(group)[0], group)
    tensor.copy_(values)


def _shared_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    ignored = internals.ignored_names(model)
    return {name: parameter for name, parameter in model.named_parameters() if name not in ignored}


def shapes(model: nn.Module) -> list[str]:
    return [f"{name} {tuple(p.shape)} {p.dtype}" for name, p in _shared_parameters(model).items()]


def agree(engines: list[Engine], group: dist.ProcessGroup, device: torch.device, by_store: bool = False) -> None:
    """Collective. Checks that the ranks built the same gates, and gives all the first rank's streams."""
    if by_store:  # Under `join`, a rank with no inputs is in another collective.
        for engine in engines:
            Mailbox(engine.layout(), group, "join").collect(engine.stream, must=True)
            engine.mailbox.settled = True
        return
    layout = [line for engine in engines for line in engine.layout()]
    first = ranks_of(group)[0]
    start_of(first)  # The first rank counts its start before the gather, and the others note it after.
    answers = gather((layout, [engine.stream.position() for engine in engines]), group, device)
    start_of(first)
    require_same([layout for layout, _ in answers], group, "the ranks built different gates")
    adopt(engines, answers[0][1])


def adopt(engines: list[Engine], streams: list[Position]) -> None:
    for engine, stream in zip(engines, streams, strict=True):
        if engine.stream.position() != stream or not engine.mailbox.settled:
            engine.stream.set(*stream)
        engine.mailbox.settled = True
        engine.logits.forget()


def share_after_join(ddp: DistributedDataParallel, source: int) -> None:
    """Gives all ranks the streams of the rank whose weights they took: those that joined made fewer forwards."""
    engines, group = engines_of(ddp.module), ddp.process_group
    # Through the store: under stock DDP, a rank that had no input at all never met the router, and is not here.
    key, writer = next_key(f"joined/{digest(ranks_of(group))}"), ranks_of(group)[source]
    if dist.get_rank() == writer:
        write(key, [engine.stream for engine in engines])
    if (streams := read(key, writer, PATIENCE)) is None:
        raise OutOfStepError(f"rank {writer}, the last to join, did not send its route streams")
    adopt(engines, streams)
