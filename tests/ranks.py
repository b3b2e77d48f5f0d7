"""Runs test cases on real processes. Many cases share one launch, and each reports its own result."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import closing, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.device import standin

ROOT = Path(__file__).parents[1]
# The fork server, and any cold start, then finds this checkout from whichever folder a test is in.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# Forking from a server that has imported torch saves seconds a launch, and shares no threads with pytest.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def _rank_main(rank, world, backend, folder, pipe):
    torch.set_num_threads(1)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    elif backend == standin.NAME:  # Over gloo.
        standin.install()
        backend = "gloo"
    dist.init_process_group(
        backend, init_method=f"file://{folder}/store", rank=rank, world_size=world, timeout=timedelta(seconds=120)
    )
    with suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            torch.manual_seed(1000 + rank)
            try:
                answer = pickle.dumps((pickle.loads(message)(), None))
            except BaseException:
                answer = pickle.dumps((None, traceback.format_exc()))
            pipe.send_bytes(answer)


class Ranks:
    """Processes in one group, which run one case after another. They start with the first case."""

    def __init__(self, world=2, backend="gloo"):
        self.world, self.backend, self._processes, self._pipes = world, backend, [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.world):
            ours, theirs = CONTEXT.Pipe()
            args = rank, self.world, self.backend, self._folder.name, theirs
            self._processes.append(CONTEXT.Process(target=_rank_main, args=args))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def run(self, case, timeout=100):
        """Calls the picklable `case` on every rank, each with its own global seed. Returns what they returned."""
        if not self._processes:
            self._start()
        try:
            return self._run(pickle.dumps(case), timeout)
        except BaseException:
            self.close()  # A failed case leaves the group unusable: the next gets a new launch.
            raise

    def _run(self, message, timeout):
        for pipe in self._pipes:
            pipe.send_bytes(message)
        results, errors, deadline = [None] * self.world, [], time.monotonic() + timeout
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            rank = waiting.pop(ready[0])
            try:
                results[rank], error = pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                error = "the process died"
            if error:
                errors.append(f"rank {rank}: {error}")
                deadline = min(deadline, time.monotonic() + 0.5)  # The others may be waiting for this one.
        if errors or waiting:
            raise AssertionError("\n".join(errors) or f"ranks {list(waiting.values())} hung for {timeout} s")
        return results


class Results:
    """`results[name]` is the list of what each rank returned, and raises if that case failed or hung."""

    def __init__(self):
        self.passed, self.failed = {}, {}

    def __getitem__(self, name):
        assert name not in self.failed, self.failed[name]
        return self.passed[name]


def run_cases(cases, world=2, timeout=100, backend="gloo"):
    """Calls each picklable function of the dict `cases` on every rank. Each rank has its own global seed."""
    results = Results()
    with closing(Ranks(world, backend)) as ranks:
        for name, case in cases.items():
            try:
                results.passed[name] = ranks.run(case, timeout)
            except AssertionError as error:
                results.failed[name] = str(error)
    return results


def run_ranks(case, world=2, **options):
    """One case in a launch of its own. Returns what each rank returned."""
    return run_cases({"case": case}, world, **options)["case"]
