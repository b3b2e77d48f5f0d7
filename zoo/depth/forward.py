"""The forward that replaces a converted block's own: it skips the block, or runs it scaled or checkpointed.

It is set on the instance, so the block keeps its class, its place in the model and its state-dict keys.
Released pickles name `BranchScale`, `_forward` and `_set_grad_checkpointing` in this module.
"""

from typing import Any

from torch import Tensor, nn

import router
from router.references import BoundMethod
from zoo.depth.calls import input_first, run_dropped, run_scaled
from zoo.depth.per_sample import run_on_subsets
from zoo.depth.rules import likely_blocks, rule_for, split_blocks, type_name
from zoo.errors import InputError


class BranchScale(nn.Module):
    """Replaces a drop path. It multiplies the branch by `scale`, which the block's forward sets before each run."""

    scale = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x if self.scale == 1 else x * self.scale


def _run_kept(block: Any, scale: float | None, share: float, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the branches on `share` of the batch. `scale` is None for a block that is only checkpointed."""
    if scale is None or (rule := rule_for(block)) is None:
        return type(block).forward(block, *args, **kwargs)
    if share < 1:
        return run_on_subsets(block, rule, scale, share, args, kwargs)
    return run_scaled(block, rule, scale, args, kwargs)


class _Kept(nn.Module):
    """One run of a kept block, as the module that `router.checkpoint` needs. The recompute uses the same rates."""

    def __init__(self, block: nn.Module, scale: float | None, share: float, keywords: list[str]) -> None:
        super().__init__()
        self.block, self.scale, self.share, self.keywords = block, scale, share, keywords

    def forward(self, *values: Any) -> Any:
        # Keyword arguments come by position, because reentrant checkpointing differentiates no others.
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        return _run_kept(self.block, self.scale, self.share, values[:count], keywords)


def _forward(block: Any, /, *args: Any, **kwargs: Any) -> Any:
    scale, share = None, 1.0
    if hasattr(block, "skip_gate"):
        if (rule := rule_for(block)) is None:
            raise InputError(f"{type_name(block)} has a gate but no rule here; call zoo.register_block in this process")
        args, kwargs = input_first(block, args, kwargs)
        if not (scale := block.skip_gate()):
            return run_dropped(block, rule, args, kwargs)
        if block.skip_gate.training:
            share = getattr(block, "sample_survival", 1.0)
    if block.checkpointing and block.training:
        kept = _Kept(block, scale, share, list(kwargs))
        return router.checkpoint(kept, *args, *kwargs.values(), reentrant=block.checkpointing == "reentrant")
    return _run_kept(block, scale, share, args, kwargs)


def check_patchable(block: nn.Module) -> None:
    if "forward" in vars(block) and not hasattr(block, "checkpointing"):
        raise InputError(f"something else has replaced the forward of a {type_name(block)}; convert the model first")


def patch(block: Any) -> None:
    """Replaces the block's forward with ours, once."""
    check_patchable(block)
    if "forward" not in vars(block):
        block.checkpointing = None
        block.forward = BoundMethod(_forward, block)


def _set_grad_checkpointing(model: nn.Module, enable: bool = True, reentrant: bool = False) -> None:
    blocks: list[Any] = split_blocks(model)[0] or likely_blocks(model)
    if enable and not blocks:
        raise InputError(f"{type_name(model)} has no blocks to checkpoint")
    for block in blocks:
        if enable:
            patch(block)
        if hasattr(block, "checkpointing"):
            block.checkpointing = ("reentrant" if reentrant else "default") if enable else None


def offer_checkpointing(model: Any) -> None:
    """Replaces the model's `set_grad_checkpointing`, because timm's updates BatchNorm statistics twice a step."""
    model.set_grad_checkpointing = BoundMethod(_set_grad_checkpointing, model)
