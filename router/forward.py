"""The record of one forward, and how a checkpoint's recompute finds it again."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from . import private

if TYPE_CHECKING:
    from .stock import Stock
    from .switch import Switch

REMEMBERED = 1024  # Forwards that may be waiting for their backward at once.


@dataclass(frozen=True)
class Mode:
    """What the user's `with` blocks have asked for."""

    phase: str | None = None  # None outside any block, which means "weights".
    estimator: str = "full"
    replayed: dict[int, int] = field(default_factory=dict)

    @property
    def trains_logits(self) -> bool:
        return self.phase in ("architecture", "both")

    @property
    def trains_weights(self) -> bool:
        return self.phase != "architecture"


@dataclass(eq=False)
class Forward:
    mode: Mode
    grad: bool  # Whether a backward can follow.
    training: bool
    stock: Stock | None  # Set under stock DDP, which needs idle parameters tied.
    route: list[int] | None = None  # Drawn when the first gate asks.
    pairs: dict[int, tuple[int, int]] = field(default_factory=dict)  # The two-path estimator's, by gate.
    taken: list[Switch] = field(default_factory=list)
    entered: set[int] = field(default_factory=set)  # The modules at which it came in, by id.
    first_node: int = 0
    # Under stock DDP, reentrant recomputes use stand-ins for the logits: see `stand_ins.py`.
    needs_stand_ins: bool = False
    stand_ins: dict[int, Tensor] = field(default_factory=dict)


class History:
    """Recent forwards, in the order of their autograd nodes."""

    def __init__(self) -> None:
        self._forwards: deque[Forward] = deque(maxlen=REMEMBERED)
        self._last_node = 0
        self._outer: tuple[int, Forward] | None = None
        self._entries: set[tuple[int, int | None, int, str]] = set()

    def add(self, forward: Forward) -> None:
        # A reentrant checkpoint around the whole forward made its node before the forward began.
        forward.first_node = self._last_node if private.in_function_forward() else private.next_node_number()
        self._forwards.append(forward)
        self._forget()

    def mark_end(self) -> None:
        self._last_node = private.next_node_number()

    def recomputed(self) -> Forward:
        """The forward that the running autograd node belongs to."""
        if self._outer is not None and self._outer[0] != private.backward_id():
            return self._outer[1]  # A checkpoint within a reentrant one, whose nodes are new.
        node = private.running_node_number()
        for forward in reversed(self._forwards):
            if node is None or forward.first_node <= node:
                if self._outer is None:
                    private.after_backward(self._forget)
                self._outer = private.backward_id(), forward
                return forward
        raise RuntimeError(
            "a gate ran during backward, but its forward is unknown. A checkpoint must run in the thread of "
            f"its forward, with fewer than {REMEMBERED} forwards of the model in between."
        )

    def enter_once(self, module_id: int, method: str) -> None:
        """One node cannot tell two forwards apart."""
        entry = private.backward_id(), private.running_node_number(), module_id, method
        if entry in self._entries:
            raise RuntimeError(
                "one checkpoint holds several forwards of a routed model, so their routes cannot be told apart. "
                "Checkpoint each call by itself, or call router.attach on the module that makes both calls."
            )
        self._entries.add(entry)

    def _forget(self) -> None:
        self._outer = None
        self._entries.clear()
