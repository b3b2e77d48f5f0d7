"""The ranks of a job, and how they fail and stop together."""

import gc
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

# Its default arguments hold the default group, and so its threads, for ever if it is first imported after that is made.
import torch.distributed.nn
from torch import Tensor

from router.torch_internals import flatten, unflatten_into
from zoo.costs.setups import Setup, hardware
from zoo.data.decode import CorruptImage
from zoo.errors import InputError

_received: list[int] = []
_LACK_FLOAT64 = ("mps", "xpu")  # All or some of these devices. Scores are summed in it.
T = TypeVar("T")
_JOIN = timedelta(minutes=30)
_SETUP = timedelta(hours=3)  # A rank may have a data set to download or to list.


class Stopped(Exception):
    """A signal has asked the job to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def stop_signals() -> list[signal.Signals]:
    """Those that ask a run to save and stop: a closed terminal's too, unless `nohup` has said to ignore that."""
    hang_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hang_up else [])]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def gpus_for(device: str) -> int:
    """How many of PyTorch's accelerators the job may use. Counting them does not start CUDA."""
    found = torch.accelerator.current_accelerator()
    wanted = found is not None and device in ("auto", found.type) and found.type not in _LACK_FLOAT64
    count = torch.accelerator.device_count() if wanted else 0
    if device not in ("auto", "cpu") and not count:
        raise InputError(f"--device {device}, but PyTorch finds no GPU")
    return count


def _fresh(store: dist.Store, rank: int, size: int) -> dist.Store:
    """An empty corner of the launcher's store, which after a restart still holds the dead ranks' addresses.

    The restart count cannot name it, since each machine counts its own. So rank 0 picks a name, and answers each
    rank under a word that the rank has just made up.
    """
    word = secrets.token_hex(8)
    if rank:
        store.set(f"zoo/asks/{rank}", word)
        word = store.get(f"zoo/answer/{word}").decode()
        store.set(f"zoo/{word}/heard/{rank}", "")
    waiting, deadline = [] if rank else list(range(1, size)), time.monotonic() + _JOIN.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"zoo/{word}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise InputError(f"rank {waiting[0]} has not joined the job in {_JOIN.total_seconds():g} s")
        for other in waiting:
            if store.check([f"zoo/asks/{other}"]):
                store.set(f"zoo/answer/{store.get(f'zoo/asks/{other}').decode()}", word)
        time.sleep(0.01)
    return dist.PrefixStore(f"zoo/{word}", store)


class World:
    """This rank's place in the job. Hosts talk over gloo, so no device waits; gradients have their own `group`."""

    def __init__(self) -> None:
        self._owns_group = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self._owns_group:
            store, rank, size = next(dist.rendezvous("env://", timeout=_JOIN))
            dist.init_process_group("gloo", timeout=_SETUP, store=_fresh(store, rank, size), rank=rank, world_size=size)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.device = torch.device("cpu")
        self.backend = "gloo"  # Of `group`.
        self.shares_gpus = False
        self.alike = True  # Whether all ranks round a matrix product in the same way.
        self.group: Any = None
        self._host: Any = None if self._owns_group or self.size == 1 else dist.new_group(None, _SETUP, "gloo")

    def use(self, device: str) -> None:
        """Collective. Takes this rank's GPU, if `--device` allows one."""
        with self.raise_on_all_ranks():
            gpus = gpus_for(device)
        have_gpus, too_few = zip(*self.gather((gpus > 0, gpus <= self.local_rank)), strict=True)
        if len(set(have_gpus)) > 1:
            raise InputError("some of the job's machines have no GPU. Give --device cpu, or leave them out.")
        if gpus and (accelerator := torch.accelerator.current_accelerator()):
            self.device, self.shares_gpus = torch.device(accelerator.type, self.local_rank % gpus), any(too_few)
            if not self.shares_gpus:  # NCCL refuses two ranks on one GPU.
                self.backend = dist.get_default_backend_for_device(self.device)
            torch.accelerator.set_device_index(self.device.index)
            torch.backends.cudnn.benchmark = True
        here = hardware(Setup(str(self.device))), torch.get_num_threads()
        self.alike = all(there == here for there in self.gather(here))

    def connect(self, timeout: float) -> None:
        """After the set-up: from here on, no rank waits longer than `timeout` seconds."""
        if self.size > 1:
            limit = timedelta(seconds=timeout)
            self.group = dist.new_group(None, limit, self.backend)
            self._host = dist.new_group(None, limit, "gloo")

    def close(self) -> None:
        """A group's threads end only with its last reference. One that is still at work as Python exits aborts it."""
        self.group = self._host = None
        if self._owns_group:
            gc.collect()
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def take_rank0s(self, tensors: list[Tensor]) -> None:
        if self.size > 1 and tensors:
            dist.broadcast(flat := flatten(tensors), 0, self.group)
            unflatten_into(flat, tensors)

    def vote(self, problem: Exception | None) -> Callable[[], None]:
        """Starts asking if any rank has a problem. The function returned raises the first on every rank."""
        anyone = torch.tensor([problem is not None], dtype=torch.uint8)
        work = dist.all_reduce(anyone, dist.ReduceOp.MAX, self._host, async_op=True) if self.size > 1 else None

        def result() -> None:
            if work is not None:
                work.wait()
            if anyone.numpy()[0]:
                # Most as plain errors: a subclass's own arguments may not survive pickling.
                plain = isinstance(problem, InputError) and not isinstance(problem, CorruptImage)
                mine = InputError(str(problem)) if plain else problem
                problems = [each for each in self.gather(mine) if each is not None]
                raise next((each for each in problems if isinstance(each, InputError)), problems[0])

        return result

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """Bad input or a stop in this block, on any rank, is raised on all. It must hold no collective."""
        problem = None
        try:
            yield
        except (InputError, Stopped) as error:
            problem = error
        self.vote(problem)()

    def on_rank0(self, function: Callable[[], object]) -> None:
        with self.raise_on_all_ranks():
            if self.rank == 0:
                function()

    def broadcast_from_rank0(self, function: Callable[[], T]) -> T:
        """Runs on rank 0 while the others wait, and returns its result on all."""
        box: list[Any] = [None]
        self.on_rank0(lambda: box.__setitem__(0, function()))
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self._host)
        return box[0]


@contextmanager
def deferred_stops() -> Iterator[None]:
    """Turns SIGTERM and Ctrl-C into a request for the loop. A repeat, as from the launcher, changes nothing."""
    _received.clear()
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _: _received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()


def requested_stop() -> Stopped | None:
    return Stopped(_received[0]) if _received else None


def check_stop() -> None:
    if stop := requested_stop():
        raise stop
