"""Stores a trained model with what it must know of its data."""

from pathlib import Path
from typing import Any

import safetensors.torch

import router
from zoo.data.augment import centre_share
from zoo.pretrained.save import save_model
from zoo.training.context import Context
from zoo.util.files import atomic_write


def save_trained(context: Context, model: Any, folder: Path) -> None:
    """A model of the user's own classes has no config that could build it: only its weights are stored."""
    data = context.data
    if not context.own_model:
        # Scoring must see images as training did.
        model.pretrained_cfg = model.pretrained_cfg | {"interpolation": "bilinear", "crop_mode": "center"}
        model.pretrained_cfg["crop_pct"] = centre_share(data.image_size)
        save_model(model, folder, classes=data.classes, input_size=data.image_size, mean=data.mean, std=data.std)
        return
    state = {key: value.cpu().contiguous().clone() for key, value in router.strip(model.state_dict()).items()}
    atomic_write(folder / "model.safetensors", safetensors.torch.save(state))
