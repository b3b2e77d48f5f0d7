"""Routed models that no zoo family resembles, each with an example input."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

import router


def conv(inputs, outputs, kernel=3, stride=1):
    return nn.Sequential(nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2), nn.BatchNorm1d(outputs), nn.ReLU())


def nested():
    inner = router.Choice([conv(4, 4, 1), conv(4, 4, 5)])
    choice = router.Choice([nn.Sequential(conv(4, 4), inner), router.Skip(conv(4, 4), 0.5), nn.Identity()])
    skip = router.Skip(conv(4, 6), 0.7, shortcut=nn.Conv1d(4, 6, 1), paper_scaling=True)
    return nn.Sequential(conv(2, 4), choice, skip), torch.randn(2, 2, 16)


def strided():
    """A choice changes the length that all later layers see."""
    choices = [router.Choice([conv(4, 4), conv(4, 4, stride=2), nn.AvgPool1d(2)]) for _ in range(3)]
    return nn.Sequential(*choices), torch.randn(1, 4, 32)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.depth = router.Value([4, 8, 12]), router.Value([1, 2, 3])
        self.hidden = nn.ModuleList(router.Value([6, 16]) for _ in range(3))
        self.embedding, self.head = nn.Embedding(20, 12), nn.Linear(12, 3)
        self.qkv, self.up, self.down = (
            nn.ModuleList(nn.Linear(*shape, bias=False) for _ in range(3)) for shape in ((12, 36), (12, 16), (16, 12))
        )

    def forward(self, tokens, mask):
        width = self.width()
        x = self.embedding(tokens)[..., :width]
        for at in range(self.depth()):
            q, k, v = F.linear(x, self.qkv[at].weight[: 3 * width, :width]).chunk(3, -1)
            x, hidden = x + F.scaled_dot_product_attention(q, k, v, mask), self.hidden[at]()
            y = F.gelu(F.linear(x, self.up[at].weight[:hidden, :width]))
            x = x + F.linear(y, self.down[at].weight[:width, :hidden])
        return {"logits": F.linear(x.mean(1), self.head.weight[:, :width], self.head.bias)}


def transformer():
    return Transformer(), {"tokens": torch.randint(20, (1, 5)), "mask": torch.ones(5, 5, dtype=torch.bool).tril()}


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask


class Gated(nn.Module):
    """Two arguments, a `Gate`, a `Skip` that hands one on, and a choice that runs twice."""

    def __init__(self):
        super().__init__()
        self.body, self.gain = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.gate, self.skip = router.Gate(0.5, [self.body, self.gain]), router.Skip(Masked(4, 4), 0.5)
        self.twice = router.Choice([nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4))])

    def forward(self, x, mask):
        if scale := self.gate():
            x = x + scale * self.gain * self.body(x)
        return self.twice(self.twice(self.skip(x, mask))), x


def gated():
    return Gated(), (torch.randn(3, 4), torch.rand(3, 4))


MODELS = {"nested": nested, "strided": strided, "transformer": transformer, "gated": gated}


def call(model, example):
    return model(**example) if isinstance(example, dict) else model(*example if type(example) is tuple else [example])


def every_route(model):
    counts = {name: gate.num_branches for name, gate in model.router.gates.items()}
    return [dict(zip(counts, picks, strict=True)) for picks in itertools.product(*map(range, counts.values()))]
