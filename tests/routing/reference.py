"""Gates made of plain modules that really skip. Nothing here imports the code under test."""

import copy
from contextlib import contextmanager

import torch
from torch import nn


class Orders:
    """What the next forward of the reference is to do."""

    route = None
    phase = "weights"


@contextmanager
def ordered(route, phase="weights"):
    Orders.route, Orders.phase = route, phase
    yield
    Orders.phase = "weights"


class Skip(nn.Module):
    def __init__(self, branch, survival):
        super().__init__()
        self.branch, self.survival = branch, survival

    def forward(self, x, *more):
        if not self.training:
            return x + self.branch(x, *more)
        return x + self.branch(x, *more) / self.survival if Orders.route[self.name] else x


class Gate(nn.Module):
    def __init__(self, survival, owns):
        super().__init__()
        self.survival = survival

    def forward(self):
        if not self.training:
            return 1
        return 1 / self.survival if Orders.route[self.name] else 0


class Value(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = list(values)

    def forward(self):
        return self.values[Orders.route[self.name]] if self.training else max(self.values)


class Choice(nn.Module):
    def __init__(self, candidates, costs):
        super().__init__()
        self.candidates, self.costs = nn.ModuleList(candidates), costs
        self.logits = nn.Parameter(torch.zeros(len(candidates)))

    def probabilities(self):
        return (self.logits.detach() if Orders.phase == "weights" else self.logits).softmax(0)

    def forward(self, x):
        drawn = Orders.route[self.name] if self.training else int(self.logits.argmax())
        y = self.candidates[drawn](x)
        if Orders.phase == "weights" or not torch.is_grad_enabled():
            return y
        # Straight through: each term is zero, and its derivative by p_j is candidate j's output.
        p = self.probabilities()
        for j, candidate in enumerate(self.candidates):
            with torch.no_grad():
                output = y.detach() if j == drawn else copy.deepcopy(candidate)(x)
            y = y + (p[j] - p[j].detach()) * output
        return y


def expected_cost(module):
    if isinstance(module, Choice):
        pairs = zip(module.probabilities(), module.costs, module.candidates, strict=True)
        return sum(p * (cost + expected_cost(candidate)) for p, cost, candidate in pairs)
    return sum(expected_cost(child) for child in module.children())


def attach(model):
    for name, module in model.named_modules():
        module.name = name
    return model
