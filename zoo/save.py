"""Writes a model as a folder: in our format, or in the ProxylessNAS authors'."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import router
from router.handshake import local_models
from zoo.errors import InputError, naming
from zoo.extraction.copying import unwrapped
from zoo.factory import create_model
from zoo.models.network import Network
from zoo.pretrained import authors
from zoo.pretrained.authors_keys import to_authors_keys
from zoo.pretrained.config import CONFIG_NAME, WEIGHTS_NAME, Config, format_config
from zoo.pretrained.own import ROUTE_NAME, format_own, is_own
from zoo.pretrained.recipe import describe, pool_of
from zoo.pretrained.sameness import difference
from zoo.pretrained.sources import read_config
from zoo.util.download import file_hash
from zoo.util.files import atomic_write, draft_in, publish
from zoo.util.text import read_json


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Copies, because safetensors refuses channels-last tensors and tied ones. The stream is no weight."""
    state = {key.replace("_orig_mod.", ""): value for key, value in router.strip(model.state_dict()).items()}
    return {key: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, value in state.items()}


def _same_model(old: Path, new: Path) -> bool:
    try:
        before, after = (replace(read_config(path), weights_hash=None) for path in (old, new))
    except InputError:
        return False
    return before == after


@contextmanager
def _staged(folder: Path, config_name: str, weights_name: str) -> Iterator[Path]:
    """A hidden folder to write both files in. Wherever this is killed, no config sits beside another's weights."""
    try:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"cannot save a model in {folder}: it is a file")
        with draft_in(folder if folder.is_dir() else folder.parent) as stage:
            stage.mkdir()
            yield stage
            shutil.copymode(stage / config_name, stage / weights_name)  # safetensors makes its file private.
            if not folder.is_dir():
                with suppress(OSError):  # Another rank may have just made it. Any other fault shows again below.
                    return publish(stage, folder)
            if not _same_model(folder / config_name, stage / config_name):
                (folder / config_name).unlink(missing_ok=True)
            if weights_name == WEIGHTS_NAME:  # The other kind of model names its weights alike.
                (folder / (ROUTE_NAME if config_name == CONFIG_NAME else CONFIG_NAME)).unlink(missing_ok=True)
            for name in (weights_name, config_name):
                publish(stage / name, folder / name)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot save a model in {folder}: {getattr(error, 'strerror', None) or error}") from error


def _floats(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values
    return [values] if isinstance(values, int | float) else values


def _input_size(size: Any, in_chans: int | None) -> Any:
    if in_chans is None:
        if not isinstance(size, Sequence) or len(size) != 3:
            raise InputError(f"for a model of your own, input_size must be (channels, height, width), not {size!r}")
        return tuple(size)
    if isinstance(size, int):
        return (in_chans, size, size)
    if isinstance(size, Sequence) and len(size) == 3 and size[0] != in_chans:
        raise InputError(f"input_size {tuple(size)} does not start with the model's {in_chans} input channels")
    return (in_chans, *size) if isinstance(size, Sequence) and len(size) == 2 else size


def _check_opens(model: nn.Module, stage: Path, folder: Path) -> None:
    """Raises unless `create_model` opens what was written as this model. The generators and other ranks see nothing."""
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), local_models(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if changed := difference(model, create_model(stage)):
                raise InputError(f"it was edited: {changed}")
    except InputError as error:
        reason = str(error).replace(f"{stage}{os.sep}", "")
        raise InputError(
            f"{folder} was not written, because create_model could not open it: {reason}. "
            "If you changed the model's layers, save its state_dict instead"
        ) from error


def has_config(model: nn.Module) -> bool:
    """Whether `save_model` can write it with a config: it is one of the zoo's, and has not been edited."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_folder(model, describe(model), Path(folder, "model"))
    except InputError:
        return False
    return True


def _write_weights(model: nn.Module, stage: Path) -> None:
    # One metadata key only: safetensors writes several in varying order.
    safetensors.torch.save_file(_tensors(model), stage / WEIGHTS_NAME, metadata={"format": "pt"})


def write_folder(model: nn.Module, config: Config, folder: str | os.PathLike[str]) -> Path:
    folder = Path(folder).expanduser()
    config = replace(config, weights=WEIGHTS_NAME)
    format_config(config)  # Refuses bad values before the slow part.
    with _staged(folder, CONFIG_NAME, WEIGHTS_NAME) as stage:
        _write_weights(model, stage)
        config.weights_hash = file_hash(stage / WEIGHTS_NAME)
        (stage / CONFIG_NAME).write_bytes(format_config(config).encode())
        _check_opens(model, stage, folder)
    return folder


def save_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    input_size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Path:
    """Writes `config.json` and `model.safetensors`, which `create_model(folder)` opens. Returns the folder.

    The keywords record what the model was trained on, in place of what its `pretrained_cfg` says. `input_size` is a
    side, (height, width) or (channels, height, width). Equal weights give equal bytes. Other files are left alone.

    A model that was edited in a way that no config describes is refused. A network from `zoo.extract`, or from a search
    over your own modules, gets a `route.json` in place of the config: `create_model(folder, model=yours)` opens it.
    """
    model = unwrapped(model)
    config = None if is_own(model) else describe(model)
    cfg = config.pretrained_cfg if config else dict(getattr(model, "pretrained_cfg", {}))
    if input_size is not None:
        cfg["input_size"] = _input_size(input_size, config.in_chans if config else cfg.get("input_size", [None])[0])
        for key in ("test_input_size", "test_crop_pct"):
            cfg.pop(key, None)
    given: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "mean": (mean, _floats),
        "std": (std, _floats),
        "label_names": (classes, lambda names: [str(name) for name in names]),
    }
    cfg.update({key: convert(value) for key, (value, convert) in given.items() if value is not None})
    if config is None:
        with _staged(folder := Path(folder).expanduser(), ROUTE_NAME, WEIGHTS_NAME) as stage:
            _write_weights(model, stage)
            (stage / ROUTE_NAME).write_bytes(format_own(model, cfg).encode())
        return folder
    if classes is not None and len(classes) != config.num_classes:
        raise InputError(f"classes has {len(classes)} names, but the model has {config.num_classes} classes")
    return write_folder(model, config, folder)


def save_proxylessnas(model: nn.Module, folder: str | os.PathLike[str]) -> Path:
    """Writes a fixed MBConv network in the ProxylessNAS authors' layout: `net.config`, `net.pth` and `run.config`."""
    model, folder = unwrapped(model), Path(folder).expanduser()
    if not isinstance(model, Network):
        raise InputError(
            f"the authors' format holds fixed MBConv networks, not a {type(model).__name__}; export a supernet first"
        )
    if named := next((block.name for block in model.architecture.blocks if block.name), None):
        raise InputError(f"the authors' format holds only MBConv blocks, and not the candidate {named!r}")
    if not model.num_classes or pool_of(model) != "avg":
        raise InputError("the authors' format needs a classifier after average pooling; call reset_classifier")
    state = to_authors_keys(_tensors(model), model.architecture)
    # PyTorch loads BatchNorm without its counter, and the authors' key lists have none.
    state = {key: value for key, value in state.items() if not key.endswith(".num_batches_tracked")}
    with _staged(folder, authors.CONFIG_NAME, authors.WEIGHTS_NAMES[0]) as stage:
        torch.save({"state_dict": state}, stage / authors.WEIGHTS_NAMES[0])
        (stage / authors.CONFIG_NAME).write_bytes(json.dumps(authors.authors_config(model), indent=4).encode() + b"\n")
        _check_opens(model, stage, folder)
    # Their config has no place for these. Once-for-All keeps the image size in this file, among a run's own keys.
    cfg, run = model.pretrained_cfg, folder / authors.RUN_CONFIG_NAME
    facts = {"image_size": cfg["input_size"][-1], "mean": list(cfg["mean"]), "std": list(cfg["std"])}
    with naming(run):
        atomic_write(run, json.dumps((read_json(run) if run.exists() else {}) | facts, indent=4) + "\n")
    return folder
