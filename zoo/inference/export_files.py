"""ONNX and torch.export files of a saved or named model."""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from zoo.deploy import write_exported, write_onnx
from zoo.errors import InputError
from zoo.inference.saved import open_model
from zoo.latency.onnx_export import import_extra
from zoo.runs.folder import locked
from zoo.util.console import say, warn
from zoo.util.files import check_writable

WRITERS = {".onnx": write_onnx, ".pt2": write_exported}


def check_packages(suffixes: Sequence[str]) -> None:
    for package in ("onnx", "onnxruntime") if ".onnx" in suffixes else ():
        import_extra(package)


def write_file(model: Any, path: Path) -> None:
    WRITERS[path.suffix](model, model.pretrained_cfg["input_size"], path)
    say(f"Wrote {path}")


def export_files(name: str, pretrained: bool, suffixes: Sequence[str], output: str | None, force: bool) -> None:
    """Beside a saved model's weights. For a name or a download, in the current folder."""
    check_packages(suffixes)
    saved = open_model(name, pretrained)
    if (place := saved.place) is None:
        folder, stem = Path(), re.sub(r"[^\w.-]+", "_", name.rstrip("/").rpartition("/")[2]).strip("_.-")[-100:]
    else:
        folder, stem = (place, "model") if place.is_dir() else (place.parent, place.stem.replace("config", "model"))
    folder = folder if output is None else Path(os.path.expanduser(output))
    paths = [folder / f"{stem or 'model'}{suffix}" for suffix in suffixes]
    # With --output a run is only read, and may be another user's.
    with locked(saved.run) if saved.run and (output is None or os.access(saved.run, os.W_OK)) else nullcontext():
        for path in paths:
            if os.path.lexists(path) and not force:
                raise InputError(f"{path} exists. Give --force to replace it, or another --output folder.")
            check_writable(path)
        if not saved.trained:
            warn(f"{name} has random weights. A name's published ones come with --pretrained.")
        for path in paths:
            write_file(saved.model, path)
    cfg = saved.model.pretrained_cfg
    shape = ", ".join(map(str, cfg["input_size"]))
    say(f"Input: float32 (batch, {shape}), from 0 to 1, less {list(cfg['mean'])}, divided by {list(cfg['std'])}")
