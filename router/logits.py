"""Keeps a host copy of the choices' probabilities, so that drawing a route does not wait for the device."""

import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import torch_internals as internals
from .gate_base import BaseChoice
from .stream import softmax
from .tensors import gathered, raw_bytes

_watched: "weakref.WeakSet[HostLogits]" = weakref.WeakSet()
_hooks: list[object] = []


@internals.eager
def _on_step(method: Callable[..., None], optimizer: Optimizer, *_: object) -> None:
    for logits in list(_watched):
        method(logits, optimizer)


def _logits_of(choice: BaseChoice) -> Tensor:
    """The tensor itself, also while `torch.fx` gives a proxy for the attribute."""
    return logits if isinstance(logits := choice.logits, Tensor) else dict(choice.named_parameters())["logits"]


def _stamp(logits: Tensor) -> object:
    """A key that changes with the values. On an accelerator it misses writes through `.data` and fused steps."""
    if (logits := gathered(logits)).is_cpu:
        return raw_bytes(logits)
    return object() if logits.is_inference() else (logits.data_ptr(), internals.version(logits))


def _checked_logits(choice: BaseChoice) -> Tensor:
    """Raises unless there is one for each candidate."""
    count, logits, costs = len(choice.candidates), (tensor := _logits_of(choice)).numel(), choice.costs
    if logits != count or (costs is not None and len(costs) != count):
        raise ValueError(
            f"{choice.path!r} has {count} candidates, {logits} logits and {len(costs or ()) or 'no'} costs. After "
            "adding or removing a candidate, assign `logits` and `costs` to match, and call router.attach(model) again."
        )
    return tensor


def _read(choices: list[BaseChoice]) -> dict[int, list[float]]:
    """All the probabilities, with one wait for the device. Logits on the meta device count as equal."""
    tensors = [gathered(logits.detach()) for logits in map(_logits_of, choices) if not logits.is_meta]
    values = iter(torch.cat([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else ())
    rows = {}
    for choice in choices:
        row = [0.0 if _logits_of(choice).is_meta else next(values) for _ in choice.candidates]
        if not math.isfinite(max(row)) or any(map(math.isnan, row)):
            raise FloatingPointError(f"no route can be drawn: the logits of {choice.path!r} are {row}")
        rows[choice.index] = softmax(row)
    return rows


class HostLogits:
    """The host's copy of the probabilities, and the two-path shifts that the next optimizer step owes."""

    def __init__(self, choices: Iterable[BaseChoice]) -> None:
        self._choices = choices
        self._copy: tuple[list[object], dict[int, list[float]]] | None = None  # One value, for other threads' sake.
        self._pairs: dict[int, tuple[set[int], Tensor]] = {}
        self.has_optimizer = False
        self._outermost: int | None = None  # The id of the optimizer whose step is running.

    def probabilities(self) -> dict[int, list[float]]:
        """Each choice's probabilities, by gate index."""
        choices, copy = list(self._choices), self._copy
        stamps = [_stamp(_checked_logits(choice)) for choice in choices]
        if copy is None or stamps != copy[0]:
            self._copy = copy = stamps, _read(choices)
            if choices:
                self.watch()  # Their gradient may be set by hand, as in REINFORCE.
        return copy[1]

    def forget(self) -> None:
        self._copy = None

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
