"""The stage that may choose the model and the settings by looking at the data, before the model is built."""

import json
from typing import Any, Protocol

from torch import nn

from zoo.job.opening import resized
from zoo.job.outlining import Outlining
from zoo.job.racing import Racing
from zoo.job.state import PLAN_VERSION, Job
from zoo.job.transfer import Transfer
from zoo.settings import fill
from zoo.util.schema import check_version


class Planner(Protocol):
    """Chooses for a run. Its plan is stored in every checkpoint, so a resumed run is never planned again."""

    def applies(self, job: Job) -> bool:
        """Whether it plans this new run. The same on every rank."""

    def plan(self, job: Job) -> dict[str, Any]:
        """Collective. Plain JSON data, of which rank 0's counts.

        Its "settings" fill those that the user has not given, and its "summary" joins summary.json.
        """

    def build(self, job: Job) -> nn.Module:
        """The supernet or the plain network of `job.plan`. On rank 0, or on all if it is the user's own."""


PLANNERS: dict[str, Planner] = {"race": Racing(), "outline": Outlining(), "transfer": Transfer()}


def make_plan(job: Job) -> None:
    """Collective. The first planner that applies makes the plan. With none, the flags alone name the model."""
    if job.saved:
        if plan := job.saved["plan"]:
            check_version(plan["version"], PLAN_VERSION)
        job.plan = plan
    elif name := next((name for name, planner in PLANNERS.items() if planner.applies(job)), None):
        plan = {"version": PLAN_VERSION, "planner": name} | PLANNERS[name].plan(job)
        job.plan = job.world.broadcast_from_rank0(lambda: json.loads(json.dumps(plan)))
    job.settings = fill(job.settings, **job.plan.get("settings", {}))
    if "image_size" in job.plan.get("settings", {}):
        job.data = resized(job.data, job.settings.image_size or job.data.image_size)
