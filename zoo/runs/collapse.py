"""Says when pruning has cost a model most of what it knew."""

from collections.abc import Mapping
from typing import Any

from zoo.runs.accuracy import interval

_KEPT = 0.5  # Of the reference's lead over guessing.
_REFERENCES = {"whole_val_accuracy": "the whole model", "probe_accuracy": "a linear probe of the pretrained weights"}


def _fallen(accuracy: float, images: int, reference: float, classes: int) -> bool:
    chance = 1 / max(2, classes)
    return interval(accuracy, images)[1] < chance + _KEPT * (reference - chance) and reference > chance


def collapse_warning(summary: Mapping[str, Any]) -> str | None:
    """For a finished run from trained weights."""
    accuracy, images = summary.get("val_accuracy"), summary.get("val_images")
    for key, what in _REFERENCES.items() if accuracy is not None and images else ():
        if summary.get(key) and _fallen(
            summary["val_accuracy"], summary["val_images"], summary[key], len(summary["classes"])
        ):
            cure = "Raise the budget or --finetune-epochs, or lower --lr." if "path" in summary else "Lower --lr."
            return (
                f"the model has collapsed: it has {accuracy:.2%} on val images, and {what} {summary[key]:.2%}. {cure}"
            )
    return None


def export_collapse_warning(summary: Mapping[str, Any], accuracy: float, images: int) -> str | None:
    """For a network that was taken from the supernet of the run with this summary, and not fine-tuned."""
    if not _fallen(accuracy, images, reference := summary["val_accuracy"], len(summary["classes"])):
        return None
    return (
        f"it has collapsed, to {accuracy:.2%} from the run's {reference:.2%}. "
        "Fine-tune it, or train again with this budget."
    )
