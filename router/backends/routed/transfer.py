"""What carries gradients: an all-reduce, a broadcast, a communication hook, or a gather of sparse rows."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..channel import Channel
from .buckets import Bucket, fence


@dataclass
class CommHook:
    """A communication hook. It may keep state for each bucket, so it gets the same buckets in every step."""

    function: Callable[[Any, Any], torch.futures.Future[Any]]
    state: object
    buckets: list[list[int]] = field(default_factory=list)


class GradBucket:
    """What a communication hook is given: the methods of `dist.GradBucket`, which Python cannot construct."""

    def __init__(self, bucket: Bucket, number: int, is_last: bool) -> None:
        self._bucket, self._buffer, self._number, self._is_last = bucket, bucket.flat, number, is_last

    def index(self) -> int:
        return self._number

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return list(self._bucket.parameters)

    def gradients(self) -> list[Tensor]:
        parts = self._buffer.split([parameter.numel() for parameter in self.parameters()])
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters(), strict=True)]


@dataclass
class Sender:
    """Starts the collectives of one reduction, and ends them. Its methods run under `no_grad`."""

    group: dist.ProcessGroup
    reduce_dtype: torch.dtype | None
    divisor: int
    kept: Container[int]  # Gradients that the user may hold by their memory, as a flat optimizer does.
    streams: Iterable[torch.Stream]  # Those on which gradients were made.
    flying: dict[Bucket, tuple[Any, Tensor | None]] = field(default_factory=dict)  # What to wait for, and its tensor.

    def _pack(self, bucket: Bucket, grads: list[Tensor | None], blank: bool = False) -> Tensor:
        with fence(self.streams, bucket.device):
            flat = bucket.pack(grads, self.kept, blank)
        bucket.move_in()
        return flat

    def average(self, bucket: Bucket, grads: list[Tensor | None], holder: int | None = None) -> None:
        """If the rank `holder` alone has these gradients it broadcasts them, which is half an all-reduce's traffic."""
        blank = holder is not None and holder != dist.get_rank()
        flat = self._pack(bucket, grads, blank)
        if self.divisor > 1 and not blank:
            flat.div_(self.divisor)
        if self.reduce_dtype is not None and not flat.is_complex():
            flat = flat.to(self.reduce_dtype)
        if holder is None:
            self.flying[bucket] = dist.all_reduce(flat, group=self.group, async_op=True), flat
        else:
            self.flying[bucket] = dist.broadcast(flat, holder, self.group, async_op=True), flat

    def call_hook(self, bucket: Bucket, grads: list[Tensor | None], hook: CommHook, number: int) -> None:
        self._pack(bucket, grads)
        given = GradBucket(bucket, number, is_last=number == len(hook.buckets) - 1)
        self.flying[bucket] = hook.function(hook.state, given), None

    def receive(self, bucket: Bucket) -> None:
        """Writes the averages, unless that has been done. On CUDA the stream waits for them, not the host."""
        with fence(self.streams, bucket.device):
            if bucket in self.flying:
                work, result = self.flying.pop(bucket)
                answer = work.wait()
                if result is None:
                    result = answer if isinstance(answer, Tensor) else answer[0]
                if result is not bucket.flat:
                    bucket.flat.copy_(result)
                bucket.unpack()


def average_sparse(parameter: Tensor, channel: Channel, group: dist.ProcessGroup, divisor: int) -> None:
    """Collective. Averages a sparse gradient by gathering each rank's rows, since NCCL has no sparse all-reduce."""
    grad = None if parameter.grad is None else parameter.grad.coalesce()
    sizes = channel.gather([0, 0] if grad is None else [len(grad.values()), grad.sparse_dim()]).values()
    most, axes = map(max, zip(*sizes, strict=True))
    places = torch.zeros(most, axes, dtype=torch.int64, device=parameter.device)
    values = parameter.new_zeros(most, *parameter.shape[axes:])
    if grad is not None:
        places[: len(grad.values())], values[: len(grad.values())] = grad.indices().T, grad.values() / divisor

    def gathered(own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in sizes]
        dist.all_gather(parts, own, group)
        return torch.cat([part[:count] for part, (count, _) in zip(parts, sizes, strict=True)])

    total = torch.sparse_coo_tensor(gathered(places).T, gathered(values), parameter.shape, check_invariants=False)
    parameter.grad = total.coalesce()
