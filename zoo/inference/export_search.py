"""Takes networks for any budgets out of one finished search."""

import decimal
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zoo.costs.budget import shown
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.inference.evaluate import run_data
from zoo.inference.export_files import INT8, refresh_files
from zoo.inference.saved import one_process, refuse_own_modules
from zoo.pretrained.config import CONFIG_NAME
from zoo.report import write_report
from zoo.runs.collapse import export_collapse_warning
from zoo.runs.folder import EXPORTS, FRONT, MODEL, SUPERNET, locked
from zoo.runs.front import Export, add_to_front, read_front
from zoo.runs.summary import Run
from zoo.supernets import Supernet
from zoo.supernets.pricing import checks_budget, overrun, timed
from zoo.training.context import Context, save_trained
from zoo.training.scoring import recalibrate, score
from zoo.training.world import World
from zoo.util.console import say, warn
from zoo.util.files import check_writable

SPREAD = 6
_FLAGS = {"ms": "--target-ms", "MMACs": "--target-macs"}


@dataclass(frozen=True)
class Wanted:
    """One network to export."""

    target: float
    path: list[int]
    folder: str  # Relative to the run's.
    done: Export | None  # An earlier export that stands.


def _rounded_up(cost: float) -> float:
    return float(decimal.Context(prec=3, rounding=decimal.ROUND_CEILING).create_decimal(repr(cost)))


def _path(supernet: Supernet, target: float) -> list[int]:
    return list(supernet.best_route(target).values())


def _cost(supernet: Supernet, path: list[int]) -> float:
    return shown(supernet.cost_table(supernet.checked(path)), supernet.cost_table.unit)


def _ceiling(supernet: Supernet) -> float:
    """The cost beyond which a larger budget gives the same network."""
    return _cost(supernet, _path(supernet, 2 * supernet.cost_range()[1] or 1))


def spread(supernet: Supernet) -> list[float]:
    """From the cheapest network to the best at any cost. No two give the same network."""
    low, high = supernet.cost_range()[0], _ceiling(supernet)
    found: dict[tuple[int, ...], float] = {}
    for step in range(SPREAD):
        target = _rounded_up(low + (high - low) * step / (SPREAD - 1))
        found.setdefault(tuple(_path(supernet, target)), target)
    return list(found.values())


def plan(run: Path, supernet: Supernet, targets: Sequence[float], unit: str | None, force: bool) -> list[Wanted]:
    own = supernet.cost_unit
    if unit not in (None, own):
        raise InputError(
            f"this search's costs are in {own}, so its budgets are {_FLAGS[own]}, not {_FLAGS[unit or own]}"
        )
    if (front := read_front(run)) and front.cost_unit != own:
        raise InputError(f"{run / FRONT} is in {front.cost_unit} and this search in {own}. Move that file away.")
    earlier = {export.target: export for export in front.exports} if front else {}
    budgets = []
    for target in sorted(set(map(float, targets))) or spread(supernet):
        path, folder = _path(supernet, target), f"{EXPORTS}/{repr(target).removesuffix('.0')}{own.lower()}"
        done = earlier.get(target)
        if force or not (done and done.path == path and (run / folder / CONFIG_NAME).is_file()):
            done = None
            if os.path.lexists(run / folder) and not (run / folder).is_dir():
                raise InputError(f"{run / folder} is a file, where an export's folder would go. Move it away.")
            if not force and any((run / folder).glob("*")):
                raise InputError(
                    f"{run / folder} exists, and is not this export as {FRONT} has it. --force replaces it."
                )
        budgets.append(Wanted(target, path, folder, done))
    return budgets


def _open_supernet(run: Run) -> Any:
    refuse_own_modules(folder := run.folder / SUPERNET)
    if not isinstance(supernet := create_model(folder), Supernet):
        raise InputError(f"{folder} holds a fixed network, not the search's supernet")
    return supernet


def _context(run: Run, supernet: Any, source: str | None, world: World) -> Context:
    """Other data would hold out other images, and the front would be scored on images that were trained on."""
    return Context(run.settings, world, run_data(run, supernet.pretrained_cfg, source, warn))


def _export(context: Context, supernet: Any, budget: Wanted, run: Path, twin: Export | None) -> Export:
    """A `twin` has the same path. Timing that again would only put two points on the front for one network."""
    network = supernet.subnet(budget.path).to(context.world.device, memory_format=torch.channels_last)
    context.reseed("export")
    recalibrate(context, network)
    result = score(context, network, context.data.val)
    device, runtime = context.world.device.type, context.settings.runtime
    measured_ms, setup = (
        (twin.measured_ms, twin.measured_with) if twin else timed(supernet, network, device, runtime)[:2]
    )
    export = Export(
        folder=budget.folder,
        target=budget.target,
        predicted=_cost(supernet, budget.path),
        measured_ms=measured_ms,
        measured_with=setup,
        val_accuracy=result.accuracy,
        val_images=result.images,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        architecture=str(network.architecture),
        path=budget.path,
    )
    save_trained(context, network, run / budget.folder)
    add_to_front(run, supernet.cost_unit, export)
    return export


def _tell(run: Path, budget: Wanted, export: Export, supernet: Supernet, twin: Export | None, checked: bool) -> None:
    unit = supernet.cost_unit
    notes = ["kept from before; --force redoes it"] * bool(budget.done)
    notes += [f"the same network as {twin.folder}"] if twin else []
    if budget.target > _rounded_up(ceiling := _ceiling(supernet)):
        notes.append(f"a budget above {ceiling:.4g} {unit} buys nothing more")
    say(
        f"{run / budget.folder}: {export.predicted:.4g} {unit} predicted, {export.measured_ms:.4g} ms "
        f"{'measured' if checked else 'on this machine'}, {export.val_accuracy:.2%} on {export.val_images:,} val images"
        + "".join(f" ({note})" for note in notes)
    )
    if checked and (text := overrun(export.measured_ms, export.predicted, budget.target)):
        warn(f"{budget.folder}: {text}")


def _enough(exports: list[Export]) -> Export:
    """The cheapest export whose accuracy is within a standard error of the best."""
    best = max(exports, key=lambda export: export.val_accuracy)
    error = math.sqrt(best.val_accuracy * (1 - best.val_accuracy) / best.val_images)
    return next(export for export in exports if export.val_accuracy >= best.val_accuracy - error)


def export_search(
    folder: Path,
    targets: Sequence[float],
    unit: str | None,
    suffixes: Sequence[str],
    flags: dict[str, Any],
    force: bool,
) -> None:
    """With no `targets`, a spread of them. The run's own model comes first. `flags` are checked settings."""
    world = one_process(flags.get("device", "auto"))
    with locked(folder):
        run = Run.open(folder)
        supernet = _open_supernet(run)
        budgets = plan(folder, supernet, targets, unit, force)
        check_writable(folder / FRONT)
        context = None if all(b.done for b in budgets) else _context(run, supernet, flags.get("data"), world)
        say(f"{folder / MODEL}: this run's model, fine-tuned, {run.summary['val_accuracy']:.2%} on val images")
        refresh_files(folder / MODEL, suffixes, flags, force)
        suffixes = [suffix for suffix in suffixes if targets or suffix != INT8]  # Slow, so only where it is asked for.
        seen: dict[tuple[int, ...], Export] = {}
        try:
            for budget in budgets:
                twin = seen.get(tuple(budget.path))
                export = budget.done or _export(context, supernet, budget, folder, twin)  # type: ignore[arg-type]
                seen.setdefault(tuple(budget.path), export)
                _tell(folder, budget, export, supernet, twin, checks_budget(supernet, world.device.type))
                if text := export_collapse_warning(run.summary, export.val_accuracy, export.val_images):
                    warn(f"{budget.folder}: {text}")
                refresh_files(folder / budget.folder, suffixes, flags, force, new_weights=not budget.done)
        finally:  # After an error or Ctrl-C too, the report shows what the front holds.
            report = write_report(folder, run.summary)
    if context and context.corrupt:
        warn(f"skipped {len(context.corrupt):,} unreadable images, such as {min(context.corrupt)}")
    exports = list(seen.values())
    if (enough := _enough(exports)) is not exports[-1]:
        say(f"With these weights, a budget above that of {enough.folder} buys no accuracy beyond the noise.")
    say(f"The Pareto front is in {folder / FRONT} and {report}")
    say(f"The model to deploy is {folder / MODEL}. Those in {EXPORTS} only inherit the supernet's weights.")
    say(f"Fine-tune one with: {shlex.join(['zoo', 'train', '--model', str(folder / enough.folder)])}")
