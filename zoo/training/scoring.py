"""Scores a network, and recalibrates its BatchNorm statistics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from zoo import extraction
from zoo.data import Split
from zoo.runs.accuracy import Confusion
from zoo.tasks import Score
from zoo.tasks.base import count_of
from zoo.tasks.classification import answers, classifies
from zoo.training.context import Context, call, split_batch
from zoo.training.world import check_stop

RECALIBRATION_IMAGES = 2048


@torch.no_grad()
def score_sums(
    context: Context,
    model: nn.Module,
    batches: Iterable[Any],
    outputs: Tensor | None = None,
    confusion: Confusion | None = None,
) -> Tensor:
    """The task's sums, on the device. No collective.

    `outputs` renumbers the labels. A `confusion` is added to, which waits for the device after each batch.
    """
    sums, training = context.task.empty_sums(context.world.device), model.training
    model.eval()
    try:
        for batch in batches:
            check_stop()
            inputs, targets = context.tensors(batch)
            if count := count_of(inputs):
                with context.autocast():
                    found, targets = call(model, inputs), targets if outputs is None else outputs[targets]
                    context.task.add_sums(sums, found, targets, count)
                if confusion is not None and classifies(found, targets) and targets.ndim == 1:
                    confusion.update(zip(targets.tolist(), answers(found)[:, 0].tolist(), strict=True))
    finally:
        model.train(training)
    return sums


def score(
    context: Context,
    model: nn.Module,
    split: Split,
    batches: Iterable[Any] | None = None,
    confusion: Confusion | None = None,
) -> Score:
    """Collective. Counts each sample once, whatever the number of ranks. `batches` are this rank's, if already read."""
    with context.world.raise_on_all_ranks():
        sums = score_sums(context, model, context.scoring(split) if batches is None else batches, confusion=confusion)
    return Score.of(context.world.sum(sums), split)


def recalibration_batches(context: Context, images: int) -> Iterator[Any]:
    count = -(-min(images, len(context.data.train)) // context.settings.batch_size)
    with closing(context.training(context.data.train, "recalibrate", plain=True)) as batches:
        yield from islice(batches, count)


def recalibrate(
    context: Context,
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    measure: Callable[[Any, Any], None] = extraction.recalibrate,
) -> None:
    """Collective. A supernet's statistics mix all its routes; this measures one route's own, on training images."""

    def inputs() -> Iterator[Any]:
        for batch in recalibration_batches(context, RECALIBRATION_IMAGES) if batches is None else batches:
            check_stop()
            yield from split_batch(context.tensors(batch)[0], context.settings.accumulate)

    world = context.world
    with world.raise_on_all_ranks(), context.autocast():
        measure(model, inputs())
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            world.sum(buffer).div_(world.size)
