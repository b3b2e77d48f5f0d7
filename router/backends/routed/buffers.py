"""Keeps the ranks' buffers equal, such as BatchNorm statistics. A layer's come from the lowest rank that ran it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import torch_internals as internals
from ..channel import Channel

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_COUNTER = "num_batches_tracked"
_SAMPLE = 2**16  # The most elements of a buffer that go into its checksum.
# A rank's claim to a layer, from the weakest. The group's first rank adds 1. With no claim, nothing is sent.
_FIRST_RANKS, _GOT_GRADIENT, _CHANGED_EARLIER, _RAN = 1, 2, 4, 6
Stamp = tuple[tuple[int, int], ...]


@dataclass
class _Layer:
    """A module that has buffers. They are looked up by name, since it may assign new tensors to them."""

    module: nn.Module
    names: list[str]
    weights: set[int]
    counts: bool  # Whether it is a BatchNorm, whose counter shows each batch.

    def buffers(self) -> list[Tensor]:
        own = internals.own_buffers(self.module)
        return [buffer for name in self.names if (buffer := own.get(name)) is not None]

    def stamp(self) -> Stamp:
        """It changes when a buffer is replaced or changed in place, except through `.data`."""
        return tuple([(id(t), 0 if t.is_inference() else internals.version(t)) for t in self.buffers()])


class Buffers:
    """Finds out which layers this rank ran in a step, and sends their buffers after the backward pass."""

    def __init__(self, model: nn.Module, ignored: set[str], numbers: Mapping[int, int]) -> None:
        self.layers: list[_Layer] = []
        for path, module in model.named_modules():
            names = [name for name in internals.own_buffers(module) if f"{path}.{name}".lstrip(".") not in ignored]
            if names:
                weights = {numbers[id(p)] for p in module.parameters(recurse=False) if id(p) in numbers}
                self.layers.append(_Layer(module, names, weights, isinstance(module, _NORMS) and _COUNTER in names))
        self._others = [layer for layer in self.layers if not layer.counts]
        self._synced = [layer.stamp() for layer in self.layers]
        self._before: list[Stamp] | None = None
        self._sums_before: Tensor | None = None
        self._differ: tuple[Tensor, Any] | None = None  # On the host, and the event after which it is there.

    def before_forward(self) -> None:
        """Notes the buffers as they are before a step's first forward."""
        if self._before is None:
            self._before, self._sums_before = [layer.stamp() for layer in self.layers], self._checksums()

    def before_backward(self) -> None:
        """Starts comparing the checksums, so that reading them will wait for the forward pass alone."""
        before, self._differ = self._sums_before, None
        if before is not None and (now := self._checksums()) is not None and now.device == before.device:
            differ, event = (now != before).to("cpu", non_blocking=True), None
            if not now.is_cpu:
                (event := torch.Event(now.device)).record()
            self._differ = differ, event

    @torch.no_grad()
    def _checksums(self) -> Tensor | None:
        """One for each layer that is no BatchNorm. They show updates through `.data`, as a codebook makes."""
        sums = [[_checksum(buffer) for buffer in layer.buffers()] for layer in self._others]
        if (device := next((own[0].device for own in sums if own), None)) is None:
            return None
        zero = torch.zeros((), dtype=torch.float64, device=device)
        totals = [sum(islice(own, 1, None), own[0]).to(device) if own else zero for own in sums]
        return torch.stack(totals).view(torch.int64)  # As bits, so that NaN equals itself.

    def claims(self, used: set[int], is_first: bool) -> bytes:
        """Ends the step, in which the parameters `used` got a gradient. Returns this rank's claim to each layer."""
        stamps, moved = [layer.stamp() for layer in self.layers], set()
        if self._differ is not None:
            differ, event = self._differ
            if event is not None:
                event.synchronize()
            moved = {id(layer) for layer, flag in zip(self._others, differ.tolist(), strict=True) if flag}
        claims = bytearray()
        for layer, now, before, synced in zip(self.layers, stamps, self._before or stamps, self._synced, strict=True):
            if now != before or id(layer) in moved:
                claims.append(_RAN + is_first)
            elif now != synced:
                claims.append(_CHANGED_EARLIER + is_first)
            elif not (layer.counts and layer.module.training):
                claims.append(_FIRST_RANKS)
            else:  # A CUDA graph moves no counter that the host can see.
                claims.append(0 if used.isdisjoint(layer.weights) else _GOT_GRADIENT + is_first)
        self._synced, self._before, self._sums_before, self._differ = stamps, None, None, None
        return bytes(claims)

    def broadcast(self, own: bytes, best: bytes, channel: Channel, group: dist.ProcessGroup) -> Callable[[], None]:
        """Collective. Starts sending each layer's buffers from the rank with the `best` claim. Returns what ends it."""
        sources = {number: channel.ranks[0] for number, claim in enumerate(best) if claim}
        if others := [number for number in sources if best[number] % 2 == 0]:
            claimants = channel.first_and_last([own[number] == best[number] for number in others])
            sources |= {number: first for number, (first, _) in zip(others, claimants, strict=True)}
        kinds: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = {}
        for number, source in sources.items():
            for buffer in self.layers[number].buffers():
                kinds.setdefault((source, buffer.dtype, buffer.device), []).append(buffer)
        works, copies = [], []
        for (source, dtype, device), buffers in kinds.items():
            if source == dist.get_rank():
                flat = torch.cat([buffer.flatten() for buffer in buffers])
            else:
                sizes = [buffer.numel() for buffer in buffers]
                flat = torch.empty(sum(sizes), dtype=dtype, device=device)
                # Through `.data`, since a backward still to come may have saved the buffer.
                pairs = zip(buffers, flat.split(sizes), strict=True)
                copies.append([(b.data, part if b.ndim == 1 else part.view(b.shape)) for b, part in pairs])
            works.append(dist.broadcast(flat, source, group, async_op=True))

        def end() -> None:
            for work in filter(None, works):
                work.wait()
            for pairs in copies:
                internals.copy_each(pairs)

        return end


def _checksum(buffer: Tensor) -> Tensor:
    if (count := buffer.numel()) > _SAMPLE:
        buffer = buffer.flatten()[:: count // _SAMPLE | 1]
    return (torch.view_as_real(buffer) if buffer.is_complex() else buffer).sum(dtype=torch.float64)
