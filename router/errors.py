"""How the router reports ranks that disagree."""

from collections.abc import Hashable, Iterable, Sequence


class OutOfStepError(RuntimeError):
    """The ranks no longer agree. The message names the ranks and the cause."""


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    more = f" and {len(listed) - 16} more" if len(listed) > 16 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:16]))}{more}"


def who_has_what(ranks: Sequence[int], values: Sequence[Hashable]) -> str:
    """For example "5 on ranks 0, 2; 6 on rank 1"."""
    holders: dict[Hashable, list[int]] = {}
    for rank, value in zip(ranks, values, strict=True):
        holders.setdefault(value, []).append(rank)
    return "; ".join(f"{value} on {name_ranks(group)}" for value, group in holders.items())
