"""Takes networks for any budgets out of a trained supernet, with no run and no training."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from zoo.costs import Route
from zoo.costs.budget import shown
from zoo.data.dataset import generator
from zoo.errors import InputError
from zoo.factory import create_model, is_supernet
from zoo.inference.evaluate import Selection, select
from zoo.inference.export_files import INT8, ONNX, refresh_files
from zoo.inference.saved import context_for, local_path, one_process
from zoo.models.own_names import SLIMMABLE
from zoo.pretrained.catalog import imagenet_labels
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import resolve
from zoo.runs import seen
from zoo.save import save_model
from zoo.supernets import Supernet
from zoo.supernets.pricing import Timing, overrun, price_search, timed, trimmed
from zoo.training.scoring import RECALIBRATION_IMAGES, recalibrate
from zoo.training.world import World
from zoo.util.console import say, warn
from zoo.util.files import remove


def _folders(name: str, targets: Sequence[float], unit: str, output: str | None, force: bool) -> list[Path]:
    """`output` is one budget's own folder, and holds those of several."""
    place, stem = Path(os.path.expanduser(output or "")), Path(name.rpartition(":")[2]).name or "supernet"
    folders = [place / f"{stem}-{repr(target).removesuffix('.0')}{unit.lower()}" for target in targets]
    for folder in (folders := [place] if output and len(targets) == 1 else folders):
        if not force and any(folder.glob("*")):
            raise InputError(f"{folder} exists. Give --force to replace its model, or another --output folder.")
    return folders


def _fitting(supernet: Supernet, target: float, device: str) -> tuple[Route, Timing]:
    """The best route that is measured to be within the budget, if this machine can check that."""
    timings: dict[str, Timing] = {}

    def timing(route: Route) -> Timing:
        if (key := str(route)) not in timings:
            timings[key] = timed(supernet, supernet.subnet(route), device)
        return timings[key]

    route: Route = supernet.best_route(target)
    if timing(route).checks_budget:
        route = trimmed(supernet, route, target, lambda each: timing(each).ms, say)
    return route, timing(route)


def _recalibrate(network: nn.Module, images: Selection, world: World) -> None:
    split = images.train or images.splits[0]
    split = replace(split, indices=generator(0, "calibrate").permutation(split.indices)[:RECALIBRATION_IMAGES])
    context = context_for(network, images.settings, world, split)
    recalibrate(context, network, context.scoring(split))


def export_supernet(
    name: str,
    pretrained: bool,
    targets: Sequence[float],
    unit: str,
    suffixes: Sequence[str],
    output: str | None,
    flags: dict[str, Any],
    force: bool,
) -> None:
    """Saves the best network for each budget in `unit`, with its ONNX file. `flags` are checked settings."""
    place = local_path(name, pretrained)
    if name.lower().endswith(ONNX) or not is_supernet(source := resolve(place or name, Cache(None), pretrained)):
        hint = "; choose its size with --width" * (name in SLIMMABLE)
        raise InputError(f"budgets need the folder of a finished search, or a supernet, and {name} is none{hint}")
    targets, world = sorted(set(map(float, targets))), one_process(flags.get("device", "cpu"))  # As its ONNX file.
    folders, supernet = _folders(name, targets, unit, output, force), create_model(place or name, pretrained).eval()
    if not pretrained and source.weights is None:
        raise InputError(f"{name} has random weights. A name's published ones come with --pretrained.")
    calibrated = hasattr(supernet, "calibrate")  # It holds the statistics of all its networks.
    if "data" not in flags and (INT8 in suffixes or not calibrated):
        needs = "--int8 calibrates" if INT8 in suffixes else f"a network of {name} gets its BatchNorm statistics"
        raise InputError(f"{needs} on images like those that it will see: give them with --data")
    if labels := pretrained and imagenet_labels(name, supernet.num_classes):
        supernet.pretrained_cfg.setdefault("label_names", labels)
    images = select(None, flags, None, warn) if not calibrated else None
    if calibrated and "data" in flags and INT8 not in suffixes:
        warn(f"--data has no effect: {name} holds the BatchNorm statistics of all its networks")
    record = seen.recorded(source.weights) if isinstance(source.weights, Path) else None

    price_search(supernet, macs=unit != "ms", runtime=flags.get("runtime"), device=world.device.type, say=say)
    supernet.best_route(targets[0])  # Raises if nothing fits, before anything is written.
    for target, folder in zip(targets, folders, strict=True):
        route, timing = _fitting(supernet, target, world.device.type)
        network = supernet.subnet(route)
        if images:
            _recalibrate(network, images, world)
        if "data" not in flags and remove(stale := folder / f"model{INT8}"):
            warn(f"removed {stale}, which held the earlier network. --int8 and --data write a new one.")
        save_model(network, folder)
        if record is not None:
            seen.save(folder, [record])
        predicted = shown(supernet.cost_table(route), supernet.cost_table.unit)
        say(f"{folder}: {getattr(network, 'architecture', None) or 'the network'}")
        say(f"  {predicted:.3g} {unit} for a budget of {target:g}; {timing.ms:.3g} ms measured ({timing.setup})")
        if timing.checks_budget and (text := overrun(timing.ms, predicted, target)):
            warn(text)
        refresh_files(folder, [ONNX, *suffixes], flags, force, new_weights=True)
    if targets[-1] > (costliest := supernet.cost_range()[1]):
        say(f"Its largest network costs {costliest:.3g} {unit}, so a budget above that buys nothing more.")
