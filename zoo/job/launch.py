"""The two ways into a run: the command, which starts the ranks or joins torchrun's, and `zoo.search`."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import router
from zoo.errors import InputError
from zoo.job.finish import Result
from zoo.job.racing import checked_entrants
from zoo.job.run import run_job
from zoo.job.state import Own
from zoo.runs.config import requested
from zoo.settings import check
from zoo.tasks import Objective
from zoo.tasks.base import Loss
from zoo.tasks.images import Images
from zoo.training.advice import is_out_of_memory
from zoo.training.loop import Callback
from zoo.training.world import Stopped, World, cores, gpus_for, stop_signals
from zoo.util.checks import one_line, short_repr
from zoo.util.console import print_error, printable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_POOLED = 32 << 20  # glibc's own limit.
_GRACE = 3.0  # Seconds, many times the launcher's polling interval.


def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system after each backward pass. This lasts for the whole process."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_POOLED)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def launch(flags: dict[str, Any]) -> int:
    flags = check(flags, as_flags=True)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _rank_main(flags)
    settings = requested(flags)
    gpus = gpus_for(settings.device)
    count = settings.nproc or gpus or min(2, cores())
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
        signals_to_handle=",".join(number.name for number in stop_signals()),
        # Forking saves each rank its imports. But where there is a GPU, even a job on the CPU asks CUDA about it,
        # which fails after a fork: the launcher has asked first.
        start_method="fork" if sys.platform == "linux" and not torch.accelerator.device_count() else "spawn",
    )
    for name in list(logging.root.manager.loggerDict):  # Many of them have a level of their own.
        if name.startswith(("torch.distributed.elastic", "torch.multiprocessing.spawn")):
            logging.getLogger(name).setLevel(logging.CRITICAL)  # The ranks say what went wrong.
    gc.freeze()  # Or the collector of each forked rank would walk all the imports, and so copy their pages.
    try:
        elastic_launch(config, _rank_main)(flags)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        rank, failure = min(failed.failures.items(), key=lambda item: item[1].exitcode)
        if failure.exitcode >= 0:
            return failure.exitcode
        memory = " If the system did that for lack of memory, raise --accumulate too." * (failure.exitcode == -9)
        print_error(f"rank {rank} was killed by {failure.signal_name()}. Continue with --resume.{memory}")
        return 128 - failure.exitcode
    return 0


def _exit_with_launcher(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


def _rank_main(flags: dict[str, Any]) -> int:
    if launched := "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=(os.getppid(),), daemon=True).start()
        for number in stop_signals():
            signal.signal(number, signal.SIG_DFL)  # Until training starts there is nothing to save.
    keep_freed_memory()
    world = World()
    if "OMP_NUM_THREADS" not in os.environ and world.size > 1:
        torch.set_num_threads(max(1, cores() // world.local_size))
    code = _run(world, flags)
    if code and (launched or world.size > 1):
        # At once: an orderly exit could wait for a dead peer, or for a launcher that is waiting for this rank.
        with suppress(OSError):  # The terminal may have gone.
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
                print_error(str(error))
            world.gather(None)  # The first rank to leave has the launcher end the others.
            return 128 + error.signal_number if isinstance(error, Stopped) else 2
    except Exception as error:
        if is_out_of_memory(error):
            print_error(f"rank {world.rank}: " * (world.size > 1) + (str(error).replace("\n", " ") or "out of memory"))
            return 2
        if str(error).startswith("DataLoader worker"):
            advice = "If memory ran out, lower --workers. Continue with --resume."
            print_error(f"rank {world.rank} lost a process that loads its images ({one_line(error)}). {advice}")
        elif isinstance(error, router.OutOfStepError | dist.DistError) or "gloo/transport" in str(error):
            print_error(f"rank {world.rank} cannot go on with the others: {one_line(error)}")
            time.sleep(_GRACE)  # The launcher names only the first rank that it finds dead, which must not be this one.
        else:
            print(*map(printable, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
        return 1
    return 0


def search(
    space: Any = None,
    data: Any = None,
    *,
    loss: Loss | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Searches, fine-tunes what it finds, and writes a run folder. The result has `model`, `summary` and `folder`.

    Args:
        space: a `Space`, its name or its file; or a model of your own that holds `router.Choice`s or `router.Value`s.
            Unless its choices have costs, it is timed here, or counted under `target_macs`. Or a list of networks to
            race: the best within the budget is trained, and `summary["winner"]` is its index. By default "auto".
        data: as `--data`, by default the embedded sample. Or a torch `Dataset` or `DataLoader` of `(inputs, target)`,
            a `(train, val)` or `(train, val, test)` tuple of those, or a dict with these keys.
        loss: `loss(outputs, targets)`, the mean over a batch. By default cross-entropy.
        metric: `metric(outputs, targets)`, the mean over a batch, higher being better. Models are selected by it. By
            default accuracy or, where the outputs are no logits, minus the loss.
        callbacks: each is called on every rank as `callback(metrics, model)`, for each step and each validation.
        quiet: print nothing.
        settings: the trainer's flags, such as `target_ms=2` or `epochs=20`.

    It runs in this process, and seeds its global generators. Under `torchrun` every rank calls it.
    """
    model, named = space if isinstance(space, nn.Module) else None, Images.takes(data)
    entrants = checked_entrants(space) if isinstance(space, list | tuple) else []
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    for name, function in [("loss", loss), ("metric", metric), *(("a callback", each) for each in callbacks)]:
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not {short_repr(function)}")
    flags = check(
        {"space": space if model is None and not entrants else None, "data": data if named else None} | settings
    )
    for name in {"model", "nproc"}.intersection(flags):
        raise TypeError(f"search takes no {name}: it searches `space`, on the ranks that torchrun started")
    world = World()
    try:
        return run_job(
            world, flags, Own(model, entrants, None if named else data, Objective(loss, metric), callbacks), quiet
        )
    except Stopped as stop:
        raise (
            KeyboardInterrupt if stop.signal_number == signal.SIGINT else SystemExit(128 + stop.signal_number)
        ) from None
    finally:
        world.close()
