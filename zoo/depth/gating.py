"""Gives blocks their gates and a model its router, so that a second conversion only changes the rates."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

import router
from zoo.errors import InputError


def unwrapped(model: nn.Module, caller: str) -> nn.Module:
    """The model to convert. One inside DDP must have been converted before, since DDP has to know its gates."""
    if not isinstance(model, nn.Module):
        raise InputError(f"{caller} takes an nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        return model
    if not any(hasattr(module, "skip_gate") for module in model.modules()):
        raise InputError(f"call {caller} on the model before wrapping it in DistributedDataParallel")
    return unwrapped(model.module, caller)


def set_gate(block: Any, survival: float, shared: Sequence[str] = ()) -> None:
    """Sets the survival of the block's gate. A new gate owns all of the block's members but the `shared` ones."""
    if hasattr(block, "skip_gate"):
        block.skip_gate.survival = survival
        return
    members = [*block.named_children(), *block.named_parameters(recurse=False)]
    owned = [member for name, member in members if name not in shared]
    block.skip_gate = router.Gate(survival, owned).train(block.training)


def attach_once(model: Any, blocks: Iterable[Any], seed: int | None) -> None:
    """Attaches a router. One that the model has goes on with its stream, unless `seed` is another than last time."""
    gates = [block.skip_gate for block in blocks]
    attached = isinstance(vars(model).get("router"), router.Router)
    if not attached or seed not in (None, vars(model).get("zoo_seed")):
        router.attach(model, seed=seed)
        model.zoo_seed = seed
    elif not all(gate.path for gate in gates):
        router.attach(model)
