"""Sets the exits' threshold on validation images, for a loss of accuracy or for a mean latency.

All exits share one. With one for each, a few hundred images would be fitted, and new ones would lose more.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.costs.cuts import evaluating
from zoo.errors import InputError
from zoo.exits.costs import ExitCosts, count_exits, time_exits
from zoo.exits.model import NEVER, EarlyExits, confidence
from zoo.extraction.copying import unwrapped
from zoo.util.checks import check_number, short_repr

ACCURACY_LOSS = 0.5  # Points.
_TRIED = 200


class Answers(NamedTuple):
    """For each image: its `label`, its `confidence` at each early exit, and whether each head is `right`."""

    labels: Tensor
    confidence: Tensor
    right: Tensor

    @classmethod
    def of(cls, logits: Sequence[Tensor], labels: Tensor) -> "Answers":
        right = [(each.argmax(1) == labels) & ~each.isnan().any(1) for each in logits]
        sure = torch.stack([confidence(each) for each in logits[:-1]], 1)
        return cls(labels.cpu(), sure.cpu(), torch.stack(right, 1).cpu())

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        if not sum(len(part.labels) for part in parts):
            raise InputError("there are no images to set the thresholds on")
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Outcome(NamedTuple):
    """What a `threshold` does to some images: their `accuracy`, and the `shares` of them that leave by each exit.

    `lost` is the points of accuracy that they lose against the model's own head, and `error` its standard error.
    `resolution` is the most points that one image counts for.
    """

    threshold: float
    accuracy: float
    shares: list[float]
    lost: float
    error: float
    resolution: float

    def cost(self, costs: ExitCosts) -> float:
        """The mean over the images."""
        each = zip(self.shares, costs.by_exit, strict=True)
        return costs.whole if self.threshold > 1 else sum(share * cost for share, cost in each)


def outcome(answers: Answers, threshold: float, balanced: bool = False) -> Outcome:
    """With `balanced`, each class counts alike in what is lost."""
    labels, sure, right = answers
    exits = nn.functional.pad(sure >= threshold, (0, 1), value=True).byte().argmax(1)
    now = right.gather(1, exits[:, None])[:, 0].double()
    weights = 1 / labels.bincount()[labels].double() if balanced else torch.ones_like(now)
    lost = 100 * (right[:, -1].double() - now) * weights / weights.sum()
    shares = exits.bincount(minlength=right.shape[1]).double() / len(exits)
    resolution = float(100 * weights.max() / weights.sum())
    # As if one more image had differed: seeing none among n says little about a loss below 1 in n.
    error = math.hypot(lost.norm(), resolution) if threshold <= 1 else 0.0
    return Outcome(threshold, float(now.mean()), shares.tolist(), float(lost.sum()), error, resolution)


def tradeoff(answers: Answers, balanced: bool = False) -> list[Outcome]:
    """From a threshold of 0, where all leave at the first exit, to one at which the exits are off."""
    doubts = (1 - answers.confidence.nan_to_num().flatten().double()).sort().values
    picks = doubts[torch.linspace(0, len(doubts) - 1, _TRIED).long()].tolist()
    # Rounded, so that no image lies on a threshold, where the last bits of its logits would decide.
    tried = {round(1 - float(f"{doubt:.3g}"), 7) for doubt in picks}
    return [outcome(answers, threshold, balanced) for threshold in sorted({0.0, *tried, NEVER})]


def within_loss(outcomes: Sequence[Outcome], points: float, macs: ExitCosts) -> Outcome:
    """The cheapest that loses at most so much, with a standard error to spare: the cheapest of many is a lucky one."""
    shown = [e for e in reversed(outcomes) if e.threshold > 1 or max(e.lost + e.error, e.resolution) <= points]
    return min(shown, key=lambda each: each.cost(macs))


def within_latency(outcomes: Sequence[Outcome], target_ms: float, times: ExitCosts) -> Outcome:
    """The highest threshold that is fast enough. The most accurate would be a lucky one."""
    check_reachable(target_ms, times)
    return next(each for each in reversed(outcomes) if each.cost(times) <= target_ms or each is outcomes[0])


def caution(chosen: Outcome, images: int, points: float | None, times: ExitCosts) -> str | None:
    """A sentence, if exits that were set for a loss of so many `points` bring nothing."""
    if points is not None and chosen.threshold > 1 and points < chosen.resolution:
        return (
            f"the exits are off: {images:,} val images cannot show a loss below {chosen.resolution:.2g} points. "
            "Give more images, or a larger --exit-loss."
        )
    if chosen.threshold <= 1 and chosen.cost(times) >= times.whole:
        return (
            f"the exits save MACs but no time here: {chosen.cost(times):.4g} ms against {times.whole:.4g} ms "
            f"({times.measured_with}). If the model will run like this, set them by --exit-ms."
        )
    return None


def check_reachable(target_ms: float, times: ExitCosts) -> None:
    if target_ms < min(times.by_exit[0], times.whole):
        raise InputError(
            f"no threshold gives a mean of {target_ms:g} ms: an image takes {times.by_exit[0]:.4g} ms to the first "
            f"exit, and {times.whole:.4g} ms in the whole model ({times.measured_with})"
        )


def _answers(network: EarlyExits, batches: Iterable[Any]) -> tuple[Answers, Sequence[int]]:
    """With the size of the images."""
    parts, size, device = [], torch.Size(), next(network.parameters()).device
    with evaluating(network):
        for batch in batches:
            pair = isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(x, Tensor) for x in batch)
            if not pair or batch[0].ndim != 4 or batch[1].shape != batch[0].shape[:1] or batch[1].is_floating_point():
                raise InputError(
                    f"each batch must be images and their labels as whole numbers, not {short_repr(batch)}"
                )
            images, labels = (each.to(device) for each in batch)
            for label in labels[(labels < 0) | (labels >= network.num_classes)][:1].tolist():
                raise InputError(f"a batch has the label {label}, but the model has {network.num_classes} classes")
            parts.append(Answers.of(network.forward_all(images), labels))
            size = images.shape[1:]
    return Answers.joined(parts), size


def set_thresholds(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    accuracy_loss: float | None = None,
    target_ms: float | None = None,
    runtime: str | None = None,
) -> Outcome:
    """Sets `model.threshold` from validation images, for one of two aims. Not a collective.

    Returns what it does to those images: its `threshold`, their `accuracy`, the points `lost` against the model's own
    head, and the `shares` that leave by each exit.

    Args:
        model: from `add_early_exits`, and trained.
        batches: pairs of images and labels that it was not trained on, such as a `DataLoader`.
        accuracy_loss: the points of accuracy that may be lost: 0.5 by default. The cheapest such threshold is taken.
            n images cannot show a loss below 100 / n points, and the exits then stay off.
        target_ms: or the mean latency of one image, which is measured here, on the model's device.
        runtime: "torch" or "onnxruntime", for `target_ms`. By default ONNX Runtime on the CPU.
    """
    if not isinstance(network := unwrapped(model), EarlyExits):
        raise InputError(f"this {type(network).__name__} has no early exits; see zoo.add_early_exits")
    if target_ms is not None and accuracy_loss is not None:
        raise InputError("give one aim: accuracy_loss or target_ms")
    points = check_number("accuracy_loss", ACCURACY_LOSS if accuracy_loss is None else accuracy_loss, 0, 100)
    if target_ms is not None:
        check_number("target_ms", target_ms, 1e-12, 1e12)
    answers, size = _answers(network, batches)
    if target_ms is None:
        chosen = within_loss(tradeoff(answers), points, count_exits(network, size))
    else:
        chosen = within_latency(tradeoff(answers), target_ms, time_exits(network, size, runtime))
    network.threshold = chosen.threshold
    return chosen
