"""Computes batches ahead of the trainer, in worker processes that live exactly as long as they are needed."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from zoo.errors import InputError

T = TypeVar("T")
MAX_DEFAULT_WORKERS = 16
_STOP_SIGNALS = {getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)}
_SECONDS_TO_DIE = 2
_LINUX = sys.platform == "linux"


def default_workers(world_size: int) -> int:
    """This rank's share of the machine's cores."""
    if multiprocessing.current_process().daemon:  # may have no children
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(MAX_DEFAULT_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", world_size))))


def prefetch(make: Callable[[int], T], numbers: range, workers: int, pin_memory: bool) -> Generator[T, None, None]:
    """Yields `make(n)` for each number, in order. To be pinned, a result needs a `pin_memory` method."""
    pin_memory = pin_memory and torch.accelerator.is_available()
    if workers == 0:
        for number in numbers:
            result: Any = make(number)
            yield result.pin_memory() if pin_memory else result
        return
    loader = DataLoader(
        _Calls(make),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=functools.partial(_guard_worker, os.getpid()),
        multiprocessing_context="fork" if _LINUX else None,  # the index is shared, not copied
        generator=torch.Generator(),  # or the loader would draw its workers' seed from the global one
    )
    with _stop_signals_blocked():
        results = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    except (ConnectionError, EOFError) as error:
        if str(error).startswith("Caught "):  # how the loader passes on an error of `make`
            raise
        # A dying worker's socket closes first. The loader's SIGCHLD handler raises when it is dead: let that be here,
        # and not in the loader's `__del__`, which would print a traceback.
        time.sleep(_SECONDS_TO_DIE)
        raise RuntimeError("DataLoader worker hung up while handing over a batch") from error
    finally:
        del results  # stops the workers now, even if a traceback keeps this frame alive


class _Calls(Dataset):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, number: int) -> Any:
        try:
            return self.make(number)
        except InputError as error:  # returned, because the loader would paste a traceback into the message
            return error


def _unchanged(result: T) -> T:
    return result


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A worker inherits the mask, so it is safe from its first instruction, and so is every thread that it starts."""
    if not _LINUX:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _guard_worker(parent: int, worker_id: int) -> None:
    sys.excepthook = _unless_hung_up
    if _LINUX:
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _unless_hung_up(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """multiprocessing reports here when the parent dies while taking a batch, which would bury the real cause."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _exit_with_parent(parent: int) -> None:
    """Ends the worker when its parent dies or tells it to, and swallows anyone else's signals.

    Ctrl-C and schedulers signal every process, and the trainer still needs batches until it has saved. Ignoring
    SIGTERM outright would hang the parent's exit, where multiprocessing terminates its children and waits for them.
    """
    while os.getppid() == parent:
        received = signal.sigtimedwait(_STOP_SIGNALS, 0.2)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == parent:
            break
    os._exit(0)
