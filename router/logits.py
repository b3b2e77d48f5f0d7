"""Keeps a host copy of the choices' probabilities, so that drawing a route does not wait for the device."""

import math
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import torch_internals as internals
from .gate_base import BaseChoice
from .stream import softmax
from .tensors import raw_bytes

_watched: "weakref.WeakSet[HostLogits]" = weakref.WeakSet()
_hooks: list[object] = []


@internals.eager
def _on_step(method: Callable[..., None], optimizer: Optimizer, *_: object) -> None:
    for logits in list(_watched):
        method(logits, optimizer)


def _stamp(logits: Tensor) -> object:
    """A key that changes with the values. On an accelerator it misses writes through `.data` and fused steps."""
    return raw_bytes(logits) if logits.is_cpu else (logits.data_ptr(), internals.version(logits))


class HostLogits:
    """The host's copy of the probabilities, and the two-path shifts that the next optimizer step owes."""

    def __init__(self, choices: list[BaseChoice]) -> None:
        self._choices = choices
        self._stamps: list[object] | None = None
        self._probabilities: dict[int, list[float]] = {}
        self._pairs: dict[int, tuple[set[int], Tensor]] = {}
        self.has_optimizer = False
        self._outermost: int | None = None  # The id of the optimizer whose step is running.

    def probabilities(self) -> dict[int, list[float]]:
        """Each choice's probabilities, by gate index."""
        tensors = [choice.logits for choice in self._choices]
        stamps = [_stamp(tensor) for tensor in tensors]
        if tensors and stamps != self._stamps:
            values = torch.cat([tensor.detach().to(tensors[0].device) for tensor in tensors]).tolist()
            start = 0
            for choice in self._choices:
                row, start = values[start : start + choice.num_branches], start + choice.num_branches
                if not math.isfinite(max(row)) or any(map(math.isnan, row)):
                    raise FloatingPointError(f"no route can be drawn: the logits of {choice.path!r} are {row}")
                self._probabilities[choice.index] = softmax(row)
            self._stamps = stamps
            self.watch()  # Their gradient may be set by hand, as in REINFORCE.
        return self._probabilities

    def forget(self) -> None:
        self._stamps = None

    def watch(self) -> None:
        """From now on, follows every optimizer's steps."""
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(partial(_on_step, HostLogits.before_step)))
            _hooks.append(register_optimizer_step_post_hook(partial(_on_step, HostLogits.after_step)))
        _watched.add(self)

    def note_pair(self, choice: BaseChoice, pair: tuple[int, ...]) -> None:
        """Records that the two-path estimator gave `pair` a gradient. Accumulated pairs are shifted together."""
        self._outermost = None  # In case a step raised.
        self._pairs.setdefault(choice.index, (set(), choice.logits.detach().clone()))[0].update(pair)

    def drop_cleared_pairs(self) -> None:
        """Forgets the pairs whose gradient was cleared without a step, as after an overflow."""
        for choice in self._choices:
            if choice.logits.grad is None:
                self._pairs.pop(choice.index, None)

    def before_step(self, optimizer: Optimizer) -> None:
        self._outermost = self._outermost or id(optimizer)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        # ZeRO steps an inner optimizer on one rank, and broadcasts. All ranks must shift alike, so after that.
        if outermost := self._outermost in (None, id(optimizer)):
            self._outermost = None
        trained = [choice for choice in self._choices if choice.logits.grad is not None]
        held = {id(p) for group in optimizer.param_groups for p in group["params"]} if trained else set()
        for choice in trained:
            if id(choice.logits) not in held:
                continue
            self.has_optimizer = True
            self.forget()
            if outermost and choice.index in self._pairs:
                sampled, before = self._pairs.pop(choice.index)
                # Single elements, since indexing by a list would copy it to the device and wait.
                old, new = (torch.stack([t[i] for i in sorted(sampled)]) for t in (before, choice.logits))
                shift = old.logsumexp(0) - new.logsumexp(0)
                for index in sampled:
                    choice.logits[index] += shift
