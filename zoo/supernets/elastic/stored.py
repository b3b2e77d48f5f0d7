"""The `elastic` entry of a saved model's config.json: how to truncate and prune the architecture that it names."""

from typing import Annotated, Any

from torch import nn

from zoo.errors import InputError
from zoo.models.truncated import Kind, Truncation, truncate, truncation_of
from zoo.supernets.elastic.axes import axes_of
from zoo.supernets.elastic.blocks import ElasticBlock, Widths, pruned
from zoo.supernets.elastic.rules import elastic_rule, shortcut_of
from zoo.supernets.elastic.supernet import MAX_CANDIDATES, Elastic
from zoo.util.checks import short_repr
from zoo.util.schema import Amount, Count, Float, Schema, check_version, entries, validate

VERSION = 3  # 2 added `search.merit_offsets`, and 3 `truncation`. A model is written as the oldest that holds it.
_Widths = Annotated[tuple[Count, ...], entries(0, 8)] | None


class _Search(Schema):
    candidates: dict[str, Annotated[list[_Widths], entries(2, MAX_CANDIDATES)]]
    costs: dict[str, Any] | None = None
    target: Float | None = None
    latency_loss: str = "budget"
    latency_weight: Float | None = None
    merit_offsets: Any = None
    cost_price: Amount = 0.0


_RENAMED = {"latency_table": "costs", "target_ms": "target"}  # The keys of `search` that are not the options' names.


class _Truncation(Schema):
    last: Count
    pooling: Kind


class Layout(Schema):
    """`widths` has the channels that each pruned block keeps, or null for a dropped one. A supernet adds `search`."""

    widths: dict[str, _Widths]
    truncation: _Truncation | None = None
    search: _Search | None = None


def parse_layout(values: dict[str, Any]) -> Layout:
    try:
        check_version(values.get("version"), VERSION)
    except InputError as error:
        raise InputError(f"elastic.{error}") from None
    return validate(Layout, values, "elastic")


def layout_of(model: Any) -> dict[str, Any] | None:
    """The entry for a supernet, an export or a truncated model. None for any other."""
    inner = model.model if isinstance(model, Elastic) else model
    entry = {"version": 1, "widths": vars(inner).get("zoo_widths", {})}
    if isinstance(model, Elastic):
        search: dict[str, Any] = {"candidates": {name: block.widths for name, block in model.blocks().items()}}
        search |= {_RENAMED.get(key, key): value for key, value in model.search_options().items()}
        entry |= {"version": 2, "search": search}
    if truncation := truncation_of(inner):
        entry |= {"version": VERSION, "truncation": truncation._asdict()}
    return entry if entry["version"] > 1 or "zoo_widths" in vars(inner) else None


def _checked_block(model: nn.Module, name: str, candidates: list[Widths]) -> nn.Module:
    block = dict(model.named_modules()).get(name)
    if not name or block is None or not elastic_rule(block):
        raise InputError(f"elastic names {short_repr(name)}, which is no block of this architecture that can be pruned")
    axes = axes_of(block)
    for widths in candidates:
        if widths is None and shortcut_of(block) is None:
            raise InputError(f"elastic drops {name}, which has no shortcut")
        if widths is not None and (
            len(widths) != len(axes)
            or any(not 0 < width <= axis.size or width % axis.unit for axis, width in zip(axes, widths, strict=False))
        ):
            raise InputError(
                f"elastic gives {name} the widths {list(widths)}, but it has {[axis.size for axis in axes]} channels, "
                f"in groups of {[axis.unit for axis in axes]}"
            )
    if len(set(candidates)) < len(candidates):
        raise InputError(f"elastic gives {name} the same candidate twice")
    return block


def reshape(model: Any, layout: Layout) -> None:
    """Truncates a freshly built model, and prunes its blocks or makes them choices, so that the saved weights fit."""
    if layout.truncation:
        truncate(model, Truncation(layout.truncation.last, layout.truncation.pooling))
    for name, widths in layout.widths.items():
        model.set_submodule(name, pruned(_checked_block(model, name, [widths]), widths))
    model.zoo_widths = dict(layout.widths)
    for name, candidates in layout.search.candidates.items() if layout.search else ():
        model.set_submodule(name, ElasticBlock(_checked_block(model, name, candidates), candidates))


def as_supernet(model: Any, layout: Layout, seed: int | None) -> Elastic:
    """The saved supernet, from a model that `reshape` has prepared."""
    assert layout.search
    supernet, search = Elastic(model, model.pretrained_cfg["input_size"], seed), layout.search
    supernet.configure(
        search.costs, search.target, search.latency_loss, search.latency_weight, search.merit_offsets, search.cost_price
    )
    return supernet
