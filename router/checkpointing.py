"""Activation checkpointing that updates BatchNorm once."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from . import torch_internals as internals
from .compiling import call_module, own_copy
from .tensors import replace, scratch_buffers, tensors_in
from .tie import anchor


@internals.eager_frame
def checkpoint(module: nn.Module, *args: Any, reentrant: bool = False, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)`, recomputed in backward instead of stored.

    Unlike PyTorch's, the recompute leaves running statistics alone; and the reentrant kind takes and returns
    tensors in lists, dicts and dataclasses, and trains the module even if no input has a gradient.
    """
    if not torch.is_grad_enabled():
        return module(*args, **kwargs)
    run = _Run(module, (args, kwargs), internals.compiler())
    results = torch.utils.checkpoint.checkpoint(run, *run.inputs(reentrant), use_reentrant=reentrant)
    return run.output(results)


class _Run:
    """The call as a function from tensors to tensors. It keeps their places, and none of them."""

    @internals.eager
    def __init__(self, module: nn.Module, arguments: Any, compiler: object) -> None:
        self._module, self._compiler, self._threads = module, compiler, torch.get_num_threads()
        self._tensors = tensors_in(arguments)
        self._arguments = _Template(arguments, self._tensors)
        self._output: _Template | None = None

    @internals.eager
    def inputs(self, reentrant: bool) -> list[Tensor]:
        tensors, self._tensors = self._tensors, []
        if reentrant and not any(t.requires_grad for t in tensors):
            tensors.append(torch.empty(0, requires_grad=True))
        return tensors

    @internals.eager
    def output(self, tensors: tuple[Tensor, ...]) -> Any:
        assert self._output is not None
        return self._output.fill(tensors)

    @internals.eager
    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._arguments.fill(tensors)
        with nullcontext() if self._output is None else scratch_buffers(self._module):
            if not self._compiler:
                return self._flatten(self._module(*args, **kwargs))
            # A GPU's backward has a thread of its own, which takes its count from whichever thread last set one.
            # With another count the compiler would build other graphs, which save other tensors.
            if torch.get_num_threads() != self._threads:
                torch.set_num_threads(self._threads)
            call = own_copy(self._module, "checkpointed", call_module, "")
            return self._flatten(internals.call_under(self._compiler, call, self._module, args, kwargs))

    def _flatten(self, output: Any) -> tuple[Tensor, ...]:
        tensors = tensors_in(output)
        if self._output is None:
            self._output = _Template(output, tensors)
        elif not any(t.requires_grad for t in tensors):  # The reentrant kind raises if nothing here trains.
            tensors = [anchor(t) if t.is_floating_point() else t for t in tensors]
        return tuple(tensors)


class _Template:
    """A container with marks where its tensors were."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        self._marks = [torch.empty(0) for _ in tensors]
        self._value = replace(value, tensors, self._marks)

    def fill(self, tensors: tuple[Tensor, ...]) -> Any:
        return replace(self._value, self._marks, tensors[: len(self._marks)])
