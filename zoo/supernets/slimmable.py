"""Slimmable networks (Yu et al., 2019): one set of weights that runs at several widths."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from timm.layers import make_divisible

import router
from router.gate_base import BaseGate
from zoo.costs import Route
from zoo.errors import InputError, naming
from zoo.extraction.fixing import checked_route
from zoo.models.architecture import Architecture, Block
from zoo.models.base import BlockNetwork
from zoo.models.convnet import ConvNet, Layout
from zoo.models.network import Network
from zoo.models.resnet import ResNet
from zoo.supernets.switchable import (
    WIDTHS,
    SwitchableHead,
    checked_widths,
    make_switchable,
    plain_copy,
    scaled_layout,
    take_head,
)
from zoo.util.checks import short_repr

Family = Callable[..., BlockNetwork]  # Gives a plain network, for `num_classes`, `in_chans` and a `width`.
FASHION = "c32p c64p c64r c96p flat"
# MobileNetV2's stages (Sandler et al., 2018): expansion, channels, blocks and stride.
_MOBILENET = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


class Slimmable(SwitchableHead):
    """A family's networks at each of `widths`, as one model with one gate. Eval mode runs the widest.

    `name` and `options` are what builds it again.
    """

    router: router.Router
    search_defaults = {"routes": "sandwich"}  # noqa: RUF012

    def __init__(
        self, name: str, family: Family, num_classes: int, in_chans: int, widths: Any, dropout: float, **options: Any
    ) -> None:
        widths, at_width = checked_widths(widths), partial(family, num_classes, in_chans)
        widest = at_width(width=widths[-1])
        with torch.device("meta"):
            twins = [at_width(width=width) for width in widths]
        make_switchable(widest, twins, router.Value(widths))
        sizes: dict[str, Any] = {"width": widest.head_hidden_size, "num_classes": num_classes, "in_chans": in_chans}
        super().__init__(widest.stem, [*widest.blocks], widest.head, shapes=[], stem_stride=1, dropout=dropout, **sizes)
        for part in ("global_pool", "feature_info", "num_features", "pretrained_cfg"):
            setattr(self, part, getattr(widest, part))
        self.own_pool = self.global_pool.pool_type
        self.registered_as, self.widths, self._family, self._options = name, widths, family, options

    def _gate(self) -> tuple[str, BaseGate]:
        """Every switchable layer holds it. Its name is that in the first of them."""
        return next((name, gate) for name, gate in self.named_modules() if isinstance(gate, BaseGate))

    def route(self, width: float) -> dict[str, int]:
        """The route at which the network has this width, for `model.router.replay` and `zoo.extract`."""
        if isinstance(width, bool) or not isinstance(width, Real) or width not in self.widths:
            known = ", ".join(f"{each:g}" for each in self.widths)
            raise InputError(f"{self.registered_as} has no width {short_repr(width)}: its widths are {known}")
        return {self._gate()[0]: self.widths.index(width)}

    def sandwich_routes(self) -> list[dict[str, int]]:
        """Every width trains in every step, and the widest teaches the others."""
        return [self.route(width) for width in reversed(self.widths)]

    def scored_routes(self) -> dict[str, dict[str, int]]:
        """The routes that each validation scores, by name. The last is that of eval mode."""
        return {f"w{width:g}": self.route(width) for width in self.widths}

    def subnet(self, route: Route) -> Any:
        """A plain network with a copy of that width's weights and statistics."""
        name, gate = self._gate()
        pick = checked_route(route, {name: gate})[name]
        with torch.device("meta"):  # Draws no random numbers. Its layers then give way to copies of ours.
            network = self._family(self.num_classes, self.in_chans, width=self.widths[pick])
        for part in ("stem", "blocks", "head"):
            setattr(network, part, plain_copy(getattr(self, part), getattr(network, part), {gate: pick}))
        take_head(network, self)
        return network

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this model again."""
        return {"widths": list(self.widths), "dropout": self.dropout.p} | self._options


def at_width(model: Any, width: float | None, name: str) -> Any:
    """What `--width` makes of the model that a command has opened as `name`."""
    if width is None:
        return model
    if not isinstance(model, Slimmable):
        raise InputError(f"--width {width:g} needs a slimmable network such as slim_resnet20, and {name} is none")
    with naming("--width"):
        network = model.subnet(model.route(width))
    network.zoo_recipe = model.zoo_recipe
    return network


def _convnet(num_classes: int, in_chans: int, width: float, image_size: int) -> ConvNet:
    return ConvNet(num_classes, in_chans, layout=scaled_layout(Layout.parse(FASHION), width), image_size=image_size)


def _mobilenet(num_classes: int, in_chans: int, width: float) -> Network:
    """Channels are multiples of 8. A stage's first block has no shortcut, even where rounding would allow one."""
    blocks = tuple(
        Block(3, expansion, make_divisible(channels * width), 1 if index else stride, residual=index > 0)
        for expansion, channels, count, stride in _MOBILENET
        for index in range(count)
    )
    architecture = Architecture(make_divisible(32 * width), blocks, make_divisible(1280 * max(1, width)))
    return Network(architecture, num_classes, in_chans, bn_eps=1e-5)


def slim_resnet(
    depth: int,
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    widths: Sequence[float] = WIDTHS,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Slimmable:
    family = partial(ResNet, depth=depth)
    return router.attach(Slimmable(f"slim_resnet{depth}", family, num_classes, in_chans, widths, dropout), seed)


def slim_mobilenetv2(
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    widths: Sequence[float] = WIDTHS,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Slimmable:
    return router.attach(Slimmable("slim_mobilenetv2", _mobilenet, num_classes, in_chans, widths, dropout), seed)


def slim_fashion(
    num_classes: int = 10,
    in_chans: int = 1,
    *,
    widths: Sequence[float] = WIDTHS,
    image_size: int = 28,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Slimmable:
    family = partial(_convnet, image_size=image_size)
    model = Slimmable("slim_fashion", family, num_classes, in_chans, widths, dropout, image_size=image_size)
    return router.attach(model, seed)
