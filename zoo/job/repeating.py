"""`--config RUN/config.yaml` takes that run's plan, as long as nothing that the plan was made for has changed."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zoo.errors import naming
from zoo.job.state import PLAN_VERSION
from zoo.runs import config
from zoo.runs.folder import PLAN
from zoo.settings import FIELDS, Settings, details
from zoo.training.world import gpus_for
from zoo.util.schema import check_version
from zoo.util.text import read_json

_SOURCES = ("model", "rivals", "pretrained", "weights", "data", "seed")
# A fine-tuning's plan depends on whether the user gave these. It chooses most of them itself.
_ASKED = ("image_size", "target_ms", "target_macs", "runtime", "latency_table", "estimator", "epochs", "warmup_epochs")


def made_for(settings: Settings, decisive: Sequence[str], *more: Any) -> str:
    """Of the settings that a plan depends on. A digest, since the data's path is nobody else's business."""
    values = config.stored(settings)
    text = json.dumps([*(values[name] for name in decisive), *more], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fine_tuning_made_for(settings: Settings) -> str:
    given = [name for name in (*_ASKED, "distill") if name in settings.given]
    return made_for(settings, [*_SOURCES, *given], given, gpus_for(settings.device) > 0)


def _plan_beside(settings: Settings) -> dict[str, Any]:
    if not settings.config or not (path := Path(settings.config).expanduser().with_name(PLAN)).is_file():
        return {}
    with naming(path):
        check_version((plan := read_json(path)).get("version"), PLAN_VERSION)
    return plan


def earlier_plan(settings: Settings, digest: str) -> dict[str, Any] | None:
    """The plan of the run that `--config` repeats, if it was made for this digest."""
    return plan if (plan := _plan_beside(settings)).get("made_for") == digest else None


def without_stale_choices(settings: Settings) -> Settings:
    """Where a fine-tuning must be planned again, what its old plan chose, and what followed, is open again."""
    plan = _plan_beside(settings)
    if plan.get("planner") != "transfer" or plan.get("made_for") == fine_tuning_made_for(settings):
        return settings
    searching = [name for name, field in FIELDS.items() if details(field)["group"] == "search"]
    return config.without(
        settings, {*plan.get("settings", ()), *searching, "lr", "head_lr_scale", "epochs"} & settings.chosen
    )
