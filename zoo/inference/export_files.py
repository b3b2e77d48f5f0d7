"""ONNX, int8 ONNX and torch.export files of a saved or named model."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.data import Split
from zoo.data.dataset import generator
from zoo.deploy.quantize import quantize
from zoo.deploy.runtime import OnnxModel
from zoo.deploy.writers import to_onnx, write_exported
from zoo.errors import InputError
from zoo.inference.classes import output_names
from zoo.inference.compare import as_table, compare
from zoo.inference.evaluate import Selection, select
from zoo.inference.saved import Saved, check_classifier, context_for, one_process, open_model
from zoo.latency.onnx_export import import_extra
from zoo.runs.folder import locked
from zoo.util.console import say, warn
from zoo.util.files import atomic_write, check_writable

ONNX, INT8, PROGRAM = SUFFIXES = ".onnx", ".int8.onnx", ".pt2"
CALIBRATION_IMAGES = 512
_CALIBRATION_BATCH = 16  # Every activation of a batch is held at once.


def check_packages(suffixes: Sequence[str]) -> None:
    for package in ("onnx", "onnxruntime") if {ONNX, INT8}.intersection(suffixes) else ():
        import_extra(package)


def _int8_images(saved: Saved, flags: dict[str, Any]) -> Selection:
    """Training images to calibrate on, and others to score. Refuses now what would fail after the slow part."""
    check_classifier(saved)
    images = select(saved.run, flags, None, warn, hold_out=True)
    if images.train is None:
        raise InputError(f"--int8 calibrates on training images, and {images.source.name} has none. Give other --data.")
    images.outputs(saved, lambda _: None)
    return images


def _calibration(model: OnnxModel, images: Selection) -> Iterator[Tensor]:
    """Training images from all over the split, framed as they will be in use."""
    assert images.train is not None
    drawn = generator(0, "calibrate").permutation(images.train.indices)[:CALIBRATION_IMAGES]
    split, count = Split("train", images.train.store, drawn), 0
    settings = replace(images.settings, batch_size=_CALIBRATION_BATCH, accumulate=1)
    context = context_for(model, settings, one_process("cpu"), split)
    for batch in context.scoring(split):
        if len(batch.labels):
            count += len(batch.labels)
            yield context.tensors(batch)[0]
    if not count:
        raise InputError(f"none of the {len(split):,} training images tried can be read")
    say(f"Calibrated on {count:,} training images of {images.source.name}")


def _write_int8(saved: Saved, content: bytes, images: Selection, path: Path) -> None:
    """Writes the file, better or not, and says how it compares."""
    before = OnnxModel(content)
    after = quantize(before, _calibration(before, images))
    pairs = [(replace(saved, name=name, model=model), images) for name, model in (("float", before), ("int8", after))]
    comparison = compare(pairs, one_process("cpu"), "onnxruntime", warn)
    say(f"Wrote {atomic_write(path, after.content)}")
    for line in as_table(comparison):
        say(line)
    old, new = comparison["models"]
    say(
        f"int8 against float: {100 * (new['top1'] - old['top1']):+.2f} points of top-1, "
        f"{new['ms'] / old['ms']:.2f} times the latency, {new['bytes'] / old['bytes']:.2f} times the size"
    )


def write_files(saved: Saved, paths: Mapping[str, Path], flags: dict[str, Any]) -> None:
    """`paths` has a path for each suffix that is wanted. `flags` are checked settings: data and skip_corrupt."""
    model, shape = saved.model, saved.model.pretrained_cfg["input_size"]
    images = _int8_images(saved, flags) if INT8 in paths else None
    content = functools.cache(lambda: to_onnx(model, shape, classes=output_names(saved) or None))
    if ONNX in paths:
        say(f"Wrote {atomic_write(paths[ONNX], content())}")
    if PROGRAM in paths:
        say(f"Wrote {write_exported(model, shape, paths[PROGRAM])}")
    if images:
        _write_int8(saved, content(), images, paths[INT8])


def export_files(
    name: str, pretrained: bool, suffixes: Sequence[str], output: str | None, flags: dict[str, Any], force: bool
) -> None:
    """Beside a saved model's weights. For a name or a download, in the current folder."""
    check_packages(suffixes)
    saved = open_model(name, pretrained)
    if isinstance(saved.model, OnnxModel):
        raise InputError(f"{name} is already exported. Give the run, saved model or name that it came from.")
    if (place := saved.place) is None:
        folder, stem = Path(), re.sub(r"[^\w.-]+", "_", name.rstrip("/").rpartition("/")[2]).strip("_.-")[-100:]
    else:
        folder, stem = (place, "model") if place.is_dir() else (place.parent, place.stem.replace("config", "model"))
    folder = folder if output is None else Path(os.path.expanduser(output))
    paths = {suffix: folder / f"{stem or 'model'}{suffix}" for suffix in suffixes}
    # With --output a run is only read, and may be another user's.
    with locked(saved.run) if saved.run and (output is None or os.access(saved.run, os.W_OK)) else nullcontext():
        for path in paths.values():
            if os.path.lexists(path) and not force:
                raise InputError(f"{path} exists. Give --force to replace it, or another --output folder.")
            check_writable(path)
        if not saved.trained and INT8 not in paths:
            warn(f"{name} has random weights. A name's published ones come with --pretrained.")
        write_files(saved, paths, flags)
    cfg = saved.model.pretrained_cfg
    shape = ", ".join(map(str, cfg["input_size"]))
    say(f"Input: float32 (batch, {shape}), from 0 to 1, less {list(cfg['mean'])}, divided by {list(cfg['std'])}")


def refresh_files(
    folder: Path, suffixes: Sequence[str], flags: dict[str, Any], force: bool, new_weights: bool = False
) -> None:
    """For a model in a run whose lock is held. With `new_weights`, no file is left that holds the old ones."""
    paths = {}
    for suffix in SUFFIXES:
        exists = (path := folder / f"model{suffix}").exists()
        if (suffix in suffixes and (force or not exists)) or (exists and new_weights):
            paths[suffix] = path
        elif suffix in suffixes:
            say(f"Kept {path}")
    if paths:
        write_files(open_model(str(folder), False), paths, flags)
