"""The registry of rules that say how to skip each type of residual block, and the search for such blocks."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeVar

import timm.models
from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from zoo.errors import InputError

T = TypeVar("T")
_DROP_PATH = re.compile(r"drop_path\d?|stochastic_depth")


@dataclass(frozen=True)
class Rule:
    """How to skip one block type. `register_block` describes the fields, but for the last two.

    With `per_sample`, a branch runs on a subset of the batch from the input of an attribute in `starts` to the output
    of the next one in `ends`. What follows an end must map zero to zero. With no `starts`, the whole block does.
    """

    drop_paths: tuple[str, ...]
    kept: Callable[..., Tensor] | None
    dropped: Callable[..., Tensor] | None
    shared: Callable[[Any], Sequence[str]]
    when: Callable[[Any], bool] | None
    batched: tuple[str, ...]
    starts: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()


_RULES: dict[type, Rule] = {}


def register_block(
    block_type: type[nn.Module],
    *,
    drop_paths: Sequence[str] = (),
    kept: Callable[..., Tensor] | None = None,
    dropped: Callable[..., Tensor] | None = None,
    shared: Sequence[str] | Callable[[Any], Sequence[str]] = (),
    when: Callable[[Any], bool] | None = None,
    batched: Sequence[str] = (),
) -> None:
    """Teaches `add_stochastic_depth` a residual block type.

    Args:
        drop_paths: the attributes through which the block's `forward` passes each branch; `*` is any child of a list.
        kept: for a block with no such attribute, `kept(block, x, scale)`: its forward with the branch times `scale`.
            The block's further arguments follow `scale`.
        dropped: `dropped(block, x)`, the output without the branch. By default `x`. It also gets those of the block's
            further arguments that it names.
        shared: the attributes that `dropped` runs, or a function of the block that lists them. The rest go idle.
        when: `when(block)` is false for an instance that has no shortcut, and so cannot be dropped.
        batched: the further arguments that have a row for each sample, such as a padding mask. `per_sample` takes
            their subset too.
    """
    if not (isinstance(block_type, type) and issubclass(block_type, nn.Module)):
        raise InputError(f"register_block takes a subclass of nn.Module, not {block_type!r}")
    if issubclass(block_type, nn.Sequential):
        raise InputError(f"{block_type.__name__} is an nn.Sequential, which would run its gate; use router.Skip")
    if not drop_paths and kept is None:
        raise InputError(f"register_block({block_type.__name__}) needs drop_paths or kept, to scale a kept branch")
    lister = shared if callable(shared) else lambda _: _names(shared)
    _RULES[block_type] = Rule(_names(drop_paths), kept, dropped, lister, when, _names(batched))


def library_types(names: str, package: Any) -> Iterator[type[nn.Module]]:
    """The classes with these space-separated dotted names. One that the installed release lacks is left out."""
    for name in names.split():
        try:
            yield attrgetter(name)(package)
        except AttributeError:
            continue


def add_rules(names: str, package: Any = timm.models, *, starts: str = "", ends: str = "", **rule: Any) -> None:
    """Registers one rule for several of a library's block types. The branches end at the drop paths by default."""
    for block_type in library_types(names, package):
        register_block(block_type, **rule)
        made = _RULES[block_type]
        _RULES[block_type] = replace(made, starts=tuple(starts.split()), ends=tuple(ends.split()) or made.drop_paths)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def entry_for(module: nn.Module, table: Mapping[type, T]) -> T | None:
    """The table's entry for the module's type. A subclass inherits an entry unless it overrides `forward`."""
    for cls in type(module).__mro__:
        if cls in table:
            return table[cls]
        if "forward" in vars(cls):
            break
    return None


def rule_for(module: nn.Module) -> Rule | None:
    return entry_for(module, _RULES)


def drop_path_slots(module: nn.Module, paths: Sequence[str]) -> Iterator[tuple[nn.Module, str]]:
    """Yields each drop path as its parent module and its attribute name."""
    for path in paths:
        first, _, rest = path.partition(".")
        if first != "*" and not hasattr(module, first):
            name = type_name(module)
            hint = f"; upgrade timm, which is at {timm.__version__}" if name.startswith("timm.") else ""
            raise InputError(f"{name} has no attribute {first}, which its rule names as a drop path{hint}")
        if not rest:
            yield module, first
            continue
        for child in module.children() if first == "*" else [getattr(module, first)]:
            yield from drop_path_slots(child, [rest])


def type_name(module: nn.Module | type) -> str:
    cls = module if isinstance(module, type) else type(module)
    return f"{cls.__module__}.{cls.__qualname__}"


def split_blocks(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the blocks that have a rule, and the other modules that hold a drop path."""
    known: dict[nn.Module, None] = {}
    unknown, waiting = [], [model]
    while waiting:
        if rule_for(module := waiting.pop()):
            known[module] = None
            continue
        children = dict(module.named_children())
        names = [*children, *(name for name, value in vars(module).items() if value is None)]
        if any(map(_DROP_PATH.fullmatch, names)) or any(
            isinstance(child, DropPath | StochasticDepth) for child in children.values()
        ):
            unknown.append(module)
        waiting += reversed(children.values())
    return list(known), unknown


def likely_blocks(model: nn.Module) -> list[nn.Module]:
    """Guesses the blocks of a model that has no rule: the commonest composite type in its module lists."""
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
