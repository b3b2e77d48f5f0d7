"""Layers whose number of channels a `router.Value` sets, as in Slimmable Neural Networks (Yu et al., 2019).

All widths share a convolution's first channels. Their activations differ in mean and variance, so each has its own
BatchNorm: with one for all, a network trains well and then scores at chance.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from torch import Tensor, nn

from router import Value
from zoo.errors import InputError
from zoo.extraction.copying import Copier, copy_of
from zoo.models.base import BlockNetwork
from zoo.models.convnet import Layout
from zoo.models.resnet import WIDTH_LIMITS, scaled
from zoo.supernets.slicing import narrowed, sliced_conv, sliced_linear
from zoo.util.checks import short_repr
from zoo.util.schema import ONE_OR_MORE, Float, entries, validate, within

WIDTHS = (0.25, 0.5, 0.75, 1.0)
Picks = Mapping[nn.Module, int]  # A route, by the gates themselves.


def checked_widths(widths: Any) -> tuple[float, ...]:
    """Width multipliers, from the narrowest."""
    kind = Annotated[tuple[Annotated[Float, within(*WIDTH_LIMITS)], ...], entries(1, 16), ONE_OR_MORE]
    if len(set(widths := validate(kind, widths, "widths"))) < len(widths):
        raise InputError(f"widths names a width twice: {short_repr(list(widths))}")
    return tuple(sorted(map(float, widths)))


def scaled_layout(layout: Layout, width: float) -> Layout:
    return replace(layout, blocks=tuple(replace(block, width=scaled(block.width, width)) for block in layout.blocks))


def _drawn(gate: Any) -> int:
    return gate.values.index(gate())


class SwitchableConv(nn.Conv2d):
    """A convolution that gives `sizes[i]` channels at option i of `width`.

    It takes as many as it is given, unless it has `fixed_inputs`, as the one that reads the images does.
    """

    width: Value[float]
    sizes: tuple[int, ...]
    fixed_inputs: bool

    def forward(self, input: Tensor) -> Tensor:
        if self.fixed_inputs and input.shape[1] != self.in_channels:
            raise InputError(f"the model takes images of {self.in_channels} channels, not {input.shape[1]}")
        return sliced_conv(self, input, self.sizes[_drawn(self.width)])


class SwitchableNorm(nn.Module):
    """A BatchNorm for each option of `width`, made like the one of `likes` at that index.

    Where `upstream` gates change the input too, each combination of their options has statistics of its own. The
    combinations of one width share their scale and bias, which so train on every step of that width.
    """

    def __init__(self, likes: Sequence[Any], width: Value[float], upstream: Sequence[Value[Any]] = ()) -> None:
        super().__init__()
        self.gates = nn.ModuleList([*upstream, width])
        combinations = math.prod(gate.num_branches for gate in upstream)
        norms = [nn.BatchNorm2d(like.num_features, like.eps, like.momentum) for like in [*likes] * combinations]
        for index, norm in enumerate(norms):
            norm.weight, norm.bias = norms[index % len(likes)].weight, norms[index % len(likes)].bias
        self.norms = nn.ModuleList(norms)

    def norm_at(self, option_of: Callable[[Any], int]) -> nn.Module:
        index = 0
        gate: Any
        for gate in self.gates:
            index = index * len(gate.values) + option_of(gate)
        return self.norms[index]

    def forward(self, x: Tensor) -> Tensor:
        return self.norm_at(_drawn)(x)


class SwitchableHead(BlockNetwork):
    """A network whose classifier reads as many features as the route has made."""

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        y, linear = super().forward_head(x, pre_logits=True), self.classifier
        if pre_logits or not isinstance(linear, nn.Linear):
            return y
        if y.shape[1] * self.num_features != x.shape[1] * linear.in_features:  # A flattened map of another size.
            side = self.pretrained_cfg["input_size"][-1]
            raise InputError(f"the model takes images of {side} px, and these leave a map of {tuple(x.shape[2:])}")
        return linear(y) if y.shape[1] == linear.in_features else sliced_linear(linear, y)


def make_switchable(
    widest: nn.Module, twins: Sequence[nn.Module], width: Value[float], upstream: Sequence[Value[Any]] = ()
) -> None:
    """In place. `twins` are the same module at each option of `width`. `upstream` is for its first BatchNorm."""
    layer: Any
    for name, layer in list(widest.named_modules()):
        likes: list[Any] = [twin.get_submodule(name) for twin in twins]
        if isinstance(layer, nn.Conv2d):
            layer.__class__, layer.width = SwitchableConv, width
            fixed = not upstream and len({like.in_channels for like in likes}) == 1
            vars(layer).update(sizes=tuple(like.out_channels for like in likes), fixed_inputs=fixed)
        elif isinstance(layer, nn.BatchNorm2d):
            widest.set_submodule(name, SwitchableNorm(likes, width, upstream))
            upstream = ()


def plain_copy(module: nn.Module, twin: nn.Module, picks: Picks) -> Any:
    """A copy with plain layers in place of the switchable ones. `twin` is the module at that width, for its shapes."""
    copier = Copier(module)
    for name, layer in module.named_modules():
        if isinstance(layer, SwitchableConv):
            like: Any = twin.get_submodule(name)
            conv = narrowed(layer, like.in_channels, like.out_channels)
            del conv.width, conv.sizes, conv.fixed_inputs
            conv.__class__ = nn.Conv2d
            copier.replace(layer, conv)
        elif isinstance(layer, SwitchableNorm):
            copier.replace(layer, copy_of(layer.norm_at(picks.__getitem__)))
    return copier.finish()


def take_head(network: BlockNetwork, source: BlockNetwork) -> None:
    """Gives an extracted network copies of what follows the source's last convolution, and of its config."""
    linear = source.classifier
    network.classifier = narrowed(linear, network.head_hidden_size) if isinstance(linear, nn.Linear) else nn.Identity()
    network.global_pool, network.dropout = copy_of(source.global_pool), copy_of(source.dropout)
    network.pretrained_cfg = source.pretrained_cfg | {"first_conv": network.pretrained_cfg["first_conv"]}
    network.train(source.training)
