"""Programs that could let the ranks drift apart: each is exact, or every rank raises in that step."""

import copy
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import router
from router import OutOfStepError, handshake

from . import nets, patterns, reference
from .disturbances import failing_once, load_with_assign, new_head, unfreeze
from .nets import LIN, WIDTH
from .twin import CLOSE, WRAPPERS, Twin, assert_same_everywhere, batch

pytestmark = pytest.mark.ranks(2)
STOCK = ["default", "static", "find-unused"]
SKIPS = ("seq", LIN, ("skip", 0.5, LIN), ("gate", 0.5, LIN), ("skip", 0.5, LIN))


def started(wrapper, steps=2, **options):
    twin = Twin(wrapper, **options)
    for _ in range(steps):
        twin.step(patterns.plain)
    return twin


def backward(twin):
    twin.ddp(batch(0, twin.rank, 0))[0].sum().backward()


@pytest.mark.parametrize("wrapper", [*STOCK, "distribute"])
def test_a_forward_that_one_rank_retries_takes_the_route_of_the_others(wrapper):
    twin = Twin(wrapper)  # It has BatchNorm, whose buffers DDP broadcasts before each forward.
    twin.same_buffers = False
    for step in range(5):
        with failing_once(twin, step in (0, 3) and twin.rank == step % 2):
            twin.step(patterns.search)
    twin.check()


def test_a_route_that_always_fails_is_given_up_and_a_forward_that_a_hook_ends_is_not_repeated():
    class Enough(Exception):
        pass

    for error, tries in ((torch.OutOfMemoryError, 9), (Enough, 1)):
        model, routes = router.attach(nets.Net(("seq", *[SKIPS] * 8), router), 0), []
        model.head.register_forward_pre_hook(mock.Mock(side_effect=error))
        for _ in range(tries + 1):
            with pytest.raises(error):
                model(torch.randn(2, WIDTH))
            routes.append(model.router.route)
        assert routes[:-1] == [routes[0]] * tries != routes[1:]


@pytest.mark.parametrize("wrapper", STOCK)
def test_an_extra_forward_on_one_rank_raises_on_all_under_stock_ddp(wrapper):
    """As when the loss runs out of memory, and the rank begins again."""
    twin = started(wrapper, spec=SKIPS)
    state = copy.deepcopy(twin.model.state_dict())
    if twin.rank:
        twin.ddp(batch(0, 0, 0))
    with pytest.raises(OutOfStepError, match="training forwards: 3 on rank 0; 4 on rank 1"):
        backward(twin)
    twin.model.load_state_dict(state)
    twin.model.zero_grad()
    twin.step(patterns.plain)
    twin.check()


@pytest.mark.parametrize("wrapper", ["default", "static"])
def test_other_routes_or_other_frozen_weights_raise_on_all_under_stock_ddp(wrapper):
    twin = started(wrapper, spec=SKIPS)
    with pytest.raises(OutOfStepError, match="different routes"), twin.router.replay({"body.1": twin.rank}, True):
        backward(twin)
    twin.net.head.requires_grad_(twin.rank == 0)
    with pytest.raises(OutOfStepError, match="train different parameters"):
        backward(twin)


@pytest.mark.parametrize("wrapper", STOCK)
@pytest.mark.parametrize(
    ("change", "ranks"), [(unfreeze, [0, 1]), (unfreeze, [1]), (new_head, [0]), (load_with_assign, [0, 1])]
)
def test_a_parameter_that_stock_ddp_does_not_know_is_refused_on_all_ranks(wrapper, change, ranks):
    twin = started(wrapper, spec=("seq", ("frozen", LIN), SKIPS))
    if twin.rank in ranks:
        change(twin)
    with pytest.raises(RuntimeError, match=f"on ranks? {str(ranks)[1:-1]}, .* not averaged. Wrap the model again"):
        backward(twin)
    twin.ddp = None
    twin.ddp = WRAPPERS[wrapper](twin.model.requires_grad_(True))
    twin.model.zero_grad()
    backward(twin)
    assert_same_everywhere([p.grad is None or p.grad.tolist() for p in twin.model.parameters()])


def test_a_model_that_was_cast_after_stock_ddp_wrapped_it_is_refused():
    twin = started("default", spec=SKIPS)
    twin.model.float()
    with pytest.raises(RuntimeError, match="replaced or cast after"):
        twin.ddp(torch.randn(4, WIDTH))[0].sum().backward()


@pytest.mark.parametrize("wrapper", STOCK)
def test_a_layer_may_be_frozen_for_a_while_after_wrapping(wrapper):
    twin = Twin(wrapper)
    for step in range(5):
        for net in (twin.net, twin.plain_net):
            net.body[:2].requires_grad_(step not in (0, 3))
        twin.step(patterns.search)
    twin.check()


@pytest.mark.parametrize("wrapper", [*STOCK, "distribute"])
def test_two_models_may_be_frozen_in_turn(wrapper):
    ours = [router.attach(nets.build(SKIPS, router, {}).double(), seed) for seed in (1, 2)]
    wrapped = [WRAPPERS[wrapper](model) for model in ours]
    plain = [reference.attach(nets.build(SKIPS, reference, {}).double()) for _ in ours]
    for model, twin in zip(ours, plain, strict=True):
        twin.load_state_dict(router.strip(model.state_dict()))
    for step in range(5):
        for number, model in enumerate(ours + plain):
            model.requires_grad_(number % 2 != step % 2).zero_grad()
        wrapped[1](wrapped[0](batch(step, dist.get_rank(), 0))).square().mean().backward()
        for rank in range(2):
            x = batch(step, rank, 0)
            for model, twin in zip(ours, plain, strict=True):
                with reference.ordered(model.router.route):
                    x = twin(x)
            (x.square().mean() / 2).backward()
        grads = [[p.grad for model in side for p in model.parameters()] for side in (ours, plain)]
        torch.testing.assert_close(*grads, **CLOSE)


@pytest.mark.parametrize("wrapper", ["default", "static"])
def test_a_penalty_with_a_second_backward_of_its_own_is_refused(wrapper):
    twin, x = Twin(wrapper, SKIPS), batch(0, 0, 0).requires_grad_()
    y, _ = twin.ddp(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    y.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="averages only the first backward"):
        slope.square().sum().backward()


def test_accumulating_from_the_first_static_step_rounds_as_later_steps_do():
    twin, grads = Twin("static-views", SKIPS), []
    for _ in range(3):
        twin.model.zero_grad()
        with twin.router.replay({"body.1": 1, "body.2.gate": 0, "body.3": 1}):
            with twin.ddp.no_sync():
                backward(twin)
            twin.ddp(batch(1, twin.rank, 0))[0].sum().backward()
        grads.append([p.grad is None or p.grad.tolist() for p in twin.model.parameters()])
    assert grads[0] == grads[1] == grads[2]


def test_a_copy_of_a_used_static_wrapper_averages_its_first_step():
    twin = started("static", spec=SKIPS)
    twin.ddp = copy.deepcopy(twin.ddp)
    backward(twin)
    assert_same_everywhere([p.grad is None or p.grad.tolist() for p in twin.ddp.parameters()])


class ByData(nn.Module):
    """A layer that only some ranks' data reaches, and whose gradient is all zeros."""

    def __init__(self):
        super().__init__()
        self.skip, self.rare = router.Skip(nn.Linear(2, 2), 0.5), nn.Linear(2, 2)

    def forward(self, x, rare):
        return self.skip(x) + (0 * self.rare(x) if rare else 0)


@pytest.mark.parametrize("wrapper", ["default", "static"])
def test_a_layer_that_one_rank_skips_without_a_gate_has_a_gradient_on_all(wrapper):
    ddp = WRAPPERS[wrapper](model := router.attach(ByData()))
    for users in ([], [1], [0, 1], [0], []):
        model.zero_grad()
        ddp(torch.randn(2), dist.get_rank() in users).sum().backward()
        assert (model.rare.weight.grad is not None) == bool(users)


@pytest.mark.parametrize("wrapper", ["default", "static", "distribute"])
def test_an_idle_weight_that_one_rank_alone_uses_is_averaged(wrapper):
    twin = started(wrapper, spec=SKIPS)
    weight = twin.net.body[1].branch[0].weight
    with twin.router.replay({"body.1": 0}, partial=True):
        loss = twin.ddp(batch(0, 0, 0))[0].sum()
    (loss + weight.sum() if twin.rank else loss).backward()
    assert weight.grad.eq(0.5).all()


@pytest.mark.parametrize("wrapper", STOCK)
def test_ranks_that_take_other_routes_under_join_keep_equal_gradients(wrapper):
    twin = Twin(wrapper, SKIPS)
    with twin.ddp.join():
        for _ in range(2):
            twin.model.zero_grad()
            with twin.router.replay({"body.1": twin.rank}, partial=True):
                backward(twin)
            assert twin.net.body[1].branch[0].weight.grad is not None
            assert_same_everywhere([p.grad is None or p.grad.tolist() for p in twin.model.parameters()])


def power_sgd(**options):
    settings = {"start_powerSGD_iter": 2, "min_compression_rate": 0.5}
    return lambda: (powerSGD_hook.PowerSGDState(None, **settings, **options), powerSGD_hook.powerSGD_hook)


HOOKS = {
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
    "PowerSGD by QR": power_sgd(matrix_approximation_rank=4),
    "PowerSGD with an epsilon": power_sgd(orthogonalization_epsilon=1e-8, warm_start=False, use_error_feedback=False),
    "refused: NaN": power_sgd(),
    "refused: stays zero": power_sgd(orthogonalization_epsilon=1e-8),
}


@pytest.mark.parametrize("wrapper", ["default", "distribute"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_communication_hook_takes_an_idle_branchs_zeros_or_is_refused(name, wrapper):
    ddp = WRAPPERS[wrapper](model := router.attach(nets.Net(("skip", 0.5, LIN), router)))
    if name.startswith("refused"):
        with pytest.raises(RuntimeError, match=r"PowerSGD.*matrix_approximation_rank=3 or more"):
            ddp.register_comm_hook(*HOOKS[name]())
            ddp(torch.randn(4, WIDTH))
        return
    ddp.register_comm_hook(*HOOKS[name]())
    for kept in (1, 1, 0, 1, 0, 1):
        model.zero_grad()
        with model.router.replay({"body": kept}):
            ddp(torch.randn(4, WIDTH))[0].square().sum().backward()
        grad = model.body.branch[0].weight.grad
        assert (grad.isfinite().all() and grad.any()) if kept else grad is None
        assert_same_everywhere(grad is None or grad.tolist())


@pytest.mark.parametrize("wrapped", [False, True])
def test_after_a_restart_the_ranks_share_the_new_seed_whatever_their_nodes_have_counted(wrapped):
    rank = dist.get_rank()
    for attempt in range(3):
        dist.barrier()
        handshake._uses.clear(), handshake._starts.clear()  # New processes, and the old store.
        time.sleep(0.1 * (rank == 0))  # Rank 1 finds the last attempt's seed first.
        with mock.patch.dict("os.environ", TORCHELASTIC_RESTART_COUNT=str(attempt * rank)):
            model = router.attach(nets.Net(("seq", *[SKIPS] * 8), router), seed=10 * attempt + rank)
            if wrapped and attempt == 0:
                WRAPPERS["distribute"](model)
            assert_same_everywhere(model.router.sample())
