"""Runs the checks in a thread, while the main thread watches the clock: a hung collective cannot be interrupted."""

import faulthandler
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..errors import name_ranks
from . import exactness, timing
from .report import FAILED, PASSED, SKIPPED, Report

START, END = "process group", "shutdown"
_POLL = 0.01
_GRACE = 3.0  # For rank 0 to give up first: once any rank exits, the launcher stops the rest.
_LONGEST_REASON, _MOST_REASONS = 200, 3


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_REASON]


class Runner:
    """One rank's part of the check. Outcomes travel through the store, which works when a collective does not."""

    def __init__(self, device: torch.device, backend: str, patience: float) -> None:
        self.device, self.backend, self.patience = device, backend, patience
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.checks: dict[str, Callable[[], str]] = {"all-reduce": partial(exactness.backend_mismatch, device)}
        self.checks |= {name: partial(exactness.mismatch, each, device) for name, each in exactness.PATTERNS.items()}
        self.checks |= {f"timing {work}": partial(self._time, work) for work in timing.WORKS}
        self.report = Report(self._describe())
        self.interruption = ""  # Why the checks cannot go on, once that is so.
        self._running = START, time.monotonic()
        self._store: dist.Store | None = None

    def _describe(self) -> str:
        module, backend = torch.get_device_module(self.device), self.backend
        device = module.get_device_name(self.device) if hasattr(module, "get_device_name") else self.device.type
        if "nccl" in backend and dist.is_nccl_available():
            backend += f" {'.'.join(map(str, torch.cuda.nccl.version()))}"
        hosts = self.size // int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        return (
            f"{self.size} rank(s) on {hosts} host(s), over {backend}, on {device}. "
            f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}."
        )

    def _time(self, work: str) -> str:
        self.report.ratios |= timing.ratios(work, self.device)
        return ""

    def _connect(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        alone: Any = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        # Longer than our own limit, since NCCL ends the process when its timeout passes.
        dist.init_process_group(self.backend, timeout=timedelta(seconds=4 * self.patience + 60), **alone)
        world: Any = dist.group.WORLD
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"router/check/{attempt}", world.get_group_store())

    def _work(self) -> None:
        try:
            self._connect()
            for name, check in self.checks.items():
                self._running = name, time.monotonic()
                if name in exactness.PATTERNS and (why := exactness.obstacle(exactness.PATTERNS[name], self.device)):
                    self.report.outcomes[name] = SKIPPED, why
                else:
                    problem = self._agree(name, self._attempt(check))
                    self.report.outcomes[name] = FAILED if problem else PASSED, problem
            self._running = END, time.monotonic()
            dist.all_reduce(done := torch.zeros(1, device=self.device))  # Rank 0 may hold the store.
            done.item()
            dist.destroy_process_group()
        except Exception as error:
            traceback.print_exc()
            self.interruption = _one_line(error)

    def _attempt(self, check: Callable[[], str]) -> str:
        try:
            return check()
        except Exception as error:
            print(f"rank {self.rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            return _one_line(error)

    def _agree(self, name: str, problem: str) -> str:
        """What went wrong on any rank. It polls, since a blocking wait would lock the store against the main thread."""
        assert self._store is not None
        self._store.set(f"{name}/{self.rank}", problem)
        awaited = [name] if self.rank else [f"{name}/{rank}" for rank in range(self.size)]
        while not self._store.check(awaited):
            time.sleep(_POLL)
        if not self.rank:
            self._store.set(name, self._problems(name))
        return self._store.get(name).decode()

    def _problems(self, name: str) -> str:
        """What the ranks have said of a check so far: their problems, and who has not finished."""
        if (store := self._store) is None:
            return ""
        keys = {rank: f"{name}/{rank}" for rank in range(self.size)}
        said = {rank: store.get(key).decode() for rank, key in keys.items() if store.check([key])}
        holders: dict[str, list[int]] = {}
        for rank, problem in said.items():
            holders.setdefault(problem, []).append(rank)
        parts = [f"{name_ranks(ranks)}: {problem}" for problem, ranks in holders.items() if problem][:_MOST_REASONS]
        if silent := [rank for rank in keys if rank not in said]:
            parts.append(f"{name_ranks(silent)} did not finish it")
        return "; ".join(parts)

    def run(self) -> Report:
        """Returns in bounded time. After an `interruption` a thread may still be stuck, so leave with `os._exit`."""
        (worker := threading.Thread(target=self._work, daemon=True)).start()
        watched = None
        while worker.is_alive() and not self.interruption:
            name, began = running = self._running
            limit = self.patience * (2 if name in (START, "all-reduce") else 1)  # These wait for CUDA and late ranks.
            if running is not watched:  # The last resort, if a call that hangs keeps the interpreter's lock.
                faulthandler.dump_traceback_later(limit + 10 * _GRACE, exit=True, file=sys.__stderr__ or 2)
                watched = running
            if time.monotonic() - began > limit + _GRACE * bool(self.rank):
                self.interruption = f"no answer in {limit:g} s"
            worker.join(5 * _POLL)
        report = self._interrupted() if self.interruption else self.report
        faulthandler.cancel_dump_traceback_later()
        return report

    def _interrupted(self) -> Report:
        name, reasons = self._running[0], [self.interruption]
        outcomes = {check: outcome for check, outcome in dict(self.report.outcomes).items() if check != name}
        if not self.rank and name in self.checks:
            asker = threading.Thread(target=lambda: reasons.append(self._attempt(partial(self._problems, name))))
            asker.daemon = True  # The store may be what hangs.
            asker.start()
            asker.join(_GRACE / 2)
        outcomes[name] = FAILED, "; ".join(filter(None, reasons))
        outcomes |= {check: (SKIPPED, "not reached") for check in self.checks if check not in outcomes}
        return Report(self.report.job, outcomes, dict(self.report.ratios))
