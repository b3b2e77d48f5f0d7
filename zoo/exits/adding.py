"""`add_early_exits`, which finds where a classifier's exits go, and builds them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import router
from router.engine import engines_of
from router.gate_base import named_gates
from zoo.costs.cuts import Cut, Cuts, blank_images, evaluating, find_cuts
from zoo.depth.forward import offer_checkpointing
from zoo.errors import InputError
from zoo.exits.heads import design_for
from zoo.exits.model import MAX_EXITS, EarlyExits
from zoo.exits.taps import run_visiting
from zoo.extraction.copying import unwrapped
from zoo.extraction.fixing import has_subnets
from zoo.models.from_torchvision import add_timm_attributes
from zoo.models.input_size import input_size_of
from zoo.models.published import per_channel
from zoo.util.checks import check_int, one_line, short_repr, some

THRESHOLD = 0.9
_NECK_SHARE, _ALL_NECKS = 0.04, 0.12  # Of the model's MACs.
_LATEST = 0.95  # An exit after this share of the MACs could save nothing.


def _check_kind(model: nn.Module) -> None:
    name = type(model).__name__
    if unwrapped(model) is not model:
        raise InputError(f"add the exits to the model before it is wrapped, and not to a {name}")
    if any(isinstance(module, EarlyExits) for module in model.modules()):
        raise InputError("this model has early exits already; the model without them is its .model")
    if has_subnets(model) or any(isinstance(gate, router.Value) for gate in named_gates(model).values()):
        raise InputError(f"this {name} is many networks, of different sizes. Add exits to one, from zoo.extract")
    if getattr(model, "aux_logits", False):
        raise InputError(f"this {name} has side classifiers of its own; build it with aux_logits=False")
    if next(model.parameters(), None) is None:
        raise InputError(f"this {name} has no weights")


def _survey(model: nn.Module, input_size: tuple[int, int, int]) -> Cuts:
    try:
        found = find_cuts(model, input_size)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise InputError(
            f"the model does not run on images of shape {input_size} ({one_line(error)}); give its image_size"
        ) from error
    output = found.output
    if (
        not isinstance(output, Tensor)
        or output.ndim != 2
        or output.shape[1] < 2
        or not getattr(model, "num_classes", 1)
    ):
        given = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"early exits need a classifier of two or more classes; for 2 images, this model gives {given}"
        )
    return found


def _spread(found: Cuts, count: int) -> list[Cut]:
    """The cuts nearest to equal shares of the MACs."""
    free = [cut for cut in found.cuts if 0 < cut.macs <= _LATEST * found.macs]
    if len(free) < count:
        raise InputError(
            f"this model has room for {len(free)} early exits, not {count}. An exit goes after a module whose output "
            "is a feature map or tokens, and is all that the later layers need"
        )
    chosen = []
    for number in range(1, count + 1):
        nearest = min(free[: len(free) - count + number], key=lambda c: abs(c.macs - found.macs * number / (count + 1)))
        chosen.append(nearest)
        free = free[free.index(nearest) + 1 :]
    return chosen


def _named(found: Cuts, names: Sequence[Any]) -> list[Cut]:
    """A plain list of layers, such as `layer2`, stands for its last."""
    chosen = set()
    for name in names:
        if not (inside := [cut for cut in found.cuts if f"{cut.name}.".startswith(f"{name}.")]):
            places = some((cut.name for cut in found.cuts), 40)
            raise InputError(f"no exit can go after {short_repr(name)}. One can go after: {places or 'nothing'}")
        chosen.add(inside[-1])
    if len(chosen) != len(names) or not 0 < len(names) <= MAX_EXITS:
        raise InputError(f"exits must name 1 to {MAX_EXITS} different places, not {short_repr(names)}")
    return sorted(chosen, key=lambda cut: cut.macs)


def _can_shrink(model: nn.Module, cuts: Sequence[Cut], input_size: Sequence[int]) -> bool:
    """Whether the forward goes on when images leave. Some read the batch's size once, at their start."""
    images = blank_images(model, len(cuts) + 2, input_size)
    try:
        with evaluating(model):
            return len(run_visiting(model, images, {cut.name: lambda x: x[1:] for cut in cuts})) == 2
    except (RuntimeError, AssertionError, ValueError):
        return False


def _describe(model: Any, input_size: tuple[int, int, int], num_classes: int) -> None:
    """Records what the model takes and gives, so that it can be saved and exported."""
    if not hasattr(model, "pretrained_cfg"):
        add_timm_attributes(model)
    cfg = dict(model.pretrained_cfg)
    if tuple(cfg["input_size"]) != input_size:
        cfg = {key: value for key, value in cfg.items() if key not in ("test_input_size", "test_crop_pct", "pool_size")}
    cfg |= {"input_size": input_size} | {key: per_channel(cfg[key], input_size[0]) for key in ("mean", "std")}
    model.in_chans, model.num_classes, model.pretrained_cfg = input_size[0], num_classes, cfg


def routed(network: EarlyExits, seed: int | None) -> EarlyExits:
    """Attaches a router if the model has gates. It takes over the seed and the ranks of the one that the model had."""
    if not named_gates(network):
        return network
    engine = next(iter(engines_of(network)), None)
    seed = engine.stream.get()[0] if engine and seed is None else seed
    return router.attach(network, seed, engine.group if engine else None)


def add_early_exits(
    model: nn.Module,
    exits: int | Sequence[str] = 2,
    *,
    threshold: float | Sequence[float] = THRESHOLD,
    image_size: int | tuple[int, int] | None = None,
    seed: int | None = None,
) -> EarlyExits:
    """Gives an image classifier early exits: the zoo's, timm's, torchvision's or your own. Returns the new model.

    In training that returns a tuple of logits, the last being the original head's. In eval mode it returns one tensor:
    an image leaves at the first exit whose top probability reaches `threshold`, and later layers run only on the rest.
    `model` is not copied, and is the result's `.model`. If it has gates, the result has the `.router`.

    Args:
        exits: how many, from 1 to 8, spread evenly over the model's MACs. Or the names of the modules that they follow.
        threshold: one number, or one for each exit. Above 1, none leaves. `set_thresholds` finds it from data.
        image_size: the side, or (height, width), at which places and necks are chosen. By default the model's own.
        seed: the router's. By default the one that the model has.
    """
    _check_kind(model)
    count = None if isinstance(exits, list | tuple) else check_int("exits", exits, 1, MAX_EXITS)
    found = _survey(model, input_size := input_size_of(model, image_size))
    cuts = _spread(found, count) if count else _named(found, exits)  # type: ignore[arg-type]
    macs, last = found.macs * min(_NECK_SHARE, _ALL_NECKS / len(cuts)), getattr(model, "output_fmt", None) == "NHWC"
    designs = [design_for(cut, input_size, macs, last) for cut in cuts]
    _describe(model, input_size, found.output.shape[1])
    if not hasattr(model, "zoo_recipe") and type(model).__module__.startswith(("timm.", "torchvision.")):
        offer_checkpointing(model)  # timm's own may be reentrant.
    return routed(EarlyExits(model, designs, threshold, _can_shrink(model, cuts, input_size)), seed)
