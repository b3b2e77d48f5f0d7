"""Linear probes: one forward pass of a trained network over some training images, and a head fitted to its features."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.data import Batch
from zoo.extraction import recalibrate
from zoo.models.heads import classifiers_of
from zoo.models.truncated import PooledLinear
from zoo.outlines.halving import Trial
from zoo.outlines.trials import CONFIDENCE
from zoo.training.context import Context
from zoo.transfer.ridge import Ridge
from zoo.transfer.statistics import adopt_statistics

FOR_RANKING, FOR_A_HEAD = 1024, 2048  # Images, or with many classes:
_PER_CLASS, _MOST = 4, 4096
# A fitted head's share of the learning rate. Its many inputs are all positive, so Adam's usual step would undo the fit.
HEAD_LR_SCALE = 0.03
_BATCH = 64
_MODESTY = 0.5  # A head is too sure of the images that it was fitted to, which would then teach the network little.
_FEW = 256  # Images, for BatchNorm statistics and for the test of flips.

Reader = Callable[[Tensor], Tensor]


class Sample:
    """Some of the training images, read once. Nothing here is a collective."""

    def __init__(self, context: Context, images: int) -> None:
        settings, split = context.settings, context.data.train
        self.context, self.classes = context, len(context.data.classes)
        split = replace(split, indices=np.random.default_rng(context.seed_for("probe")).permutation(split.indices))
        if settings.balance_classes:  # The classes take turns.
            by_class = np.argsort(labels := split.labels, kind="stable")
            turn = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
            split = replace(split, indices=split.indices[by_class[np.argsort(turn, kind="stable")]])
        split = replace(split, indices=split.indices[: max(images, min(_MOST, _PER_CLASS * self.classes))])
        # No more at once than a rank's micro-batch, which is known to fit with its gradients.
        self._size = min(_BATCH, max(2, settings.batch_size // (settings.accumulate * context.world.size)) * 4)
        with closing(context.task.eval_batches(split, self._size, workers=settings.workers)) as batches:
            self._batches: list[Batch] = [batch for batch in batches if len(batch.labels)]
        self.labels = torch.cat([batch.labels for batch in self._batches])

    def inputs(self, most: int = _MOST) -> Iterator[Tensor]:
        for batch in self._batches[: -(-most // self._size)]:
            yield self.context.tensors(batch)[0]

    def adapt(self, model: nn.Module) -> None:
        """Readies trained weights for these images, so that training mode computes what eval mode does."""
        with self.context.autocast():
            adopt_statistics(model, self.inputs(_FEW))

    def recalibrate(self, model: nn.Module) -> None:
        """For a network that has been pruned."""
        if batches := [images for images in self.inputs(_FEW) if len(images) > 1]:
            with self.context.autocast():
                recalibrate(model, batches)

    @torch.no_grad()
    def features(
        self, model: nn.Module, head: nn.Module, readers: list[Reader], mirrored: bool = False
    ) -> list[Tensor]:
        """What each reader makes of the head's input, for all the images or, `mirrored`, for the first few."""
        rows: list[list[Tensor]] = []
        hook = head.register_forward_pre_hook(lambda _, x: rows.append([read(x[0]).float().cpu() for read in readers]))
        with hook, self.context.autocast():
            for images in self.inputs(_FEW if mirrored else _MOST):
                model(images.flip(-1) if mirrored else images)
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    def trial(self, logits: Tensor, mirrored: Tensor | None = None) -> Trial:
        """A probe's logits as a trial of no steps. With `mirrored` ones, it holds only those images."""
        mirrored = logits if mirrored is None else mirrored
        logits, labels = logits[: len(mirrored)], self.labels[: len(mirrored)]
        others = labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]
        pairs = (logits, labels), (mirrored, labels), (logits, others)
        losses, flips, guessing = (F.cross_entropy(x, y, reduction="none").double().numpy() for x, y in pairs)
        accuracy = float((logits.argmax(1) == labels).double().mean())
        return Trial(0, accuracy, losses, flips, guessing, CONFIDENCE)


def heads_of(model: Any) -> list[nn.Linear]:
    """Those of its classifiers that a regression can fit."""
    return [head for head in classifiers_of(model) if isinstance(head, nn.Linear)]


def reader_of(head: nn.Module) -> Reader:
    """From a head's input to the vector that its weights multiply."""
    return head.pool if isinstance(head, PooledLinear) else lambda x: x.flatten(1)


@torch.no_grad()
def set_head(head: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    head.weight.copy_(_MODESTY * weight)
    if head.bias is not None:
        head.bias.copy_(_MODESTY * bias)


@torch.no_grad()
def fit_head(model: Any, sample: Sample) -> bool:
    """Fits the classifier of a model in eval mode, unless the one that it has is better. Says whether it did."""
    fitted = False
    for head in heads_of(model):
        found = sample.features(model, head, [reader_of(head)])
        if not found or found[0].shape != (len(sample.labels), head.in_features):  # It classifies each position.
            continue
        ridge = Ridge(found[0], sample.labels, sample.classes)
        own = F.linear(found[0], head.weight.float().cpu(), None if head.bias is None else head.bias.float().cpu())
        if not sample.trial(own).loss <= sample.trial(ridge.logits).loss:
            set_head(head, ridge.weight, ridge.bias)
            fitted = True
    return fitted
