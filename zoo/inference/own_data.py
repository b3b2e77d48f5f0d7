"""Whether some data is the data that a run trained on."""

from typing import Any

from zoo.data.identity import difference, some
from zoo.runs.summary import Run


def differs(run: Run, identity: dict[str, Any], known: dict[str, Any] | None) -> str | None:
    """The difference in words. With no `known` identity, only what the summary holds can be compared."""
    if known is not None:
        return None if known == identity else difference(known, identity)
    if (classes := run.summary["classes"]) != identity["classes"]:
        return f"the run's classes are {some(map(repr, classes))}, and these {some(map(repr, identity['classes']))}"
    split, scored = run.summary["eval_split"], run.summary["eval_images"]
    count = identity[f"{split}_images"]
    if not scored <= count <= scored + run.summary.get("skipped_files", 0):
        return f"the run scored {scored:,} {split} images, and this has {count:,}"
    return None


def unverified(run: Run) -> str:
    return f"{run.folder} has no checkpoint left, so its data is known only by its classes and its number of images"
