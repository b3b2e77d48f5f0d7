"""What the ranks do when the header of a reduction shows that their steps differ."""

from ...errors import OutOfStepError, name_ranks, who_has_what
from ..channel import Channel
from ..step_check import BYPASSES, CHANGED, JOINED, Header, Step, require_same_route, sides
from .index import Pair


def training_ranks(header: Header) -> dict[int, Step]:
    """Raises on all ranks unless they are at one step on one route. Returns the step of each that has not joined."""
    steps = {rank: step for rank, step in header.steps().items() if step.status != JOINED}
    _refuse_changes(steps)
    if sides(steps, "status"):
        bypassing = name_ranks(rank for rank, step in steps.items() if step.status == BYPASSES)
        raise OutOfStepError(
            f"on {bypassing} alone, a backward pass did not go through the wrapper, as after a call of its .module. "
            "Make the same backward passes on every rank. One that a rank makes for itself needs eval mode or "
            "no_sync(), and its gradients cleared."
        )
    require_same_route(steps)
    # Either may rightly differ by itself: with the number of crops of a sample, or the outputs that a loss uses.
    if sides(steps, "forwards") and sides(steps, "dropped"):
        raise OutOfStepError(
            "the ranks are out of step. Their training forwards that had no backward pass number "
            f"{who_has_what(list(steps), [step.dropped for step in steps.values()])}. For a batch with nothing to "
            "learn from, call (0 * output.sum()).backward(), or skip it on all ranks with router.any_rank. Make an "
            "extra forward under torch.no_grad()."
        )
    return steps


def require_same_change(channel: Channel, change: int, count: int) -> None:
    """Raises on all ranks unless all changed their models alike, from one of `count` parameters.

    It is a header, since that is what a rank whose model has not changed sends next.
    """
    steps = Header(channel, Step(status=CHANGED, parameters=change), [0] * count).steps()
    if len(set(steps.values())) > 1:
        _refuse_changes(steps)


def _refuse_changes(steps: dict[int, Step]) -> None:
    if changed := [rank for rank, step in steps.items() if step.status == CHANGED]:
        raise OutOfStepError(
            f"on {name_ranks(changed)}, parameters or gates were added, removed or replaced after distribute wrapped "
            "the model, and not in the same way on every rank. Make the same change on all, between the same two steps."
        )


def share_pairs(channel: Channel, steps: dict[int, Step], pairs: list[Pair]) -> None:
    """Has each rank note the two-path pairs of the choices that any rank called: all must shift the same logits."""
    if sides(steps, "sampled"):
        marks = bytes(pair.ran for pair in pairs).ljust(max(step.pairs for step in steps.values()), b"\0")
        for pair, ran in zip(pairs, channel.send_bytes(marks).receive_bytes(), strict=False):  # None, once joined.
            if ran:
                pair.engine.logits.note_pair(pair.choice, pair.branches)
