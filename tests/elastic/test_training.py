"""Training the supernet, against timm's own model with the channels that a route cuts multiplied by zero."""

import copy
import pickle
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
from tests.elastic.test_families import elastic, route_of, trained
from tests.ranks import Ranks


def _stock_key(key):
    return key.removeprefix("model.").replace(".block.", ".")


def _masked_resnet(w, x, widths):
    """timm's ResNet as a function of its weights. `widths` has each block's inner channels, or None if dropped."""

    def conv_bn(conv, bn, x, stride=1):
        x = nn.functional.conv2d(x, w[f"{conv}.weight"], stride=stride, padding=w[f"{conv}.weight"].shape[-1] // 2)
        return nn.functional.batch_norm(x, None, None, w[f"{bn}.weight"], w[f"{bn}.bias"], True)

    x = nn.functional.max_pool2d(conv_bn("conv1", "bn1", x, 2).relu(), 3, 2, 1)
    for at, width in widths.items():
        stride = 1 if at.startswith("layer1") else 2
        y = conv_bn(f"{at}.downsample.0", f"{at}.downsample.1", x, stride) if f"{at}.downsample.0.weight" in w else x
        if width is not None:
            inner = conv_bn(f"{at}.conv1", f"{at}.bn1", x, stride).relu()
            y = y + conv_bn(f"{at}.conv2", f"{at}.bn2", inner * (torch.arange(inner.shape[1]) < width).view(-1, 1, 1))
        x = y.relu()
    return nn.functional.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def _train(stock_ddp, reentrant):
    supernet = elastic(trained("resnet"), seed=dist.get_rank())
    if reentrant is not None:
        supernet.set_grad_checkpointing(reentrant=reentrant)
    ddp = partial(nn.parallel.DistributedDataParallel, static_graph=True) if stock_ddp else router.distribute
    wrapped = ddp(supernet)
    ours = {_stock_key(key): p for key, p in supernet.named_parameters() if not key.endswith("logits")}
    theirs = {key: p.detach().clone().requires_grad_() for key, p in ours.items()}
    optimizers = [torch.optim.SGD(w.values(), lr=0.01, momentum=0.9, weight_decay=0.1) for w in (ours, theirs)]
    history = []
    for step in range(4):
        x = torch.randn(2, 4, 3, 32, 32, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
        wrapped(x[dist.get_rank()]).logits.sin().mean().backward()
        picks = zip(supernet.labels().items(), supernet.router.route.values(), strict=True)
        history.append({name: None if row[pick] == "drop" else int(row[pick]) for (name, row), pick in picks})
        (sum(_masked_resnet(theirs, batch, history[-1]).sin().mean() for batch in x) / 2).backward()
        assert [key for key in ours if ours[key].grad is None] == [key for key in ours if theirs[key].grad is None]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    with supernet.router.phase("architecture"):
        wrapped(x[dist.get_rank()]).logits.sin().mean().backward()
    assert all(weight.grad is None for weight in ours.values())
    return history, [choice.logits.grad.tolist() for choice in supernet.gates().values()]


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as group:
        yield group


@pytest.mark.parametrize(("stock_ddp", "reentrant"), [(False, None), (False, False), (False, True), (True, None)])
def test_two_ranks_train_exactly_and_a_dropped_blocks_gradients_stay_none(ranks, stock_ddp, reentrant):
    first, second = ranks.run(partial(_train, stock_ddp, reentrant))
    assert first == second
    assert {width for widths in first[0] for width in widths.values()} >= {None, 8, 16, 32}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gate_gradient_compares_the_exported_blocks_and_moves_statistics_once(checkpointing):
    supernet, x, path = elastic(trained("resnet")), torch.randn(4, 3, 32, 32).double(), [1, 0, 2, 3, 4]
    supernet.set_grad_checkpointing(checkpointing)
    network, others = supernet.subnet(path), [supernet.subnet([*path[:2], pick, *path[3:]]) for pick in range(5)]
    with supernet.router.replay(route_of(supernet, path)), supernet.router.phase("architecture"):
        supernet(x).logits.sin().sum().backward()
    seen = []
    network.layer2[0].register_forward_hook(lambda _, inputs, y: seen.extend([inputs[0], y]))
    (grad,) = torch.autograd.grad(network(x).sin().sum(), seen[1])
    inner = torch.stack([(grad * other.layer2[0](seen[0])).sum() for other in others]).detach()
    logits = supernet.model.layer2[0].logits
    p = logits.detach().softmax(0).double()
    torch.testing.assert_close(logits.grad, (p * (inner - p @ inner)).to(logits.dtype))
    torch.testing.assert_close(dict(supernet.subnet(path).named_buffers()), dict(network.named_buffers()))


def test_each_weight_is_held_once_and_copies_run_their_own():
    stock, x = trained("vit"), torch.randn(2, 3, 32, 32).double()
    supernet = elastic(stock).eval()
    keys = [_stock_key(key) for key in router.strip(supernet.state_dict()) if not key.endswith("logits")]
    assert keys == list(stock.state_dict())
    twins, expected = (copy.deepcopy(supernet), pickle.loads(pickle.dumps(supernet))), supernet(x).logits
    nn.init.zeros_(supernet.model.blocks[0].block.mlp.fc1.weight)
    assert all(torch.equal(twin(x).logits, expected) for twin in twins)
