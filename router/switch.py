"""What the router needs to know of any gate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from .engine import Engine

Part = nn.Module | nn.Parameter


class Switch(nn.Module):
    """A module at which a route takes one of `options` ways."""

    options: int
    learns = False  # Whether its probabilities come from a `logits` parameter.

    def __init__(self) -> None:
        super().__init__()
        # Set by `attach`.
        self.engine: Engine | None = None
        self.index = -1
        self.path = ""

    def branches(self) -> list[list[Part]]:
        """For each way, what runs only on that way."""
        raise TypeError(f"{type(self).__name__} does not say what it switches")

    def chances(self) -> list[float]:
        """The probability of each way, for a gate that does not learn."""
        raise TypeError(f"{type(self).__name__} has no fixed probabilities")

    def likeliest(self) -> int:
        """The way taken in eval mode."""
        raise TypeError(f"{type(self).__name__} has no eval mode")

    def locate(self, places: dict[int, tuple[nn.Module, str]]) -> None:
        """`places` gives the parent and attribute name of each module and parameter of the model, by `id`."""
