"""The plan of a run that starts from trained weights: which backbone, how much of it, and at what image size."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from router.handshake import local_models
from zoo.costs import Setup
from zoo.errors import naming
from zoo.extraction.fixing import routed_copy
from zoo.factory import truncated
from zoo.job.creating import create_named
from zoo.job.opening import resized
from zoo.job.racing import open_track
from zoo.job.repeating import earlier_plan, fine_tuning_made_for
from zoo.job.scouting import Scout
from zoo.job.state import Job
from zoo.outlines.trials import LEAST_STEPS, ROUNDS
from zoo.settings import fill
from zoo.supernets import Supernet
from zoo.supernets.elastic import make_elastic
from zoo.tasks.images import Images
from zoo.transfer.backbone import Outline
from zoo.transfer.pruning import settled_on

_ROUND = 1  # Of the race's rounds. The probes stand in for the first.


class Transfer:
    """Plans a fine-tuning, with a budget or without."""

    def applies(self, job: Job) -> bool:
        origin = job.origin
        if not (origin.trained and Images.takes(job.data)) or job.own.objective.loss:
            return False
        if origin.supernet:  # One that was searched before has its size.
            return not origin.saved and job.settings.model != "proxyless"
        return origin.searches or not origin.saved or (job.settings.runtime is not None and not origin.has_exits)

    def plan(self, job: Job) -> dict[str, Any]:
        on_first, seed = job.world.broadcast_from_rank0, job.settings.seed
        if earlier := on_first(lambda: earlier_plan(job.settings, fine_tuning_made_for(job.settings))):
            job.console.say(f"The outline is that of the run which {job.settings.config} is from.")
            return earlier
        # Only the first rank's machine need have the weights. So it probes alone, and sends the finalists.
        scout = Scout(job)
        chosen, side, networks = on_first(local_models()(scout.probe))
        if networks:
            builds = {entrant: partial(routed_copy, network, seed) for entrant, network in networks.items()}
            with local_models():
                typical, cost = next(iter(builds.values()))(), len(builds) * ROUNDS[_ROUND][0]
                track = open_track(
                    replace(job, data=resized(job.data, side)), fill(job.settings, **chosen), typical, cost
                )
            if track.steps[_ROUND] >= LEAST_STEPS:
                track.run(builds, _ROUND)  # type: ignore[arg-type]
        return on_first(local_models()(scout.decide))

    def build(self, job: Job) -> nn.Module:
        plan, name = job.plan, job.settings.models[job.plan["backbone"]]
        outline, model = Outline(*plan["outline"]), create_named(job, name, job.data.image_size)
        if isinstance(model, Supernet):
            model.start_search(trained=True)
        else:
            model = truncated(model, outline.truncation)
        if plan["merits"]:
            with naming(name):
                model = make_elastic(model, image_size=outline.side, seed=job.settings.seed)
            model.start_from(
                settled_on(plan["merits"], outline.path) if plan["settled"] else plan["merits"], outline.path
            )
        # On a GPU the batch that is timed follows from the image size, and must stay the one that the budget was for.
        if plan["timing"] and isinstance(model, Supernet) and not job.saved:
            job.console.say(f"Measuring every candidate's latency here ({Setup(*plan['timing'])}) ...")
            model.price(Setup(*plan["timing"]))
        return model
