"""What we need to know of a block type to skip it, and the search for such blocks in a model."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from zoo.errors import InputError

_DROP_PATH = re.compile(r"drop_path\d?|stochastic_depth")


@dataclass(frozen=True)
class Rule:
    drop_paths: tuple[str, ...]
    kept: Callable[..., Tensor] | None
    dropped: Callable[[Any, Tensor], Tensor] | None
    shared: Callable[[Any], Sequence[str]]
    when: Callable[[Any], bool] | None


_RULES: dict[type, Rule] = {}


def register_block(
    block_type: type[nn.Module],
    *,
    drop_paths: Sequence[str] = (),
    kept: Callable[..., Tensor] | None = None,
    dropped: Callable[[Any, Tensor], Tensor] | None = None,
    shared: Sequence[str] | Callable[[Any], Sequence[str]] = (),
    when: Callable[[Any], bool] | None = None,
) -> None:
    """Teaches `add_stochastic_depth` a residual block type.

    Args:
        drop_paths: the attributes through which the block's `forward` passes each branch; `*` is any child of a list.
        kept: for a block with no such attribute, `kept(block, x, scale)`: its forward with the branch times `scale`.
        dropped: `dropped(block, x)`, the output without the branch. By default `x`.
        shared: the attributes that `dropped` runs, or a function of the block that lists them. The rest go idle.
        when: `when(block)` is false for an instance that has no shortcut, and so cannot be dropped.
    """
    if not (isinstance(block_type, type) and issubclass(block_type, nn.Module)):
        raise InputError(f"register_block takes a subclass of nn.Module, not {block_type!r}")
    if issubclass(block_type, nn.Sequential):
        raise InputError(f"{block_type.__name__} is an nn.Sequential, which would run its gate; use router.Skip")
    if not drop_paths and kept is None:
        raise InputError(f"register_block({block_type.__name__}) needs drop_paths or kept, to scale a kept branch")
    lister = shared if callable(shared) else lambda _: _names(shared)
    _RULES[block_type] = Rule(_names(drop_paths), kept, dropped, lister, when)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def rule_for(module: nn.Module) -> Rule | None:
    """A subclass shares its parent's rule only while it shares its `forward`."""
    for cls in type(module).__mro__:
        if cls in _RULES:
            return _RULES[cls]
        if "forward" in vars(cls):
            break
    return None


def drop_path_slots(module: nn.Module, paths: Sequence[str]) -> Iterator[tuple[nn.Module, str]]:
    """The (holder, attribute) of each drop path."""
    for path in paths:
        first, _, rest = path.partition(".")
        if first != "*" and not hasattr(module, first):
            raise InputError(f"{type_name(module)} has no attribute {first}, which its rule names as a drop path")
        if not rest:
            yield module, first
            continue
        for child in module.children() if first == "*" else [getattr(module, first)]:
            yield from drop_path_slots(child, [rest])


def type_name(module: nn.Module | type) -> str:
    cls = module if isinstance(module, type) else type(module)
    return f"{cls.__module__}.{cls.__qualname__}"


def split_blocks(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The blocks that have a rule, and the modules outside them that drop a branch in a way we do not know."""
    known: dict[nn.Module, None] = {}
    unknown = []

    def visit(module: nn.Module) -> None:
        if rule_for(module):
            known[module] = None
            return
        children = dict(module.named_children())
        names = [*children, *(name for name, value in vars(module).items() if value is None)]
        if any(map(_DROP_PATH.fullmatch, names)) or any(
            isinstance(child, DropPath | StochasticDepth) for child in children.values()
        ):
            unknown.append(module)
        for child in children.values():
            visit(child)

    visit(model)
    return list(known), unknown


def likely_blocks(model: nn.Module) -> list[nn.Module]:
    """For a model with no rule: the modules of the commonest composite type that it keeps in a sequence."""
    members = [
        child
        for parent in model.modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        for child in parent.children()
        if not type(child).__module__.startswith(("torch.nn", "timm.layers", "torchvision.ops"))
        and next(child.children(), None) is not None
    ]
    commonest = Counter(map(type, members)).most_common(1)
    return [member for member in members if type(member) is commonest[0][0]]
