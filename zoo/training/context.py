"""What every part of a run shares: its settings, ranks and task, and the ways to read its data and store a model."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from router.tensors import map_tensors
from zoo.data import Split, steps_per_epoch
from zoo.extraction.recalibration import arguments
from zoo.save import save_model
from zoo.settings import Settings
from zoo.supernets import Output
from zoo.tasks import Objective, Task, task_for
from zoo.tasks.base import count_of
from zoo.tasks.teacher import Teacher
from zoo.training.world import World


def call(model: Any, inputs: Any) -> Any:
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def predictions(output: Any) -> Any:
    """What a model returned, without a supernet's latency."""
    return output.logits if isinstance(output, Output) else output


def split_batch(batch: Any, parts: int) -> list[Any]:
    return [map_tensors(lambda x: x.tensor_split(parts)[at], batch) for at in range(parts)] if parts > 1 else [batch]  # noqa: B023


@dataclass
class Context:
    """A run's settings, ranks and opened data, and the `task` that follows from them."""

    settings: Settings
    world: World
    data: Any
    corrupt: set[str] = field(default_factory=set)  # The files that this rank has skipped.
    objective: Objective = field(default_factory=Objective)
    teacher: Teacher | None = None

    @cached_property
    def task(self) -> Task:
        return task_for(self.data)(self.data, self.settings, self.objective)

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

    def placed(self, model: Any) -> Any:
        """The model, moved to this rank's device and into the task's memory format."""
        return model.to(self.world.device, memory_format=self.task.memory_format)

    def seed_for(self, *purpose: object) -> int:
        text = " ".join(map(str, (self.settings.seed, *purpose)))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")

    def reseed(self, *purpose: object) -> None:
        """Dropout and mixup then depend on the step and the rank alone, so a checkpoint need not hold generators."""
        seed = self.seed_for(*purpose, self.world.rank)
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        if self._on_gpu:
            torch.get_device_module(self.world.device).manual_seed(seed)

    def _loading(self) -> dict[str, Any]:
        share = {"rank": self.world.rank, "world_size": self.world.size}
        return share | {"workers": self.settings.workers, "pin_memory": self._on_gpu}

    def training(self, split: Split, purpose: str, start: int = 0, plain: bool = False) -> Generator[Any, None, None]:
        """This rank's share of each global batch. `plain` leaves RandAugment out."""
        return self.task.train_batches(split, self.seed_for(purpose), start, plain, **self._loading())

    def scoring(self, split: Split) -> Iterator[Any]:
        """This rank's share of the split. A batch is at most a training micro-batch, which is known to fit."""
        size = max(1, self.settings.batch_size // self.settings.accumulate)
        with closing(self.task.eval_batches(split, size, **self._loading())) as batches:
            yield from batches

    def tensors(self, batch: Any) -> tuple[Any, Any]:
        self.corrupt.update(batch.skipped)
        return self.task.tensors(batch, self.world.device)

    def micro_batches(self, inputs: Any, targets: Any) -> list[tuple[Any, Any, float]]:
        """Each with the weight that makes the ranks' mean of summed losses the global batch's mean loss."""
        parts, scale = (
            split_batch((inputs, targets), self.settings.accumulate),
            self.world.size / self.settings.batch_size,
        )
        return [(part, part_targets, count_of(part) * scale) for part, part_targets in parts]


def record_data(model: Any, data: Any) -> None:
    """Puts the labels and the preprocessing of training into the model's `pretrained_cfg`, where exports find them."""
    if preprocessing := data.preprocessing():
        model.pretrained_cfg = getattr(model, "pretrained_cfg", {}) | preprocessing


def save_trained(context: Context, model: nn.Module, folder: Path) -> None:
    record_data(model, context.data)
    save_model(model, folder, input_size=context.data.image_size)
