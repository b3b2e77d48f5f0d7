"""Checkpointed networks equal plain ones. `test_exact.py` holds the patterns of training."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.utils.checkpoint
from torch import nn

import router

from . import nets
from .spies import peak_bytes
from .twin import WRAPPERS, assert_same_everywhere

KINDS = ["reentrant", "plain", "ours", "ours-reentrant"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_recompute_takes_its_own_forwards_route_and_moves_no_stream(kind):
    model = router.attach(nets.Net(("seq", nets.LIN, (kind, ("choice", *[nets.BN] * 5))), router), seed=0)
    ran, candidates = [], model.body[1].inner.candidates
    for index, candidate in enumerate(candidates):
        candidate.register_forward_pre_hook(lambda *_, index=index: ran.append(index))
    losses = [model(torch.randn(4, nets.WIDTH))[0].sum() for _ in range(6)]
    forwards, stream, route = ran.copy(), model.state_dict()["router.stream"].clone(), model.router.route
    for loss in losses:
        loss.backward()
    assert len(set(forwards)) > 2
    assert ran == forwards * 2
    assert torch.equal(model.state_dict()["router.stream"], stream)
    assert model.router.route == route
    updates = sum(candidate[2].num_batches_tracked for candidate in candidates)
    assert updates == (6 if kind.startswith("ours") else 12)


def test_one_checkpoint_around_two_forwards_is_refused():
    model = router.attach(nets.Net(nets.MIXED, router))
    x = torch.randn(4, nets.WIDTH, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: model(x)[0] + model(x)[0], x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="Checkpoint each call by itself"):
        y.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("phase", ["weights", "architecture"])
def test_checkpointing_saves_memory(kind, phase):
    def peak(wrap):
        deep = ("seq", *[nets.BN] * 4)
        model = router.attach(nets.Net(("seq", nets.LIN, *[(wrap, ("choice", deep, deep))] * 12), router))
        x = torch.randn(2048, nets.WIDTH)
        with model.router.phase(phase):
            return peak_bytes(lambda: model(x)[0].sum().backward())

    assert peak(kind) < 0.4 * peak("seq")


class SharedNorm(nn.Module):
    """Stands in for SyncBatchNorm on the CPU: one collective in forward, one in backward, and a running mean."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        mean, square = differentiable.all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / dist.get_world_size()
        self.mean.lerp_(mean.detach(), 0.1)
        return (x - mean) / (square - mean.square() + 0.1).sqrt()


class Fuse(nn.Module):
    """Takes and returns a list of tensors and a dict, as multi-resolution networks do."""

    def __init__(self, norm):
        super().__init__()
        self.skips = nn.ModuleList(router.Skip(nn.Sequential(nn.Linear(4, 4), norm(4)), 0.5) for _ in range(2))
        self.choice = router.Choice([nn.Sequential(nn.Linear(4, 4), norm(4)) for _ in range(3)])

    def forward(self, xs, extra, gain=1.0):
        a, b = (skip(x).tanh() for skip, x in zip(self.skips, xs, strict=True))
        return [a + gain * b, self.choice(b)], {"sum": extra["sum"] + a.mean(), "depth": extra["depth"] + 1}


class Pyramid(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList(Fuse(norm) for _ in range(3)), None

    def forward(self, x):
        xs, extra = [x, x], {"sum": x.new_zeros(()), "depth": 0}
        for block in self.blocks:
            if self.reentrant is None:
                xs, extra = block(xs, extra, gain=0.5)
            else:
                xs, extra = router.checkpoint(block, xs, extra, gain=0.5, reentrant=self.reentrant)
        return xs[0].square().mean() + xs[1].square().mean() + extra["sum"] / extra["depth"]


def assert_checkpointing_changes_nothing(
    plain, checkpointed, wrapper, loss, steps=6, phases=("weights", "both", "architecture")
):
    """Returns the order in which the checkpointed model's layers ran."""
    order = []
    for name, module in checkpointed.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: order.append(name))
    runs = [
        (m, WRAPPERS[wrapper](m), torch.optim.SGD(m.parameters(), 0.05, 0.9, weight_decay=0.01))
        for m in (plain, checkpointed)
    ]
    for step in range(steps):
        for model, ddp, optimizer in runs:
            torch.manual_seed(100 * step + dist.get_rank())
            optimizer.zero_grad()
            with model.router.phase(phases[step % len(phases)]):
                loss(ddp).backward()
            optimizer.step()
        assert [p.grad is None for p in checkpointed.parameters()] == [p.grad is None for p in plain.parameters()]
    assert all(parameter.isfinite().all() for parameter in checkpointed.parameters())
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    router.verify(runs[1][1])
    return order


def train_pyramids(wrapper, reentrant, norm, device):
    plain = router.attach(Pyramid(norm)).to(device, torch.float64)
    if device != "cpu":
        nn.SyncBatchNorm.convert_sync_batchnorm(plain)
    checkpointed = copy.deepcopy(plain)
    checkpointed.reentrant = reentrant
    order = assert_checkpointing_changes_nothing(
        plain, checkpointed, wrapper, lambda ddp: ddp(torch.randn(8, 4, dtype=torch.float64, device=device))
    )
    assert_same_everywhere(order)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute-small-chunks"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_of_several_tensors_with_collectives_inside_run_in_one_order_on_all_ranks(wrapper, reentrant):
    train_pyramids(wrapper, reentrant, SharedNorm, "cpu")


def test_a_gate_follows_its_modules_through_convert_sync_batchnorm():
    model = router.attach(nets.Block(router, 0.5, nn.BatchNorm1d(nets.WIDTH)))
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model.branch, nn.SyncBatchNorm)
    assert model.gate.branches()[1][0] is model.branch


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["sd_resnet20", "proxyless"])
def test_set_grad_checkpointing_changes_no_weight_and_no_statistic(name, reentrant, wrapper):
    import zoo

    def loss(ddp):
        output = ddp(torch.randn(4, 3, 16, 16, dtype=torch.float64))
        return output.square().mean() if name != "proxyless" else output.logits.square().mean() + output.latency_loss

    options = {"space": "small", "image_size": 16} if name == "proxyless" else {}
    plain = zoo.create_model(name, num_classes=3, **options).double()
    checkpointed = copy.deepcopy(plain)
    checkpointed.set_grad_checkpointing(True, reentrant)
    phases = ("weights", "architecture") if name == "proxyless" else ("weights",)
    order = assert_checkpointing_changes_nothing(plain, checkpointed, wrapper, loss, 3, phases)
    assert order.count("blocks.1") == 2 * 3
