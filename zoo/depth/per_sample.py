"""Stochastic depth for each sample that saves compute: a branch runs on a random subset of the batch.

Subsets come from torch's global generator, as dropout's masks do. So each rank draws its own, a checkpoint's recompute
draws the same ones, and every parameter has a gradient on every step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo.depth.calls import Args, Kwargs, further_arguments, run_dropped, run_scaled
from zoo.depth.rules import Rule


@torch.compiler.disable
def draw_subset(batch: int, expected: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices of the kept samples, and of the others. Their number is `expected`, rounded up or down at random."""
    count = min(batch, int(expected + float(torch.rand((), device="cpu"))))
    order = torch.randperm(batch, device=device)
    return order[:count], order[count:]


def _by_sample(x: Tensor, samples: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change` to `x` as a matrix with one row for each sample, and keeps the memory format.

    A sample may span several entries of the first dimension, as its attention windows do.
    """
    order = [0, *sorted(range(1, x.ndim), key=x.stride().__getitem__, reverse=True)]
    x = x.permute(order)
    return change(x.reshape(samples, -1)).view(-1, *x.shape[1:]).permute([order.index(dim) for dim in range(x.ndim)])


def _gather(x: Tensor, batch: int, kept: Tensor) -> Tensor:
    return _by_sample(x, batch, lambda rows: rows.index_select(0, kept))


def _scatter(y: Tensor, batch: int, kept: Tensor, scale: float) -> Tensor:
    """A whole batch that holds `y * scale` for the kept samples, and zeros for the others."""
    return _by_sample(
        y, len(kept), lambda rows: rows.new_zeros(batch, rows.shape[1]).index_add_(0, kept, rows, alpha=scale)
    )


def _subset_of_further(block: nn.Module, rule: Rule, args: Args, kwargs: Kwargs, kept: Tensor) -> tuple[Args, Kwargs]:
    """Takes the subset of each further argument that has a row for each sample.

    Attention masks and rotary embeddings have one when they have four dimensions. With fewer, a first dimension of the
    batch's size may be chance, so only the rule can say.
    """
    if len(args) == 1 and not kwargs:
        return args, kwargs
    named = [value for name, value in further_arguments(block, args, kwargs).items() if name in rule.batched]

    def subset(value: Any) -> Any:
        batched = isinstance(value, Tensor) and (value.ndim >= 4 or any(value is other for other in named))
        return value[kept] if batched and value.shape[:1] == args[0].shape[:1] else value

    return (args[0], *map(subset, args[1:])), {name: subset(value) for name, value in kwargs.items()}


@contextmanager
def _changed_input(block: nn.Module, name: str, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Passes the first argument of a block's layer, or of its method, through `change`."""
    start = getattr(block, name)
    if isinstance(start, nn.Module):
        with start.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]), prepend=True):
            yield
        return
    vars(block)[name] = lambda x: start(change(x))
    try:
        yield
    finally:
        del vars(block)[name]


def _run_each_branch(block: nn.Module, rule: Rule, scale: float, expected: float, args: Args, kwargs: Kwargs) -> Any:
    """Runs the block's own forward, in which each branch draws its subset. Shortcuts see the whole batch."""
    batch, device = len(args[0]), args[0].device
    # Masks go to the attention, which is the first branch, so its subset is needed before the call.
    waiting, running = [draw_subset(batch, expected, device)[0]], []
    args, kwargs = _subset_of_further(block, rule, args, kwargs, waiting[0])

    def start(x: Tensor) -> Tensor:
        running.append(waiting.pop() if waiting else draw_subset(batch, expected, device)[0])
        return x if len(running[-1]) == batch else _gather(x, batch, running[-1])

    def end(_layer: nn.Module, _inputs: Any, y: Tensor) -> Tensor:
        kept = running.pop()
        return y * scale if len(kept) == batch else _scatter(y, batch, kept, scale)

    # The hooks last for one call, since SyncBatchNorm and adapters replace layers after the conversion.
    with ExitStack() as hooks:
        for name in rule.starts:
            if getattr(block, name, None) is not None:
                hooks.enter_context(_changed_input(block, name, start))
        for name in rule.ends:
            hooks.enter_context(getattr(block, name).register_forward_hook(end))
        return run_scaled(block, rule, 1.0, args, kwargs)


def _run_whole_block(block: nn.Module, rule: Rule, scale: float, expected: float, args: Args, kwargs: Kwargs) -> Any:
    """Runs the block on one subset, and drops it for the other samples."""
    x, batch = args[0], len(args[0])
    kept, others = draw_subset(batch, expected, x.device)
    if not len(others):
        return run_scaled(block, rule, scale, args, kwargs)

    def part(samples: Tensor) -> tuple[Args, Kwargs]:
        further, keywords = _subset_of_further(block, rule, args, kwargs, samples)
        return (_gather(x, batch, samples), *further[1:]), keywords

    y = run_scaled(block, rule, scale, *part(kept))
    if rule.dropped is None:
        return x.to(y.dtype).index_copy(0, kept, y)
    return _gather(torch.cat([y, run_dropped(block, rule, *part(others))]), batch, torch.cat([kept, others]).argsort())


def run_on_subsets(block: nn.Module, rule: Rule, scale: float, share: float, args: Args, kwargs: Kwargs) -> Any:
    """Runs the block so that each sample takes each branch with probability `share`, divided by that probability.

    A subset is never empty, and holds two samples where there is BatchNorm, which cannot normalise one.
    """
    batch = len(args[0])
    smallest = 2 if any(hasattr(layer, "running_mean") for layer in block.modules()) else 1
    if batch <= smallest:
        return run_scaled(block, rule, scale, args, kwargs)
    expected = max(batch * share, smallest)
    run = _run_each_branch if rule.starts else _run_whole_block
    return run(block, rule, scale * batch / expected, expected, args, kwargs)
