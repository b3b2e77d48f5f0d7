"""What one accuracy hides: how uncertain it is, how each class fares, and whether the majority does as well."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

Confusion = Counter[tuple[int, int]]  # Images by (class, answer). Sparse, because there may be a million classes.
NO_ANSWER = -1
MOST_CONFUSIONS = 1000
_Z = 1.959964  # For 95%.
_UNEVEN = 2  # From this ratio of the largest class to the smallest, balancing is worth advising.


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval: what the choice of these images leaves open. Another training seed varies on top."""
    middle, total = accuracy * images + _Z**2 / 2, images + _Z**2
    half = _Z * math.sqrt(max(0, accuracy * (1 - accuracy)) * images + _Z**2 / 4)
    return max(0.0, (middle - half) / total), min(1.0, (middle + half) / total)


def balanced_interval(figures: Mapping[str, Any]) -> tuple[float, float]:
    """The classes' intervals combined for their mean, by Zou and Donner's method of variance estimates recovery."""
    recall, middle = figures["recall"], figures["balanced_accuracy"]
    gaps = [[end - share for end in interval(share, figures["class_images"][name])] for name, share in recall.items()]
    below, above = (math.hypot(*side) / len(recall) for side in zip(*gaps, strict=True))
    return max(0.0, middle - below), min(1.0, middle + above)


def by_class(confusion: Confusion, names: Mapping[int, str] | Sequence[str]) -> dict[str, Any]:
    """`balanced_accuracy`, and the `recall` and `class_images` of each class that has images, by name."""
    images = Counter[int]()
    for (label, _), count in sorted(confusion.items()):
        images[label] += count
    recall = {names[label]: confusion[label, label] / count for label, count in images.items()}
    return {
        "balanced_accuracy": sum(recall.values()) / len(recall),
        "recall": recall,
        "class_images": {names[label]: count for label, count in images.items()},
    }


def commonest_mistakes(confusion: Confusion, names: Sequence[str]) -> list[list[Any]]:
    """Each as [class, answer, images], the most frequent first."""
    cells = sorted((-n, label, answer) for (label, answer), n in confusion.items() if answer not in (label, NO_ANSWER))
    return [[names[label], names[answer], -n] for n, label, answer in cells[:MOST_CONFUSIONS]]


def lowest_recall(figures: Mapping[str, Any], count: int) -> list[str]:
    """The names of the classes that fare worst. Among equals, the larger class is the surer finding."""
    recall, images = figures["recall"], figures["class_images"]
    return sorted(recall, key=lambda name: (recall[name], -images[name]))[:count]


def recall_line(figures: Mapping[str, Any], most: int = 10) -> str:
    recall = figures["recall"]
    shown = ", ".join(f"{name} {recall[name]:.1%}" for name in lowest_recall(figures, most))
    which = f"Lowest recall of {len(recall):,} classes" if len(recall) > most else "Recall"
    return f"Balanced accuracy: {figures['balanced_accuracy']:.2%}. {which}: {shown}"


def majority_warning(accuracy: float, figures: Mapping[str, Any], balanced: bool) -> str | None:
    """None unless the majority's share is within the accuracy's interval, or above. `balanced`: it was so trained."""
    images = figures.get("class_images") or {}
    if len(images) < 2:
        return None
    name, total = max(images, key=images.get), sum(images.values())  # type: ignore[arg-type]
    if interval(accuracy, total)[0] > (share := images[name] / total):
        return None
    text = (
        f"{accuracy:.2%} is {'not clearly' if accuracy > share + 1e-9 else 'no'} better than always answering the "
        f"majority class, {name!r}, which scores {share:.2%} on these {total:,} images. Balanced accuracy is "
        f"{figures['balanced_accuracy']:.2%}, where that answer gets {1 / len(images):.2%}."
    )
    uneven = images[name] >= _UNEVEN * min(images.values())
    return text + " To give the rare classes equal weight, train anew with --balance-classes." * (
        uneven and not balanced
    )
