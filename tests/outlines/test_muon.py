"""Muon against its definition, and what it leaves alone."""

import copy

import torch
from torch import nn

import zoo
from zoo.settings import Settings
from zoo.training.muon import normalised_filters
from zoo.training.optimizing import GuardedOptimizer, make_optimizer

SETTINGS = Settings(optimizer="conv-muon", momentum=0.6, weight_decay=0.05)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 12, 3, bias=False), nn.BatchNorm2d(12), nn.Conv2d(12, 4, 3, bias=False), nn.BatchNorm2d(4)]
    return nn.Sequential(*layers, nn.Conv2d(4, 2, 1), nn.Flatten(), nn.Linear(8, 3)).double()


def test_only_a_convolution_that_feeds_a_batchnorm_is_normalised():
    model = network()
    assert normalised_filters(model) == {model[0].weight, model[2].weight}


def test_its_steps_are_those_of_the_singular_values_and_of_pytorchs_adamw():
    ours, theirs = network(), network()
    optimizer, filters = make_optimizer(ours, SETTINGS, 0.1), [theirs[0].weight, theirs[2].weight]
    decayed = [theirs[4].weight, theirs[6].weight]
    groups = [{"params": decayed}, {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0}]
    adamw, momenta = torch.optim.AdamW(groups, 0.005, weight_decay=0.05), [0, 0]
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        optimizer.step()
        adamw.step()
        for at, weight in enumerate(filters):
            momenta[at] = 0.6 * momenta[at] + weight.grad
            left, values, right = torch.linalg.svd((weight.grad + 0.6 * momenta[at]).flatten(1), full_matrices=False)
            values = values / values.norm()
            for _ in range(3):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            unit = weight.data.flatten(1) / weight.data.flatten(1).norm(dim=1, keepdim=True)
            weight.data = (unit - 0.1 * left * values @ right).view_as(weight)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_step_on_a_narrow_route_moves_no_weight_that_only_wider_routes_use():
    torch.manual_seed(0)
    supernet = zoo.create_model("convnet_supernet", False, 3, 1, layout="c16p m16p m16r c16k1 flat", image_size=8)
    optimizer, x = make_optimizer(supernet, SETTINGS, 0.1), torch.randn(16, 1, 8, 8)

    def step(pick):
        optimizer.zero_grad()
        with supernet.router.replay(dict.fromkeys(supernet.gates(), pick)):
            nn.functional.cross_entropy(supernet(x).logits, torch.arange(16) % 3).backward()
        optimizer.step()

    step(2)  # The widest, which leaves momentum everywhere.
    before = copy.deepcopy(dict(supernet.named_parameters()))
    step(1)
    narrow = supernet.subnet(dict.fromkeys(supernet.gates(), 1))
    moved = sum(int((weight != before[name]).sum()) for name, weight in supernet.named_parameters())
    assert 0.9 < moved / sum(weight.numel() for weight in narrow.parameters()) <= 1
    stem = "stem.candidates.0.shared.0.layers.conv0.weight"
    assert torch.equal(supernet.get_parameter(stem)[8:], before[stem][8:])


def test_a_step_with_a_gradient_that_is_not_finite_leaves_no_trace():
    def trained(spoil):
        model = network()
        optimizer = GuardedOptimizer(make_optimizer(model, SETTINGS, 0.1), torch.device("cpu"), fp16=False)
        for scale in (1, *[torch.inf] * spoil, 2):
            optimizer.backward(scale * sum(weight.sin().sum() for weight in model.parameters()))
            assert optimizer.step() == (scale == torch.inf)
        return model.state_dict()

    torch.testing.assert_close(trained(True), trained(False), atol=0, rtol=0)
