"""`add_stochastic_depth`."""

from typing import Any, TypeVar

from torch import nn

import router
from zoo.depth.forward import BranchScale, check_patchable, offer_checkpointing, patch
from zoo.depth.rules import Rule, drop_path_slots, likely_blocks, rule_for, split_blocks, type_name
from zoo.errors import InputError
from zoo.util.checks import check_rate, survivals

Model = TypeVar("Model", bound=nn.Module)


def skippable_blocks(model: nn.Module) -> list[tuple[nn.Module, Rule]]:
    """The blocks that have a shortcut, in module order. Raises if the model is unsupported, and changes nothing."""
    known, unknown = split_blocks(model)
    if unknown or not known:
        names = " or ".join(dict.fromkeys(map(type_name, unknown or likely_blocks(model) or [model])))
        raise InputError(f"no rule says how to skip a {names}; if it is a residual block, see zoo.register_block")
    blocks = [(b, rule) for b in known if (rule := rule_for(b)) and (rule.when is None or rule.when(b))]
    if not blocks:
        raise InputError(f"no {type_name(known[0])} of this model has a shortcut, so none can be skipped")
    for block, rule in blocks:
        check_patchable(block)
        list(drop_path_slots(block, rule.drop_paths))
        if missing := [name for name in rule.shared(block) if not hasattr(block, name)]:
            raise InputError(f"{type_name(block)} has no attribute {missing[0]}, which its rule names as shared")
    return blocks


def _owned(block: nn.Module, rule: Rule) -> list[Any]:
    shared = {"skip_gate", *rule.shared(block)}
    members = [*block.named_children(), *block.named_parameters(recurse=False)]
    return [member for name, member in members if name not in shared]


def add_stochastic_depth(model: Model, drop_rate: float, *, seed: int | None = None) -> Model:
    """Makes the model's residual blocks skip for real, in place, and attaches a router. Returns the model.

    Of the L blocks with a shortcut, block l (from 1) is dropped with probability `drop_rate * l / L`, for the whole
    batch and on every rank at once. The blocks' own drop paths are replaced. Eval outputs do not change.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"add_stochastic_depth takes an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise InputError("call add_stochastic_depth on the model before wrapping it in DistributedDataParallel")
    drop_rate = check_rate("drop_rate", drop_rate)
    blocks = skippable_blocks(model)
    for (block, rule), survival in zip(blocks, survivals(drop_rate, len(blocks)), strict=True):
        for holder, name in drop_path_slots(block, rule.drop_paths):
            setattr(holder, name, BranchScale().train(block.training))
        block.skip_gate = router.Gate(survival, _owned(block, rule)).train(block.training)
        patch(block)
    offer_checkpointing(model)
    if recipe := getattr(model, "zoo_recipe", None):
        recipe.options["drop_rate"] = drop_rate  # So that the model is saved as it now is.
    router.attach(model, seed=seed)
    return model
