"""Uneven inputs, early stops, mixed precision, and things that rank 0 does alone."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.optim import swa_utils

import router

from . import nets, patterns, reference
from .twin import WRAPPERS, Twin, assert_same_everywhere, batch


def run_uneven(twin, pattern, counts, by_all):
    with twin.ddp.join(divide_by_initial_world_size=by_all):
        for step in range(counts[twin.rank]):
            active = [rank for rank, count in enumerate(counts) if step < count]
            twin.step(pattern, ranks=active, divisor=twin.world if by_all else len(active))
    if counts[twin.rank] == max(counts):
        torch.testing.assert_close([p.cpu() for p in twin.model.parameters()], list(twin.plain.parameters()))
    router.verify(twin.ddp)
    twin.copy_weights()
    twin.steps = 1
    twin.step(patterns.plain)  # The job goes on, on one route.
    assert_same_everywhere(twin.routes[-1])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrapper", ["default", "find-unused", "static", "distribute"])
@pytest.mark.parametrize(("counts", "by_all"), [((3, 10, 6), True), ((10, 4, 10), False)])
def test_join_with_uneven_inputs_matches_the_reference(wrapper, counts, by_all):
    run_uneven(Twin(wrapper), patterns.search, counts, by_all)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("pattern", "by_all"),
    [(patterns.accumulate, True), (patterns.two_forwards, True), (patterns.separate_backwards, False)],
)
@pytest.mark.parametrize("counts", [(3, 7), (0, 5)])
def test_join_under_distribute_allows_other_patterns_and_an_empty_rank(pattern, by_all, counts):
    run_uneven(Twin("distribute"), pattern, counts, by_all)


@pytest.mark.ranks(2)
def test_join_can_raise_on_all_ranks_when_one_runs_out():
    twin = Twin("distribute")
    with pytest.raises(RuntimeError, match="exhausted"), Join([twin.ddp], throw_on_early_termination=True):
        for _ in range(3 + 2 * twin.rank):
            twin.step(patterns.search)
    assert twin.steps == 3
    twin.check()


@pytest.mark.ranks(3)
def test_all_ranks_stop_when_one_wants_to():
    twin = Twin("distribute")
    while not router.any_rank(twin.rank == 1 and twin.steps == 4):
        twin.step(patterns.accumulate)
    assert twin.steps == 4
    twin.check()


def test_the_collectives_work_without_a_process_group():
    assert (router.any_rank(0), router.any_rank("stop")) == (False, True)
    assert router.verify(router.attach(nets.Net(nets.MIXED, router))) is None


def evaluate(model):
    model.eval()(batch(0, 0, 0))
    with torch.no_grad():
        model(batch(0, 0, 0))
    model.train()


def train_a_copy(model):
    other = copy.deepcopy(model)
    other(batch(0, 0, 0))[0].sum().backward()
    swa_utils.update_bn([batch(0, 0, 0)], other)


def save(model):
    torch.save((model, model.state_dict(), model.router.sample()), io.BytesIO())


def build_another(model):
    other = router.attach(nets.Net(nets.MIXED, router).double())
    other.load_state_dict(model.state_dict())
    evaluate(other)


@pytest.mark.ranks(2, alone=True)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_the_job_goes_on_when_rank_0_alone_uses_the_inner_model(wrapper):
    twin = Twin(wrapper)
    for alone in [evaluate, train_a_copy, save, build_another] * 3:
        if twin.rank == 0:
            alone(twin.model)
        twin.step(patterns.search)
    twin.check()


@pytest.mark.ranks(2)
def test_a_copy_of_the_wrapper_trains_by_itself():
    twin = Twin("distribute")
    twin.step(patterns.search)
    other = copy.deepcopy(twin.ddp)
    other(batch(0, twin.rank, 0))[0].sum().backward()
    assert_same_everywhere(other.module.head.weight.grad.tolist())
    twin.step(patterns.search)
    twin.check()


HALVES = (
    "seq",
    nets.LIN,
    ("skip", 0.5, nets.LIN),
    ("gate", 0.5, nets.LIN),
    ("res", ("choice", nets.LIN, nets.LIN, nets.ZERO)),
)
OVERFLOWS = (4, 5)  # A weight step and an architecture step, on the last rank alone.


class Scaled:
    """A model with two optimizers and one `GradScaler`."""

    def __init__(self, model, dtype, device):
        self.dtype, self.device, self.scaler = dtype, device, torch.amp.GradScaler(device, init_scale=256)
        self.logits = [p for name, p in model.named_parameters() if name.endswith("logits")]
        self.weights = [p for name, p in model.named_parameters() if not name.endswith("logits")]
        self.optimizers = {
            "weights": torch.optim.SGD(self.weights, lr=0.05, momentum=0.9, weight_decay=0.01),
            "architecture": torch.optim.SGD(self.logits, lr=1.0),
        }

    def loss(self, model, step, rank):
        with torch.autocast(self.device, self.dtype):
            y, cost = model(batch(step, rank, 0).float().to(self.device))
            loss = y.float().square().mean() + 0.01 * cost
        return self.scaler.scale(loss * (1e38 if rank == dist.get_world_size() - 1 and step in OVERFLOWS else 1))

    def step(self, phase):
        self.scaler.unscale_(self.optimizers[phase])
        torch.nn.utils.clip_grad_norm_(self.weights, 0.3)
        self.scaler.step(self.optimizers[phase])
        self.scaler.update()
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()


def train_scaled(wrapper, dtype, device):
    model, plain = router.attach(nets.Net(HALVES, router)), reference.attach(nets.Net(HALVES, reference))
    ddp = WRAPPERS[wrapper](model.to(device))
    plain.to(device).load_state_dict(model.state_dict(), strict=False)
    ours, theirs = Scaled(model, dtype, device), Scaled(plain, dtype, device)
    for step in range(12):
        phase = "architecture" if step % 3 == 2 else "weights"
        with model.router.phase(phase):
            ours.loss(ddp, step, dist.get_rank()).backward()
        with reference.ordered(model.router.route, phase):
            for rank in range(dist.get_world_size()):
                loss = theirs.loss(plain, step, rank) / dist.get_world_size()
                loss.backward(inputs=theirs.weights if step % 3 < 2 else theirs.logits)
        ours.step(phase)
        theirs.step(phase)
    assert ours.scaler.get_scale() == theirs.scaler.get_scale() == 256 / 2 ** len(OVERFLOWS)
    torch.testing.assert_close(ours.weights, theirs.weights)
    # The reference sums the gate gradient in half precision.
    assert (ours.logits[0] - theirs.logits[0]).abs().max() < 0.03 * theirs.logits[0].abs().max()
    router.verify(ddp)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_skips_the_same_steps_when_one_rank_overflows(wrapper, dtype):
    train_scaled(wrapper, dtype, "cpu")
