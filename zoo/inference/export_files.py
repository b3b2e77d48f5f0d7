"""ONNX, int8 ONNX and torch.export files of a saved or named model."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from zoo.deploy.runtime import OnnxModel
from zoo.deploy.writers import to_onnx, write_exported
from zoo.errors import InputError
from zoo.exits import EarlyExits
from zoo.inference.classes import output_names
from zoo.inference.int8 import images_for, write_int8
from zoo.inference.saved import Saved, open_model
from zoo.runs.folder import SUMMARY, locked
from zoo.runs.summary import Run
from zoo.util.console import say, warn
from zoo.util.download import file_hash
from zoo.util.files import atomic_write, check_writable, remove

ONNX, INT8, PROGRAM = SUFFIXES = ".onnx", ".int8.onnx", ".pt2"


def refuse_for_exits(saved: Saved, suffixes: Sequence[str]) -> None:
    """ONNX Runtime would calibrate and quantize only the layers before the first `If`."""
    for suffix, flag in ((INT8, "--int8"), (PROGRAM, "--torch-export")):
        if isinstance(saved.model, EarlyExits) and suffix in suffixes:
            raise InputError(
                f"{saved.name} has early exits, which {flag} cannot write. Give --onnx alone, or save the model "
                "without them: zoo.save_model(zoo.create_model(FOLDER).model, NEW_FOLDER)"
            )


def write_files(saved: Saved, paths: Mapping[str, Path], flags: dict[str, Any], force: bool = False) -> None:
    """`paths` has a path for each suffix that is wanted. `flags` are checked settings: data and skip_corrupt."""
    model, shape = saved.model, saved.model.pretrained_cfg["input_size"]
    images = images_for(saved, flags) if INT8 in paths else None
    content = functools.cache(lambda: to_onnx(model, shape, classes=output_names(saved) or None))
    if ONNX in paths:
        say(f"Wrote {atomic_write(paths[ONNX], content())}")
    if PROGRAM in paths:
        say(f"Wrote {write_exported(model, shape, paths[PROGRAM])}")
    if images:
        write_int8(saved, content(), images, paths[INT8], force)


def _left_by_search(saved: Saved, path: Path) -> bool:
    """Whether this is the ONNX file that a search wrote, untouched. Writing it again then loses nothing."""
    if not (saved.run and path.is_file() and (saved.run / SUMMARY).is_file()):
        return False
    return Run.open(saved.run).summary.get("onnx_hash") == file_hash(path)


def export_files(
    name: str,
    pretrained: bool,
    suffixes: Sequence[str],
    output: str | None,
    flags: dict[str, Any],
    force: bool,
    width: float | None = None,
) -> None:
    """Beside a saved model's weights. For a name or a download, in the current folder."""
    saved, mark = open_model(name, pretrained, width), "" if width is None else f"-w{width:g}"
    if isinstance(saved.model, OnnxModel):
        raise InputError(f"{name} is already exported. Give the run, saved model or name that it came from.")
    refuse_for_exits(saved, suffixes)
    if (place := saved.place) is None:
        folder, stem = Path(), re.sub(r"[^\w.-]+", "_", name.rstrip("/").rpartition("/")[2]).strip("_.-")[-100:]
    else:
        folder, stem = (place, "model") if place.is_dir() else (place.parent, place.stem.replace("config", "model"))
    folder = folder if output is None else Path(os.path.expanduser(output))
    paths = {suffix: folder / f"{stem or 'model'}{mark}{suffix}" for suffix in suffixes}
    # With --output a run is only read, and may be another user's.
    with locked(saved.run) if saved.run and (output is None or os.access(saved.run, os.W_OK)) else nullcontext():
        for suffix, path in paths.items():
            if os.path.lexists(path) and not force and not (suffix == ONNX and _left_by_search(saved, path)):
                raise InputError(f"{path} exists. Give --force to replace it, or another --output folder.")
            check_writable(path)
        if not saved.trained and INT8 not in paths:
            warn(f"{name} has random weights. A name's published ones come with --pretrained.")
        write_files(saved, paths, flags, force)
    cfg = saved.model.pretrained_cfg
    shape = ", ".join(map(str, cfg["input_size"]))
    if pixel_range := cfg.get("pixel_range"):
        say("Deep images: {:.6g} is 0, and {:.6g} is 1".format(*pixel_range))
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
    if new_weights and INT8 in paths:  # The new one may be refused.
        remove(paths[INT8])
    if paths:
        write_files(open_model(str(folder), False), paths, flags, force)
