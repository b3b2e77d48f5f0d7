"""The flat buffers in which gradients travel. They last, and each gradient's place is laid out like its parameter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensors import digest

Kind = tuple[torch.dtype, torch.device]
Bucket = tuple[Tensor, list[Tensor]]  # A flat tensor, and a view of it for each parameter.
_ALIGNMENT = 64  # Elements, for the collectives' vector kernels.


class _Layout(NamedTuple):
    kind: Kind  # Of the buffer that carries its gradient.
    nbytes: int
    numel: int
    shape: torch.Size
    strides: tuple[int, ...]
    plain: tuple[int, ...]  # Those of a contiguous tensor.


class Buckets:
    """Cuts buckets from one buffer for each type and device, which grows to hold the largest step's gradients.

    A view with its gradient's strides keeps `_foreach_copy_` on its fast path, also for channels-last weights.
    """

    def __init__(self, chunk_bytes: int, reduce_dtype: torch.dtype | None) -> None:
        self._chunk_bytes, self._reduce_dtype = chunk_bytes, reduce_dtype
        self._addresses: list[int] = []
        self._layouts: list[_Layout] = []
        self.digest = 0  # Of the layouts. Ranks whose digests differ must not send by their own strides.
        self._buffers: dict[Kind, Tensor] = {}
        self._filled: dict[Kind, int] = {}
        self._splits: dict[frozenset[int], list[list[int]]] = {}
        self._cut: dict[object, Bucket] = {}
        self._earlier: dict[object, Bucket] = {}  # The last reduction's: a fixed model makes its views once.

    def open(self, parameters: Sequence[Tensor]) -> None:
        """Begins a reduction."""
        addresses = list(map(Tensor.data_ptr, parameters))  # They change with the type, device or memory format.
        if addresses != self._addresses:
            self._addresses, layouts = addresses, list(map(self._layout, parameters))
            if layouts != self._layouts:
                self._layouts, self._splits = layouts, {}
                self.digest = digest([layout.strides for layout in layouts])
                self._buffers, self._cut = {}, {}
        if self._filled:  # The last reduction raised, and its all-reduces may still be writing.
            self._buffers, self._cut = {}, {}
        self._filled, self._earlier, self._cut = {}, self._cut, {}

    def close(self) -> None:
        """Ends a reduction, all of whose all-reduces have been waited for."""
        for kind, size in self._filled.items():
            if kind not in self._buffers or len(self._buffers[kind]) < size:
                self._buffers.pop(kind, None)
                self._earlier, self._cut = {}, {}
                self._buffers[kind] = torch.empty(size, dtype=kind[0], device=kind[1])
        self._filled = {}

    def _layout(self, parameter: Tensor) -> _Layout:
        dtype = parameter.dtype if parameter.is_complex() else self._reduce_dtype or parameter.dtype
        formats = torch.channels_last, torch.channels_last_3d
        plain = tuple(math.prod(parameter.shape[axis + 1 :]) for axis in range(parameter.ndim))
        strides = parameter.stride() if any(parameter.is_contiguous(memory_format=f) for f in formats) else plain
        return _Layout((dtype, parameter.device), parameter.nbytes, parameter.numel(), parameter.shape, strides, plain)

    def split(self, indices: set[int]) -> list[list[int]]:
        """Chunks in reverse order of definition, which is about the order in which gradients arrive."""
        if (key := frozenset(indices)) not in self._splits:
            if len(self._splits) > 8:  # Routes seldom repeat.
                self._splits.clear()
            chunks: list[list[int]] = []
            filling: dict[Kind, tuple[list[int], int]] = {}
            for index in sorted(indices, reverse=True):
                kind, nbytes = self._layouts[index][:2]
                chunk, size = filling.pop(kind, ([], 0))
                chunk.append(index)
                if (size := size + nbytes) >= self._chunk_bytes:
                    chunks.append(chunk)
                else:
                    filling[kind] = chunk, size
            self._splits[key] = chunks + [rest for rest, _ in filling.values()]
        return self._splits[key]

    def take(self, indices: list[int], own_strides: bool) -> Bucket:
        """The next free stretch of the buffer, for one chunk."""
        layouts = [self._layouts[index] for index in indices]
        kind = layouts[0].kind
        start = self._filled.get(kind, 0)
        end = start + sum(layout.numel for layout in layouts)
        self._filled[kind] = end + -end % _ALIGNMENT
        key = start, own_strides, *indices
        if (bucket := self._earlier.get(key)) is None:
            if kind in self._buffers and end <= len(self._buffers[kind]):
                flat = self._buffers[kind][start:end]
            else:  # The buffer grows once this reduction has shown how much it needs.
                flat, start = torch.empty(end - start, dtype=kind[0], device=kind[1]), 0
            bucket = flat, []
            for layout in layouts:
                bucket[1].append(flat.as_strided(layout.shape, layout.strides if own_strides else layout.plain, start))
                start += layout.numel
        self._cut[key] = bucket
        return bucket
