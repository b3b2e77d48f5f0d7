"""A script that runs with `DistributedDataParallel` runs with `distribute` in its place."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _MixedPrecision

import router
from router import OutOfStepError

from .means import assert_same_gradients, perceptron, squares, train_beside
from .test_collective_order import NCCL, on
from .twin import assert_same_everywhere, batch

two_ranks = pytest.mark.ranks(2)


def unusual_arguments(model):
    """A value other than the default for each of DDP's arguments, in groups that go together."""
    first = model[0][0].weight
    return [
        {"device_ids": [], "output_device": None, "dim": 1, "broadcast_buffers": False, "init_sync": False},
        {"process_group": dist.new_group(), "bucket_cap_mb": 1e-4, "find_unused_parameters": True},
        {"check_reduction": True, "gradient_as_bucket_view": True, "static_graph": False},
        {"delay_all_reduce_named_params": [("0.0.weight", first)], "param_to_hook_all_reduce": first},
        {"device_mesh": init_device_mesh("cpu", (2,)), "skip_all_reduce_unused_params": True},
        {"bucket_cap_mb_list": [1e-4, 2e-4], "batched_grad_copy": True, "forward_sync_buffers": False},
        {"mixed_precision": _MixedPrecision(torch.bfloat16)},  # Which leaves float64 alone.
    ]


@two_ranks
def test_every_argument_of_ddp_is_taken():
    known, model = inspect.signature(DDP).parameters.keys() - {"module"}, perceptron(4, 4)
    groups = unusual_arguments(model)
    assert known <= {name for group in groups for name in group}
    for group in groups:
        train_beside(model, steps=2, wrap=partial(router.distribute, **{k: group[k] for k in known & group.keys()}))


@two_ranks
def test_arguments_may_come_by_position_and_the_model_by_ddps_name_for_it():
    ddp = train_beside(perceptron(4), wrap=lambda model: router.distribute(model, None, None, 1, False, timeout=9))
    assert (ddp.dim, ddp.broadcast_buffers, ddp.timeout.seconds) == (1, False, 9)
    assert router.distribute(perceptron(4), [], reduce_dtype=torch.float16).reduce_dtype == torch.float16
    assert router.distribute(perceptron(4), torch.float16).reduce_dtype == torch.float16
    model = perceptron(4)
    assert router.distribute(module=model, static_graph=False).module is model
    with pytest.raises(TypeError, match="bucket_size"):
        router.distribute(model, bucket_size=1)


@two_ranks
def test_every_public_attribute_of_ddp_is_there_but_its_reducer():
    ours, stock = (wrap(nn.BatchNorm1d(2)) for wrap in (router.distribute, DDP))
    assert {name for name in dir(stock) if not name.startswith("_") and not hasattr(ours, name)} == {"reducer"}
    assert ours.will_sync_module_buffers()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    ours._set_static_graph()
    ours.require_backward_grad_sync = False  # As scripts write `no_sync` by hand.
    (ours(torch.eye(2))[0] * dist.get_rank()).sum().backward()
    assert ours.module.bias.grad.tolist() == [dist.get_rank()] * 2


@two_ranks
def test_mixed_precision_computes_and_sends_in_half_and_keeps_whole_gradients():
    precision = _MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    ddp = router.distribute(model := nn.Linear(2, 1), mixed_precision=precision)
    (output := ddp(torch.full((2,), 1.0 + dist.get_rank()))).backward()
    assert (output.dtype, ddp.reduce_dtype, model.weight.grad.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    assert model.weight.grad.tolist() == [[1.5, 1.5]]


@two_ranks
def test_experts_that_live_on_one_rank_are_left_alone():
    rank = dist.get_rank()
    expert = nn.Sequential(nn.BatchNorm1d(1), *(nn.Linear(1 + n, 2 + n) for n in range(1 + rank))).double()
    model = nn.Sequential(perceptron(4), expert)
    DDP._set_params_and_buffers_to_ignore_for_model(model, [name for name in model.state_dict() if name[0] == "1"])
    alone, ddp = copy.deepcopy(model), router.distribute(model)
    for net in (ddp, alone):
        squares(net, 0, rank).backward()
    for parameter in alone[0].parameters():
        dist.all_reduce(parameter.grad.div_(2))
    assert_same_gradients(model, alone)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    router.verify(model), router.verify(ddp)
    model[0][0][0].bias.data += rank
    with pytest.raises(OutOfStepError, match=r"0\.0\.0\.bias on rank 1 differs"):
        router.verify(model)


class Adapters(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapters = perceptron(4).requires_grad_(False), nn.ModuleList(perceptron(n) for n in (2, 3))

    def choose(self, number):
        self.adapters.requires_grad_(False)[number].requires_grad_(True)
        return self

    def forward(self, x):
        return self.base(x) + sum(adapter(x) for adapter in self.adapters)


@two_ranks
@pytest.mark.parametrize("cap", [1e-4, None])
def test_each_rank_may_train_an_adapter_that_is_frozen_on_the_others(cap):
    def loss(call, step, rank):
        getattr(call, "module", call).choose((step + rank) % 2)
        return squares(call, step, rank)

    def wrap(model):
        ddp = router.distribute(model.choose(dist.get_rank()), bucket_cap_mb=cap)
        assert not any(p.requires_grad for p in (*model.base.parameters(), model.adapters[~dist.get_rank()][0][0].bias))
        return ddp

    router.verify(train_beside(Adapters(), loss, wrap=wrap))


@two_ranks
def test_an_optimizer_that_leaves_out_another_ranks_adapter_is_named():
    ddp = router.distribute(model := Adapters().choose(dist.get_rank()))
    squares(ddp, 0, dist.get_rank()).backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1).step()
    with pytest.raises(RuntimeError, match=r"frozen on this rank and trains on another.*optimizer does not hold it"):
        squares(ddp, 1, dist.get_rank())


class Lookup(nn.Module):
    """Four tables: sparse, sparse by a function, sparse and unused on one rank, and sparse on one rank alone."""

    def __init__(self):
        super().__init__()
        self.bag, self.rare = nn.EmbeddingBag(9, 6, sparse=True), nn.Embedding(9, 6, sparse=True)
        self.table, self.mixed, self.head = nn.Embedding(9, 6), nn.Embedding(9, 6), nn.Linear(6, 2)

    def forward(self, ids, odd):
        x = self.bag(ids[None]) + nn.functional.embedding(ids, self.table.weight, sparse=True)
        x = x + nn.functional.embedding(ids, self.mixed.weight, sparse=odd)
        return self.head(x + self.rare(ids) if odd else x)


@pytest.mark.parametrize("device", [on("cpu"), on("cuda"), on("cuda", *NCCL)])
@pytest.mark.parametrize("cap", [1e-4, None])
def test_sparse_gradients_are_averaged_and_stay_sparse(device, cap):
    ddp = router.distribute(model := Lookup().to(device, torch.float64), bucket_cap_mb=cap)
    plain, world = copy.deepcopy(model), dist.get_world_size()

    def loss(call, step, rank):
        return call(torch.tensor([step, 7, 7, rank][: 3 + rank], device=device), (step + rank) % 3 == 0).square().mean()

    for step in range(5):
        if step != 3:  # That step adds to the last one's gradients.
            model.zero_grad(), plain.zero_grad()
        loss(ddp, step, dist.get_rank()).backward()
        for rank in range(world):
            (loss(plain, step, rank) / world).backward()
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert ours.grad.is_sparse == theirs.grad.is_sparse, name
                torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())
    torch.optim.SparseAdam([model.bag.weight, model.table.weight]).step()
    router.verify(ddp)


def sign_hook(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A majority vote, as users write one."""
    assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
    work = dist.all_reduce(bucket.buffer().sign(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def power_sgd():
    state = powerSGD_hook.PowerSGDState(None, 3, start_powerSGD_iter=2, min_compression_rate=0.1)
    return state, powerSGD_hook.powerSGD_hook


HOOKS = {
    "all-reduce": lambda: (None, default_hooks.allreduce_hook),
    "fp16": lambda: (dist.group.WORLD, default_hooks.fp16_compress_hook),
    "wrapped": lambda: (None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
    "own": lambda: (None, sign_hook),
    "PowerSGD": power_sgd,
    "local SGD": lambda: (
        post_localSGD_hook.PostLocalSGDState(None, None, 2, False),
        post_localSGD_hook.post_localSGD_hook,
    ),
}


@two_ranks
@pytest.mark.parametrize("name", HOOKS)
def test_a_communication_hook_gives_what_it_gives_under_stock_ddp(name):
    # One matrix, or PowerSGD would deal its random numbers out in the order of each wrapper's bucket.
    models = [nn.Linear(6, 5, bias=False).double() if name == "PowerSGD" else perceptron(4, 4) for _ in range(2)]
    wrappers = [router.distribute(models[0], bucket_cap_mb=1e-4 if name == "own" else None), DDP(models[1])]
    models[1].load_state_dict(models[0].state_dict())
    for ddp in wrappers:
        ddp.register_comm_hook(*HOOKS[name]())
    for step in range(5):
        for ddp in wrappers:
            ddp.zero_grad()
            squares(ddp, step, dist.get_rank()).backward()
        assert_same_gradients(*models, atol=1e-7 if name == "fp16" else 1e-9)


@two_ranks
def test_a_hook_gets_the_same_buckets_in_every_step_whatever_runs_and_under_join():
    class Exits(nn.Sequential):
        def forward(self, x, depth):
            for layer in list(self)[:depth]:
                x = layer(x)
            return x

    seen = []

    def hook(_, bucket):
        seen.append((bucket.index(), bucket.is_last(), tuple(map(id, bucket.parameters()))))
        return default_hooks.allreduce_hook(None, bucket)

    def wrap(model):
        (ddp := router.distribute(model, bucket_cap_mb=1e-4)).register_comm_hook(None, hook)
        return ddp

    def loss(call, step, rank):
        return call(batch(step, rank, 0), [(2, 1), (4, 4), (3, 4), (1, 1)][step][rank]).square().mean()

    ddp = train_beside(Exits(*perceptron(6, 6, 6)), loss, 4, wrap)
    with ddp.join():
        for _ in range(dist.get_rank()):
            loss(ddp, 1, 1).backward()
    count = len(seen) // 5
    assert count > 2
    assert seen == seen[:count] * 5
    assert [entry[:2] for entry in seen[:count]] == [(number, number == count - 1) for number in range(count)]
    with pytest.raises(RuntimeError, match="only be called once"):
        ddp.register_comm_hook(None, hook)


@two_ranks
def test_a_sharded_optimizer_keeps_the_ranks_equal_and_one_that_steps_in_backward_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward

    ddp = router.distribute(model := perceptron(4, 4))
    optimizer, before = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam), copy.deepcopy(model)
    squares(ddp, 0, dist.get_rank()).backward()
    optimizer.step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    assert_same_everywhere([p.tolist() for p in model.parameters()])
    _apply_optimizer_in_backward(torch.optim.SGD, before.parameters(), {})
    with pytest.raises(RuntimeError, match=r"steps 0\.0\.weight during the backward pass"):
        router.distribute(before)
