"""Runs test cases on real processes. Many cases share one launch, and each reports its own result."""

import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Forking from a server that has imported torch saves seconds a launch, and shares no threads with pytest.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed"])


def _rank_main(rank, world, backend, folder, cases):
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, init_method=f"file://{folder}/store", rank=rank, world_size=world, timeout=timedelta(seconds=120)
    )
    for index, case in cases:
        torch.manual_seed(1000 + rank)
        try:
            result = case()
        except BaseException:
            Path(folder, f"{index}.{rank}.error").write_text(traceback.format_exc())
            sys.exit(1)
        Path(folder, f"{index}.{rank}.result").write_bytes(pickle.dumps(result))
        dist.barrier()
    dist.destroy_process_group()


def _launch(cases, world, backend, folder, timeout):
    """Returns when all cases have passed, or a rank has failed, or one case has taken `timeout` seconds."""
    ranks = [CONTEXT.Process(target=_rank_main, args=(r, world, backend, folder, cases)) for r in range(world)]
    for process in ranks:
        process.start()
    seen, deadline = 0, time.monotonic() + timeout
    while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
        if (files := len(list(Path(folder).iterdir()))) > seen:
            seen, deadline = files, time.monotonic() + timeout
    codes = [p.exitcode for p in ranks]
    for process in ranks:
        process.kill()
        process.join()
    return codes


class Results:
    """`results[name]` is the list of what each rank returned, and raises if that case failed or hung."""

    def __init__(self):
        self.passed, self.failed = {}, {}

    def __getitem__(self, name):
        assert name not in self.failed, self.failed[name]
        return self.passed[name]


def run_cases(cases, world=2, timeout=100, backend="gloo"):
    """Calls each picklable function of the dict `cases` on every rank. Each rank has its own global seed."""
    results, names = Results(), list(cases)
    waiting = list(enumerate(cases.values()))
    while waiting:
        with tempfile.TemporaryDirectory() as folder:
            codes = _launch(waiting, world, backend, folder, timeout)
            while waiting:
                index, _ = waiting.pop(0)
                files = list(map(Path, (f"{folder}/{index}.{rank}.result" for rank in range(world))))
                if not all(file.exists() for file in files):
                    errors = [f"{f.name}: {f.read_text()}" for f in sorted(Path(folder).glob(f"{index}.*.error"))]
                    results.failed[names[index]] = "\n".join(errors) or f"hung or died; exit codes {codes}"
                    break  # A failed case leaves the group unusable: the rest get a new launch.
                results.passed[names[index]] = [pickle.loads(file.read_bytes()) for file in files]
    return results


def run_ranks(case, world=2, **options):
    """One case in a launch of its own. Returns what each rank returned."""
    return run_cases({"case": case}, world, **options)["case"]
