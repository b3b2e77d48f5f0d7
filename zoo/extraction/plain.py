"""The plain modules that stand where gates did. TorchScript refuses `*args`, so they are there only if needed."""

import copy
import functools
import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from zoo.depth.calls import run_dropped
from zoo.depth.forward import BranchScale
from zoo.depth.rules import rule_for


class Constant(nn.Module):
    """Stands for a `Value` or a `Gate`: calling it gives `value`."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value

    def forward(self):  # type: ignore[no-untyped-def]  # TorchScript infers the value's type.
        return self.value

    def extra_repr(self) -> str:
        return repr(self.value)


class Residual(nn.Module):
    """Stands for a kept `Skip`."""

    def __init__(self, branch: nn.Module, shortcut: Any, scale: float) -> None:
        super().__init__()
        self.branch, self.shortcut, self.scale = branch, nn.Identity() if shortcut is None else shortcut, scale

    def _add(self, y: Tensor, branch: Tensor) -> Tensor:
        return y + branch if self.scale == 1 else torch.add(y, branch, alpha=self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self._add(self.shortcut(x), self.branch(x))


class ResidualWithArguments(Residual):
    """Stands for a kept `Skip` whose branch takes further arguments."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._add(self.shortcut(x), self.branch(x, *args, **kwargs))


class Shortcut(nn.Module):
    """Stands for a dropped `Skip`."""

    def __init__(self, shortcut: Any) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x)


class ShortcutWithArguments(Shortcut):
    """Stands for a dropped `Skip` whose branch took further arguments."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.shortcut(x)


def plain_skip(branch: nn.Module, shortcut: Any, scale: float) -> nn.Module:
    """A `scale` of 0 drops the branch."""
    parameters = inspect.signature(type(branch).forward).parameters.values()
    simple = len(parameters) == 2 and all(each.kind is not each.VAR_POSITIONAL for each in parameters)
    if scale:
        return (Residual if simple else ResidualWithArguments)(branch, shortcut, scale)
    return (Shortcut if simple else ShortcutWithArguments)(shortcut)


class _WholeLayers(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def plain_block(block: Any) -> nn.Module:
    """A copied block of `add_stochastic_depth` or `add_layerdrop`, whose gate is a constant, without our forward."""
    if block.skip_gate.value:
        del block.forward, block.skip_gate
        vars(block).pop("checkpointing", None)
        for name in [name for name, module in block.named_modules() if isinstance(module, BranchScale)]:
            block.set_submodule(name, nn.Identity())
    elif rule := rule_for(block):

        @functools.wraps(type(block).forward)  # The parent goes on calling it as it called the block.
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return run_dropped(self, rule, args, kwargs)

        shell = copy.copy(block)
        shell.__class__ = type(type(block).__name__, (type(block),), {"forward": forward})
        with suppress(fx.proxy.TraceError):  # The block then keeps our forward, which gives the same.
            return fx.GraphModule(shell, _WholeLayers().trace(shell), "Dropped").train(block.training)
    return block
