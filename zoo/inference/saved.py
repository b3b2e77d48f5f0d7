"""A trained model as a command is given it, the run's data, and the way to show the model images."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zoo.data import Data, Split
from zoo.data.augment import Framing
from zoo.data.probing import crop_notice, depth_notice
from zoo.deploy.runtime import OnnxModel
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.pretrained.config import CONFIG_NAME
from zoo.registry import REGISTRY
from zoo.runs.folder import MODEL, is_finished, is_run, run_around
from zoo.runs.summary import Run
from zoo.settings import Settings
from zoo.supernets import Supernet
from zoo.supernets.slimmable import at_width
from zoo.training.context import Context
from zoo.training.world import World


@dataclass(frozen=True)
class Saved:
    """`place` is its folder, config or ONNX file, if it is on this disk. `run` is the folder of its run."""

    name: str
    model: Any
    place: Path | None
    run: Path | None

    @property
    def trained(self) -> bool:
        return isinstance(self.model, OnnxModel) or bool(self.model.zoo_recipe.inherited)


def local_path(name: str, pretrained: bool) -> Path | None:
    """A registered name wins over a folder, as in `create_model`, unless that is a run named after its model."""
    path = Path(os.path.expanduser(name))
    if not name or not os.path.exists(path) or (name in REGISTRY and (pretrained or not is_run(path))):
        return None
    return path


def refuse_own_modules(folder: Path) -> None:
    if (folder / "model.safetensors").is_file() and not (folder / CONFIG_NAME).exists():
        raise InputError(
            f"{folder} has weights but no {CONFIG_NAME}, as after a search over your own modules, which only your "
            "code can build. For the result of zoo.search, call zoo.deploy.write_onnx(result.model, input_shape, "
            "'model.onnx'); zoo evaluate and zoo predict take that file."
        )


def open_model(name: str, pretrained: bool, width: float | None = None) -> Saved:
    """A run's folder stands for its model."""
    place = local_path(name, pretrained)
    if name.lower().endswith(".onnx") and not (place and place.is_dir()):
        if not (place and place.is_file()):
            raise InputError(f"there is no file {name}")
        return Saved(name, at_width(OnnxModel.open(place), width, name), place, run_around(place.parent))
    if place and is_run(place):
        place = Run.open(place).folder / MODEL
    run = run_around(place) if place else None
    if place and run:
        refuse_own_modules(place)
    model = create_model(place or name, pretrained)
    if isinstance(model, Supernet):
        command = run or f"{name}{' --pretrained' * (place is None)} --target-ms X"
        raise InputError(f"{name} is a supernet, which is many networks. Take one with: zoo export {command}")
    return Saved(name, at_width(model.eval(), width, name), place, run)


def open_classifier(name: str, pretrained: bool, width: float | None = None) -> Saved:
    return check_classifier(open_model(name, pretrained, width))


def check_classifier(saved: Saved) -> Saved:
    name = saved.name
    if saved.run and is_finished(saved.run) and Run.open(saved.run).summary.get("own_data"):
        raise InputError(
            f"{name} was trained on a data set of your own code's, so only that code can prepare its inputs. "
            "Score it in Python, as the `model` of zoo.search's result."
        )
    if not saved.trained:
        raise InputError(f"{name} has no trained weights. Give a run or a saved folder, or a name with --pretrained.")
    if not saved.model.num_classes:
        raise InputError(f"{name} has no classifier, so it gives features and not classes")
    if (channels := saved.model.pretrained_cfg["input_size"][0]) not in (1, 3):
        raise InputError(f"{name} takes {channels} channels, and images are read with 1 (grey) or 3 (colour)")
    return saved


def one_process(device: str) -> World:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("this command is one process, and WORLD_SIZE asks for more. Start it without a launcher.")
    world = World()
    world.use(device)
    return world


def context_for(model: Any, settings: Settings, world: World, split: Split) -> Context:
    """Reads images at the model's own size, channels, crop and normalisation. Moves the model to the device."""
    cfg = model.pretrained_cfg
    channels, height, width = cfg["input_size"]
    data = Data(
        name=split.name,
        classes=(),
        channels=channels,
        image_size=max(height, width),
        mean=tuple(cfg["mean"]),
        std=tuple(cfg["std"]),
        notice=None,
        identity={},
        train=split,
        arch=None,
        val=split,
        test=None,
        skip_corrupt=settings.skip_corrupt,
        framing=Framing.of_config(cfg, height, width),
        pixel_range=cfg.get("pixel_range"),
    )
    model.to(world.device, memory_format=torch.channels_last)
    return Context(settings, world, data)


def warn_of_misfits(data: Data, warn: Callable[[str], None]) -> None:
    """Says where a model's crop, or its range of values, would lose most of these images."""
    for notice in filter(
        None, (crop_notice(data.val.store, data.framing), depth_notice(data.val.store, data.pixel_range))
    ):
        warn(notice)
