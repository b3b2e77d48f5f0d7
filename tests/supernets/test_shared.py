"""The weight-sharing supernet, against plain functions of its weights and against the networks that it exports."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

import router
import zoo
from tests.models.helpers import stir
from tests.ranks import run_cases

SIZES = {"widths": [4, 8], "depths": [2, 1], "strides": [1, 2], "stem": 4, "first": 0, "head": 8, "kernels": [3, 7]}
CANDIDATES = [(3, 2), (3, 3), (7, 2), (7, 3)]


def supernet(expansions=(2, 3)):
    space = zoo.Space(**SIZES, expansions=expansions)
    return zoo.create_model("proxyless", num_classes=3, space=space, image_size=12, share_weights=True).double()


def images(seed=0):
    return torch.randn(6, 3, 12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def on_path(model, route, x):
    with model.router.replay(route):
        return model(x).logits


def reference(w, x, path):
    def layer(at, x, kernel, **options):
        y = F.conv2d(x, kernel, padding=kernel.shape[-1] // 2, **options)
        return F.batch_norm(
            y, None, None, w[f"{at}.bn.weight"][: len(kernel)], w[f"{at}.bn.bias"][: len(kernel)], True, eps=1e-3
        )

    x = F.relu6(layer("stem", x, w["stem.conv.weight"], stride=2))
    for index, pick in enumerate(path):
        if pick < len(CANDIDATES):
            at, (size, expansion) = f"blocks.{index}.candidates.0.shared", CANDIDATES[pick]
            mid, taps = 4 * expansion, slice(2, 5) if size == 3 else slice(None)
            y = F.relu6(layer(f"{at}.expand", x, w[f"{at}.expand.conv.weight"][:mid]))
            kernel = w[f"{at}.depthwise.conv.weight"][:mid, :, taps, taps]
            y = F.relu6(layer(f"{at}.depthwise", y, kernel, groups=mid, stride=1 + (index == 2)))
            y = layer(f"{at}.project", y, w[f"{at}.project.conv.weight"][:, :mid])
            x = y if index == 2 else x + y
    x = F.relu6(layer("head", x, w["head.conv.weight"]))
    return F.linear(x.mean((2, 3)), w["classifier.weight"], w["classifier.bias"])


def train(wrapper, checkpointed):
    model = stir(supernet())
    model.set_grad_checkpointing(checkpointed)
    ddp = (
        router.distribute(model)
        if wrapper == "distribute"
        else nn.parallel.DistributedDataParallel(model, static_graph=True)
    )
    ours = dict(model.named_parameters())
    theirs = {key: p.detach().clone().requires_grad_() for key, p in ours.items()}
    optimizers = [torch.optim.SGD(w.values(), lr=0.05, momentum=0.9, weight_decay=0.1) for w in (ours, theirs)]
    paths = []
    for step in range(10):
        batches = [images(2 * step + rank) for rank in range(2)]
        ddp(batches[dist.get_rank()]).logits.sin().mean().backward()
        paths.append(list(model.router.route.values()))
        (sum(reference(theirs, batch, paths[-1]).sin().mean() for batch in batches) / 2).backward()
        assert [key for key in ours if ours[key].grad is None] == [key for key in ours if theirs[key].grad is None]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return paths, max(float((ours[key] - theirs[key]).detach().abs().max()) for key in ours)


def test_training_on_two_ranks_is_exact_under_both_backends():
    cases = {f"{w} {c}": partial(train, w, c) for w in ("distribute", "stock") for c in (False, True)}
    results = run_cases(cases)
    for name in cases:
        (paths, error), (other_paths, other_error) = results[name]
        assert paths == other_paths
        assert len({pick for path in paths for pick in path}) >= 4
        assert max(error, other_error) < 1e-9


@pytest.mark.parametrize("expansions", [(2, 3), (1, 1.5, 3)])
@pytest.mark.parametrize("training", [True, False])
def test_an_export_equals_the_supernet_on_its_path_and_owns_its_weights(expansions, training):
    model = stir(supernet(expansions)).train(training)
    storages = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    for route in [model.router.sample() for _ in range(12)]:
        if any(pick < 2 * len(expansions) for pick in route.values()):
            network = model.subnet(list(route.values()))
            torch.testing.assert_close(network(images()), on_path(model, route, images()))
            assert not storages & {tensor.untyped_storage().data_ptr() for tensor in network.state_dict().values()}


def test_it_stores_each_weight_once_and_survives_saving_and_copying(tmp_path):
    model = stir(supernet()).float().eval()
    model.merits = merits = {gate: [0.5, 1, 2, 0, -3][:count] for gate, count in model.cost_table.options.items()}
    largest = model.subnet([3, 3, 3])
    assert len(router.strip(model.state_dict())) == len(largest.state_dict()) + len(model.gates())
    opened = zoo.create_model(zoo.save_model(model, tmp_path)).eval()
    assert opened.merits == merits
    for other in (opened, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.load_state_dict(other.state_dict())
        assert len(list(other.parameters())) == len(list(model.parameters()))
        for route in [model.router.sample() for _ in range(4)]:
            assert torch.equal(on_path(other, route, images().float()), on_path(model, route, images().float()))


def test_all_paths_can_start_as_one_function():
    model = supernet()
    routes = [model.router.sample() for _ in range(8)]
    assert not torch.allclose(*(on_path(model, route, images()) for route in routes[:2]))
    model.init_paths_equal()
    for route in routes[1:]:
        torch.testing.assert_close(on_path(model, route, images()), on_path(model, routes[0], images()))


def test_update_bn_measures_a_slice_as_it_does_the_export():
    model = stir(supernet())
    network, batches = model.subnet([0, 2, 0]), [images(seed) for seed in range(3)]
    update_bn(batches, network)
    with model.router.replay(dict(zip(model.gates(), [0, 2, 0], strict=True))):
        update_bn(batches, model)
        torch.testing.assert_close(model.eval()(images()).logits, network.eval()(images()))
