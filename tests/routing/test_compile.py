"""Under `torch.compile` routes vary as in eager mode, every branch is compiled, and compilation ends."""

import pytest
import torch
from torch import nn

import router

from . import nets, patterns
from .twin import WRAPPERS, Twin, train


class Counting:
    """A backend that notes each graph, and the weights that the graphs ran with."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.used = 0, set()

    def __call__(self, graph, _):
        self.graphs += 1

        def run(*inputs):
            self.used.update(map(id, inputs))
            return graph(*inputs)

        return run


class Wide(nn.Module):
    """Candidates of one class and more shapes than the compiler keeps graphs for."""

    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Dropping(nn.Module):
    def __init__(self, hidden, survival):
        super().__init__()
        self.branch = Wide(hidden)
        self.gate = router.Gate(survival, [self.branch])

    def forward(self, x):
        scale = self.gate()
        return x + scale * self.branch(x) if scale else x


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return router.checkpoint(self.inner, x)


def wide_model():
    torch.manual_seed(0)
    choice = router.Choice([Wide(hidden) for hidden in range(2, 12)])
    gates = [Dropping(hidden, 0.3 + hidden / 100) for hidden in range(12, 22)]
    skips = router.Skip(Wide(30), 0.5), Checkpointed(router.Skip(Wide(31), 0.5))
    return router.attach(nn.Sequential(Wide(40), choice, *gates, *skips), seed=0)


def test_every_branch_is_compiled_once_and_routes_equal_eagers():
    backend, model, eager = Counting(), wide_model(), wide_model()
    compiled, counts, routes = torch.compile(model, backend=backend), [], set()
    for _ in range(120):
        x = torch.randn(3, 4)
        outputs = compiled(x), eager(x)
        torch.testing.assert_close(*outputs)
        sum(outputs).sum().backward()
        assert model.router.route == eager.router.route
        routes.add(str(model.router.route))
        counts.append(backend.graphs)
    assert len(routes) > 100
    assert [name for name, p in model.named_parameters() if id(p) not in backend.used] == ["1.logits"]
    assert counts[60] == counts[-1]
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


def test_compilation_ends_in_a_search_although_the_logits_move():
    backend, model = Counting(), router.attach(nets.Net(("seq", nets.LIN, nets.CHOICE), router), seed=0)
    compiled, optimizer, counts = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(80):
        with model.router.phase(("weights", "architecture")[step % 2]):
            y, cost = compiled(torch.randn(4, nets.WIDTH))
        (y.square().mean() + cost).backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(backend.graphs)
    assert 0 < counts[40] == counts[-1]


SMALL = ("seq", nets.LIN, ("ours-reentrant", ("gate", 0.5, nets.LIN)), ("ours", nets.CHOICE))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("wrapper", "outside"), [("static", True), ("distribute", True), ("distribute", False)])
def test_a_compiled_model_matches_the_reference_and_eagers_routes(wrapper, outside):
    def wrap(model, **options):
        if outside:
            return torch.compile(WRAPPERS[wrapper](model, **options), backend="aot_eager")
        return WRAPPERS[wrapper](torch.compile(model, backend="eager"), **options)

    torch.compiler.reset()
    seed, twin = torch.initial_seed(), Twin(wrap, SMALL)
    for _ in range(6):
        twin.step(patterns.search)
    twin.check()
    torch.manual_seed(seed)
    assert twin.routes == train(wrapper, patterns.search, steps=6, spec=SMALL)
