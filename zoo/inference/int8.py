"""`zoo export --int8`: quantizes a model on its data, compares it with the float one, and writes it if it is good."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.data import Split
from zoo.data.dataset import generator
from zoo.deploy.quantize import Batches, quantize
from zoo.deploy.runtime import OnnxModel
from zoo.errors import InputError
from zoo.inference.compare import as_table, compare
from zoo.inference.evaluate import Selection, select
from zoo.inference.saved import Saved, check_classifier, context_for, one_process
from zoo.util.console import say, warn
from zoo.util.files import atomic_write

CALIBRATION_IMAGES, VALIDATION_IMAGES = 512, 2000
MOST_LOST = 0.02
_BATCH = 16  # In calibration, every activation of a batch is held at once.


def images_for(saved: Saved, flags: dict[str, Any]) -> Selection:
    """Training images to calibrate on, and others to score. Refuses now what would fail after the slow part."""
    check_classifier(saved)
    images = select(saved.run, flags, None, warn, hold_out=True)
    if images.train is None:
        raise InputError(f"--int8 calibrates on training images, and {images.source.name} has none. Give other --data.")
    images.outputs(saved, lambda _: None)
    try:
        return replace(images.new_to(saved, warn), only_new=False)
    except InputError:
        warn("the weights were trained on these images, so read only the difference between the two accuracies")
        return replace(images, only_new=False)


def _drawn(saved: Saved, images: Selection, split: Split, most: int) -> tuple[Batches, int]:
    """Images from all over the split, framed as they will be in use, and their number. They are decoded once."""
    split = replace(split, indices=generator(0, "calibrate").permutation(split.indices)[:most])
    settings = replace(images.settings, batch_size=_BATCH, accumulate=1)
    context = context_for(saved.model, settings, one_process("cpu"), split)
    # Copies, since each batch from a worker would keep a file open.
    kept = [
        replace(b, images=b.images.clone(), labels=b.labels.clone()) for b in context.scoring(split) if len(b.labels)
    ]
    if not kept:
        raise InputError(f"none of the {len(split):,} {split.name} images tried can be read")
    outputs = replace(images, splits=[split]).outputs(saved, lambda _: None) if split.name == "val" else {}

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, labels in map(context.tensors, kept):
            yield pixels, torch.tensor([outputs.get(label, 0) for label in labels.tolist()])

    return batches, sum(len(batch.labels) for batch in kept)


def write_int8(saved: Saved, content: bytes, images: Selection, path: Path, force: bool) -> None:
    """`content` is the float file's."""
    assert images.train is not None and images.val is not None
    before = replace(saved, name="float", model=OnnxModel(content))
    calibration, calibrated = _drawn(before, images, images.train, CALIBRATION_IMAGES)
    validation, validated = _drawn(before, images, images.val, VALIDATION_IMAGES)
    best = quantize(before.model, calibration, validation)
    say(f"Calibrated on {calibrated:,} training images of {images.source.name}")
    say(
        f"Chosen on {validated:,} val images: weights of {7 if best.recipe.reduce_range else 8} bits, "
        f"and {len(best.recipe.in_float)} of {best.layers} layers in float"
    )
    pairs = [(before, images), (replace(saved, name="int8", model=best.model), images)]
    comparison = compare(pairs, one_process("cpu"), "onnxruntime", warn)
    for line in as_table(comparison):
        say(line)
    old, new = comparison["models"]
    say(
        f"int8 against float: {100 * (new['top1'] - old['top1']):+.2f} points of top-1, "
        f"{new['ms'] / old['ms']:.2f} times the latency, {new['bytes'] / old['bytes']:.2f} times the size"
    )
    lost, split = max((old["top1"] - new["top1"], images.name), (best.lost, "val"))
    if lost > MOST_LOST + 1e-9:
        loss = f"int8 loses {100 * lost:.2f} points on the {split} images, more than {100 * MOST_LOST:g}"
        if not force:
            raise InputError(f"{path} was not written: {loss}. Deploy the float file, or give --force to write it.")
        warn(loss)
    if new["ms"] > old["ms"]:
        warn("the int8 file is slower than the float one on this CPU. Time both where they will run.")
    say(f"Wrote {atomic_write(path, best.model.content)}")
