"""Saves a model with early exits again, with thresholds for other losses of accuracy or other mean latencies."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from zoo.errors import InputError, naming
from zoo.exits import EarlyExits
from zoo.exits.costs import count_exits, time_exits
from zoo.exits.thresholds import Answers, caution, tradeoff, within_latency, within_loss
from zoo.inference.evaluate import Selection, scored_on, select
from zoo.inference.export_files import ONNX, refresh_files, refuse_for_exits
from zoo.inference.saved import Saved, check_classifier, context_for, one_process, open_model
from zoo.runs import seen
from zoo.runs.folder import EXPORTS, locked
from zoo.save import save_model
from zoo.training.world import World
from zoo.util.console import say, warn
from zoo.util.files import check_writable


def _folders(saved: Saved, names: Sequence[str], output: str | None, force: bool) -> list[Path]:
    if output is None and saved.run is None:
        raise InputError(f"{saved.name} is in no run, so give the --output folder that its new forms go in")
    parent = saved.run / EXPORTS if saved.run and output is None else Path(os.path.expanduser(str(output)))
    for folder in (folders := [parent / name for name in names]):
        if os.path.lexists(folder) and not (force and folder.is_dir()):
            raise InputError(f"{folder} exists. Give --force to replace it, or another --output folder.")
    check_writable(parent / "exports")
    return folders


@torch.no_grad()
def _answers(saved: Saved, images: Selection, world: World) -> Answers:
    outputs, parts = images.outputs(saved, warn), []
    context = context_for(saved.model, images.settings, world, images.splits[0])
    for pixels, labels in map(context.tensors, context.scoring(images.splits[0])):
        if len(labels):
            own = labels.new_tensor([outputs[label] for label in labels.tolist()])
            parts.append(Answers.of(saved.model.forward_all(pixels), own))
    if context.corrupt:
        warn(f"skipped {len(context.corrupt):,} unreadable images, such as {min(context.corrupt)}")
    return Answers.joined(parts)


def export_exits(
    name: str,
    aims: Sequence[float],
    by_latency: bool,
    suffixes: Sequence[str],
    output: str | None,
    flags: dict[str, Any],
    force: bool,
) -> None:
    """`aims` are points of accuracy, or ms. `flags` are checked settings: data, device, runtime and skip_corrupt."""
    saved, aims = open_model(name, False), sorted(set(aims))
    if not isinstance(model := saved.model, EarlyExits):
        raise InputError(
            f"--exit-{'ms' if by_latency else 'loss'} needs a model with early exits, and {name} has none. "
            "Train one with: zoo train --model MODEL --early-exits 2"
        )
    refuse_for_exits(check_classifier(saved), suffixes)
    world, size = one_process(flags.get("device", "auto")), model.pretrained_cfg["input_size"]
    with locked(saved.run) if saved.run and output is None else nullcontext():
        folders = _folders(saved, [f"{aim:.12g}{'ms' if by_latency else 'pt'}" for aim in aims], output, force)
        images = select(saved.run, flags, "val", warn, hold_out=True).new_to(saved, warn)
        answers = _answers(saved, images, world)
        outcomes = tradeoff(answers, images.settings.balance_classes)
        macs, times = count_exits(model, size), time_exits(model, size, flags.get("runtime"))
        with naming("--exit-ms"):
            picks = [within_latency(outcomes, x, times) if by_latency else within_loss(outcomes, x, macs) for x in aims]
        scored = scored_on({"images": len(answers.labels), "split": "val", "data": images.source.name})
        say(
            f"With the exits off: {outcomes[-1].accuracy:.2%} on {scored}, {times.whole:.4g} ms ({times.measured_with})"
        )
        known = seen.of_weights(saved.place, flags.get("data"), warn) if saved.place else None
        for folder, aim, pick in zip(folders, aims, picks, strict=True):
            model.threshold = pick.threshold
            save_model(model, folder)
            if known is not None:
                seen.save(folder, [known])
            state = f"threshold {pick.threshold:g}" if pick.threshold <= 1 else "exits off"
            say(f"{folder}: {state}, {pick.accuracy:.2%}, a mean of {pick.cost(times):.4g} ms")
            if warning := caution(pick, len(answers.labels), None if by_latency else aim, times):
                warn(f"{folder}: {warning}")
            refresh_files(folder, [ONNX] * (ONNX in suffixes), flags, force, new_weights=True)
