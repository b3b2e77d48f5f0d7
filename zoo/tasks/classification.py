"""The loss and the metric of a task that is given no others: cross-entropy, and the share of right answers."""

from typing import Any

from torch import Tensor, nn

from zoo.runs.accuracy import NO_ANSWER

_IGNORED = -100  # The label that cross-entropy leaves out.


def cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, label_smoothing=label_smoothing)


def classifies(outputs: Any, targets: Any) -> bool:
    """Whether these are logits and their labels: one for each sample, or for each of its pixels or positions."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)) or targets.is_floating_point():
        return False
    return outputs.ndim > 1 and outputs.shape[1] > 1 and targets.shape == (len(outputs), *outputs.shape[2:])


def answers(logits: Tensor) -> Tensor:
    """The five likeliest classes. Ties go to the lower class. NaNs have an order too, which is no answer."""
    best = logits.float().argsort(dim=1, descending=True, stable=True)[:, :5]
    return best.masked_fill(logits.isnan().any(1, keepdim=True), NO_ANSWER)


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    """For each sample, the share of its labels that the first answer has right, and the second, up to the fifth."""
    right = (answers(logits) == labels.unsqueeze(1)).unsqueeze(-1).flatten(2).sum(2)
    return right.double() / (labels != _IGNORED).unsqueeze(-1).flatten(1).sum(1, keepdim=True).clamp(min=1)
