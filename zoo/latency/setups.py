"""How something is timed, and on what."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, ConfigDict

from zoo.errors import InputError
from zoo.latency.onnx_export import import_extra
from zoo.util.checks import short_repr
from zoo.util.schema import Int, validate_fields, within

GPU_BATCH = 64  # At batch 1 a GPU waits for the host, and every candidate costs the same.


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
        if not re.fullmatch(r"cpu|(cuda|mps|xpu)(:\d{1,2})?", self.device):
            raise InputError(f"device must be cpu, cuda, cuda:N, mps or xpu, not {short_repr(self.device)}")
        if self.runtime == "onnxruntime" and self.device != "cpu":
            raise InputError(f"ONNX Runtime is timed on the CPU only; for {self.device}, fill in a CSV table")

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.runtime} on {self.device}, batch {self.batch_size}, {threads}"


def usable_device(setup: Setup) -> torch.device:
    """The setup's device. Checked here and not in `Setup`, because a table measured on a GPU must open anywhere."""
    device = torch.device(setup.device)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        count = backend.device_count() if backend.is_available() else 0
        if (device.index or 0) >= count:
            raise InputError(f"cannot time on {device}: PyTorch sees {count} {device.type} devices here")
    return device


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"(?m)^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(errors="replace")):
            return match[1].strip()
    return platform.processor() or platform.machine()


def hardware(setup: Setup) -> dict[str, str]:
    """What a table records of this machine. Nothing names it or its user: tables travel inside shared models."""
    device = usable_device(setup)
    found = {"cpu": _processor(), "system": f"{platform.system()} {platform.machine()}"}
    found[setup.runtime] = str((torch if setup.runtime == "torch" else import_extra(setup.runtime)).__version__)
    if device.type in ("cuda", "xpu"):
        found["gpu"] = torch.get_device_module(device).get_device_name(device)
    return found
