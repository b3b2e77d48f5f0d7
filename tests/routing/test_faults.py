"""Ranks that fall out of step all raise, with their names and the cause."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
from router import OutOfStepError

from . import nets, patterns
from .spies import collectives
from .twin import WRAPPERS, Twin, batch


def started(**options):
    twin = Twin(lambda model, **given: router.distribute(model, **given, **options))
    for _ in range(2):
        twin.step(patterns.plain)
    return twin


def step(twin):
    twin.ddp(batch(0, twin.rank, 0))[0].sum().backward()


def load_stream(model, cell):
    state = copy.deepcopy(model.state_dict())
    state["router.stream"][cell] += 16
    model.load_state_dict(state)


def other_logits(twin):
    for choice in (twin.net.body[3].inner, twin.net.body[5].inner):
        choice.logits.data[twin.router.sample()["body.3.inner"] - 1] = 50
    twin.net.body[1].survival = twin.net.body[4].survival = 0


COUNTS = "different numbers of training forwards: 3 on ranks 0, 1; 4 on rank 2"
FAULTS = {
    "extra forward": (lambda twin: twin.ddp(batch(0, 0, 0)), COUNTS),
    "extra inner forward": (lambda twin: twin.model(batch(0, 0, 0)), COUNTS),
    "later stream": (lambda twin: load_stream(twin.model, -1), COUNTS),
    "other seed": (
        lambda twin: load_stream(twin.model, 2),
        "rank 2 and rank 0 have route streams with different seeds",
    ),
    "other logits": (other_logits, "rank 2 and rank 0 took different routes"),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_raises_on_all_within_the_step(name):
    twin, (fault, message) = started(), FAULTS[name]
    if twin.rank == 2:
        fault(twin)
    with pytest.raises(OutOfStepError, match=message):
        step(twin)


@pytest.mark.ranks(2)
def test_training_goes_on_after_a_fault_once_all_load_the_same_state():
    twin = started()
    state = copy.deepcopy(twin.model.state_dict())
    if twin.rank:
        twin.ddp(batch(0, 0, 0))
    with pytest.raises(OutOfStepError):
        step(twin)
    twin.model.load_state_dict(state)
    twin.model.zero_grad()
    for _ in range(4):
        twin.step(patterns.search)
    twin.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_streams_that_differ_before_training_realign(wrapper):
    def wrap(model, **options):
        if dist.get_rank():
            model(batch(0, 0, 0))
            load_stream(model, 2)
        return WRAPPERS[wrapper](model, **options)

    twin = Twin(wrap)
    for _ in range(4):
        twin.step(patterns.search)
    twin.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_ranks_that_built_different_gates_are_named(wrapper):
    model = router.attach(nets.Net(("skip", 0.5 + 0.25 * dist.get_rank(), nets.LIN), router))
    with pytest.raises(OutOfStepError, match=r"different gates: .*0\.5\) on rank 0; .*0\.75\) on rank 1"):
        WRAPPERS[wrapper](model)(torch.randn(2, nets.WIDTH))


@pytest.mark.ranks(2)
def test_ranks_that_built_different_layers_are_named():
    with pytest.raises(OutOfStepError, match=r"different models: weight \(1, 2\).* on rank 0; weight \(2, 2\)"):
        router.distribute(nn.Linear(2, 1 + dist.get_rank()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cap", [1e-4, None])
@pytest.mark.parametrize("failing", [[1], [0, 1]])
def test_a_backward_that_raises_is_named_unless_it_raised_on_all_and_training_goes_on(cap, failing):
    twin = started(bucket_cap_mb=cap)
    twin.same_buffers = False

    def fail(_):
        raise MemoryError

    named = pytest.raises(OutOfStepError, match="raised on rank 1 and not on the others")
    if twin.rank in failing:  # On rank 0 before any bucket has left, and on rank 1 after most have.
        weight = (twin.net.body[0][0] if twin.rank else twin.net.head).weight
        with weight.register_hook(fail), pytest.raises(MemoryError):
            step(twin)
    if failing == [1]:
        with named:
            step(twin)
    else:
        twin.ddp(batch(0, 0, 0))
    twin.model.zero_grad()
    twin.step(patterns.plain)
    twin.check()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_verify_names_the_ranks_and_the_first_tensor(wrapper):
    twin = Twin(wrapper)
    twin.step(patterns.plain)
    router.verify(twin.model)
    if twin.rank == 1:
        twin.model(batch(0, 0, 0))
    with pytest.raises(OutOfStepError, match=r"router\.stream.*step 1 on ranks 0, 2; .*step 2 on rank 1"):
        router.verify(twin.ddp)
    if twin.rank == 2:
        for parameter in twin.net.head.parameters():
            parameter.data.copy_(parameter.data.nextafter(torch.tensor(math.inf)))
    with pytest.raises(OutOfStepError, match=r"^head\.weight on rank 2 differs from rank 0's"):
        router.verify(twin.ddp)


REFUSED = {
    "has no router": lambda: router.distribute(nets.Net(nets.MIXED, router)),
    "has no shape yet": lambda: router.distribute(nn.LazyLinear(2) if dist.get_rank() else nn.Linear(2, 2)),
    "no parameter to train": lambda: router.distribute(nn.Tanh()),
    "timeout must be positive": lambda: router.distribute(nn.Linear(2, 2), timeout=0),
    "a communication hook is a function": lambda: router.distribute(nn.Linear(2, 2)).register_comm_hook(None, "fp16"),
    "before wrapping": lambda: router.attach(router.distribute(nn.Linear(2, 2))),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_distribute_refuses_on_every_rank(message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        REFUSED[message]()


@pytest.mark.ranks(2)
def test_distribute_sends_the_active_gradients_and_no_others():
    model = router.attach(nets.Net(("seq", ("skip", 0.5, nets.LIN), ("choice", *[nets.LIN] * 7)), router))
    ddp = router.distribute(model)
    assert isinstance(ddp, nn.parallel.DistributedDataParallel)
    assert ddp.static_graph
    for phase, expected in (("weights", 42 + 21), ("architecture", 7)):  # One candidate and the head; the logits.
        with model.router.replay({"body.0": 0, "body.1": 3}), model.router.phase(phase), collectives() as seen:
            ddp(torch.randn(4, nets.WIDTH))[0].sum().backward()
            dist.barrier()
        sizes = sorted(math.prod(shapes[0]) for name, shapes in seen if "all_reduce" in name)
        count = len(list(model.parameters()))
        checks = [2 * (40 + 2 * count), 2 + 2 * count]  # The header and the trailer, in bytes.
        assert sizes == sorted([expected, *checks]), seen
