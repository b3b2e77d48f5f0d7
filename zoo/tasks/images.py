"""Image classification, on the data that `--data` names."""

import os
from collections.abc import Generator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from timm.data import Mixup
from torch import Tensor

from zoo.data import Augment, Batch, Data, Split, check_unchanged, eval_batches, load_data, to_device, train_batches
from zoo.errors import InputError
from zoo.runs import rosters, seen
from zoo.runs.accuracy import Confusion, by_class, commonest_mistakes
from zoo.runs.checkpoints import Checkpoint
from zoo.settings import Settings
from zoo.tasks.base import Loss, Task
from zoo.tasks.teacher import Teacher, distillation_loss, with_lessons
from zoo.util.checks import one_line
from zoo.util.console import Console


class Images(Task):
    """Labelled images, with the trainer's augmentations, mixup and distillation."""

    data: Data
    memory_format = torch.channels_last

    @staticmethod
    def takes(data: Any) -> bool:
        return data is None or isinstance(data, str | os.PathLike | Data)

    @staticmethod
    def past(settings: Settings, folder: Path, saved: Checkpoint | None, console: Console) -> Any:
        return seen.past_of(settings, folder, saved, console.warn)

    @staticmethod
    def open(source: Any, settings: Settings, search: bool, image_size: int | None, past: Any) -> Data:
        Augment(rand_augment=settings.rand_augment)  # Refuses a misspelt one.
        size, seed, skip = settings.image_size or image_size, settings.seed, settings.skip_corrupt
        return load_data(source, image_size=size, seed=seed, search=search, skip_corrupt=skip, past=past)

    def check_unchanged(self, identity: dict[str, Any]) -> None:
        check_unchanged(identity, self.data)

    def train_batches(
        self, split: Split, seed: int, start: int, plain: bool, **loading: Any
    ) -> Generator[Batch, None, None]:
        settings = self.settings
        rand = None if plain else settings.rand_augment
        augment = Augment(settings.crop, settings.flip, rand, settings.shift, bool(settings.turn))
        order: dict[str, Any] = {"batch_size": settings.batch_size, "seed": seed, "start": start}
        return train_batches(self.data, split, augment=augment, balance=settings.balance_classes, **order, **loading)

    def eval_batches(self, split: Split, batch_size: int, **loading: Any) -> Generator[Batch, None, None]:
        return eval_batches(self.data, split, batch_size=batch_size, **loading)

    def tensors(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        return to_device(batch, self.data, device)

    def example(self) -> tuple[Tensor, Tensor]:
        side = self.data.image_size
        return torch.zeros(2, side, side, self.data.channels).permute(0, 3, 1, 2), torch.arange(2)

    def model_options(self) -> dict[str, int]:
        data = self.data
        return {"num_classes": len(data.classes), "in_chans": data.channels, "image_size": data.image_size}

    def misfit(self, error: Exception) -> InputError:
        size = f"{self.data.channels}x{self.data.image_size}x{self.data.image_size}"
        views = "view size" in str(error)
        advice = "Training is channels-last: use flatten or reshape" if views else "Try another --image-size"
        return InputError(f"the model cannot take {size} images ({one_line(error)}). {advice}.")

    def check_outputs(self, outputs: Any, targets: Any) -> None:
        classes, settings = len(self.data.classes), self.settings
        if self.objective.loss is None and (not isinstance(outputs, Tensor) or outputs.shape != (2, classes)):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(f"for 2 images of {classes} classes, the model must return logits, not {found}")
        if self.objective.loss and (settings.mixup or settings.cutmix or settings.teacher):
            raise InputError("mixup, cutmix and a teacher change what the labels are, so they cannot go with loss=")
        super().check_outputs(outputs, targets)

    @cached_property
    def _mixup(self) -> Mixup:
        """The loss does the smoothing."""
        return Mixup(self.settings.mixup, self.settings.cutmix, label_smoothing=0, num_classes=len(self.data.classes))

    def _mixed(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if (count := len(labels)) % 2:  # timm takes only even batches.
            images, labels = torch.cat([images, images[:1]]), torch.cat([labels, labels[:1]])
        images, targets = self._mixup(images, labels)
        return images[:count], targets[:count]

    def for_training(self, inputs: Tensor, targets: Tensor, teacher: Teacher | None) -> tuple[Tensor, Tensor, Loss]:
        settings = self.settings
        if settings.mixup or settings.cutmix:
            inputs, targets = self._mixed(inputs, targets)
        if teacher is None:
            return inputs, targets, self.loss
        taught = torch.cat([teacher(part) for part in inputs.tensor_split(settings.accumulate)])
        loss = partial(distillation_loss, weight=settings.distill, label_smoothing=settings.label_smoothing)
        return inputs, with_lessons(targets, taught), loss

    def summary(self, confusion: Confusion) -> dict[str, Any]:
        classes = self.data.classes
        own = {"balance_classes": self.settings.balance_classes, "left_out_copies": self.data.left_out}
        if not confusion:  # Under the user's own loss, the outputs need not be logits.
            return own
        return by_class(confusion, classes) | {"confusions": commonest_mistakes(confusion, classes)} | own

    def record(self, folder: Path) -> None:
        rosters.record(folder, self.data)

    def seen(self, rank: int, world_size: int) -> Any:
        return seen.share_of(self.data, rank, world_size)

    def save_seen(self, folder: Path, parts: list[Any]) -> None:
        seen.save(folder, parts)
