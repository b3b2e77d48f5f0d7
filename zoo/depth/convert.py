"""`add_stochastic_depth`, which converts a model's residual blocks so that dropped ones are not computed."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from zoo.depth.forward import BranchScale, check_patchable, offer_checkpointing, patch
from zoo.depth.gating import attach_once, set_gate, unwrapped
from zoo.depth.rules import Rule, drop_path_slots, likely_blocks, rule_for, split_blocks, type_name
from zoo.errors import InputError
from zoo.util.checks import check_rate, short_repr, survivals

Model = TypeVar("Model", bound=nn.Module)


def skippable_blocks(model: nn.Module) -> list[tuple[Any, Rule]]:
    """The blocks that have a shortcut, in module order. Raises if the model is unsupported, and changes nothing."""
    known, unknown = split_blocks(model)
    if unknown or not known:
        names = " or ".join(dict.fromkeys(map(type_name, unknown or likely_blocks(model) or [model])))
        if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
            raise InputError(f"no rule says how to skip a {names}; for a transformers model, see zoo.add_layerdrop")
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


def drop_rates(field: str, value: Any) -> float | list[float]:
    """Checks a drop rate, or a sequence of them, which may be a tensor or an array."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [check_rate(f"{field}[{index}]", item) for index, item in enumerate(value)]
    return check_rate(field, value)


def add_stochastic_depth(
    model: Model, drop_rate: float | Sequence[float], per_sample: bool = False, *, seed: int | None = None
) -> Model:
    """Makes the model's residual blocks skip for real, in place, and attaches a router. Returns the model.

    The blocks' own drop paths are replaced, and eval outputs do not change. A second call, which may be given the
    wrapped model, sets new rates and keeps the stream of routes.

    Args:
        drop_rate: one rate for each of the L blocks that have a shortcut, in module order. Given one number, block l
            (from 1) is dropped with probability `drop_rate * l / L`.
        per_sample: drop each branch for a random part of the batch, as timm does, and run it on the rest. Otherwise a
            block is dropped for the whole batch, on every rank at once.
        seed: the router's. A second call restarts the stream only if it gives another seed.
    """
    inner = unwrapped(model, "add_stochastic_depth")
    rates = drop_rates("drop_rate", drop_rate)
    if not isinstance(per_sample, bool):
        raise InputError(f"per_sample must be True or False, not {short_repr(per_sample)}")
    blocks = skippable_blocks(inner)
    if isinstance(rates, list) and len(rates) != len(blocks):
        raise InputError(f"drop_rate has {len(rates)} rates, but this model has {len(blocks)} blocks with a shortcut")
    chances = [1 - each for each in rates] if isinstance(rates, list) else survivals(rates, len(blocks))
    for (block, rule), survival in zip(blocks, chances, strict=True):
        for holder, name in drop_path_slots(block, rule.drop_paths):
            if not isinstance(getattr(holder, name), BranchScale):
                setattr(holder, name, BranchScale().train(block.training))
        set_gate(block, 1.0 if per_sample else survival, rule.shared(block))
        block.sample_survival = survival if per_sample else 1.0
        patch(block)
    offer_checkpointing(inner)
    if recipe := getattr(inner, "zoo_recipe", None):  # So that the model is saved as it now is.
        recipe.options.pop("per_sample", None)
        recipe.options |= {"drop_rate": rates} | ({"per_sample": True} if per_sample else {})
    attach_once(inner, (block for block, _ in blocks), seed)
    return model
