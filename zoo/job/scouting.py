"""The first rank's part in planning a fine-tuning: the probes before the trials, and the decision after them."""

from contextlib import nullcontext
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from torch import nn

from router.gate_base import named_gates
from zoo.costs import CostTable, Setup, measure, open_table
from zoo.costs.budget import SHOWN, shown
from zoo.data.copies import familiarity
from zoo.data.dataset import TRAINED
from zoo.errors import InputError, naming
from zoo.job.creating import create_named
from zoo.job.opening import own_side, resized
from zoo.job.racing import budget_of, check_trainable, planned, tell_of_data
from zoo.job.recipe import fine_tuning_lengths
from zoo.job.repeating import fine_tuning_made_for
from zoo.job.state import Job
from zoo.job.teaching import named_teacher
from zoo.outlines.halving import Entrant
from zoo.runs.summary import model_name
from zoo.settings import fill
from zoo.supernets.elastic import make_elastic
from zoo.supernets.pricing import setup_for
from zoo.transfer import choosing
from zoo.transfer.backbone import Backbone, Outline
from zoo.transfer.probing import FOR_RANKING, HEAD_LR_SCALE, Sample
from zoo.transfer.ranking import Candidate, Pricer, Prober
from zoo.util.console import Console

_SHIFT, _MOST_SHIFT = 16, 32  # An image moves by up to its side over the first, and at most the second.
_SECONDS = 1.0  # Of timing.


class Scout:
    """Holds what `probe` has found until `decide`. Nothing here is a collective."""

    _backbones: list[Backbone]
    _pricer: Pricer
    _prober: Prober
    _outline: Outline  # Of a model that is not probed.

    def __init__(self, job: Job) -> None:
        self._job, self._on_gpu = job, job.world.device.type != "cpu"
        self._budget = budget_of(job.settings) if job.settings.given & {"target_ms", "target_macs"} else None
        self._table: CostTable | None = None
        self._candidates: list[Candidate] = []
        self._finalists: list[Candidate] = []

    def probe(self) -> tuple[dict[str, Any], int, dict[Entrant, nn.Module]]:
        """The settings for trials, the size to read their images at, and their networks if there is a race."""
        job, settings, side = self._job, self._job.settings, self._job.data.image_size
        if settings.latency_table and (table := open_table(settings.latency_table)).unit != "macs":
            self._table = table
        elif settings.latency_table and self._budget and self._budget.unit == "ms":
            raise InputError("this table is in MMACs, so the budget is --target-macs, not --target-ms")
        goes_on = job.origin.saved and not job.origin.searches
        # A table holds for one image size, and one set of blocks.
        fixed = (
            settings.image_size or (self._table and (self._table.input_size or [side])[-1]) or side * goes_on or None
        )
        self._backbones = [self._open(name, fixed) for name in settings.models]
        self._pricer = Pricer(job.data.channels, self._setup(), None if self._table else self._budget)
        if job.origin.supernet or goes_on:
            self._outline = Outline(fixed or self._side_for_supernet())
            return {}, side, {}
        own, sides = own_side(job), {each: [fixed] if fixed else self._sides(each) for each in self._backbones}
        viewing = replace(job, data=resized(job.data, min(own, max(map(max, sides.values())))))
        sample = Sample(viewing.context, FOR_RANKING if self._pricer.budget else FOR_RANKING // 2)
        self._prober = prober = Prober(sample, self._pricer)
        for backbone, row in sides.items():
            job.console.say(f"Probing {backbone.name} on {len(sample.labels):,} images ...")
            if self._pricer.budget:
                self._candidates += choosing.within_budget(prober, self._pricer, backbone, row)
            else:
                outlines = [Outline(each, self._depth(backbone, each)) for each in row]
                self._candidates += choosing.at_sizes(prober, self._pricer, backbone, outlines)
        if len(self._candidates) > 1 and (familiarity(job.data.train, job.data.seen) == TRAINED).any():
            job.console.warn("the weights were trained on some of these images, which flatters their later stages")
        if not self._candidates:
            raise choosing.too_small(self._pricer, sides)
        self._finalists = field = choosing.finalists(self._candidates)
        side = min(own, max(each.outline.side for each in field))
        networks = {each.entrant: prober.trainable(each) for each in field} if len(field) > 1 else {}
        return self._recipe(field[0], side) | {"head_lr_scale": HEAD_LR_SCALE}, side, networks

    def _open(self, name: str, side: int | None) -> Backbone:
        """Finds out now what would otherwise end the run after its race."""
        job, settings = self._job, self._job.settings
        with naming(name) if settings.rivals else nullcontext():
            backbone = Backbone(model_name(name), partial(create_named, job, name), side, name in job.origin.scaled)
            if not backbone.is_supernet:
                tried = replace(job, data=resized(job.data, backbone.side))
                check_trainable(tried, fill(settings, **planned(job)[0]), backbone.model)
        if job.origin.prunes and named_gates(backbone.model):
            with naming(name):
                make_elastic(backbone.model)  # It says why it cannot.
        if settings.teacher and name == settings.model:
            named_teacher(settings.teacher, job.data, Console(speaks=False))
        return backbone

    def _setup(self) -> Setup | None:
        """How outlines are timed. None unless a budget in ms is to be spent on them."""
        job, backbone = self._job, self._backbones[0]
        if not self._budget or self._budget.unit != "ms" or job.settings.latency_table:
            return None
        setup = setup_for(job.data.image_size, job.world.device.type, job.settings.runtime)
        if job.settings.runtime or setup.runtime == "torch":
            return setup
        try:
            for backbone in self._backbones:
                self._time(backbone, Outline(backbone.side), setup, 0)
        except InputError as error:
            job.console.say(f"ONNX Runtime cannot run {backbone.name} ({error}), so it is timed in PyTorch.")
            return replace(setup, runtime="torch")
        return setup

    def _time(self, backbone: Backbone, outline: Outline, setup: Setup, seconds: float) -> float:
        shape = (self._job.data.channels, outline.side, outline.side)
        return measure(backbone.network(outline), shape, setup, seconds=seconds)

    def _sides(self, backbone: Backbone) -> list[int]:
        job, side = self._job, self._job.data.image_size
        if self._budget:
            return choosing.budget_sides(backbone, side, own_side(job))
        return choosing.working_sides(backbone, side, self._on_gpu, job.settings.pretrained)

    def _side_for_supernet(self) -> int:
        """The largest working size at which a typical network of it fits the budget."""
        (backbone,) = self._backbones
        most = choosing.largest_side(backbone, self._job.data.image_size, self._on_gpu)
        if len(sides := backbone.sides(min(most, choosing.WORKING_SIDE), most)) == 1 or not self._budget:
            return most
        return max((outline.side for outline in self._pricer.fitting(backbone, sides)), default=sides[0])

    def _depth(self, backbone: Backbone, side: int) -> int | None:
        """The whole model's or, with a table, the least that has all of the table's blocks."""
        names = {name.removeprefix("model.") for name in self._table.options} if self._table else None
        for last in backbone.depths if names else ():
            outline = Outline(side, last)
            if self._pricer.runs(backbone, outline) and names <= dict(backbone.network(outline).named_modules()).keys():  # type: ignore[operator]
                return last
        return None

    def _recipe(self, candidate: Candidate, side: int) -> dict[str, Any]:
        job, macs = self._job, self._pricer.cost(candidate.backbone, candidate.outline, macs=True)
        chosen = planned(job)[0] | {"shift": min(_MOST_SHIFT, side // _SHIFT), "schedule": "linear"}
        samples = len(job.data.train) + len(job.data.arch or ())
        searches = job.origin.prunes and self._prober.merits(candidate.backbone, candidate.outline) is not None
        return chosen | fine_tuning_lengths(fill(job.settings, **chosen), samples, macs, self._on_gpu, searches)

    def _symmetries(self, winner: Candidate) -> dict[str, bool]:
        """Which of flips and turns are safe, where that is open.

        Pretrained features ignore much of a mirroring, so a probe can show that flips harm, not that they are safe.
        """
        settings, trial = self._job.settings, winner.entrant.trials[-1]
        if settings.flip is not None or not self._job.data.flip:
            return {}
        if trial.steps and trial.learnt:
            return {"flip": trial.symmetric} | ({"turn": trial.turnable} if settings.turn is None else {})
        return {"flip": False} if self._prober.minds_flips(winner) else {}

    def decide(self) -> dict[str, Any]:
        """The plan, once the finalists have had their trials, if any."""
        job, setup = self._job, self._pricer.setup
        if self._finalists:
            winner = choosing.winner(self._finalists)
            backbone, outline, (chosen, summary, merits) = winner.backbone, winner.outline, self._won(winner)
        else:
            backbone, outline, chosen, summary, merits = self._backbones[0], self._outline, {}, {}, None
            if outline.side != job.data.image_size:
                job.console.say(f"{backbone.name} runs at {outline.side} px. --image-size sets another size.")
        if job.settings.runtime and not (job.origin.prunes or job.origin.supernet):
            timed = setup_for(outline.side, job.world.device.type, job.settings.runtime)
            summary |= {"measured_ms": self._time(backbone, outline, timed, _SECONDS), "measured_with": str(timed)}
            job.console.say(f"It takes {summary['measured_ms']:.4g} ms ({timed}). With no budget, nothing is pruned.")
        chosen |= {"image_size": outline.side} | ({"runtime": setup.runtime} if setup else {})
        return {
            "settings": chosen,
            "summary": summary,
            "backbone": self._backbones.index(backbone),
            "outline": astuple(outline),
            "merits": merits,
            # The race has chosen how to prune, unless the whole model is to be trained and searched.
            "settled": self._pricer.budget is not None and fill(job.settings, **chosen).warmup_epochs == 0,
            "timing": setup and (setup.device, setup.runtime, setup.batch_size),
            "made_for": fine_tuning_made_for(job.settings),
        }

    def _won(self, winner: Candidate) -> tuple[dict[str, Any], dict[str, Any], Any]:
        """The settings, the summary and the merits that follow from the winner."""
        job, entrant, budget = self._job, winner.entrant, self._pricer.budget
        merits = winner.merits or (self._prober.merits(winner.backbone, winner.outline) if job.origin.prunes else None)
        if job.origin.prunes and not merits and not budget:
            with naming(winner.backbone.name):
                winner.backbone.supernet(winner.outline)  # A search was asked for. It says why there can be none.
        safe = self._symmetries(winner)
        unit = budget.unit if budget else "macs"
        summary = {
            "outline": entrant.name,
            "decided_by": choosing.decided_by(winner, self._candidates),
            "flip": safe.get("flip"),
            "turn": safe.get("turn"),
            "probe_accuracy": max(each.entrant.trials[0].metric for each in self._candidates),
            "trial_unit": SHOWN[unit][0],
            "trials": [each.entrant.row(unit, each is winner) for each in self._candidates],
        }
        if job.settings.rivals:
            summary |= {"model": winner.backbone.name, "winner": self._backbones.index(winner.backbone)}
        if budget and not merits:  # No search will follow, and report these.
            own = "measured_ms" if unit == "ms" else "predicted_macs"
            summary |= {f"target_{unit}": budget.shown, own: shown(entrant.cost, unit)}
        why = f" Chosen by the {summary['decided_by']}." * (len(self._candidates) > 1)
        if job.origin.prunes and not merits:
            job.console.say(
                "It has no blocks that can be pruned, so no search follows. Of its flags, --finetune-epochs counts."
            )
        job.console.say(f"Outline: {entrant.name}, {shown(entrant.cost, unit):.4g} {SHOWN[unit][0]}.{why}")
        tell_of_data(job, None, safe.get("flip"), safe.get("turn"))
        return self._recipe(winner, winner.outline.side) | safe, summary, merits
