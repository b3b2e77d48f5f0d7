"""A model that is changed, copied, shared among threads or dropped keeps its routes right, or says what to do."""

import copy
import gc
import math
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
from router import Choice, Skip

from . import nets
from .nets import LIN, WIDTH
from .twin import WRAPPERS

X = torch.ones(3, WIDTH)
SKIPS = ("seq", *[("skip", 0.5, LIN)] * 12)


def make(spec=SKIPS, seed=1):
    torch.manual_seed(0)
    return router.attach(nets.Net(spec, router), seed)


def routes(model, count=5):
    return [(model(X), model.router.route)[1] for _ in range(count)]


@pytest.mark.parametrize("grows", [True, False])
def test_candidates_may_be_added_and_removed(grows):
    model = make(("seq", ("choice", LIN, ("choice", LIN, LIN), LIN), ("choice", LIN, LIN)))
    routes(model)
    first, last = model.body
    if grows:
        first.candidates.insert(0, nn.Identity())
    else:
        del first.candidates[0]
    with pytest.raises(ValueError, match=r"'body.0' has \d candidates, 3 logits and 3 costs.*router.attach"):
        model(X)
    count, nested = len(first.candidates), 2 if grows else 0
    first.logits, first.costs = nn.Parameter(50 * torch.eye(count)[nested]), [100] * count
    last.logits.data[1] = 50
    for _ in range(2):
        assert {(route["body.0"], route["body.1"]) for route in routes(model)} == {(nested, 1)}
        assert model.router.expected_cost().item() == pytest.approx(100 + 1.35 + 1.7)
        router.attach(model)


@pytest.mark.parametrize(
    "extra",
    [
        lambda model: copy.deepcopy(model.body[0]),
        lambda model: copy.copy(model.body[0]),
        lambda model: pickle.loads(pickle.dumps(model.body[1])),
        lambda model: make().body[0],
    ],
)
def test_a_gate_that_is_copied_into_a_model_asks_for_attach(extra):
    model = make(("seq", ("skip", 0.5, LIN), ("gate", 0.5, LIN)))
    model.body.append(extra(model))
    model.eval()(X)
    with pytest.raises(RuntimeError, match=r"copied or moved into this model.*router.attach\(model\) again"):
        model.train()(X)
    assert len(routes(router.attach(model))[0]) == 3


def test_a_routed_model_of_its_own_may_be_added_and_called_in_parts():
    model, child = make(), make(seed=2)
    model.child = child
    model.body.append(child.body)
    model(X)
    assert child.router.route == routes(make(seed=2))[0]


@pytest.mark.parametrize("take", [copy.deepcopy, lambda part: part])
def test_a_part_that_outlives_its_model_keeps_its_routes(take):
    model, part = make(), take(make().body[4:])
    for _ in range(4):
        model(X)
        with model.router.replay(model.router.route), torch.no_grad():
            assert torch.equal(torch.enable_grad()(part)(X), model.body[4:](X))


def test_attaching_again_goes_on_with_the_stream_unless_given_a_seed():
    model, expected = make(), routes(make(), 6)
    assert routes(model, 3) + routes(router.attach(model), 3) == expected
    assert routes(router.attach(model, seed=1), 6) == expected


def test_a_model_built_on_the_meta_device_runs_there_and_is_reset_by_the_usual_call():
    with torch.device("meta"):
        model = make(nets.MIXED)
        assert model(torch.ones(3, WIDTH))[0].shape == (3, 3)
    model = router.attach(model.to_empty(device="cpu"), 1)
    for parameter in model.parameters():
        parameter.data.fill_(5e15)[0] = 0
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert routes(model) == routes(make(nets.MIXED))


@pytest.mark.ranks(1, "standin")
def test_a_choice_that_was_made_or_moved_under_inference_mode_runs_on_a_device():
    with torch.inference_mode():
        model = router.attach(nn.Sequential(Choice([nets.Zero(), nn.Identity()]))).to("standin")
        for training in (False, True):
            for branch in (0, 1):
                model[0].logits.copy_(50 * torch.eye(2)[branch].to("standin"))
                assert model.train(training)(X.to("standin")).cpu().sum() == branch * X.sum()


@contextmanager
def other_thread_inside(model, work):
    """Holds another thread in the middle of a forward."""
    inside, go, main = threading.Event(), threading.Event(), threading.current_thread()

    def hold(*_):
        if threading.current_thread() is not main:
            inside.set()
            go.wait(60)

    with model.head.register_forward_pre_hook(hold), ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        try:
            assert inside.wait(60)
            yield
        finally:
            go.set()
        job.result()


def test_a_forward_in_another_thread_changes_no_route():
    model = make()
    with other_thread_inside(model, torch.no_grad()(lambda: model(X))):
        assert routes(model) == routes(make())


def test_another_threads_replay_does_not_apply_and_a_warning_says_so():
    model = make()

    def monitor():
        with torch.no_grad(), model.router.replay(model.router.sandwich(0)[0]):
            model(X)

    with other_thread_inside(model, monitor), pytest.warns(UserWarning, match="another thread's router.replay"):
        assert routes(model) == routes(make())


@pytest.mark.parametrize("kind", ["ours", "reentrant"])
def test_a_recompute_finds_its_route_after_another_threads_forward_with_gradients(kind):
    grads = []
    for disturbed in (False, True):
        model = make(("seq", LIN, (kind, SKIPS)))
        loss = model(X)[0].sum()
        if disturbed:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(model, X).result()
        loss.backward()
        grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads)


def test_a_forward_may_hand_its_parts_to_another_thread():
    class Threaded(nets.Net):
        def forward_features(self, x):
            with ThreadPoolExecutor(1) as pool:
                return self.body[6:](pool.submit(self.body[:6], x).result())

    model, plain = make(), make()
    model.__class__ = Threaded
    assert all(torch.equal(model(X)[0], plain(X)[0]) for _ in range(4))


@contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def train_a_little(model, call):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for phase in ("weights", "architecture", "both"):
        with model.router.phase(phase, "two-path"):
            sum(part.sum() for part in call(X + torch.randn(3, 1))).backward()
        optimizer.step()
        optimizer.zero_grad()


def alive(references):
    return [type(target).__name__ for reference in references if (target := reference()) is not None]


EVERY_GATE = ("seq", nets.ELASTIC, ("ours", nets.MIXED))


@pytest.mark.parametrize(
    "through", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_del_frees_a_model_without_the_garbage_collector(through):
    train_a_little(first := make(EVERY_GATE), first)  # PyTorch's lazy imports leave cycles that hold their caller.
    with no_collector():
        model = through(make(EVERY_GATE))
        train_a_little(model, model)
        references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert alive(references) == []


def test_a_method_works_after_its_model_is_dropped():
    model = make(EVERY_GATE)
    x = torch.randn(3, WIDTH)
    assert torch.equal(make(EVERY_GATE).forward_features(x), model.forward_features(x))
    forward = make(EVERY_GATE).eval().forward
    assert torch.equal(forward(x)[0], make(EVERY_GATE).eval()(x)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["default", "static", "find-unused", "distribute"])
def test_del_frees_a_wrapper_and_unhooks_it(wrapper):
    train_a_little(first := make(EVERY_GATE), WRAPPERS[wrapper](first))
    with no_collector():
        ddp = WRAPPERS[wrapper](model := make(EVERY_GATE))
        train_a_little(model, ddp)
        ddp(X)  # It expects a backward.
        references = [weakref.ref(ddp)]
        del ddp
        assert alive(references) == []
        if dist.get_rank():
            model(X)[0].sum().backward()  # It would wait for rank 0.
        references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert alive(references) == []
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_a_forked_worker_may_collect_a_wrapper(wrapper):
    with no_collector():
        ddp = WRAPPERS[wrapper](model := make(nets.MIXED))
        train_a_little(model, ddp)
        ddp.loop, reference = [ddp], weakref.ref(ddp)  # As a trainer object makes.
        del ddp, model
        if not (child := os.fork()):
            gc.collect()
            os._exit(reference() is not None)
        assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


class Overflows(nn.Module):
    def forward(self, x):
        return x * math.nan


@pytest.mark.parametrize("estimator", ["full", "two-path"])
@pytest.mark.parametrize("others", [1, 2])
def test_a_masked_candidates_nan_does_not_reach_the_logits(estimator, others):
    grads = []
    for masked in (Overflows(), nn.Identity()):
        model = router.attach(nn.Sequential(Choice([*[nn.Tanh(), nn.Sigmoid()][:others], masked])), 0)
        model[0].logits.data[-1] = -math.inf
        with model.router.phase("architecture", estimator):
            model(X).sum().backward()
        grads.append(model[0].logits.grad)
    assert torch.equal(*grads)


def second_derivative(first, second):
    model = router.attach(nn.Sequential(nn.Linear(WIDTH, 2), Choice([nn.Tanh(), nn.Sigmoid()]), Skip(nn.Tanh(), 1)), 0)
    named = {"logits": model[1].logits, "weights": model[0].weight}
    with model.router.phase("both"):
        (slope,) = torch.autograd.grad(model(X).sum(), named[first], create_graph=True)
    return model, torch.autograd.grad(slope.square().sum(), named[second])[0]


@pytest.mark.parametrize("order", [("logits", "logits"), ("logits", "weights"), ("weights", "logits")])
def test_a_higher_derivative_through_the_gate_gradient_is_refused(order):
    with pytest.raises(RuntimeError, match=r"gate gradient of '1' is a first-order estimate.*weights phase"):
        second_derivative(*order)


def test_a_higher_derivative_by_the_weights_alone_is_exact():
    model, ours = second_derivative("weights", "weights")
    y = model[1].candidates[model.router.route["1"]](model[0](X))
    (slope,) = torch.autograd.grad((y + y.tanh()).sum(), model[0].weight, create_graph=True)
    torch.testing.assert_close(ours, torch.autograd.grad(slope.square().sum(), model[0].weight)[0])
