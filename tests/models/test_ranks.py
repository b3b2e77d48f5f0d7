"""Two real processes, each with its own data and seed, against the single-process networks of reference.py."""

import os
import re
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import timm
import torch
import torch.distributed as dist
from huggingface_hub import constants
from torch import nn

import router
import zoo
from tests.models import reference
from tests.models.helpers import logits, stir
from tests.models.server import use_hub
from tests.ranks import Ranks
from zoo.depth import per_sample

STEPS = 3
SPACE = zoo.Space(widths=(4, 8), depths=(2, 2), strides=(1, 2), kernels=(3, 5), expansions=2, stem=4, first=0, head=8)
# How to build each, its reference, the side of its images, and its classifier.
MODELS = {
    "sd_resnet20": (partial(timm.create_model, "sd_resnet20"), reference.cifar_resnet20, 8, "classifier"),
    "sd_resnet18": (partial(timm.create_model, "sd_resnet18"), reference.resnet18, 32, "fc"),
    "proxyless": (partial(timm.create_model, "proxyless", space=SPACE), reference.supernet, 8, "classifier"),
    "convnext": (partial(zoo.create_model, "timm/test_convnext", drop_rate=0.5), reference.convnext, 32, None),
}


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as group:
        yield group


class Parent(nn.Module):
    """A larger model that knows nothing of routers."""

    def __init__(self, backbone, entry):
        super().__init__()
        self.backbone, self.entry, self.gain = backbone, entry, nn.Parameter(torch.ones(()))

    def forward(self, x):
        maps = self.backbone(x) if self.entry == "features_only" else [self.backbone.forward_features(x)]
        return [self.gain * y for y in maps]


def _loss(outputs):
    return sum((y - 1).square().mean() for y in outputs)


def _plain_key(key):
    """timm's feature wrapper flattens `stem.conv` to `stem_conv`."""
    return re.sub(r"^(stem|blocks|stages)_", r"\1.", key.removeprefix("backbone."))


def _expected(name, entry, w, x, route):
    _, network, _, classifier = MODELS[name]
    maps = network(w, x, route)
    if entry != "features_only":
        maps = [reference.supernet_head(w, maps[-1]) if name == "proxyless" else maps[-1]]
    return [reference.classify(w, maps[0], classifier)] if entry == "forward" else [w["gain"] * y for y in maps]


def _train(name, entry, tuned):
    create, _, side, _ = MODELS[name]
    backbone = stir(create(num_classes=4, features_only=entry == "features_only"))
    model = (backbone if entry == "forward" else Parent(backbone, entry)).double()
    wrapped = router.distribute(model) if tuned else nn.parallel.DistributedDataParallel(model, static_graph=True)
    ours = {_plain_key(key): p for key, p in model.named_parameters()}
    theirs = {key: p.detach().clone().requires_grad_() for key, p in ours.items()}
    optimizers = [torch.optim.SGD(w.values(), lr=0.01, momentum=0.9, weight_decay=0.1) for w in (ours, theirs)]
    routes = []
    for step in range(STEPS):
        x = torch.randn(2, 4, 3, side, side, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
        output = wrapped(x[dist.get_rank()])
        _loss([logits(output)] if entry == "forward" else output).backward()
        routes.append(list(backbone.router.route.values()))
        (sum(_loss(_expected(name, entry, theirs, batch, routes[-1])) for batch in x) / 2).backward()
        assert [key for key in ours if ours[key].grad is None] == [key for key in ours if theirs[key].grad is None]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return routes, max(float((ours[key] - theirs[key]).detach().abs().max()) for key in ours)


CASES = [
    (name, entry, tuned)
    for tuned in (True, False)
    for name in ("sd_resnet20", "proxyless", "convnext")
    for entry in ("forward", "forward_features", "features_only")[name == "convnext" :]
]
CASES += [("sd_resnet18", "forward", True), ("sd_resnet18", "features_only", False)]  # Ten times as slow as the rest.


@pytest.mark.parametrize(("name", "entry", "tuned"), CASES)
def test_static_graph_training_is_exact_at_every_entry_point(ranks, name, entry, tuned):
    (routes, error), (other_routes, other_error) = ranks.run(partial(_train, name, entry, tuned))
    assert routes == other_routes and len(set(map(tuple, routes))) > 1
    assert max(error, other_error) < 1e-9


def _train_per_sample(tuned):
    """The reference is timm's ViT, whose masks keep the samples that each rank drew."""
    options, subsets = {"img_size": 32, "depth": 2, "num_classes": 4}, []
    model, stock = (timm.create_model("test_vit", **options).double() for _ in range(2))
    zoo.add_stochastic_depth(stir(model), [0.5, 0.5], per_sample=True)
    wrapped = router.distribute(model) if tuned else nn.parallel.DistributedDataParallel(model, static_graph=True)
    stock.load_state_dict(router.strip(model.state_dict()))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, stock)]
    masks, history = [], []
    for name in (f"blocks.{block}.drop_path{branch}" for block in (0, 1) for branch in (1, 2)):
        stock.get_submodule(name).register_forward_hook(lambda _layer, _inputs, y: 2 * y * masks.pop(0))
    draw = per_sample.draw_subset
    for step in range(STEPS):
        x = torch.randn(2, 4, 3, 32, 32, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
        with mock.patch.object(per_sample, "draw_subset", lambda *args: subsets.append(draw(*args)) or subsets[-1]):
            _loss([wrapped(x[dist.get_rank()])]).backward()
        drawn = [None, None]
        dist.all_gather_object(drawn, [kept.tolist() for kept, _ in subsets[-4:]])
        masks += [torch.tensor([n in kept for n in range(4)]).view(4, 1, 1) for rank in drawn for kept in rank]
        (sum(_loss([stock(batch)]) for batch in x) / 2).backward()
        history.append(drawn)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(model.parameters()), list(stock.parameters()), rtol=0, atol=1e-9)
    return history


@pytest.mark.parametrize("tuned", [True, False], ids=["distribute", "stock"])
def test_each_rank_drops_its_own_samples_and_training_is_exact(ranks, tuned):
    history, _ = ranks.run(partial(_train_per_sample, tuned))
    assert any(first != second for first, second in history)


def _open(name, url, cache):
    os.environ.update(TORCH_HOME=cache, no_proxy="127.0.0.1", HF_HUB_OFFLINE="0")
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = f"{cache}/hf", False
    use_hub(url)
    dist.barrier()
    return zoo.create_model(name).classifier.weight.tolist()


@pytest.mark.parametrize("on_hub", [False, True])
def test_ranks_with_a_cold_cache_download_once(ranks, server, cache, saved, on_hub):
    model, folder = saved
    url = server.publish("/lab/net/resolve/main", folder)
    server.faults["/lab/net/resolve/main/model.safetensors"] = ["slow"]  # Both ranks arrive before it is whole.
    results = ranks.run(partial(_open, "hf-hub:lab/net" if on_hub else url, server.url, str(cache)))
    assert results == [model.classifier.weight.tolist()] * 2
    assert [server.gets[path] for path in server.files] == [1, 1]
