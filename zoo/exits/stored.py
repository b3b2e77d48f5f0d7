"""The `exits` entry of a saved model's config.json: where its exits are, their necks, and their thresholds."""

from functools import partial
from typing import Annotated, Any

from pydantic import StrictBool

from zoo.costs.cuts import blank_images, evaluating
from zoo.errors import InputError
from zoo.exits.heads import Design
from zoo.exits.model import MAX_EXITS, NEVER, EarlyExits
from zoo.exits.taps import run_visiting
from zoo.util.checks import parameter_count, short_repr
from zoo.util.schema import Amount, Schema, entries, validate

_CHECKED_SIDE = 384  # A config may name any size, and opening it must not take the memory of such an image.


class _Entry(Schema, extra="forbid"):
    heads: Annotated[list[Design], entries(1, MAX_EXITS)]
    threshold: Amount | Annotated[list[Amount], entries(1, MAX_EXITS)]
    shrinks: StrictBool = True


def stored_threshold(model: EarlyExits) -> float | list[float]:
    """JSON has no infinity."""
    value = model.threshold
    return [min(each, NEVER) for each in value] if isinstance(value, list | tuple) else min(value, NEVER)


def entry_of(model: EarlyExits) -> dict[str, Any]:
    heads = [head.design.model_dump(mode="json") for head in model.exits]
    return {"heads": heads, "threshold": stored_threshold(model), "shrinks": model.shrinks}


def _check(design: Design, output: Any) -> None:
    shape = tuple(getattr(output, "shape", ()))
    if len(shape) != len(design.layout) or shape[design.layout.index("C")] != design.channels:
        raise InputError(
            f"exits do not fit: {design.after} gives shape {shape}, not {design.layout} with {design.channels} channels"
        )


def from_entry(model: Any, values: dict[str, Any]) -> EarlyExits:
    """The model with those exits, which have fresh weights and no router yet."""
    entry, modules = validate(_Entry, values, "exits"), dict(model.named_modules())
    places = [design.after for design in entry.heads]
    for name in places:
        if not name or name not in modules or places.count(name) > 1:
            problem = "has another" if name and name in modules else "is no module of this architecture"
            raise InputError(f"exits has one after {short_repr(name)}, which {problem}")
    parameter_count("exits", sum(d.width * (9 * d.channels + 2 * model.num_classes) for d in entry.heads))
    if max(size := model.pretrained_cfg["input_size"]) <= _CHECKED_SIDE:
        with evaluating(model):
            run_visiting(
                model, blank_images(model, 1, size), {each.after: partial(_check, each) for each in entry.heads}
            )
    return EarlyExits(model, entry.heads, entry.threshold, entry.shrinks)
