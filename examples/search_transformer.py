"""Searches a small transformer's depth and the width of each MLP, which are `router.Value`s, by evolution.

torchrun --nproc-per-node 2 examples/search_transformer.py
"""

import torch
from common import run, say
from torch import Tensor, nn
from torch.nn import functional as F

import router
import zoo

DIM, LENGTH, WORDS, STEPS, GENERATIONS = 32, 6, 8, 150, 8


def batch(device: torch.device, size: int = 32) -> tuple[Tensor, Tensor]:
    """Random tokens, to be given back in reverse."""
    tokens = torch.randint(WORDS, (size, LENGTH), device=device)
    return tokens, tokens.flip(1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(DIM), nn.MultiheadAttention(DIM, 2, batch_first=True)
        self.width, self.up, self.down = router.Value([16, 32, 64]), nn.Linear(DIM, 64), nn.Linear(64, DIM)

    def forward(self, x: Tensor) -> Tensor:
        y, width = self.norm(x), self.width()
        hidden = F.gelu(F.linear(y, self.up.weight[:width], self.up.bias[:width]))
        return x + self.attention(y, y, y)[0] + F.linear(hidden, self.down.weight[:, :width], self.down.bias)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, DIM), nn.Parameter(torch.randn(LENGTH, DIM))
        self.depth, self.layers = router.Value([0, 1, 2, 3]), nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, WORDS))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.places
        for layer in self.layers[: self.depth()]:
            x = layer(x)
        return self.head(x).transpose(1, 2)


def search(device: torch.device) -> None:
    model = router.attach(Transformer()).to(device)
    costs = zoo.price(model, batch(device, 1)[0], unit="macs")  # Depth times width: these do not add up.
    ddp = router.distribute(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.01)
    for _ in range(STEPS):  # Single-path one-shot: first the weights, on uniform routes.
        tokens, answers = batch(device)
        F.cross_entropy(ddp(tokens), answers).backward()
        optimizer.step()
        optimizer.zero_grad()
    searcher = zoo.Searcher(ddp, costs, budget=0.6 * costs.range()[1], steps=GENERATIONS, estimator="evolution")
    tokens, answers = batch(device, 128)
    for _ in range(GENERATIONS):
        searcher.step(lambda: F.cross_entropy(ddp(tokens), answers))
    router.verify(ddp)

    network, (tokens, answers) = zoo.extract(model, route := searcher.best()).eval(), batch(device, 256)
    say(f"route {route}")
    say(f"cost {costs(route):.0f} of {searcher.budget:.0f} MACs; the Pareto front's are {searcher.front().costs}")
    say(f"token accuracy {(network(tokens).argmax(1) == answers).float().mean():.3f}")


run(search)
