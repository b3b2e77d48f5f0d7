"""What every part of a run shares: its settings, ranks and data, and the ways to read that data and store a model."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import router
from zoo.data import Augment, Batch, Data, Split, eval_batches, steps_per_epoch, to_device, train_batches
from zoo.save import save_model
from zoo.settings import Settings
from zoo.training.teacher import Teacher
from zoo.training.world import World
from zoo.util.files import atomic_write


@dataclass
class Context:
    """A run's settings, ranks and data."""

    settings: Settings
    world: World
    data: Data
    corrupt: set[str] = field(default_factory=set)  # The files that this rank has skipped.
    own_model: bool = False  # Whether the model is made of the user's own classes.
    teacher: Teacher | None = None

    @property
    def per_epoch(self) -> int:
        return steps_per_epoch(self.data.train, self.settings.batch_size)

    @property
    def _on_gpu(self) -> bool:
        return self.world.device.type != "cpu"

    @property
    def amp_dtype(self) -> torch.dtype | None:
        if self.settings.amp == "auto" and self._on_gpu:
            native = torch.get_device_module(self.world.device).is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if native else torch.float16
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.settings.amp)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self.amp_dtype
        return torch.autocast(self.world.device.type, dtype, enabled=dtype is not None)

    def seed_for(self, *purpose: object) -> int:
        text = " ".join(map(str, (self.settings.seed, *purpose)))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")

    def reseed(self, *purpose: object, same_on_all_ranks: bool = False) -> None:
        """Dropout and mixup then depend on the step and the rank alone, so a checkpoint need not hold generators."""
        seed = self.seed_for(*purpose, 0 if same_on_all_ranks else self.world.rank)
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        if self._on_gpu:
            torch.get_device_module(self.world.device).manual_seed(seed)

    def _loading(self, unsharded: bool) -> dict[str, Any]:
        share = {} if unsharded else {"rank": self.world.rank, "world_size": self.world.size}
        return share | {"workers": self.settings.workers, "pin_memory": self._on_gpu}

    def training(
        self, split: Split, purpose: str, start: int = 0, plain: bool = False, unsharded: bool = False
    ) -> Generator[Batch, None, None]:
        """This rank's share of each global batch, or all of it if `unsharded`. `plain` leaves RandAugment out."""
        settings = self.settings
        augment = Augment(settings.crop, settings.flip, None if plain else settings.rand_augment)
        order: dict[str, Any] = {"batch_size": settings.batch_size, "seed": self.seed_for(purpose), "start": start}
        return train_batches(
            self.data, split, augment=augment, balance=settings.balance_classes, **order, **self._loading(unsharded)
        )

    def scoring(self, split: Split, unsharded: bool = False) -> Iterator[Batch]:
        """Each image once. A batch is at most a training micro-batch, which is known to fit."""
        size = max(1, self.settings.batch_size // self.settings.accumulate // (self.world.size if unsharded else 1))
        with closing(eval_batches(self.data, split, batch_size=size, **self._loading(unsharded))) as batches:
            yield from batches

    def tensors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.corrupt.update(batch.skipped)
        return to_device(batch, self.data, self.world.device)

    def micro_batches(self, images: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor, float]]:
        """Each with the weight that makes the ranks' mean of summed losses the global batch's mean loss."""
        parts, scale = self.settings.accumulate, self.world.size / self.settings.batch_size
        pairs = zip(images.tensor_split(parts), targets.tensor_split(parts), strict=True)
        return [(part, labels, len(part) * scale) for part, labels in pairs]


def record_data(model: Any, data: Data) -> None:
    """Puts the labels and the preprocessing of training into the model's `pretrained_cfg`, where exports find them."""
    model.pretrained_cfg = getattr(model, "pretrained_cfg", {}) | data.preprocessing()


def save_trained(context: Context, model: Any, folder: Path) -> None:
    """A model of the user's own classes has no config that could build it: only its weights are stored."""
    data = context.data
    if not context.own_model:
        record_data(model, data)
        save_model(model, folder, input_size=data.image_size)
        return
    state = {key: value.cpu().contiguous().clone() for key, value in router.strip(model.state_dict()).items()}
    atomic_write(folder / "model.safetensors", safetensors.torch.save(state))
