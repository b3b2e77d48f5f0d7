"""FSDP2, through `router.shard` or a user's own `fully_shard`, matches the reference that really skips."""

import math
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.experimental import implicit_replication

import router
from router import OutOfStepError

from . import nets, patterns
from .nets import LIN, MIXED
from .spies import collectives
from .test_exact import SHAPES
from .twin import CLOSE, OPTIMIZERS, Twin, assert_same_everywhere, batch


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def logits_of(model):
    return {p for name, p in model.named_parameters() if name.endswith("logits")}


def by_hand(model, unit="branch", ignore=True, **options):
    options |= {"mesh": mesh(dist.get_world_size()), "ignored_params": logits_of(model) if ignore else None}
    for name, module in reversed(list(model.named_modules())):
        is_branch = name.endswith("branch") or name.split(".")[-2:-1] == ["candidates"]
        if (is_branch if unit == "branch" else name.count(".") == 1) and list(module.parameters()):
            fully_shard(module, **options)
    return fully_shard(model, **options)


class Sharded(Twin):
    def __init__(self, shard=router.shard, spec=MIXED, close=CLOSE, dtype=torch.float64):
        self.close = close

        def wrap(model, **_):
            if shard is not router.shard:
                dist.broadcast_object_list(state := [model.state_dict()])
                model.load_state_dict(state[0])
            model.no_sync = self.no_sync
            return shard(model.to(dtype))

        super().__init__(wrap, spec)

    @contextmanager
    def no_sync(self):
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)

    def copy_weights(self):
        self.plain.load_state_dict({k: whole(v) for k, v in router.strip(self.model.state_dict()).items()})

    def compare(self, pattern, routes):
        self.routes += routes
        self.run_reference(pattern, routes, range(self.world), self.world)
        for (name, ours), theirs in zip(self.model.named_parameters(), self.plain.parameters(), strict=True):
            grad, where = None if ours.grad is None else whole(ours.grad).double(), f"step {self.steps}, {name}"
            torch.testing.assert_close(grad, theirs.grad, **self.close, msg=lambda text, at=where: f"{at}: {text}")
            assert ours.requires_grad == theirs.requires_grad, where
        self.steps += 1

    def train(self, pattern, steps=6, **options):
        for _ in range(steps):
            self.step(pattern, **options)
        assert_same_everywhere(self.routes)
        assert len({tuple(route.values()) for route in self.routes}) > 1
        ours = [whole(parameter).double() for parameter in self.model.parameters()]
        torch.testing.assert_close(ours, list(self.plain.parameters()), **self.close)
        router.verify(self.model)


def checkpointed(kind):
    return ("seq", LIN, *[(kind, layer) for layer in MIXED[2:]])


CASES = {
    "search": (router.shard, MIXED, patterns.search),
    "extremes": (router.shard, MIXED, patterns.extremes),
    "accumulate": (router.shard, MIXED, patterns.accumulate),
    "two forwards": (router.shard, MIXED, patterns.two_forwards),
    "cost outside": (router.shard, MIXED, patterns.cost_outside),
    "cost alone": (router.shard, MIXED, patterns.cost_outside_alone),
    "an ignored output": (router.shard, MIXED, patterns.ignores_an_output),
    "separate backwards": (router.shard, MIXED, patterns.separate_backwards),
    "forwards, then backwards": (router.shard, MIXED, patterns.forwards_then_backwards),
    "no backward": (router.shard, MIXED, patterns.unused_forward_first),
    **{name: (router.shard, SHAPES[name], patterns.search) for name in SHAPES},
    "stays gathered": (partial(router.shard, reshard_after_forward=False), MIXED, patterns.search),
    **{kind: (router.shard, checkpointed(kind), patterns.search) for kind in ("plain", "reentrant", "ours")},
    "own branches": (by_hand, MIXED, patterns.search),
    "own blocks": (partial(by_hand, unit="block"), MIXED, patterns.search),
    "own, logits in the root": (partial(by_hand, ignore=False), MIXED, patterns.plain),
    "own, logits in blocks": (partial(by_hand, unit="block", ignore=False), MIXED, patterns.plain),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CASES)
def test_fsdp_matches_the_reference(name):
    shard, spec, pattern = CASES[name]
    Sharded(shard, spec).train(pattern, steps=4)


@pytest.mark.ranks(2)
def test_clipping_matches_the_reference():
    Sharded().train(patterns.plain, steps=3, clip=0.05)
    with implicit_replication():  # For a step in which whole logits and sharded weights both have gradients.
        Sharded().train(patterns.search, steps=4, clip=0.05)


@pytest.mark.ranks(2)
def test_mixed_precision_accumulates_over_branches_that_have_never_run():
    def late_branches(side):
        for number in range(3):
            route = dict.fromkeys(side.twin.router.sample(), int(number == (2, 0, 1)[side.step]))
            with side.replay(route), side.no_sync() if number < 2 else torch.enable_grad():
                patterns.plain(side)

    policy = MixedPrecisionPolicy(torch.float32, torch.float64)  # Narrow types would hide a small error.
    spec = ("seq", LIN, ("skip", 0.5, LIN), ("gate", 0.5, LIN), ("choice", LIN, LIN, LIN))
    Sharded(partial(router.shard, mp_policy=policy), spec, {"rtol": 1e-4, "atol": 1e-6}).train(late_branches, steps=3)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    twin = Sharded(partial(router.shard, mp_policy=policy), spec, {"rtol": 0.05, "atol": 0.02}, torch.float32)
    twin.train(patterns.accumulate, steps=4)


class Owner(nn.Module):
    """A block whose gate owns several modules, which make one unit."""

    def __init__(self, kit):
        super().__init__()
        self.norm, self.parts = nn.LayerNorm(nets.WIDTH), nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.gate = kit.Gate(0.5, [self.norm, self.parts])

    def forward(self, x):
        scale = self.gate()
        return x + scale * self.parts[0](self.norm(x)).tanh() * self.parts[1](x) if scale else x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("around", ["seq", "plain", "reentrant"])
def test_a_gate_that_owns_several_modules_is_exact(around):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nets, "Block", lambda kit, *_: Owner(kit))
        twin = Sharded(spec=("seq", LIN, (around, ("gate",)), (around, ("gate",))))
    twin.train(patterns.plain)


@pytest.mark.ranks(2)
def test_two_path_steps_give_the_logits_that_distribute_gives():
    results = []
    for wrap in (router.distribute, router.shard):
        torch.manual_seed(dist.get_rank())
        wrapped = wrap(model := router.attach(nets.Net(MIXED, router).double(), 3))
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        for step in range(6):
            with model.router.phase(("architecture", "both", "weights")[step % 3], "two-path"):
                y, cost = wrapped(batch(step, dist.get_rank(), 0))
            (y.square().mean() + 0.1 * cost).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([whole(parameter) for parameter in model.parameters()])
    torch.testing.assert_close(*results, **CLOSE)
    assert all(logits.any() for logits in logits_of(model))


@pytest.mark.ranks(4, alone=True)
def test_a_replicated_and_sharded_mesh_is_exact_and_verified():
    twin = Sharded(partial(router.shard, mesh=mesh(2, 2)))
    twin.train(patterns.accumulate, steps=4)
    if twin.rank == 3:
        twin.net.head.weight.to_local().data += 1
    with pytest.raises(OutOfStepError, match=r"head\.weight on rank 3 differs from rank 1's"):
        router.verify(twin.model)
    twin.model.set_requires_all_reduce(False)
    with pytest.raises(RuntimeError, match="set_requires_all_reduce"):
        twin.step(patterns.plain)


@pytest.mark.ranks(2)
def test_an_idle_unit_is_never_gathered():
    model = router.shard(router.attach(nets.Net(("seq", ("skip", 0.5, LIN), ("choice", *[LIN] * 7)), router)))
    head, layer = 2 * 6 + 2, 3 * 6 + 3  # Elements in one rank's shard, with padding.
    for kept, phase, gathers in ((0, "weights", 2), (1, "weights", 4), (0, "architecture", 3)):
        route = {"body.0": kept, "body.1": 3}
        with model.router.replay(route), model.router.phase(phase, "two-path"), collectives() as seen:
            model(torch.randn(4, nets.WIDTH))[0].sum().backward()
            dist.barrier()
        # A unit that runs is gathered for the forward and for the backward; the pair's other candidate once.
        assert sum(math.prod(shapes[0]) for name, shapes in seen if "gather" in name) == head + gathers * layer, seen
        assert all(hasattr(p, "full_tensor") for p in set(model.parameters()) - logits_of(model))


@pytest.mark.ranks(2)
def test_a_model_built_on_the_meta_device_trains():
    with torch.device("meta"):
        model = router.attach(nets.Net(("seq", LIN, ("skip", 0.5, LIN), ("choice", LIN, LIN)), router))
    router.shard(model).to_empty(device="cpu")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    with model.router.phase("both"):
        model(torch.randn(4, nets.WIDTH))[0].sum().backward()
    assert model.body[2].logits.grad.any()
    assert_same_everywhere((model.router.route, model.body[2].logits.grad.tolist()))


@pytest.mark.ranks(2)
def test_ranks_that_take_different_branches_of_one_shape_all_raise():
    model = router.shard(router.attach(nets.Net(("choice", LIN, LIN), router)))
    with model.router.replay({"body": dist.get_rank()}), pytest.raises(OutOfStepError, match="different routes"):
        model(torch.randn(4, nets.WIDTH))[0].sum().backward()


def net():
    return router.attach(nets.Net(MIXED, router).double())


def with_unused_zeros():
    (model := router.shard(net())).set_reduce_scatter_unused_params(True)
    model(batch(0, 0, 0))[0].sum().backward()


def first_fsdp():
    FullyShardedDataParallel(net(), device_id=torch.device("cpu"), use_orig_params=True)(batch(0, 0, 0))


REFUSED = {
    "FullyShardedDataParallel is not supported": first_fsdp,
    "only around a routed model": lambda: fully_shard(nn.Sequential(net()), mesh=mesh(2))(batch(0, 0, 0)),
    "needs whole logits": lambda: Sharded(partial(by_hand, ignore=False)).step(patterns.architecture_first),
    "one backward cannot serve": lambda: Sharded().step(patterns.two_phases_one_loss),
    "set_reduce_scatter_unused_params": with_unused_zeros,
    "sharded or wrapped already": lambda: router.shard(router.shard(net())),
    "needs no distribute": lambda: router.distribute(router.shard(net())),
    "attach.model. before shard": lambda: router.shard(nets.Net(MIXED, router) if dist.get_rank() else net()),
    "different models": lambda: router.shard(nn.Linear(2, 2 + dist.get_rank())),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_what_fsdp_would_get_wrong_is_refused_on_every_rank(message):
    if "unused" in message and not hasattr(torch.distributed.fsdp.FSDPModule, message):
        return  # This torch has no such setting.
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    ("backend", "served", "lies_on", "expected"),
    [
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "meta", "cuda"),
        ("undefined", "cpu:gloo,cuda:nccl", "cpu", "cuda"),
        ("nccl", "cuda:nccl", "cpu", "cuda"),
        ("gloo", "cpu:gloo,cuda:gloo", "cuda", "cuda"),
        ("gloo", "cpu:gloo,cuda:gloo", "cpu", "cpu"),
        ("cpu:gloo", "cpu:gloo", "cpu", "cpu"),
    ],
)
def test_the_default_mesh_is_on_the_gpus_unless_the_job_is_for_the_cpu(monkeypatch, backend, served, lies_on, expected):
    class Asked(Exception):
        pass

    def init_device_mesh(kind, _):
        raise Asked(kind)

    monkeypatch.setattr(torch.distributed.device_mesh, "init_device_mesh", init_device_mesh)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    answers = {"is_initialized": True, "get_world_size": 2, "get_backend": backend, "get_backend_config": served}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    with pytest.raises(Asked, match=expected):
        router.shard(SimpleNamespace(parameters=lambda: [SimpleNamespace(device=torch.device(lies_on))]))
