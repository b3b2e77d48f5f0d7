"""The ProxylessNAS supernet: a choice of MBConv blocks at every place of a space."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import router
from zoo.models.layers import Layer, label
from zoo.models.mbconv import MBConv
from zoo.models.network import MBConvNetwork, Network
from zoo.models.searchable import Output, Searchable
from zoo.models.space import SPACES, Space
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
        for slot in space.slots:
            blocks.append(router.Choice(MBConv(slot.in_width, b) if b else nn.Identity() for b in slot.candidates))
        super().__init__(outline, blocks, num_classes, in_chans, dropout)
        self.space, self.image_size = space, check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self.pretrained_cfg["input_size"] = (self.in_chans, self.image_size, self.image_size)
        self.price(None)

    def price(self, latency_table: Prices | None) -> None:
        """Gives every layer its cost from an opened table or, with None, in millions of MACs."""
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

    @torch.no_grad()
    def flatten_logits(self) -> None:
        """Lets a new search overturn an earlier one's sharp choices. The paths keep their order of likelihood."""
        rows = [choice.logits for choice in self.choices().values()]
        gap = max(float((row.max() - row).nan_to_num(posinf=0).max()) for row in rows)
        for row in rows if gap > 1 else ():
            row.sub_(row.max()).div_(gap)

    def labels(self) -> dict[str, list[str]]:
        return {slot.name: [label(block) for block in slot.candidates] for slot in self.space.slots}

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def subnet(self, path: Sequence[int]) -> Network:
        picks = iter(path)
        with torch.device("meta"):  # Draws no random numbers, and initialises nothing.
            network = Network(self.space.architecture(path), self.num_classes, self.in_chans, dropout=self.dropout.p)
        blocks = [b.candidates[next(picks)] if isinstance(b, router.Choice) else b for b in self.blocks]
        parts = {"stem": self.stem, "head": self.head, "classifier": self.classifier}
        parts["blocks"] = nn.Sequential(*(block for block in blocks if not isinstance(block, nn.Identity)))
        for name, part in parts.items():
            getattr(network, name).load_state_dict(copy.deepcopy(part.state_dict()), assign=True)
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
