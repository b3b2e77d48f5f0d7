"""The ProxylessNAS supernet: a choice of MBConv blocks at every layer of a space."""

import json
import random
import shlex
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

import router
from zoo.costs import CostTable, Route
from zoo.errors import InputError
from zoo.extraction.copying import copy_of
from zoo.extraction.fixing import fix_gates
from zoo.models.layers import Layer, label
from zoo.models.mbconv import MBConv, build_block
from zoo.models.network import Network
from zoo.models.space import SPACES, Slot, Space
from zoo.supernets.layered import CALIBRATION_NETWORKS, Layered


class Proxyless(Layered):
    """The paper's supernet. Each candidate holds its own shortcut, so the zero candidate is a free identity."""

    registered_as = "proxyless"

    def __init__(self, space: Space, image_size: int, num_classes: int, in_chans: int, dropout: float = 0.0) -> None:
        outline = space.architecture([0] * len(space.slots))
        blocks: list[nn.Module] = [MBConv(space.stem, outline.blocks[0])] if space.first else []
        blocks += [router.Choice(self._candidates(slot)) for slot in space.slots]
        super().__init__(outline, blocks, num_classes, in_chans, dropout)
        self.space = space
        self._take_size(image_size)
        if space.candidates:
            self._check_shapes()
            self.price(None)
        else:  # Nothing has been edited yet, so formulas give what counting would take seconds to.
            self._keep(self._macs_by_formula())

    @staticmethod
    def _candidates(slot: Slot) -> list[nn.Module]:
        return [build_block(slot.in_width, block) if block else nn.Identity() for block in slot.candidates]

    def labels(self) -> dict[str, list[str]]:
        return {slot.name: [label(block) for block in slot.candidates] for slot in self.space.slots}

    def subnet(self, route: Route) -> Network:
        route = self.checked(route)
        architecture, parts = self.space.architecture([*route.values()]), dict(fix_gates(self, route).named_children())
        kept = (block for block, place in zip(parts["blocks"], architecture.places(), strict=True) if place)
        return self._network(architecture, parts | {"blocks": nn.Sequential(*kept)})

    def _rows(self) -> list[list[Layer | None]]:
        return self.space.layers(self.image_size, self.in_chans, self.num_classes)

    def _modules_by_layer(self) -> dict[Layer, nn.Module]:
        last = nn.Sequential(self.global_pool, self.classifier)
        rows = [getattr(part, "candidates", [part]) for part in (self.stem, *self.blocks, self.head, last)]
        pairs = (pair for row in zip(self._rows(), rows, strict=False) for pair in zip(*row, strict=True))
        parts = {layer: part for layer, part in pairs if layer}
        return {
            layer: part.extracted() if hasattr(part, "extracted") else copy_of(part) for layer, part in parts.items()
        }

    @torch.no_grad()
    def _check_shapes(self) -> None:
        for layer, module in self._modules_by_layer().items():
            wanted = (1, layer.width, layer.size, layer.size)
            if (
                layer.block
                and layer.block.name
                and (made := module.eval()(torch.zeros(1, *layer.in_shape)).shape) != wanted
            ):
                raise InputError(f"the candidate at {layer} must give the shape {wanted}, not {tuple(made)}")

    def _by_layer(self, table: CostTable, costs: dict[Layer, float]) -> CostTable:
        rows = [[costs[layer] if layer else 0.0 for layer in row] for row in self._rows()]
        start, stop = (start := 2 if self.space.first else 1), start + len(self.space.slots)
        choices = dict(zip(self.gates(), rows[start:stop], strict=True))
        fixed = (), sum(cost for (cost,) in rows[:start] + rows[stop:])
        return replace(
            table, options={name: len(row) for name, row in choices.items()}, terms=[fixed, *choices.items()]
        )

    def _calibration_routes(self) -> list[dict[str, int]]:
        return [dict(zip(self.gates(), path, strict=True)) for path in calibration_paths(self.space)]

    def _profile_flags(self) -> tuple[str, str]:
        own = {key.name: value for key in fields(self.space) if (value := getattr(self.space, key.name)) != key.default}
        return "proxyless", f"--space {self._space_name() or shlex.quote(json.dumps(own))}"

    def start_search(self, trained: bool) -> None:
        super().start_search(trained)
        if not trained:
            self.init_paths_equal()

    @torch.no_grad()
    def init_paths_equal(self) -> None:
        """Makes all routes of a fresh supernet compute the same function, from which each can then depart.

        Otherwise every step meets unrelated features, and a short search is over before the network has learnt.
        """
        for choice in self.gates().values():
            blocks = [candidate for candidate in choice.modules() if isinstance(candidate, MBConv)]
            for block in blocks:
                if block.residual:
                    block.get_parameter("project.bn.weight").zero_()
                else:
                    alike = [other for other in blocks if type(other.expand) is type(block.expand)]
                    _embed(min(alike, key=lambda other: other.get_parameter("depthwise.conv.weight").numel()), block)

    def _space_name(self) -> str | None:
        return next((name for name, space in SPACES.items() if space == self.space), None)

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        space = self._space_name() or self.space.to_dict()
        return {"space": space, "image_size": self.image_size, "dropout": self.dropout.p}


def calibration_paths(space: Space) -> list[list[int]]:
    """The cheapest and the costliest network, and random ones from shallow to deep, so that no cost extrapolates."""
    draws, count = random.Random("calibration"), CALIBRATION_NETWORKS - 2
    sizes = [[block.weights(slot.in_width) if block else 0 for block in slot.candidates] for slot in space.slots]
    paths = [[row.index(pick(row)) for row in sizes] for pick in (min, max)]
    for index in range(count):
        paths.append(path := [])
        for slot in space.slots:
            zero = None in slot.candidates and draws.random() < index / (count - 1)
            path.append(draws.choice([i for i, block in enumerate(slot.candidates) if (block is None) == zero]))
    return paths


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
