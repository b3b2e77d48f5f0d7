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
from zoo.training.context import Context
from zoo.training.world import check_stop

RECALIBRATION_IMAGES = 2048


class Score(NamedTuple):
    """Top-1 accuracy and mean cross-entropy, on so many images."""

    accuracy: float
    loss: float
    images: int

    @classmethod
    def of(cls, sums: Tensor, split: Split) -> "Score":
        correct, loss, images, _ = sums.tolist()
        if not images:
            raise InputError(f"none of the {len(split)} {split.name} images can be read")
        return cls(correct / images, loss / images, int(images))

    def beats(self, other: "Score") -> bool:
        return (self.accuracy, -self.loss) > (other.accuracy, -other.loss)


@torch.no_grad()
def score_sums(context: Context, model: nn.Module, batches: Iterable[Batch], outputs: Tensor | None = None) -> Tensor:
    """Top-1 hits, loss, images and top-5 hits, summed on the device. `outputs` renumbers the labels. No collective."""
    sums, training = torch.zeros(4, dtype=torch.float64, device=context.world.device), model.training
    model.eval()
    try:
        for batch in batches:
            check_stop()
            images, labels = context.tensors(batch)
            if len(labels):
                with context.autocast():
                    logits, labels = model(images).float(), labels if outputs is None else outputs[labels]
                # Stable, so that ties go to the lower class. NaNs have an order too, which is no answer.
                hits = logits.argsort(dim=1, descending=True, stable=True)[:, :5] == labels[:, None]
                hits &= ~logits.isnan().any(1, keepdim=True)
                sums[0] += hits[:, 0].sum()
                sums[1] += nn.functional.cross_entropy(logits, labels, reduction="sum")
                sums[2] += len(labels)
                sums[3] += hits.sum()
    finally:
        model.train(training)
    return sums


def score(context: Context, model: nn.Module, split: Split) -> Score:
    """Collective. Counts each image once, whatever the number of ranks."""
    with context.world.raise_on_all_ranks():
        sums = score_sums(context, model, context.scoring(split))
    return Score.of(context.world.sum(sums), split)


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
