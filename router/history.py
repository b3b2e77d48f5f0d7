"""Finds the forward that a checkpoint's recompute repeats, by the number of the running autograd node."""

from collections import deque
from typing import Generic, TypeVar

from . import torch_internals as internals

T = TypeVar("T")
REMEMBERED = 1024  # Forwards that may be waiting for their backward at once.


class History(Generic[T]):
    """The records of recent forwards, each with the number of its first autograd node."""

    def __init__(self) -> None:
        self._forwards: deque[tuple[int, T]] = deque(maxlen=REMEMBERED)
        self._last_node = 0
        self._outer: tuple[int, T] | None = None
        self._entries: set[tuple[int, int | None, int, str]] = set()

    def __bool__(self) -> bool:
        return bool(self._forwards)

    def add(self, forward: T) -> None:
        # A reentrant checkpoint around the whole forward made its node before the forward began.
        first_node = self._last_node if internals.in_function_forward() else internals.next_node_number()
        self._forwards.append((first_node, forward))
        self._forget()

    def mark_end(self) -> None:
        self._last_node = internals.next_node_number()

    def recomputed(self) -> T:
        """The forward that the running autograd node belongs to."""
        if self._outer is not None and self._outer[0] != internals.backward_id():
            return self._outer[1]  # A checkpoint within a reentrant one, whose nodes are new.
        node = internals.running_node_number()
        for first_node, forward in reversed(self._forwards):
            if node is None or first_node <= node:
                if self._outer is None:
                    internals.after_backward(self._forget)
                self._outer = internals.backward_id(), forward
                return forward
        raise RuntimeError(
            "a gate ran during backward, but its forward is unknown. A checkpoint must run in the thread of "
            f"its forward, with fewer than {REMEMBERED} forwards of the model in between."
        )

    def enter_once(self, module_id: int, method: str) -> None:
        """Raises if one checkpoint holds two forwards of this model: a recompute finds its route by its node."""
        entry = internals.backward_id(), internals.running_node_number(), module_id, method
        if entry in self._entries:
            raise RuntimeError(
                "one checkpoint holds several forwards of a routed model, so their routes cannot be told apart. "
                "Checkpoint each call by itself, or call router.attach on the module that makes both calls."
            )
        self._entries.add(entry)

    def _forget(self) -> None:
        self._outer, self._entries = None, set()
