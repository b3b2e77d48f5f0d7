"""Small networks described by nested tuples, built from the router's gates or from the reference's."""

import dataclasses

import torch
import torch.utils.checkpoint
from torch import nn

import router

from . import reference

WIDTH = 6
LIN, BN, ZERO, SAME = ("lin",), ("bn",), ("zero",), ("same",)
CHOICE = ("res", ("choice", LIN, BN, ZERO))
MIXED = ("seq", LIN, ("skip", 0.6, BN), ("gate", 0.5, BN), CHOICE, ("skip", 0.4, LIN), CHOICE)
SLICED = ("sliced",)
ELASTIC = ("seq", LIN, SLICED, ("depth", BN, SLICED, ("gate", 0.5, LIN)), ("skip", 0.5, ("depth", LIN, LIN)), CHOICE)


class Zero(nn.Module):
    def forward(self, x):
        return torch.zeros_like(x)


class Block(nn.Module):
    """As a user writes one."""

    def __init__(self, kit, survival, branch):
        super().__init__()
        self.branch = branch
        self.gamma = nn.Parameter(torch.rand(WIDTH))
        self.gate = kit.Gate(survival, owns=[self.branch, self.gamma])

    def forward(self, x):
        scale = self.gate()
        return torch.tanh(x + scale * self.gamma * self.branch(x) if scale else x)


class Sliced(nn.Module):
    def __init__(self, kit):
        super().__init__()
        self.up, self.down, self.width = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), kit.Value([4, 8, 2])

    def forward(self, x):
        width = self.width()
        hidden = torch.tanh(x @ self.up.weight[:width].T + self.up.bias[:width])
        return torch.tanh(hidden @ self.down.weight[:, :width].T + self.down.bias)


class Stage(nn.Module):
    """Runs its first few layers. No gate owns the rest."""

    def __init__(self, kit, layers):
        super().__init__()
        self.layers, self.depth = nn.Sequential(*layers), kit.Value(range(len(layers) + 1))

    def forward(self, x):
        return self.layers[: self.depth()](x)


class Side(nn.Module):
    """Only the branch uses the side layer's output, so dropping the branch leaves that layer without a gradient."""

    def __init__(self, kit, kind, side):
        super().__init__()
        self.side, self.branch = side, nn.Bilinear(WIDTH, WIDTH, WIDTH)
        self.gate = kit.Gate(0.5, owns=[self.branch]) if kind == "gate" else None
        self.branch = self.branch if self.gate else kit.Skip(self.branch, 0.5)

    def forward(self, x):
        extra = self.side(x)
        if self.gate is None:
            return torch.tanh(self.branch(x, extra))
        return torch.tanh(x + scale * self.branch(x, extra) if (scale := self.gate()) else x)


class Wrap(nn.Module):
    def __init__(self, kind, inner, real):
        super().__init__()
        self.kind, self.inner, self.real = kind, inner, real

    def forward(self, x):
        if self.kind == "res":
            return x + self.inner(x)
        if self.kind == "twice":
            return self.inner(self.inner(x))
        if not self.real or not self.training:
            return self.inner(x)
        if self.kind.startswith("ours"):
            return router.checkpoint(self.inner, x, reentrant=self.kind == "ours-reentrant")
        return torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=self.kind == "reentrant")


def build(spec, kit, shared):
    kind, *rest = spec
    parts = [build(item, kit, shared) if isinstance(item, tuple) else item for item in rest]
    match kind:
        case "lin":
            return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        case "bn":  # No bias: its gradient would be rounding noise, which Adam magnifies.
            return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh(), nn.BatchNorm1d(WIDTH), nn.Tanh())
        case "zero":
            return Zero()
        case "same":
            return nn.Identity()
        case "frozen":
            return parts[0].requires_grad_(False)
        case "shared":
            return nn.Sequential(shared.setdefault(parts[0], nn.Linear(WIDTH, WIDTH)), nn.Tanh())
        case "seq":
            return nn.Sequential(*parts)
        case "skip":
            return kit.Skip(parts[1], parts[0])
        case "gate":
            return Block(kit, *parts)
        case "sliced":
            return Sliced(kit)
        case "depth":
            return Stage(kit, parts)
        case "side":
            return Side(kit, *parts)
        case "choice":
            return kit.Choice(parts, [1.0 + 0.7 * index for index in range(len(parts))])
    return Wrap(kind, parts[0], real=kit is router)


@dataclasses.dataclass(frozen=True)
class Result:
    y: torch.Tensor
    cost: torch.Tensor


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


PACKS = {
    "tuple": (lambda y, cost: (y, cost), lambda out: out),
    "dict": (lambda y, cost: {"y": [y], "cost": cost, "note": "text"}, lambda out: (out["y"][0], out["cost"])),
    "dataclass": (Result, lambda out: (out.y, out.cost)),
    "subclass": (lambda y, cost: AttributeDict(y=y, cost=cost), lambda out: (out.y, out.cost)),
}


class Net(nn.Module):
    def __init__(self, spec, kit, pack="tuple"):
        super().__init__()
        self.body, self.head = build(spec, kit, {}), nn.Linear(WIDTH, 3)
        self.real, self.pack = kit is router, pack
        self.priced = any(isinstance(module, kit.Choice) for module in self.modules())

    def cost(self):
        if not self.priced:
            return torch.zeros((), dtype=self.head.weight.dtype)
        return self.router.expected_cost() if self.real else reference.expected_cost(self)

    def forward_features(self, x):
        return self.body(x)

    def forward(self, x):
        return PACKS[self.pack][0](self.head(self.forward_features(x)), self.cost())


class Parent(nn.Module):
    """Uses a routed model in one of the ways that larger models do."""

    def __init__(self, child, how):
        super().__init__()
        self.stem, self.child, self.how = nn.Linear(WIDTH, WIDTH), child, how

    def forward(self, x):
        x, child = self.stem(x), self.child
        if self.how in ("forward", "attached"):
            return child(x)
        if self.how in ("reentrant", "plain"):
            if not child.real:
                return child(x)
            return torch.utils.checkpoint.checkpoint(child, x, use_reentrant=self.how == "reentrant")
        if self.how == "features":
            x = child.forward_features(x)
        else:  # Layer by layer, as feature extractors do.
            for layer in child.body:
                x = layer(x)
        return child.head(x), x.new_zeros(())
