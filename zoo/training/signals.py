"""Turns SIGTERM and Ctrl-C into a request that the loop answers at its next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from zoo.training.world import Stopped

STOPS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


@contextmanager
def deferred() -> Iterator[None]:
    """A repeat changes nothing: one Ctrl-C reaches a rank twice, from the terminal and from its launcher."""
    _received.clear()
    numbers = STOPS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: _received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()


def requested() -> Stopped | None:
    return Stopped(_received[0]) if _received else None


def check() -> None:
    if stop := requested():
        raise stop
