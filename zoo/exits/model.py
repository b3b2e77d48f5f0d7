"""A classifier with early exits."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from router import torch_internals as internals
from zoo.errors import InputError
from zoo.exits.heads import Design, Exit
from zoo.exits.taps import Stop, run_visiting
from zoo.util.checks import short_repr

NEVER = 2.0  # A threshold that no probability reaches.
MAX_EXITS = 8
Thresholds = Mapping[int, float]  # By an exit's index, for the exits that are computed.
_OF_THE_TRUNK = ("num_classes", "in_chans", "architecture", "zoo_recipe", "get_classifier", "set_grad_checkpointing")


def confidence(logits: Tensor) -> Tensor:
    """Each row's top probability."""
    return logits.float().softmax(1).amax(1)


class _Group(NamedTuple):
    """The images that left by one exit. `rows` are their places in the batch; None if they are all of it."""

    exit: int
    logits: Tensor
    rows: Tensor | None


def _in_order(groups: Sequence[_Group], parts: Sequence[Tensor]) -> Tensor:
    rows = [group.rows for group in groups if group.rows is not None]
    return torch.cat([*parts])[torch.cat(rows).argsort()] if rows else parts[0]


class EarlyExits(nn.Module):
    """`model` and its `exits`. `add_early_exits` makes one.

    In training it returns every exit's logits, and last the model's own. In eval mode it returns one tensor: each
    image's logits at the first exit whose top probability reaches `threshold`. Later layers run only on the others.
    """

    def __init__(self, model: Any, designs: Sequence[Design], threshold: Any, shrinks: bool = True) -> None:
        """`shrinks` says whether the model's forward can go on with fewer images than it began with."""
        super().__init__()
        self.model, self.shrinks = model, shrinks
        self.exits: Any = nn.ModuleList(Exit(design, model.num_classes) for design in designs)
        self.threshold = threshold
        like = next(model.parameters())
        self.exits.to(like.device, like.dtype).train(model.training)
        self.training = model.training

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name) if name in (*_OF_THE_TRUNK, "pretrained_cfg") else super().__getattr__(name)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        return self.model.pretrained_cfg

    @pretrained_cfg.setter
    def pretrained_cfg(self, cfg: dict[str, Any]) -> None:
        self.model.pretrained_cfg = cfg

    @property
    def threshold(self) -> Any:
        """The top probability at which an image leaves: one number, or one for each exit. Above 1, an exit is off."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: Any) -> None:
        value, count = value.tolist() if hasattr(value, "tolist") else value, len(self.exits)
        each = [getattr(x, "item", lambda x=x: x)() for x in value] if isinstance(value, list | tuple) else None
        if each is not None and len(each) != count:
            raise InputError(f"threshold has {len(each)} entries, but the model has {count} early exits")
        for number in [value] if each is None else each:
            if isinstance(number, bool) or not isinstance(number, int | float) or not number >= 0:
                raise InputError(f"a threshold is a probability, or above 1 for no exit; not {short_repr(number)}")
        self._threshold = value if each is None else (tuple if isinstance(value, tuple) else list)(each)

    @property
    def thresholds(self) -> dict[int, float]:
        """The threshold of each exit that is on, by its index."""
        value = self._threshold
        each = value if isinstance(value, list | tuple) else [value] * len(self.exits)
        return {index: number for index, number in enumerate(each) if number <= 1}

    def no_weight_decay(self) -> set[str]:
        names: set[str] = getattr(self.model, "no_weight_decay", set)()
        return {f"model.{name}" for name in names}

    def forward(self, x: Tensor) -> Any:
        return self._everywhere(x) if self.training else self._early(x, None, False)

    def forward_all(self, x: Tensor) -> tuple[Tensor, ...]:
        """Every exit's logits for every image, and last the model's own, in either mode."""
        return self._everywhere(x)

    def forward_early(self, x: Tensor, thresholds: Thresholds | None = None) -> tuple[Tensor, Tensor]:
        """Eval mode's logits, and the index of the exit that each image took. The model's own head is the last."""
        return self._early(x, thresholds, True)

    @internals.eager_frame
    def _everywhere(self, x: Tensor) -> tuple[Tensor, ...]:
        features, visits, needs_grad = dict[int, Tensor](), {}, torch.is_grad_enabled()
        for index, head in enumerate(self.exits):
            visits[head.design.after] = partial(_keep, features, index, needs_grad)
        if not isinstance(last := run_visiting(self.model, x, visits), Tensor):
            raise InputError(f"a model with early exits must return its logits alone, not a {type(last).__name__}")
        # The heads run afterwards, so that no checkpoint around a block holds one.
        return (*[head(features[index]) for index, head in enumerate(self.exits)], last)

    @internals.eager
    def _early(self, x: Tensor, thresholds: Thresholds | None, with_exits: bool) -> Any:
        thresholds = self.thresholds if thresholds is None else thresholds
        if self.shrinks or len(x) <= 1 or not thresholds:
            groups = self._groups(x, thresholds)
        else:
            rows = torch.arange(len(x), device=x.device).split(1)
            groups = [self._groups(x[row], thresholds)[0]._replace(rows=row) for row in rows]
        logits = _in_order(groups, [group.logits for group in groups])
        if not with_exits:
            return logits
        return logits, _in_order(groups, [torch.full(g.logits.shape[:1], g.exit, device=x.device) for g in groups])

    def _groups(self, x: Tensor, thresholds: Thresholds) -> list[_Group]:
        groups, rows = list[_Group](), None

        def leave(index: int, features: Tensor) -> Tensor | None:
            nonlocal rows
            logits = self.exits[index](features)
            leaves = confidence(logits) >= thresholds[index]
            if not (count := int(leaves.sum())):
                return None
            if count == len(leaves):
                groups.append(_Group(index, logits, rows))
                raise Stop
            gone, staying = leaves.logical_not().argsort(stable=True).split([count, len(leaves) - count])
            groups.append(_Group(index, logits[gone], gone if rows is None else rows[gone]))
            rows = staying if rows is None else rows[staying]
            return features[staying]

        last = run_visiting(self.model, x, {self.exits[i].design.after: partial(leave, i) for i in thresholds})
        return groups if last is None else [*groups, _Group(len(self.exits), last, rows)]

    def extra_repr(self) -> str:
        return f"threshold={self._threshold}"


def _keep(features: dict[int, Tensor], index: int, needs_grad: bool, output: Tensor) -> None:
    if needs_grad and not torch.is_grad_enabled():
        raise InputError(
            "an exit lies where gradients are off, as in a reentrant checkpoint, so it could not train the layers "
            "before it. Checkpoint with reentrant=False."
        )
    features[index] = output.clone()  # The next layer may work in place.


def without_exits(model: Any) -> Any:
    """The model that the exits were added to, or `model` itself if it has none."""
    return model.model if isinstance(model, EarlyExits) else model
