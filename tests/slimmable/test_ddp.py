"""Gradients on two real ranks, against plain networks that hold nothing that is idle."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import router
import zoo
from tests.ranks import run_cases
from tests.slimmable.reference import WIDTHS, add_gradients, convnet, filled, keys_at, plain

WRAPPERS = {
    "distribute": router.distribute,
    "static": partial(DistributedDataParallel, static_graph=True),
    "stock": DistributedDataParallel,
}
SIDES = {"slim_resnet20": 8, "slim_mobilenetv2": 8, "slim_resnet50": 8, "proxyless_fashion_supernet": 25}
QUICK = ("slim_resnet20",)


def staged_reference(route, state):
    widths, depths = [*route.values()][::2], [*route.values()][1::2]
    keys = []
    for at, stage in enumerate(("stem", "blocks.0", "blocks.1")):
        first = widths[at] + (4 * (2 * widths[at - 1] + depths[at - 1]) if at else 0)
        for block, pick in enumerate((first, widths[at])[: depths[at] + 1]):
            keys += keys_at([key for key in state if key.startswith(f"{stage}.blocks.{block}.")], pick)
    stages = [(step * (w + 1), d + 1) for step, w, d in zip((8, 16, 24), widths, depths, strict=True)]
    return convnet(stages, 3, 3), [*keys, "classifier.weight", "classifier.bias"]


def train(name, wrapper):
    """Steps of one drawn route, in turn with steps of several. Returns the routes."""
    options = {"widths": WIDTHS[:2]} if name in ("slim_mobilenetv2", "slim_resnet50") else {}
    model, taken = zoo.create_model(name, num_classes=3, in_chans=3, **options).double(), []
    ddp, optimizer = WRAPPERS[wrapper](model), torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(3):
        draw, state = torch.Generator().manual_seed(step), {k: v.clone() for k, v in model.state_dict().items()}
        x = torch.randn(2, 4, 3, SIDES[name], SIDES[name], dtype=torch.float64, generator=draw)
        y, routes, expected = (
            torch.randint(3, (2, 4), generator=draw),
            [{}] if step % 2 else model.router.sandwich(0),
            {},
        )
        for route in routes:
            with nullcontext() if route is routes[-1] else ddp.no_sync(), model.router.replay(route, partial=True):
                output = ddp(x[dist.get_rank()])
                F.cross_entropy(getattr(output, "logits", output), y[dist.get_rank()]).backward()
            taken.append(ran := model.router.route)
            if name.startswith("slim"):
                (pick,) = ran.values()
                network, keys = plain(name, WIDTHS[pick]), keys_at(state, pick)
            else:
                network, keys = staged_reference(ran, state)
            sources = filled(network, state, keys)
            for images, labels in zip(x, y, strict=True):
                F.cross_entropy(network(images), labels).backward()
            add_gradients(expected, sources, state, 0.5)
        wanted = {}
        for key, gradient in expected.items():  # Two keys may name one parameter.
            wanted[model.get_parameter(key)] = wanted.get(model.get_parameter(key), 0) + gradient
        assert len(wanted) < len([*model.parameters()]) or not step % 2  # Some are idle, and must hold None.
        torch.testing.assert_close(
            {key: p.grad for key, p in model.named_parameters()},
            {key: wanted.get(p) for key, p in model.named_parameters()},
        )
        # BatchNorm over four values gives huge gradients. Unclipped, the next step would compare rounding errors.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    router.verify(ddp)
    return taken


@pytest.mark.parametrize("names", [QUICK, pytest.param(SIDES.keys() - QUICK, marks=pytest.mark.sweep)])
def test_gradients_are_exact_under_both_backends(names):
    cases = {(name, wrapper): partial(train, name, wrapper) for name in names for wrapper in WRAPPERS}
    results = run_cases(cases, timeout=200)
    for case in cases:
        first, second = results[case]
        assert first == second and len(first) == 5
