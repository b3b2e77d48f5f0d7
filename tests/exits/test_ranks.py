"""Early exits on two ranks, against one process that really skips the idle blocks and uses none of the library."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import router
import zoo
from tests.ranks import run_cases

from .nets import FAMILIES

STEPS, DROP_RATE = 5, 0.8
WRAPPERS = {
    "static graph": partial(nn.parallel.DistributedDataParallel, static_graph=True),
    "stock": nn.parallel.DistributedDataParallel,
    "distribute": router.distribute,
}


def conv_bn(x, w, conv, bn, stride=1):
    x = F.conv2d(x, w[f"{conv}.weight"], None, stride, 1)
    return F.batch_norm(x, None, None, w[f"{bn}.weight"], w[f"{bn}.bias"], training=True)


def linear(x, w, name):
    return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def norm(x, w, name, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], eps)


def resnet(w, x, kept):
    """Six blocks, whose gates are `Skip`s, with exits after the second and the fourth."""
    x, outputs = conv_bn(x, w, "model.stem.conv", "model.stem.bn").relu(), []
    for index in range(6):
        at, halves = f"model.blocks.{index}.skip.branch", index in (2, 4)
        y = F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, 0, x.shape[1])) if halves else x
        if kept[index]:
            y = y + conv_bn(conv_bn(x, w, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu(), w, f"{at}.conv2", f"{at}.bn2")
        x = y.relu()
        if index in (1, 3):
            at, y = f"exits.{len(outputs)}", x
            for layer in (0, 3):
                y = conv_bn(y, w, f"{at}.neck.{layer}", f"{at}.neck.{layer + 1}", 2 if y.shape[-1] > 4 else 1).relu()
            outputs.append(linear(y.mean((2, 3)), w, f"{at}.classifier"))
    return *outputs, linear(x.mean((2, 3)), w, "model.classifier")


def vit(w, x, kept):
    """Three blocks, whose gates are `Gate`s, with exits after the first two."""
    x = F.conv2d(x, w["model.patch_embed.proj.weight"], w["model.patch_embed.proj.bias"], 4).flatten(2).mT
    x, outputs = torch.cat([w["model.cls_token"].expand(len(x), -1, -1), x], 1) + w["model.pos_embed"], []
    for index in range(3):
        at, scale = f"model.blocks.{index}", 1 / (1 - DROP_RATE * (index + 1) / 3)
        if kept[index]:
            q, k, v = (
                linear(norm(x, w, f"{at}.norm1"), w, f"{at}.attn.qkv").unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            )
            x = x + scale * linear(
                ((q @ k.mT / 8**0.5).softmax(3) @ v).transpose(1, 2).flatten(2), w, f"{at}.attn.proj"
            )
            x = x + scale * linear(F.gelu(linear(norm(x, w, f"{at}.norm2"), w, f"{at}.mlp.fc1")), w, f"{at}.mlp.fc2")
        if index < 2:
            y = F.gelu(linear(norm(x, w, f"exits.{index}.neck.0", 1e-5), w, f"exits.{index}.neck.1"))
            outputs.append(linear(torch.cat([y[:, 0], y.mean(1)], 1), w, f"exits.{index}.classifier"))
    return *outputs, linear(norm(x, w, "model.norm")[:, 0], w, "model.head")


def built(reference):
    if reference is vit:
        return zoo.add_early_exits(zoo.add_stochastic_depth(FAMILIES["timm vit"](), DROP_RATE))
    return zoo.add_early_exits(
        zoo.create_model("sd_resnet20", num_classes=5, blocks=2, drop_rate=DROP_RATE, image_size=16)
    )


def batch(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(3, 3, 16, 16, generator=generator).double(), torch.randint(5, (3,), generator=generator)


def loss_of(outputs, labels):
    return sum(F.cross_entropy(logits, labels) for logits in outputs)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.01)


def train(reference, wrapper):
    model, rank, routes = built(reference).double(), dist.get_rank(), []  # Each rank has its own weights and seed.
    wrapped, own = WRAPPERS[wrapper](model), dict(model.named_parameters())
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in own.items()}
    optimizers = sgd(own.values()), sgd(weights.values())
    for step in range(STEPS):
        images, labels = batch(step, rank)
        loss_of(wrapped(images), labels).backward()
        routes.append(kept := list(model.router.route.values()))
        for images, labels in (batch(step, 0), batch(step, 1)):
            (loss_of(reference(weights, images, kept), labels) / 2).backward()
        assert_close(*({name: w.grad for name, w in each.items()} for each in (own, weights)), rtol=1e-7, atol=1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        model.threshold = [0, 2][rank]  # One rank's images all leave at once, and the other's never do.
        with torch.no_grad():
            assert wrapped.eval()(images).shape == (3, 5)
        wrapped.train()
    assert_close(own, weights, rtol=1e-7, atol=1e-9)
    return routes


CASES = {f"{net.__name__}, {wrapper}": partial(train, net, wrapper) for net in (resnet, vit) for wrapper in WRAPPERS}


@pytest.fixture(scope="module")
def results():
    return run_cases(CASES)


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_weights_are_those_of_one_process_that_skips(results, case):
    first, second = results[case]
    assert first == second and len(set(map(tuple, first))) > 1
