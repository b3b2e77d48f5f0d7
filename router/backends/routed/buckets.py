"""Buckets: the flat tensors in which gradients travel, and in which they then live.

Each step makes its own, so a gradient that the user keeps is never overwritten, and a bucket is freed with its
gradients. No memory is held while the forward pass runs.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...tensors import digest


class Layout(NamedTuple):
    """How a parameter's gradient lies in a bucket."""

    kind: tuple[torch.dtype, torch.device]
    nbytes: int
    numel: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axes: tuple[int, ...] | None  # From the slowest in memory to the fastest, unless that is their own order.
    fits: bool  # Whether the strides are the parameter's, which fused optimizers ask of a gradient.


def _layout(parameter: Tensor, plain: bool) -> Layout:
    kind = getattr(parameter, "grad_dtype", None) or parameter.dtype, parameter.device
    sizes = parameter.nbytes, parameter.numel(), tuple(parameter.shape)
    if parameter.is_contiguous():
        return Layout(kind, *sizes, parameter.stride(), None, True)
    axes = tuple(sorted(range(parameter.ndim), key=parameter.stride, reverse=True))
    if not plain and parameter.permute(axes).is_contiguous():  # Channels-last, say.
        return Layout(kind, *sizes, parameter.stride(), axes, True)
    return Layout(kind, *sizes, torch.empty(parameter.shape, device="meta").stride(), None, False)


class Layouts:
    """Each parameter's layout: its `own`, and a `plain` one for ranks whose memory formats differ."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._addresses = parameters, [-1]
        self.follow()

    def follow(self) -> bool:
        """Takes on a change of type, device or memory format, which moves a parameter. True if any has moved."""
        addresses = list(map(Tensor.data_ptr, self._parameters))
        if addresses == self._addresses:
            return False
        self._addresses = addresses
        self.own = [_layout(parameter, plain=False) for parameter in self._parameters]
        pairs = zip(self._parameters, self.own, strict=True)
        self.plain = [_layout(parameter, plain=True) if own.axes else own for parameter, own in pairs]
        self.digest = digest([layout.axes for layout in self.own])
        self.nbytes = sum(layout.nbytes for layout in self.own)
        return True

    def split(self, indices: Sequence[int], caps: Sequence[int], singly: bool = True) -> list[list[int]]:
        """Cuts gradients, in the order of their arrival, into buckets of one kind each.

        `caps` gives their sizes in bytes from the last bucket back, and its last entry serves for all the rest.
        With `singly`, a large gradient has a bucket to itself, and so can be sent from where it lies.
        """
        buckets: list[list[int]] = []
        filling: dict[object, tuple[list[int], int]] = {}
        kind, room, large = None, 0, caps[-1] / 2 if singly else math.inf
        bucket: list[int] = []
        for index in reversed(indices):
            layout = self.own[index]
            if layout.nbytes >= large:
                buckets.append([index])
                continue
            if layout.kind != kind:
                filling[kind], kind = (bucket, room), layout.kind
                bucket, room = filling.get(kind, ([], 0))
            if room <= 0:
                bucket, room = [], caps[min(len(buckets), len(caps) - 1)]
                buckets.append(bucket)
            bucket.append(index)
            room -= layout.nbytes
        return buckets[::-1]


@contextmanager
def fence(streams: Iterable[torch.Stream], device: torch.device) -> Iterator[None]:
    """Puts the block's kernels behind those of the streams that made gradients, and their next ones behind it.

    The second half keeps the allocator from reusing a gradient's memory on its own stream while it is being copied.
    """
    others = [stream for stream in streams if stream.device == device]
    current: Any = torch.accelerator.current_stream(device) if others else None
    others = [stream for stream in others if stream != current]
    for stream in others:
        current.wait_stream(stream)
    yield
    for stream in others:
        stream.wait_stream(current)


class Bucket:
    """Some parameters' gradients in one flat tensor. Its methods run under `no_grad`."""

    def __init__(self, indices: list[int], parameters: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
        self.indices, self.parameters = indices, [parameters[index] for index in indices]
        self._layouts = [layouts[index] for index in indices]
        *self._offsets, self._size = accumulate((layout.numel for layout in self._layouts), initial=0)
        self.dtype, self.device = self._layouts[0].kind
        self._grads: list[Tensor | None] = []
        self._houses = False  # Whether the gradients live in `flat`.

    def pack(self, grads: list[Tensor | None], kept: Container[int], blank: bool = False) -> Tensor:
        """Makes the flat tensor, with zeros for None; or if `blank`, with anything. The `kept` gradients stay put."""
        self._grads = grads
        self._may_move = all(layout.fits for layout in self._layouts) and not any(map(kept.__contains__, self.indices))
        if blank:
            self.flat = torch.empty(self._size, dtype=self.dtype, device=self.device)
        elif (flat := self._shared_memory()) is not None:
            self.flat, self._houses = flat, True
        else:
            self.flat = torch.cat(
                [
                    torch.zeros(layout.numel, dtype=self.dtype, device=self.device)
                    if grad is None
                    else (grad.permute(layout.axes) if layout.axes else grad).flatten()
                    for grad, layout in zip(grads, self._layouts, strict=True)
                ]
            )
        return self.flat

    def _shared_memory(self) -> Tensor | None:
        """The gradients' memory, if they fill it as a bucket: one does, or all after `zero_grad(set_to_none=False)`."""
        first = self._grads[0]
        if first is None or first.untyped_storage().nbytes() != self._size * first.itemsize:
            return None
        if self._may_move and not internals.owns_memory(first):  # It may be a view of an activation's gradient.
            return None
        start = first.untyped_storage().data_ptr()
        for grad, layout, offset in zip(self._grads, self._layouts, self._offsets, strict=True):
            if grad is None or grad.data_ptr() != start + offset * grad.itemsize or grad.stride() != layout.strides:
                return None
        return first.detach().as_strided((self._size,), (1,), 0)

    def move_in(self) -> None:
        """Points the packed gradients at their places in the flat tensor, which frees their own memory."""
        if self._may_move and not self._houses:
            storage: Any = self.flat.untyped_storage()
            for grad, layout, offset in zip(self._grads, self._layouts, self._offsets, strict=True):
                if grad is not None:
                    grad.set_(storage, offset, layout.shape, layout.strides)
            self._houses = True

    def view(self, place: int) -> Tensor:
        layout = self._layouts[place]
        return self.flat.as_strided(layout.shape, layout.strides, self._offsets[place])

    def unpack(self) -> None:
        """Gives the packed gradients the flat tensor's values."""
        if not self._houses:
            internals.copy_each([(grad, self.view(at)) for at, grad in enumerate(self._grads) if grad is not None])

    def fill_absent(self, used: Container[int]) -> list[Tensor]:
        """Gives a gradient to the parameters that had none to pack here, if another rank `used` them. Returns them."""
        places = [place for place, grad in enumerate(self._grads) if grad is None and self.indices[place] in used]
        for place in places:
            parameter, average = self.parameters[place], self.view(place).detach()
            if not self._may_move:
                average = torch.empty_like(parameter, dtype=self.dtype).copy_(average)
            # One that it has by now came after the bucket left, or is sparse. A later message averages it.
            parameter.grad = average if parameter.grad is None else average.add_(parameter.grad)
        return [self.parameters[place] for place in places]
