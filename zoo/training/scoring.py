"""Scores a network, and recalibrates its BatchNorm statistics."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from zoo.data import Batch, Split
from zoo.errors import InputError
from zoo.runs.accuracy import NO_ANSWER, Confusion
from zoo.training.context import Context
from zoo.training.world import check_stop

RECALIBRATION_IMAGES = 2048


class Score(NamedTuple):
    """Top-1 accuracy and mean cross-entropy, on so many images. `balanced` accuracy is set under --balance-classes."""

    accuracy: float
    loss: float
    images: int
    balanced: float | None = None

    @classmethod
    def of(cls, sums: Tensor, split: Split) -> "Score":
        correct, loss, images, _, *by_class = sums.tolist()
        if not images:
            raise InputError(f"none of the {len(split)} {split.name} images can be read")
        recall = [hits / count for hits, count in zip(by_class[::2], by_class[1::2], strict=True) if count]
        return cls(correct / images, loss / images, int(images), sum(recall) / len(recall) if recall else None)

    @property
    def merit(self) -> float:
        """What models are selected by. Plain accuracy would prefer the one that ignores the rare classes."""
        return self.accuracy if self.balanced is None else self.balanced

    def beats(self, other: "Score") -> bool:
        return (self.merit, -self.loss) > (other.merit, -other.loss)


@torch.no_grad()
def score_sums(
    context: Context,
    model: nn.Module,
    batches: Iterable[Batch],
    outputs: Tensor | None = None,
    confusion: Confusion | None = None,
) -> Tensor:
    """Top-1 hits, loss, images and top-5 hits, summed on the device. No collective.

    Under --balance-classes, each class's hits and images follow. `outputs` renumbers the labels. A `confusion` is
    added to, which waits for the device after each batch.
    """
    classes = len(context.data.classes) if context.settings.balance_classes else 0
    sums, training = torch.zeros(4 + 2 * classes, dtype=torch.float64, device=context.world.device), model.training
    model.eval()
    try:
        for batch in batches:
            check_stop()
            images, labels = context.tensors(batch)
            if len(labels):
                with context.autocast():
                    logits, labels = model(images).float(), labels if outputs is None else outputs[labels]
                # Stable, so that ties go to the lower class. NaNs have an order too, which is no answer.
                answers = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
                answers = answers.masked_fill(logits.isnan().any(1, keepdim=True), NO_ANSWER)
                hits = answers == labels[:, None]
                sums[0] += hits[:, 0].sum()
                sums[1] += nn.functional.cross_entropy(logits, labels, reduction="sum")
                sums[2] += len(labels)
                sums[3] += hits.sum()
                if classes:
                    sums.index_add_(0, 4 + 2 * labels, hits[:, 0].double())
                    sums.index_add_(0, 5 + 2 * labels, sums.new_ones(len(labels)))
                if confusion is not None:
                    confusion.update(zip(labels.tolist(), answers[:, 0].tolist(), strict=True))
    finally:
        model.train(training)
    return sums


def score(context: Context, model: nn.Module, split: Split) -> Score:
    """Collective. Counts each image once, whatever the number of ranks."""
    with context.world.raise_on_all_ranks():
        sums = score_sums(context, model, context.scoring(split))
    return Score.of(context.world.sum(sums), split)


def score_by_class(context: Context, model: nn.Module, split: Split) -> tuple[Score, Confusion]:
    """Collective. `score`, and the confusion matrix."""
    world, confusion = context.world, Confusion()
    with world.raise_on_all_ranks():
        sums = score_sums(context, model, context.scoring(split), confusion=confusion)
    return Score.of(world.sum(sums), split), sum(world.gather(confusion), Confusion())


def recalibration_batches(context: Context, images: int, unsharded: bool = False) -> Iterator[Batch]:
    count = -(-min(images, len(context.data.train)) // context.settings.batch_size)
    with closing(context.training(context.data.train, "recalibrate", plain=True, unsharded=unsharded)) as batches:
        yield from islice(batches, count)


def recalibrate_locally(context: Context, model: nn.Module, batches: Iterable[Batch], parts: int) -> None:
    def inputs() -> Iterator[Tensor]:
        for batch in batches:
            check_stop()
            yield from context.tensors(batch)[0].tensor_split(parts)

    with context.autocast():
        update_bn(inputs(), model)


def recalibrate(context: Context, model: nn.Module) -> None:
    """Collective. A supernet's statistics mix all its paths; this measures one path's own, on training images."""
    world = context.world
    with world.raise_on_all_ranks():
        batches = recalibration_batches(context, RECALIBRATION_IMAGES)
        recalibrate_locally(context, model, batches, context.settings.accumulate)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            world.sum(buffer).div_(world.size)
