"""How something is timed, and on what."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from zoo.errors import InputError
from zoo.latency.onnx_export import import_extra
from zoo.util.checks import show, whole

RUNTIMES = ("torch", "onnxruntime")
GPU_BATCH = 64  # At batch 1 a GPU waits for the host, and every candidate costs the same.
MAX_BATCH = 65536
MAX_THREADS = 1024


@dataclass(frozen=True, init=False)
class Setup:
    """Times are for one whole batch. The default batch is 1 on the CPU and 64 on other devices."""

    device: str
    runtime: str
    batch_size: int
    threads: int

    def __init__(
        self,
        device: str | torch.device = "cpu",
        runtime: str = "torch",
        batch_size: int | None = None,
        threads: int = 1,
    ) -> None:
        device = str(device)
        if not re.fullmatch(r"cpu|(cuda|mps|xpu)(:\d{1,2})?", device):
            raise InputError(f"device must be cpu, cuda, cuda:N, mps or xpu, not {show(device)}")
        if runtime not in RUNTIMES:
            raise InputError(f"runtime must be {' or '.join(RUNTIMES)}, not {show(runtime)}")
        if runtime == "onnxruntime" and device != "cpu":
            raise InputError(f"ONNX Runtime is timed on the CPU only, not on {device}; for that, fill in a CSV table")
        if batch_size is None:
            batch_size = 1 if device == "cpu" else GPU_BATCH
        batch_size, threads = whole("batch_size", batch_size, 1, MAX_BATCH), whole("threads", threads, 1, MAX_THREADS)
        vars(self).update(device=device, runtime=runtime, batch_size=batch_size, threads=threads)

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.runtime} on {self.device}, batch {self.batch_size}, {threads}"


def usable_device(setup: Setup) -> torch.device:
    """Checked here and not in `Setup`, because a table measured on a GPU must open on a machine with none."""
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
    """Nothing that names the machine or its user: tables travel inside shared models."""
    device = usable_device(setup)
    found = {"cpu": _processor(), "system": f"{platform.system()} {platform.machine()}"}
    found[setup.runtime] = str((torch if setup.runtime == "torch" else import_extra(setup.runtime)).__version__)
    if device.type in ("cuda", "xpu"):
        found["gpu"] = torch.get_device_module(device).get_device_name(device)
    return found
