"""The forward that we put on another library's block: skip it, or run it scaled, or run it checkpointed.

It goes on the instance, so the block keeps its class, its place in the model and its state-dict keys.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

import router
from zoo.depth.rules import drop_path_slots, likely_blocks, rule_for, split_blocks, type_name
from zoo.errors import InputError


class BranchScale(nn.Module):
    """Stands where a drop path stood. It draws nothing: the block's gate has decided, and sets `scale`."""

    scale = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x if self.scale == 1 else x * self.scale


def _run_kept(block: Any, scale: float | None, *args: Any, **kwargs: Any) -> Any:
    if scale is not None and (rule := rule_for(block)):
        for holder, name in drop_path_slots(block, rule.drop_paths):
            getattr(holder, name).scale = 1.0 if rule.kept else scale
        if rule.kept and scale != 1:
            return rule.kept(block, args[0], scale, *args[1:], **kwargs)
    return type(block).forward(block, *args, **kwargs)


class _Kept(nn.Module):
    """One run of a kept block, as the module that `router.checkpoint` needs. It remembers that run's scale."""

    def __init__(self, block: nn.Module, scale: float | None, keywords: list[str]) -> None:
        super().__init__()
        self.block, self.scale, self.keywords = block, scale, keywords

    def forward(self, *values: Any) -> Any:
        # Keyword arguments come by position, because reentrant checkpointing differentiates no others.
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        return _run_kept(self.block, self.scale, *values[:count], **keywords)


def _forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    scale = None
    if hasattr(block, "skip_gate"):
        if (rule := rule_for(block)) is None:
            raise InputError(f"{type_name(block)} has a gate but no rule here; call zoo.register_block in this process")
        if not args:
            raise TypeError(f"a skipping {type(block).__name__} takes its input by position, not by keyword")
        if not (scale := block.skip_gate()):
            return rule.dropped(block, args[0]) if rule.dropped else args[0]
    if block.checkpointing and block.training:
        kept = _Kept(block, scale, list(kwargs))
        return router.checkpoint(kept, *args, *kwargs.values(), reentrant=block.checkpointing == "reentrant")
    return _run_kept(block, scale, *args, **kwargs)


def check_patchable(block: nn.Module) -> None:
    if "forward" in vars(block) and not hasattr(block, "checkpointing"):
        raise InputError(f"something else has replaced the forward of a {type_name(block)}; convert the model first")


def patch(block: Any) -> None:
    check_patchable(block)
    if "forward" not in vars(block):
        block.checkpointing = None
        block.forward = partial(_forward, block)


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
    """Gives the model our `set_grad_checkpointing`. timm's own moves BatchNorm statistics twice a step."""
    model.set_grad_checkpointing = partial(_set_grad_checkpointing, model)
