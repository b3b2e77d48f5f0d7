"""Starts the ranks with PyTorch's launcher, or joins torchrun's, and turns their end into an exit code."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import router
from zoo.errors import InputError
from zoo.job.allocator import keep_freed_memory
from zoo.job.run import run_job
from zoo.runs.config import with_config
from zoo.settings import check
from zoo.training import signals
from zoo.training.world import Stopped, World, cores, gpus_for
from zoo.util.checks import one_line

_GRACE = 3.0  # Seconds, many times the launcher's polling interval.


def launch(flags: dict[str, Any]) -> int:
    flags = check(flags, as_flags=True)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _rank_main(flags)
    given = with_config(flags)
    gpus = gpus_for(given.get("device", "auto"))
    count = given.get("nproc", gpus or min(2, cores()))
    if count == 1:
        return _rank_main(flags)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        # Forking saves each rank its imports. This process has started neither CUDA nor a thread pool.
        start_method="fork" if sys.platform == "linux" and not gpus else "spawn",
    )
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # The ranks say what went wrong.
    try:
        elastic_launch(config, _rank_main)(flags)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        rank, failure = min(failed.failures.items(), key=lambda item: item[1].exitcode)
        if failure.exitcode >= 0:
            return failure.exitcode
        print(f"error: rank {rank} was killed by {failure.signal_name()}. Continue with --resume.", file=sys.stderr)
        return 128 - failure.exitcode
    return 0


def _exit_with_launcher(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


def _rank_main(flags: dict[str, Any]) -> int:
    if launched := "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=(os.getppid(),), daemon=True).start()
        for number in signals.STOPS:
            signal.signal(number, signal.SIG_DFL)  # Until training starts there is nothing to save.
    keep_freed_memory()
    world = World()
    if "OMP_NUM_THREADS" not in os.environ and world.size > 1:
        torch.set_num_threads(max(1, cores() // world.local_size))
    code = _run(world, flags)
    if code and (launched or world.size > 1):
        # At once: an orderly exit could wait for a dead peer, or for a launcher that is waiting for this rank.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    world.close()
    return code


def _run(world: World, flags: dict[str, Any]) -> int:
    try:
        try:
            run_job(world, flags)
        except (InputError, Stopped) as error:  # Raised on every rank.
            if isinstance(error, InputError) and world.local_rank == 0:
                print(f"error: {error}", file=sys.stderr, flush=True)
            world.gather(None)  # The first rank to leave has the launcher end the others.
            return 128 + error.signal_number if isinstance(error, Stopped) else 2
    except Exception as error:
        if isinstance(error, router.OutOfStepError | dist.DistError) or "gloo/transport" in str(error):
            print(f"error: rank {world.rank} cannot go on with the others: {one_line(error)}", file=sys.stderr)
            time.sleep(_GRACE)  # The launcher names only the first rank that it finds dead, which must not be this one.
        else:
            traceback.print_exc()
        return 1
    return 0
