"""Runs `zoo train` in real processes, and reads what it leaves."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from tests.ranks import CONTEXT

ROOT = Path(__file__).parents[2]
SPACE = "{widths: [8], depths: [3], strides: [2], kernels: [3, 5], expansions: [2], stem: 8, first: 8, head: 16}"
SMALL = ["--image-size", 12, "--batch-size", 12, "--workers", 0, "--device", "cpu"]
SEARCH = [*SMALL, "--space", SPACE, "--latency-table", "macs", "--epochs", 2, "--finetune-epochs", 2, "--arch-every", 2]
FIXED = [*SMALL, "--model", "sd_resnet20", "--epochs", 2]


def write_shapes(folder, counts=(("train", 30), ("val", 5), ("test", 4))):
    """Three classes of noisy stripes: across, down, and none."""
    generator = np.random.default_rng(0)
    stripes = np.tile(np.array([60, 60, -60, -60] * 3), (12, 1))
    for split, count in counts:
        for name, pattern in (("across", stripes.T), ("down", stripes), ("plain", 0)):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.clip(128 + pattern + generator.normal(0, 30, (12, 12)), 0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{index}.png")
    return folder


def train_here(*flags):
    """In the test's own process, on one rank."""
    from zoo.cli import main

    with mock.patch("zoo.supernets.pricing._FOR_REFERENCE", 0):  # No test of a job depends on how well it times.
        return main(["train", "--nproc", "1", "--device", "cpu", *map(str, flags)])


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.pt"))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def processes(mark):
    """The live processes that hold the file `mark` open, as a job's processes hold its log. Oldest first."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(entry / "fd" / "1") == str(mark):
                started = (entry / "stat").read_text().rpartition(") ")[2].split()[19]  # Process ids wrap around.
                found.append((int(started), int(entry.name)))
    return [pid for _, pid in sorted(found)]


def kill_if_alive(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _job_main(flags, folder, log, patch, torchrun):
    os.setsid()
    os.chdir(folder)
    os.environ["OMP_NUM_THREADS"] = "1"
    if "cuda" not in flags:  # Beside a GPU the ranks are spawned, and would not inherit `patch`.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number in (1, 2):
        os.dup2(descriptor, number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    import torch

    from zoo.cli import main
    from zoo.costs import timing
    from zoo.supernets import pricing

    torch.set_num_threads(1)
    timing.MAX_SAMPLES, pricing._FOR_REFERENCE = 500, 0  # No test of a job depends on how well it times.
    if patch:
        patch()  # The ranks are forked, so they inherit it.
    if torchrun:
        from torch.distributed import run

        sys.exit(run.main([*torchrun, "--run-path", "--start-method=fork", str(ROOT / "train.py"), *map(str, flags)]))
    sys.exit(main(["train", *map(str, flags)]))


class Job:
    def __init__(self, flags, folder, log, patch, torchrun=()):
        self.log = log
        self.process = CONTEXT.Process(target=_job_main, args=(flags, folder, log, patch, torchrun))
        self.process.start()
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text()

    def ranks(self):
        return [pid for pid in processes(self.log) if pid != self.pid]

    def wait(self, seconds=120):
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"still running after {seconds} s:\n{self.output}"
        return self.process.exitcode

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


class Jobs:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *flags, nproc=2, patch=None):
        log = self.folder / f"job{len(self.started)}.log"
        self.started.append(Job(["--nproc", nproc, *flags], self.folder, log, patch))
        return self.started[-1]

    def torchrun(self, options, *flags, folder=None, patch=None):
        """Starts `train.py` under the real torchrun, with these `options`. It forks the ranks, which import nothing."""
        log = self.folder / f"job{len(self.started)}.log"
        self.started.append(Job(flags, folder or self.folder, log, patch, options))
        return self.started[-1]

    def run(self, *flags, code=0, **options):
        job = self.start(*flags, **options)
        assert job.wait() == code, job.output
        assert "Traceback" not in job.output, job.output
        return job.output

    def kill_all(self):
        for job in self.started:
            job.kill()


def before_step(step, action, patch=setattr):
    """For a patch: calls `action()` when a rank is about to take the run's `step`-th step since it started."""
    from zoo.training.loop import Loop

    taken, original = [0], Loop._take_step

    def counted(*args):
        taken[0] += 1
        if taken[0] == step:
            action()
        return original(*args)

    patch(Loop, "_take_step", counted)
