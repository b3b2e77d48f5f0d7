"""What a run says at its start, and scores, stores and says at its end."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from zoo.models.searchable import Searchable
from zoo.nas.pricing import checks_budget, overrun, timed
from zoo.nas.strategies import STRATEGIES
from zoo.report import write_report
from zoo.runs import seen
from zoo.runs.accuracy import by_class, commonest_mistakes, majority_warning, recall_line
from zoo.runs.checkpoints import Checkpoint
from zoo.runs.folder import MODEL
from zoo.runs.summary import VERSION, Summary, cost, cost_key, is_search, summary_at, write_summary
from zoo.training.context import Context, record_data, save_trained
from zoo.training.loop import Loop
from zoo.training.scoring import Score, score_by_class
from zoo.util.console import Console
from zoo.util.files import writing

_COLLAPSED = 0.85  # The share of the blocks that could be left out, and were.


@dataclass(frozen=True)
class Result:
    """A finished run: its trained `model` in eval mode, and the `summary` that its `folder` holds."""

    model: nn.Module
    summary: Summary
    folder: Path


def announce(console: Console, context: Context, model: nn.Module, folder: Path, saved: Checkpoint | None) -> None:
    data, world = context.data, context.world
    for line in data.describe():
        console.say(line)
    ranks = f"{world.size} ranks over {'NCCL' if world.backend == 'nccl' else world.backend}"
    console.say(f"Run: {folder}, {ranks if world.size > 1 else 'one process'} on {world.device.type}.")
    if world.shares_gpus:
        console.warn("there are more ranks than GPUs, so ranks share them. One rank for each GPU is faster.")
    if isinstance(model, Searchable):
        cheapest, costliest = model.cost_range()
        span = f"{len(model.choices())} choices, {cheapest:.4g} to {costliest:.4g} {model.cost_unit}"
        console.say(f"Space: {span}. Budget: {model.target_ms:.6g} {model.cost_unit}.")
        if model.target_ms and model.target_ms > costliest:
            console.warn("the budget is above the costliest network, so it limits nothing")
        for text in STRATEGIES[context.settings.estimator].warnings(context.settings, context.per_epoch):
            console.warn(text)
    if saved:
        console.say(f"Resuming from step {saved['progress']['step']}.")


def warn_of_collapse(console: Console, supernet: Searchable, path: list[int]) -> None:
    zeros = [
        isinstance(choice.candidates[pick], nn.Identity)
        for choice, pick in zip(supernet.choices().values(), path, strict=True)
        if any(isinstance(candidate, nn.Identity) for candidate in choice.candidates)
    ]
    if len(zeros) > 1 and sum(zeros) >= _COLLAPSED * len(zeros):
        smallest = min((cost for row in supernet.costs() for cost in row if cost), default=0)
        if supernet.latency_loss != "budget":
            advice = "This latency loss pulls down at any budget: lower --latency-weight, or use --latency-loss budget."
        elif supernet.cost_of(path) + 2 * smallest <= (supernet.target_ms or 0):
            advice = "The budget has room for more: search for longer."
        else:
            advice = "Raise the budget."
        console.warn(
            f"the search has collapsed: it leaves out {sum(zeros)} of the {len(zeros)} blocks that it may. {advice}"
        )


def _search_summary(
    context: Context, supernet: Searchable, network: nn.Module, found: dict[str, Any]
) -> dict[str, Any]:
    path, (measured, setup) = found["path"], timed(context, supernet, network)
    costs = {"target": supernet.target_ms, "predicted": supernet.cost_of(path), "expected": found["expected_cost"]}
    return {
        **dict.fromkeys(("target_ms", "predicted_ms")),
        **{cost_key(name, supernet.cost_unit): value for name, value in costs.items()},
        "measured_ms": measured,
        "measured_with": setup,
        "measured_checks_budget": checks_budget(supernet, context.world),
        "cost_unit": supernet.cost_unit,
        "inherited_val_accuracy": found["inherited_accuracy"],
        **({"whole_val_accuracy": found["whole_accuracy"]} if "whole_accuracy" in found else {}),
        "path": path,
        "candidates": supernet.labels(),
    }


def finish(
    context: Context, console: Console, folder: Path, network: nn.Module, model: Any, loop: Loop, first_step: int
) -> Result:
    """Collective. `model` is what the run began with, and `network` what it ended with."""
    world, data, progress = context.world, context.data, loop.progress
    assert progress.best is not None
    summary = world.broadcast_from_rank0(
        lambda: summary_at(folder, progress.step) if first_step == progress.step else None
    )
    if summary is None:
        validation = Score(*progress.best["score"])
        final, confusion = score_by_class(context, network, data.val if data.test is None else data.test)
        corrupt = sorted(set().union(*world.gather(context.corrupt)))
        shares = world.gather(seen.share_of(data, world.rank, world.size))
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
            "val_images": validation.images,
            **by_class(confusion, data.classes),
            "confusions": commonest_mistakes(confusion, data.classes),
            "balance_classes": context.settings.balance_classes,
            "best_step": progress.best["step"],
            "best_is_ema": progress.best["ema"],
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "skipped_files": len(corrupt),
            "skipped_file_names": corrupt[:1000],
            "left_out_copies": data.left_out,
            "world_size": world.size,
            "resumed_from_step": first_step,
            "seconds": round(loop.seconds(), 1),
        }

        def store() -> dict[str, Any]:
            for path in (folder / MODEL / name for name in ("model.onnx", "model.int8.onnx", "model.pt2")):
                if path.exists():
                    with writing(path):
                        path.unlink()
                    console.warn(f"removed {path}, which held the earlier weights. zoo export writes it again.")
            save_trained(context, network, folder / MODEL)
            seen.save(folder / MODEL, shares)
            everything = figures | (_search_summary(context, model, network, progress.found) if progress.found else {})
            write_report(folder, everything)
            write_summary(folder, everything)
            return everything

        summary = world.broadcast_from_rank0(store)
    _tell(console, summary, folder)
    record_data(network, data)
    return Result(network.eval(), summary, folder)


def _tell(console: Console, summary: Summary, folder: Path) -> None:
    if is_search(summary):
        picks = [
            f"{name}: {row[pick]}"
            for (name, row), pick in zip(summary["candidates"].items(), summary["path"], strict=True)
        ]
        console.say(f"Network found: {summary['architecture'] or ', '.join(picks)}")
    console.say(f"Accuracy: {summary['accuracy']:.2%} on {summary['eval_images']:,} {summary['eval_split']} images")
    if whole := summary.get("whole_val_accuracy"):
        console.say(f"On the val images it has {summary['val_accuracy']:.2%}, and the whole model {whole:.2%}")
    if summary.get("recall"):  # Not in a summary of release 0.1.0.
        console.say(recall_line(summary))
    if warning := majority_warning(summary["accuracy"], summary, summary.get("balance_classes", False)):
        console.warn(warning)
    if is_search(summary):
        unit, predicted, target = summary["cost_unit"], cost(summary, "predicted"), cost(summary, "target")
        measured, checked = summary["measured_ms"], summary.get("measured_checks_budget")
        timing = f"{measured:.4g} ms measured ({summary['measured_with']})"
        told = f"; {timing}" if checked else f". Not in the budget's terms, and only for reference: {timing}"
        console.say(f"Latency: {predicted:.4g} {unit} predicted for a budget of {target:.6g}{told}")
        if checked and (text := overrun(measured, predicted, target)):
            console.warn(text)
    if summary["skipped_files"]:
        console.warn(
            f"skipped {summary['skipped_files']:,} unreadable images, such as {summary['skipped_file_names'][0]}"
        )
    if summary["skipped_steps"]:
        console.warn(f"skipped {summary['skipped_steps']:,} steps whose loss or gradient was not finite")
    console.say(f"Saved in {folder}")
