"""How something is timed, and on what."""

import importlib
import math
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, ConfigDict

from zoo.errors import InputError
from zoo.util.checks import short_repr
from zoo.util.schema import Int, validate_fields, within

GPU_BATCH = 64  # At batch 1 a GPU waits for the host, and every candidate costs the same.
MAX_GPU_BATCH = 1024  # Of 28 px, whose maps are then as large as those of 64 images of 224 px after their stem.


@dataclass(frozen=True)
class Setup:
    """How something is timed. Times are for one whole batch: by default of 1 on the CPU and 64 on other devices."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    device: Annotated[str, BeforeValidator(str)] = "cpu"
    runtime: Literal["torch", "onnxruntime"] = "torch"
    batch_size: Annotated[Int, within(1, 65536)] = None  # type: ignore[assignment]
    threads: Annotated[Int, within(1, 1024)] = 1

    def __post_init__(self) -> None:
        if self.batch_size is None:
            vars(self)["batch_size"] = 1 if str(self.device) == "cpu" else GPU_BATCH
        validate_fields(self)
        if not re.fullmatch(r"cpu|(?!cpu)[a-z]{2,16}(:\d{1,2})?", self.device):
            raise InputError(f"device must be cpu, or a GPU such as cuda or cuda:N, not {short_repr(self.device)}")
        if self.runtime == "onnxruntime" and self.device != "cpu":
            raise InputError(f"ONNX Runtime is timed on the CPU only; for {self.device}, fill in a CSV table")

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.runtime} on {self.device}, batch {self.batch_size}, {threads}"


def batch_for(device: str, image_size: int) -> int:
    """The batch at which to time images of this size. A GPU needs more small ones, or it only waits for launches."""
    if device == "cpu":
        return 1
    doublings = max(0, int(2 * math.log2(224 / image_size)))
    return min(GPU_BATCH << doublings, MAX_GPU_BATCH)


def usable_device(setup: Setup) -> torch.device:
    """The setup's device. Checked here and not in `Setup`, because a table measured on a GPU must open anywhere."""
    kind, _, index = setup.device.partition(":")
    if kind != "cpu":
        found = torch.accelerator.current_accelerator()
        count = torch.accelerator.device_count() if found is not None and found.type == kind else 0
        if int(index or 0) >= count:
            raise InputError(f"cannot time on {setup.device}: PyTorch sees {count} {kind} devices here")
    return torch.device(setup.device)


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"(?m)^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(errors="replace")):
            return match[1].strip()
    return platform.processor() or platform.machine()


def hardware(setup: Setup) -> dict[str, str]:
    """What a table records of this machine. Nothing names it or its user: tables travel inside shared models."""
    device = usable_device(setup)
    found = {"cpu": _processor(), "system": f"{platform.system()} {platform.machine()}"}
    found[setup.runtime] = str(importlib.import_module(setup.runtime).__version__)
    if device.type not in ("cpu", "mps"):
        found["gpu"] = torch.get_device_module(device).get_device_name(device)
    return found
