"""The ProxylessNAS supernet: a choice of MBConv blocks at every place of a space."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import router
from zoo.errors import InputError
from zoo.models.layers import Layer, label
from zoo.models.mbconv import MBConv
from zoo.models.network import MBConvNetwork, Network
from zoo.models.searchable import Output, Searchable
from zoo.models.space import SPACES, Slot, Space
from zoo.util.checks import MAX_IMAGE_SIZE, check_int


class Prices(Protocol):
    """What a supernet asks of a latency table."""

    @property
    def unit(self) -> str: ...
    @property
    def overhead(self) -> float: ...
    def price(self, layer: Layer) -> float: ...
    def check(self, space: Space, image_size: int, in_chans: int, num_classes: int) -> None: ...
    def to_dict(self) -> dict[str, Any]: ...


class Supernet(MBConvNetwork, Searchable):
    """The paper's supernet. Each candidate holds its own shortcut, so the zero candidate is a free identity."""

    def __init__(self, space: Space, image_size: int, num_classes: int, in_chans: int, dropout: float = 0.0) -> None:
        outline = space.architecture([0] * len(space.slots))
        blocks: list[nn.Module] = [MBConv(space.stem, outline.blocks[0])] if space.first else []
        blocks += [router.Choice(self._candidates(slot)) for slot in space.slots]
        super().__init__(outline, blocks, num_classes, in_chans, dropout)
        self.space, self.image_size = space, check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self.pretrained_cfg["input_size"] = (self.in_chans, self.image_size, self.image_size)
        self.price(None)

    @staticmethod
    def _candidates(slot: Slot) -> list[nn.Module]:
        return [MBConv(slot.in_width, block) if block else nn.Identity() for block in slot.candidates]

    @staticmethod
    def _state_of(block: nn.Module) -> dict[str, Tensor]:
        """The weights that a fixed network takes from a candidate."""
        return block.state_dict()

    def price(self, latency_table: Prices | None) -> None:
        """Gives every layer its cost from an opened table or, with None, in millions of MACs."""
        if isinstance(latency_table, str | os.PathLike | Mapping):
            raise InputError("price takes an opened table: give it zoo.latency.open_table(source)")
        if (table := latency_table) is not None:
            table.check(self.space, self.image_size, self.in_chans, self.num_classes)

        def cost(layer: Layer | None) -> float:
            return 0.0 if layer is None else layer.mmacs if table is None else table.price(layer)

        fixed, rows = self.space.layers(self.image_size, self.in_chans, self.num_classes)
        costs = [[cost(layer) for layer in row] for row in rows]
        self.fixed_cost = sum(map(cost, fixed)) + (0.0 if table is None else table.overhead)
        for choice, row in zip(self.choices().values(), costs, strict=True):
            choice.costs = row
        self.latency_table, self.cost_unit = table, "MMACs" if table is None else table.unit
        self._priced_classes = self.num_classes

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if hasattr(self, "latency_table") and self.cost_unit != "ms":  # A measured table knows only the old one.
            self.price(self.latency_table)

    @torch.no_grad()
    def init_paths_equal(self) -> None:
        """Makes all paths of a fresh supernet compute the same function, from which each can then depart.

        Otherwise every step meets unrelated features, and a short search is over before the network has learnt.
        """
        for choice in self.choices().values():
            blocks = [candidate for candidate in choice.candidates if isinstance(candidate, MBConv)]
            for block in blocks:
                if block.residual:
                    block.get_parameter("project.bn.weight").zero_()
                else:
                    alike = [other for other in blocks if type(other.expand) is type(block.expand)]
                    _embed(min(alike, key=lambda other: other.get_parameter("depthwise.conv.weight").numel()), block)

    def sizes(self) -> list[tuple[float, ...]]:
        rows = self.space.layers(self.image_size, self.in_chans, self.num_classes)[1]
        return [tuple(layer.mmacs if layer else 0.0 for layer in row) for row in rows]

    def labels(self) -> dict[str, list[str]]:
        return {slot.name: [label(block) for block in slot.candidates] for slot in self.space.slots}

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def subnet(self, path: Sequence[int]) -> Network:
        picks = iter(path)
        with torch.device("meta"):  # Draws no random numbers, and initialises nothing.
            network = Network(self.space.architecture(path), self.num_classes, self.in_chans, dropout=self.dropout.p)
        blocks = [b.candidates[next(picks)] if isinstance(b, router.Choice) else b for b in self.blocks]
        kept = [block for block in blocks if not isinstance(block, nn.Identity)]
        pairs = [(getattr(network, name), getattr(self, name)) for name in ("stem", "head", "classifier")]
        for part, source in [*pairs, *zip(network.blocks, kept, strict=True)]:
            part.load_state_dict({key: value.clone() for key, value in self._state_of(source).items()}, assign=True)
        network.global_pool = copy.deepcopy(self.global_pool)
        network.pretrained_cfg = copy.deepcopy(self.pretrained_cfg)
        return network.train(self.training)

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        name = next((name for name, space in SPACES.items() if space == self.space), None)
        options = {"space": name or self.space.to_dict(), "image_size": self.image_size, "dropout": self.dropout.p}
        if self.latency_table is not None:
            if self._priced_classes != self.num_classes:
                self.price(self.latency_table)  # Raises now, rather than when the saved model is opened.
            options["latency_table"] = self.latency_table.to_dict()
        if self.cost_price:
            options["cost_price"] = self.cost_price
        if self.target_ms is not None:
            options["target_ms"] = self.target_ms
        return options | {"latency_loss": self.latency_loss, "latency_weight": self.latency_weight}


def _embed(small: MBConv, block: MBConv) -> None:
    """Gives a block the function of one with fewer channels or a smaller kernel. The extra weights start at zero."""
    if small is block:
        return
    old, new = dict(small.named_parameters()), dict(block.named_parameters())
    mid, _, kernel, _ = old["depthwise.conv.weight"].shape
    if "expand.conv.weight" in old:
        new["expand.conv.weight"][:mid] = old["expand.conv.weight"]
    margin = (new["depthwise.conv.weight"].shape[-1] - kernel) // 2
    new["depthwise.conv.weight"][:mid] = nn.functional.pad(old["depthwise.conv.weight"], [margin] * 4)
    new["project.conv.weight"].zero_()[:, :mid] = old["project.conv.weight"]
