"""What a run says at its start, and the stage that scores, stores and says its result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from zoo.costs.budget import shown
from zoo.deploy.writers import to_onnx
from zoo.errors import InputError
from zoo.exits import EarlyExits
from zoo.job.exits import exit_lines, settle_exits
from zoo.job.phases import route_found
from zoo.job.searching import estimator_options
from zoo.job.state import Job
from zoo.job.widths import width_figures, width_lines
from zoo.report import write_report
from zoo.runs import rosters
from zoo.runs.accuracy import Confusion, majority_warning, recall_line
from zoo.runs.collapse import collapse_warning, source_figures
from zoo.runs.folder import MODEL
from zoo.runs.summary import VERSION, Summary, cost, cost_key, is_search, summary_at, write_summary
from zoo.supernets import Supernet
from zoo.supernets.pricing import overrun, timed
from zoo.tasks import Score
from zoo.training.context import record_data, save_trained
from zoo.training.loop import Loop
from zoo.training.phase import Phase
from zoo.training.scoring import score
from zoo.util.console import Console
from zoo.util.download import file_hash
from zoo.util.files import atomic_write, remove

ONNX = "model.onnx"
_FEW_UPDATES = 40  # With fewer, noise decides most choices.


@dataclass(frozen=True)
class Result:
    """A finished run: its trained `model` in eval mode, and the `summary` that its `folder` holds."""

    model: nn.Module
    summary: Summary
    folder: Path


def announce(job: Job, phases: list[Phase]) -> None:
    console, world, settings, model = job.console, job.world, job.settings, job.model
    for line in job.data.describe():
        console.say(line)
    ranks = f"{world.size} ranks over {'NCCL' if world.backend == 'nccl' else world.backend}"
    console.say(f"Run: {job.folder}, {ranks if world.size > 1 else 'one process'} on {world.device.type}.")
    if world.shares_gpus:
        console.warn("there are more ranks than GPUs, so ranks share them. One rank for each GPU is faster.")
    has_whole = isinstance(model, Supernet) and model.whole() is not None
    teaches_itself = has_whole or settings.routes != "one" or isinstance(model, EarlyExits)
    if "distill" in settings.given and not (settings.teacher or teaches_itself):
        console.warn("--distill has no effect without a --teacher")
    if isinstance(model, Supernet) and model.budget:
        cheapest, costliest = model.cost_range()
        span = f"{len(model.gates())} choices, {cheapest:.4g} to {costliest:.4g} {model.cost_unit}"
        console.say(f"Space: {span}. Budget: {model.budget.shown:.6g} {model.cost_unit}.")
        if model.budget.shown > costliest and not model.shortlist():  # An outline is chosen to fit.
            console.warn("the budget is above the costliest network, so it limits nothing")
        if "arch_lr" in settings.given and "lr" not in estimator_options(settings):
            console.warn(f"--arch-lr has no effect: --estimator {settings.estimator} follows no gradient")
        # Inside an outline few updates do no harm: its own network stays on the shortlist.
        if (
            phases[-2].lr
            and (updates := phases[-2].steps // settings.arch_every) < _FEW_UPDATES
            and not model.shortlist()
        ):
            console.warn(
                f"the architecture gets {updates} updates, too few to tell its candidates apart. "
                f"For {_FEW_UPDATES} or more, raise --epochs, or lower --batch-size or --arch-every."
            )
    if job.saved:
        console.say(f"Resuming from step {job.saved['progress']['step']}.")


def finish(job: Job, loop: Loop, network: nn.Module) -> Result:
    """Collective. `network` is what the run ended with. A run that had already finished is only reported."""
    job.console.stop()
    world, step, first_step = job.world, loop.progress.step, job.saved["progress"]["step"] if job.saved else 0
    summary = world.broadcast_from_rank0(lambda: summary_at(job.folder, step) if first_step == step else None)
    if summary is None:
        exits = settle_exits(job, network)  # Before the scoring, which their threshold decides.
        figures = _figures(job, loop, network) | exits | {"resumed_from_step": first_step}
        seen = world.gather(job.context.task.seen(world.rank, world.size))
        summary = world.broadcast_from_rank0(lambda: _store(job, network, figures, loop.progress.found, seen))
    elif isinstance(network, EarlyExits):
        network.threshold = summary["exits"]["threshold"]
    _tell(job.console, summary, job.folder)
    record_data(network, job.data)
    return Result(network.eval(), summary, job.folder)


def _figures(job: Job, loop: Loop, network: nn.Module) -> Summary:
    """Collective. Scores the test split, or else the validation split."""
    context, data, progress, confusion = job.context, job.data, loop.progress, Confusion()
    assert progress.best is not None
    validation, split = Score(*progress.best["score"]), data.val if data.test is None else data.test
    final = score(context, network, split, confusion=confusion)
    corrupt, own = sorted(set().union(*job.world.gather(job.corrupt))), job.own.objective.metric
    metric = {"metric": getattr(own, "__name__", type(own).__name__) if own else "negative loss"}
    scores = metric | {"score": final.merit, "val_score": validation.merit} if own or final.accuracy is None else {}
    own_model = network if job.own.entrants else job.own.model
    return {
        "version": VERSION,
        "model": type(own_model).__name__ if own_model is not None else job.settings.model,
        "architecture": str(getattr(network, "architecture", "")) or None,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "data": data.name,
        "classes": list(data.classes),
        "accuracy": final.accuracy,
        **scores,
        "eval_split": split.name,
        "eval_images": final.images,
        "val_accuracy": validation.accuracy,
        "val_images": validation.images,
        **context.task.summary(sum(job.world.gather(confusion), Confusion())),
        **width_figures(context, network, split),
        "best_step": progress.best["step"],
        "best_is_ema": progress.best["ema"],
        "steps": progress.step,
        "skipped_steps": progress.skipped_steps,
        "skipped_files": len(corrupt),
        "skipped_file_names": corrupt[:1000],
        "world_size": job.world.size,
        "seconds": round(loop.seconds(), 1),
    }


def _search_figures(job: Job, network: nn.Module, found: dict[str, Any]) -> Summary:
    supernet, table = job.model, job.model.cost_table
    timing = timed(supernet, network, job.world.device.type, job.settings.runtime)
    predicted = shown(table(route_found(supernet, found)), table.unit)
    costs = {"target": supernet.budget.shown, "predicted": predicted, "expected": found["expected_cost"]}
    return {
        **dict.fromkeys(("target_ms", "predicted_ms")),
        **{cost_key(name, supernet.cost_unit): value for name, value in costs.items()},
        "measured_ms": timing.ms,
        "measured_with": timing.setup,
        "measured_checks_budget": timing.checks_budget,
        "cost_unit": supernet.cost_unit,
        "inherited_val_accuracy": found["inherited_accuracy"],
        **({"whole_val_accuracy": found["whole_accuracy"]} if "whole_accuracy" in found else {}),
        "decided_by": found.get("decided_by"),
        "inner_decided_by": found.get("overruled_by") or found.get("decided_by"),
        "path": found["path"],
        "candidates": supernet.labels(),
    }


def _store(job: Job, network: nn.Module, figures: Summary, found: dict[str, Any], seen: list[Any]) -> Summary:
    """On rank 0. The summary comes last, since it marks the run finished."""
    folder = job.folder
    stale = ["model.int8.onnx", "model.pt2", *[ONNX] * (not job.origin.searches)]
    stale += [path.name for suffix in ("onnx", "pt2") for path in folder.glob(f"{MODEL}/model-w[0-9]*.{suffix}")]
    for path in (folder / MODEL / name for name in stale):
        if remove(path):
            job.console.warn(f"removed {path}, which held the earlier weights. zoo export writes it again.")
    save_trained(job.context, network, folder / MODEL)
    job.context.task.save_seen(folder / MODEL, seen)
    if job.origin.searches:
        figures["onnx_hash"] = _write_onnx(job, network, folder / MODEL / ONNX)
    for skipped in figures["skipped_file_names"][:1]:
        rosters.note_unreadable(folder, skipped)
    summary = figures | (_search_figures(job, network, found) if found else {}) | job.plan.get("summary", {})
    summary |= source_figures(job.settings, job.data.classes) if job.origin.trained else {}
    write_report(folder, summary)
    write_summary(folder, summary)
    return summary


def _write_onnx(job: Job, network: nn.Module, path: Path) -> str | None:
    """Returns the file's hash. A search's result is for deployment, but one that ONNX cannot hold is still a result."""
    remove(path)
    if isinstance(inputs := job.context.task.example()[0], Tensor) and inputs.ndim == 4:
        try:
            content = to_onnx(network, inputs.shape[1:])
        except InputError as error:
            job.console.warn(f"there is no {ONNX}: {error}")
        else:
            return file_hash(atomic_write(path, content))
    return None


def _tell(console: Console, summary: Summary, folder: Path) -> None:
    if is_search(summary):
        picks = [
            f"{name}: {row[pick]}"
            for (name, row), pick in zip(summary["candidates"].items(), summary["path"], strict=True)
        ]
        changed = (before := summary.get("outline_network")) and before != summary["architecture"]
        inner = f" (the outline was {before})" if changed else " (the outline's own)" if before else ""
        console.say(f"Network found: {summary['architecture'] or ', '.join(picks)}{inner}")
        if "outline" not in summary and summary.get("decided_by") == "prior":
            console.say("The prior chose it: the search measured no difference beyond its noise.")
    scored = f"{summary['eval_images']:,} {summary['eval_split']} {'samples' if 'own_data' in summary else 'images'}"
    if "metric" in summary:
        console.say(f"Score ({summary['metric']}): {summary['score']:.4g} on {scored}")
    if summary["accuracy"] is not None:
        console.say(f"Accuracy: {summary['accuracy']:.2%} on {scored}")
    for line in (*width_lines(summary), *exit_lines(summary)):
        console.say(line)
    if (exits := summary.get("exits", {})) and exits["val_mean_ms"] > exits.get("target_ms", math.inf):
        console.warn("no threshold reaches --exit-ms: this machine is slower than when the run began")
    if whole := summary.get("whole_val_accuracy"):
        console.say(f"On the val images it has {summary['val_accuracy']:.2%}, and the whole model {whole:.2%}")
    if summary.get("recall"):  # Not in a summary of release 0.1.0.
        console.say(recall_line(summary))
    if warning := majority_warning(summary["accuracy"], summary, summary.get("balance_classes", False)):
        console.warn(warning)
    if warning := collapse_warning(summary):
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
