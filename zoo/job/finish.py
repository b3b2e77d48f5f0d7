"""What a run says at its start, and scores, stores and says at its end."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

import router
from zoo.data.augment import centre_share
from zoo.errors import InputError
from zoo.latency import Setup, measure
from zoo.models.searchable import Searchable
from zoo.pretrained.save import save_model
from zoo.report import write_report
from zoo.runs.finished import VERSION
from zoo.training.console import Console
from zoo.training.context import Context
from zoo.training.loop import Loop
from zoo.training.plan import Phase
from zoo.training.scoring import Score, score
from zoo.util.fields import read_json
from zoo.util.files import write_whole, writing

_FEW_UPDATES = 40  # With fewer, noise decides most choices.
_COLLAPSED = 0.85  # The share of the blocks that could be left out, and were.


@dataclass(frozen=True)
class Result:
    """`model` is the trained network, in eval mode. `summary` is the folder's summary.json."""

    model: nn.Module
    summary: dict[str, Any]
    folder: Path


def announce(console: Console, context: Context, model: Any, phases: list[Phase], folder: Path, saved: Any) -> None:
    data, world = context.data, context.world
    sizes = ", ".join(f"{len(split):,} {split.name}" for split in (data.train, data.arch, data.val, data.test) if split)
    console.say(f"Data: {data.name}, {len(data.classes)} classes, {data.image_size} px; {sizes} images.")
    ranks = f"{world.size} ranks over {'NCCL' if world.device.type == 'cuda' else 'gloo'}"
    console.say(f"Run: {folder}, {ranks if world.size > 1 else 'one process'} on {world.device.type}.")
    if isinstance(model, Searchable):
        cheapest, dearest = model.cost_range()
        span = f"{len(model.choices())} choices, {cheapest:.4g} to {dearest:.4g} {model.cost_unit}"
        console.say(f"Space: {span}. Budget: {model.target_ms:.6g} {model.cost_unit}.")
        if model.target_ms and model.target_ms > dearest:
            console.warn("the budget is above the dearest network, so the search is pulled towards that one")
    for phase in phases:
        if phase.name == "search" and (updates := phase.steps // context.settings.arch_every) < _FEW_UPDATES:
            console.warn(
                f"the architecture gets {updates} updates, too few to tell its candidates apart. "
                f"For {_FEW_UPDATES} or more, raise --epochs, or lower --batch-size or --arch-every."
            )
    if saved:
        console.say(f"Resuming from step {saved['progress']['step']}.")


def warn_of_collapse(console: Console, supernet: Searchable, path: list[int]) -> None:
    zeros = [
        isinstance(choice.candidates[way], nn.Identity)
        for choice, way in zip(supernet.choices().values(), path, strict=True)
        if any(isinstance(candidate, nn.Identity) for candidate in choice.candidates)
    ]
    if len(zeros) > 1 and sum(zeros) >= _COLLAPSED * len(zeros):
        console.warn(
            f"the search has collapsed: it leaves out {sum(zeros)} of the {len(zeros)} blocks that it may. "
            "Raise the budget, lower --latency-weight, or search for longer."
        )


def save(context: Context, model: Any, folder: Path) -> None:
    """A model of the user's own classes has no config that could build it: only its weights are stored."""
    data = context.data
    if not context.own_model:
        # Scoring must see images as training did.
        model.pretrained_cfg = model.pretrained_cfg | {"interpolation": "bilinear", "crop_mode": "center"}
        model.pretrained_cfg["crop_pct"] = centre_share(data.image_size)
        save_model(model, folder, classes=data.classes, input_size=data.image_size, mean=data.mean, std=data.std)
        return
    state = {key: value.cpu().contiguous().clone() for key, value in router.strip(model.state_dict()).items()}
    write_whole(folder / "model.safetensors", safetensors.torch.save(state))


def timed(context: Context, supernet: Any, network: nn.Module) -> tuple[float, str]:
    """Its ms, and how they were measured: as the supernet's table was, if this machine can do the same."""
    data, device = context.data, context.world.device.type
    shape = data.channels, data.image_size, data.image_size
    setup = getattr(getattr(supernet, "latency_table", None), "setup", None)
    if setup is not None and (kind := setup.device.partition(":")[0]) in ("cpu", device):
        with suppress(InputError):  # The table's runtime is not installed here.
            setup = Setup(kind, setup.runtime, setup.batch_size, setup.threads)
            return measure(network, shape, setup), str(setup)
    return measure(network, shape, Setup(device)), str(Setup(device))


def _search_summary(
    context: Context, supernet: Searchable, network: nn.Module, found: dict[str, Any]
) -> dict[str, Any]:
    path, (measured, setup) = found["path"], timed(context, supernet, network)
    costs = {"target": supernet.target_ms, "predicted": supernet.cost_of(path), "expected": found["expected_cost"]}
    unit = "ms" if supernet.cost_unit == "ms" else "macs"
    labels = supernet.labels()
    return {
        **dict.fromkeys(("target_ms", "predicted_ms")),
        **{f"{name}_{unit}": value for name, value in costs.items()},
        "measured_ms": measured,
        "measured_with": setup,
        "cost_unit": supernet.cost_unit,
        "inherited_val_accuracy": found["inherited_accuracy"],
        "path": path,
        "candidates": labels,
    }


def _earlier(folder: Path, step: int) -> dict[str, Any] | None:
    """The summary of this very run, if it had already finished: its test split is not scored again."""
    try:
        summary = read_json(folder / "summary.json")
    except InputError:
        return None
    return summary if summary.get("steps") == step and (folder / "model").is_dir() else None


def finish(
    context: Context, console: Console, folder: Path, network: nn.Module, model: Any, loop: Loop, first_step: int
) -> Result:
    """Collective. `model` is what the run began with, and `network` what it ended with."""
    world, data, progress = context.world, context.data, loop.progress
    assert progress.best is not None
    summary = world.from_first(lambda: _earlier(folder, progress.step) if first_step == progress.step else None)
    if summary is None:
        validation = Score(*progress.best["score"])
        final = validation if data.test is None else score(context, network, data.test)
        corrupt = sorted(set().union(*world.gather(context.corrupt)))
        figures = {
            "version": VERSION,
            "model": type(network).__name__ if context.own_model else context.settings.model,
            "architecture": str(getattr(network, "architecture", "")) or None,
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "data": data.name,
            "classes": list(data.classes),
            "accuracy": final.accuracy,
            "eval_split": "val" if data.test is None else "test",
            "eval_images": final.images,
            "val_accuracy": validation.accuracy,
            "best_step": progress.best["step"],
            "best_is_ema": progress.best["ema"],
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "skipped_files": len(corrupt),
            "skipped_file_names": corrupt[:1000],
            "world_size": world.size,
            "resumed_from_step": first_step,
            "seconds": round(loop.seconds(), 1),
        }

        def store() -> dict[str, Any]:
            for path in (folder / "model" / name for name in ("model.onnx", "model.pt2")):
                if path.exists():
                    with writing(path):
                        path.unlink()
                    console.warn(f"removed {path}, which held the earlier weights. zoo export writes it again.")
            save(context, network, folder / "model")
            whole = figures | (_search_summary(context, model, network, progress.found) if progress.found else {})
            write_report(folder, whole)
            write_whole(folder / "summary.json", json.dumps(whole, indent=2) + "\n")  # Last: it marks the run finished.
            return whole

        summary = world.from_first(store)
    _tell(console, summary, folder)
    return Result(network.eval(), summary, folder)


def _tell(console: Console, summary: dict[str, Any], folder: Path) -> None:
    if "path" in summary:
        picks = [
            f"{name}: {row[way]}"
            for (name, row), way in zip(summary["candidates"].items(), summary["path"], strict=True)
        ]
        console.say(f"Network found: {summary['architecture'] or ', '.join(picks)}")
    console.say(f"Accuracy: {summary['accuracy']:.2%} on {summary['eval_images']:,} {summary['eval_split']} images")
    if "path" in summary:
        unit, key = summary["cost_unit"], "ms" if summary["cost_unit"] == "ms" else "macs"
        predicted, target = summary[f"predicted_{key}"], summary[f"target_{key}"]
        console.say(
            f"Latency: {predicted:.4g} {unit} predicted for a budget of {target:.6g}; "
            f"{summary['measured_ms']:.4g} ms measured ({summary['measured_with']})"
        )
    if summary["skipped_files"]:
        console.warn(
            f"skipped {summary['skipped_files']:,} unreadable images, such as {summary['skipped_file_names'][0]}"
        )
    if summary["skipped_steps"]:
        console.warn(f"skipped {summary['skipped_steps']:,} steps whose loss or gradient was not finite")
    console.say(f"Saved in {folder}")
