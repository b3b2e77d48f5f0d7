"""Says when pruning has cost a model most of what it knew."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.runs.accuracy import interval
from zoo.runs.folder import run_around
from zoo.runs.summary import Run
from zoo.settings import Settings

_KEPT = 0.5  # Of the reference's lead over guessing.
_REFERENCES = {
    "whole_val_accuracy": "the whole model",
    "source_val_accuracy": "the run that it comes from",
    "probe_accuracy": "a linear probe of the trained weights",
}


def _fallen(accuracy: float, images: int, reference: float, classes: int) -> bool:
    chance = 1 / max(2, classes)
    return reference > chance and interval(accuracy, images)[1] < chance + _KEPT * (reference - chance)


def source_figures(settings: Settings, classes: Sequence[str]) -> dict[str, float]:
    """For the summary: the accuracy of the finished run that the weights come from, if it had these classes."""
    if folder := run_around(Path(settings.weights or settings.model).expanduser()):
        with suppress(InputError):
            if (source := Run.open(folder).summary)["classes"] == list(classes) and source.get("val_accuracy"):
                return {"source_val_accuracy": source["val_accuracy"]}
    return {}


def collapse_warning(summary: Mapping[str, Any]) -> str | None:
    """For a finished run from trained weights."""
    accuracy, images = summary.get("val_accuracy"), summary.get("val_images")
    if accuracy is None or not images:
        return None
    for key, what in _REFERENCES.items():
        if (reference := summary.get(key)) and _fallen(accuracy, images, reference, len(summary["classes"])):
            cure = "Raise the budget or --finetune-epochs, or lower --lr." if "path" in summary else "Lower --lr."
            return f"the model has collapsed: it has {accuracy:.2%} on val images, and {what} {reference:.2%}. {cure}"
    return None


def export_collapse_warning(summary: Mapping[str, Any], accuracy: float, images: int) -> str | None:
    """For a network that was taken from the supernet of the run with this summary, and not fine-tuned."""
    if not _fallen(accuracy, images, reference := summary["val_accuracy"], len(summary["classes"])):
        return None
    cure = "Fine-tune it, or train again with this budget."
    return f"it has collapsed, to {accuracy:.2%} from the run's {reference:.2%}. {cure}"
