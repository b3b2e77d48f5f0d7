"""The host message that opens each reduction, and what the ranks do when it shows that they differ."""

import torch

from ...errors import OutOfStepError, name_ranks
from ..channel import Channel, Message
from ..step_check import check_header, send_header
from .index import ActiveSet, ParameterIndex

JOINED = [0] * 5  # Stands for the `header_row`, which begins with 1, of a rank that has run out of inputs.
_CHANGED = 2  # Begins the row of a rank whose model has changed.


def read_header(channel: Channel, header: Message) -> dict[int, int]:
    """Raises unless the ranks are at one step on one route. Returns the plan's digest of each that has not joined."""
    rows = {rank: row for rank, row in zip(channel.ranks, header.receive().tolist(), strict=True) if row[0]}
    if changed := [rank for rank, row in rows.items() if row[0] == _CHANGED]:
        raise _changed_alone(changed)
    check_header({rank: [*row[:-1], 0] for rank, row in rows.items()})
    return {rank: row[-1] for rank, row in rows.items()}


def require_same_change(channel: Channel, change: int) -> None:
    """Raises on all ranks unless all changed their models alike. It is a header, since that is what the others send."""
    row = [_CHANGED, change, *JOINED[2:]]
    rows = send_header(channel, row).receive().tolist()
    if any(other != row for other in rows):
        raise _changed_alone([rank for rank, other in zip(channel.ranks, rows, strict=True) if other[0] == _CHANGED])


def _changed_alone(ranks: list[int]) -> OutOfStepError:
    return OutOfStepError(
        f"on {name_ranks(ranks)}, parameters or gates were added, removed or replaced after distribute wrapped the "
        "model, and not in the same way on every rank. Make the same change on all, between the same two steps."
    )


def merge_plans(channel: Channel, index: ParameterIndex, active: ActiveSet, plans: dict[int, int]) -> set[int]:
    """For ranks that called different gates. Returns the buffers that any used, and shares the two-path pairs."""
    sizes = [len(index.parameters), len(index.parameters), len(index.buffers), 1 + len(active.pairs)]
    ran = [number for number, (*_, called) in enumerate(active.pairs) if called]
    # A rank that has joined does not know how many pairs there are, so with one they are left out.
    parts = [active.parameters, active.frozen - active.parameters, active.buffers, ran]
    if len(plans) < len(channel.ranks):
        sizes[-1], parts[-1] = 1, []
    marks = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
    for view, indices in zip(marks.split(sizes), parts, strict=True):
        view[list(indices)] = 1
    trained, frozen, buffers, sampled = (
        set(view.nonzero().flatten().tolist()) for view in channel.send(marks).receive().split(sizes)
    )
    if both := trained & frozen:
        first, *rest = plans
        raise OutOfStepError(
            f"{name_ranks(rank for rank in rest if plans[rank] != plans[first])} and rank {first} train different "
            f"parameters: {index.names[min(both)]} is frozen on some. All ranks must freeze the same ones."
        )
    for number in sampled:  # Every rank must shift the same logits after the optimizer's step.
        engine, choice, pair, _ = active.pairs[number]
        engine.logits.note_pair(choice, pair)
    return buffers
