"""Finds where any classifier can be cut in two: the layers whose output is all that the rest of its forward needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from router.gate_base import named_gates
from router.tensors import tensors_in
from zoo.costs.tape import Tape
from zoo.models.macs import counting_macs

_BATCH = 2  # With one image, the batch's dimension could be any.
_BLOCK_SHARE = 1 / 8  # Of the MACs. A module with more is a stage, and may be cut inside.


class Cut(NamedTuple):
    """After the module of this `name`: one image's features have this `shape`, and have cost so many `macs`."""

    name: str
    shape: tuple[int, ...]
    macs: int


class Cuts(NamedTuple):
    """A model's cuts in the order of its forward, with its own `macs` for one image, and its `output` for two."""

    cuts: list[Cut]
    macs: int
    output: Any


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients. Each module gets its own mode back, since a frozen BatchNorm's may differ."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def blank_images(model: nn.Module, count: int, input_size: Sequence[int]) -> Tensor:
    """Zeros, on the model's device and of its weights' type."""
    return next(model.parameters(), torch.empty(0)).new_zeros(count, *input_size)


def _only_tensor_needed(tape: Tape, images: Tensor) -> dict[int, int]:
    """For each point between two calls that only one tensor crosses: that tensor's id, by the next call's index."""
    spans = {id(images): [0, 0]}
    for index, call in enumerate(tape.calls):
        for tensor in tensors_in((call.args, call.kwargs)):
            if id(tensor) in spans:
                spans[id(tensor)][1] = index + 1
        for tensor in tensors_in(call.result):
            spans.setdefault(id(tensor), [index + 1, index + 1])
    changes = [0] * (len(tape.calls) + 1)
    for made, done in spans.values():
        changes[made] += 1
        changes[done] -= 1
    crossing = list(accumulate(changes))
    return {made: key for key, (made, done) in spans.items() if made < done and crossing[made] == 1}


def _only_chains(module: nn.Module) -> bool:
    """Whether it is a plain list of layers. Checkpointing may call those without calling it."""
    return type(module).forward is nn.Sequential.forward


def find_cuts(model: nn.Module, input_size: Sequence[int]) -> Cuts:
    """Runs the model once in eval mode, on images of `input_size`, and follows their tensors.

    A cut is after a module that runs once on every route, and gives a feature map or tokens that no shortcut passes.
    Blocks stay whole. Of cuts with no weights between them, as before and after an activation, only the last is listed.
    """
    parts = [part for gate in named_gates(model).values() for branch in gate.branches() for part in branch]
    gated = {module for part in parts if isinstance(part, nn.Module) for module in part.modules()}
    watched = {name: module for name, module in model.named_modules() if name and not _only_chains(module)}
    calls, own_macs, ends = Counter[str](), Counter[str](), list[tuple[Cut, int, int]]()

    def spent() -> int:
        return counter.get_total_flops() // (2 * _BATCH)

    def before(name: str, *_: Any) -> None:
        calls[name] += 1
        own_macs[name] -= spent()

    def after(name: str, module: nn.Module, _: Any, output: Any) -> Any:
        own_macs[name] += spent()
        if module in gated or not isinstance(output, Tensor) or output.ndim not in (3, 4) or len(output) != _BATCH:
            return None
        output = output.view_as(output)  # Another tensor, in case the caller also holds the first as its shortcut.
        ends.append((Cut(name, tuple(output.shape[1:]), spent()), len(tape.calls), id(output)))
        return output

    images, weights = blank_images(model, _BATCH, input_size), {k: w.detach() for k, w in model.named_parameters()}
    with ExitStack() as hooks, evaluating(model), counting_macs(model) as counter, Tape(images) as tape:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        output = torch.func.functional_call(model, weights, images)
        total = spent()
    blocks = tuple(f"{name}." for name in calls if own_macs[name] <= _BLOCK_SHARE * total)
    alone = _only_tensor_needed(tape, images)
    found = [cut for cut, at, key in ends if alone.get(at) == key and calls[cut.name] == 1]
    return Cuts(list({cut.macs: cut for cut in found if not cut.name.startswith(blocks)}.values()), total, output)
