"""A task whose best route is known: the targets are a sum of one function of each input, which one option can fit."""

import torch
from torch import nn

import router
from zoo.costs import CostTable

FUNCTIONS = [lambda x: x, lambda x: 1.6 * x.abs() - 1.3, lambda x: 1.4 * (3 * x).sin()]
# The first is neither the cheapest route nor the costliest, and the second differs from it at every gate.
ROUTES = [
    {"first": 1, "second": 2, "second.candidates.2": 0, "column": 0, "extra": 1},
    {"first": 0, "second": 1, "second.candidates.2": 1, "column": 2, "extra": 0},
]


class Term(nn.Linear):
    """A learnt multiple of one function of one input."""

    def __init__(self, column, function):
        super().__init__(1, 1)
        self.column, self.function = column, function

    def forward(self, x):
        return super().forward(FUNCTIONS[self.function](x[:, self.column, None]))


class Harm(nn.Module):
    """Adds the last input, which the targets may or may not hold, to the first column."""

    def forward(self, x):
        return nn.functional.pad(0.5 * x[:, -1:], (0, x.shape[1] - 1))


class Planted(nn.Module):
    """A `Choice`, a `Choice` within another, a `Value` and a `Skip`."""

    def __init__(self):
        super().__init__()
        self.first = router.Choice([Term(0, function) for function in range(3)])
        self.second = router.Choice([Term(1, 0), Term(1, 1), router.Choice([Term(1, 2), Term(0, 2)])])
        self.column, self.scale = router.Value([2, 3, 4]), nn.Linear(1, 1)
        self.extra = router.Skip(Harm(), survival=0.5, shortcut=torch.zeros_like)

    def forward(self, x):
        return self.first(x) + self.second(x) + self.scale(x[:, self.column(), None]) + self.extra(x)[:, :1]


def model_and_costs(seed=0):
    torch.manual_seed(seed)
    options = {"first": 3, "second": 3, "second.candidates.2": 2, "column": 3, "extra": 2}
    terms = [
        (("first", "column"), [[(1 + first) * (1 + column) for column in range(3)] for first in range(3)]),
        (("second", "second.candidates.2"), [[1, 1], [2, 2], [3, 5]]),
        ("extra", [0, 2]),
    ]
    return router.attach(Planted(), seed), CostTable("macs", options, terms, fixed=10)


def batch(route, generator, size=64):
    x = torch.randn(size, 6, generator=generator)
    y = FUNCTIONS[route["first"]](x[:, 0]) + FUNCTIONS[route["second"]](x[:, 1]) + x[:, 2 + route["column"]]
    return x, (y + route["extra"] * x[:, 5] + 0.1 * torch.randn(size, generator=generator))[:, None]


def what_runs(route):
    return {name: pick for name, pick in route.items() if "." not in name or route["second"] == 2}


def train(model, searcher, route, steps, optimizer=None, rank=0, world=1):
    """Every rank takes its share of the same global batches. Returns the optimizer."""
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith("logits")]
    optimizer = optimizer or torch.optim.SGD(weights, 0.05)
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        x, y, held_x, held_y = (part[rank::world] for _ in range(2) for part in batch(route, generator))
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        searcher.step(lambda: nn.functional.mse_loss(model(held_x), held_y))  # noqa: B023
    return optimizer
