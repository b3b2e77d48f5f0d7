"""`Value`, partial replay and the sandwich rule, in one process. `test_exact.py` trains them on real ranks."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
from router import Choice, Gate, Skip, Value

from . import nets
from .twin import WRAPPERS, assert_same_everywhere


class Reader(nn.Module):
    def __init__(self, *lists):
        super().__init__()
        self.values = nn.ModuleList(map(Value, lists))

    def forward(self):
        return tuple(value() for value in self.values), self.values[0]()


def test_values_are_drawn_evenly_and_apart_and_hold_for_the_forward():
    model, seen = router.attach(Reader([8, 2, 4], ["a", "b"]), 1), Counter()
    for _ in range(1200):
        (width, name), again = model()
        assert again == width == [8, 2, 4][model.router.route["values.0"]]
        seen[width, name] += 1
    assert len(seen) == 6
    assert sum((count - 200) ** 2 / 200 for count in seen.values()) < 20.5  # Chi-square, p = 0.001.


@pytest.mark.parametrize(
    ("values", "smallest", "largest"),
    [
        ([4, 8, 2], 2, 8),
        (range(3, 0, -1), 1, 3),
        (torch.tensor([0.5, 1.0, 0.25]), 0.25, 1.0),
        ([(5, 3), (5, 6), (3, 6)], (3, 6), (5, 6)),
        (["relu", "silu", "gelu"], "relu", "gelu"),
        ([None, 4], None, 4),
    ],
)
def test_eval_takes_the_largest_value_and_the_sandwich_ends_with_the_smallest(values, smallest, largest):
    model = router.attach(Reader(values)).eval()
    assert model()[1] == Value(values).eval()() == largest
    for route, expected in zip(model.router.sandwich(0), (largest, smallest), strict=True):
        with model.router.replay(route):
            assert model()[1] == expected


def test_the_sandwich_orders_every_kind_of_gate_and_takes_no_impossible_branch():
    def layers():
        return [nn.Linear(2, 2), nn.Linear(2, 9), nn.Identity(), nn.Linear(2, 3)]

    gates = {"skip": Skip(nn.Identity(), 0.5), "always": Skip(nn.Identity(), 1), "never": Gate(0, [])}
    gates |= {"priced": Choice(layers(), [9, 3, 2, 1]), "free": Choice(layers()), "masked": Choice(layers())}
    model = router.attach(nn.ModuleDict(gates), 0)
    model.masked.logits.data[1:3] = -math.inf
    twin = copy.deepcopy(model)
    largest, *middle, smallest = model.router.sandwich(random=3)
    assert largest == {"skip": 1, "always": 1, "never": 0, "priced": 0, "free": 1, "masked": 3}
    assert smallest == {"skip": 0, "always": 1, "never": 0, "priced": 3, "free": 2, "masked": 0}
    assert middle == [twin.router.sample() for _ in range(3)]
    assert len(model.router.sandwich()) == 4


def make(seed=7):
    return router.attach(nets.Net(nets.ELASTIC, router), seed)


def test_a_partial_replay_leaves_the_other_gates_their_own_draws():
    model, free, x = make(), make(), torch.randn(4, nets.WIDTH)
    for _ in range(8):
        with model.router.replay({"body.2.depth": 1}, partial=True), model.router.replay({"body.3": 0}, partial=True):
            model(x)
        free(x)
        assert model.router.route == free.router.route | {"body.2.depth": 1, "body.3": 0}


def test_backward_works_when_a_value_leaves_all_that_trains_idle():
    model = router.attach(nets.build(("depth", nets.LIN), router, {}))
    with model.router.replay({"depth": 0}):
        model(torch.randn(nets.WIDTH)).sum().backward()
    assert all(p.grad is None for p in model.parameters())


def in_place(model):
    """As a distributed checkpoint loads."""
    other = make(99)
    other.state_dict()["router.stream"].copy_(model.state_dict()["router.stream"])
    return other


def by_state_dict(model):
    state = model.state_dict()
    (other := make(99)).load_state_dict({key: value.bfloat16() for key, value in state.items()})
    return other


@pytest.mark.parametrize("resume", [by_state_dict, in_place, copy.deepcopy])
@pytest.mark.parametrize("forwards", [0, 3])
def test_a_resumed_model_samples_what_an_unbroken_one_does(resume, forwards):
    model, unbroken = make(), make()
    for each in (model, unbroken):
        for _ in range(forwards):
            each(torch.randn(4, nets.WIDTH))
        each.router.sandwich(3)
    resumed = resume(model)
    assert resumed.router.sandwich(5) == unbroken.router.sandwich(5) == model.router.sandwich(5)


def test_a_state_dict_keeps_its_count_of_samples():
    model = make()
    state, first = model.state_dict(), model.router.sandwich(5)
    model.load_state_dict(state)
    assert model.router.sandwich(5) == first


def test_stored_streams_of_both_versions_give_the_samples_of_release_0_1_0():
    seed = [*[8] * 9, 120, 88, 184, 200, 216, 24, 88]  # 123456789, and then step 1000.
    first = [24, *seed, *[8] * 11, 56, 232, 136]
    second = [40, *seed, 8, 8, 8, 8, 40, *[8] * 6, 56, 232, 136]  # After two samples.
    model = router.attach(nets.Net(nets.MIXED, router))

    def samples(count):
        return " ".join("".join(map(str, model.router.sample().values())) for _ in range(count))

    model.load_state_dict(model.state_dict() | {"router.stream": torch.tensor(first)})
    assert model.state_dict()["router.stream"].tolist() == first
    assert samples(2) == "00102 10202"
    assert model.state_dict()["router.stream"].tolist() == second
    model.load_state_dict(model.state_dict() | {"router.stream": torch.tensor(second)})
    assert samples(3) == "00101 00011 11201"


@pytest.mark.ranks(2)
def test_ranks_take_the_count_of_samples_that_rank_0_alone_loaded():
    saved, model = make(), make(None)
    saved.router.sample()
    if dist.get_rank() == 0:
        model.load_state_dict(saved.state_dict())
    WRAPPERS["distribute"](model)
    assert model.router.sandwich(4) == saved.router.sandwich(4)


@pytest.mark.ranks(2)
def test_ranks_compare_values_without_their_addresses():
    model = router.attach(nn.ModuleList([Value([lambda: 1, object()]), nn.Linear(1, 1)]))
    WRAPPERS["distribute"](model)
    assert_same_everywhere(model.router.sandwich())
    with pytest.raises(router.OutOfStepError, match=r"different gates.*\[1, 2\].*\[1, 3\]"):
        WRAPPERS["distribute"](router.attach(nn.ModuleList([Value([1, 2 + dist.get_rank()]), nn.Linear(1, 1)])))


BAD = {
    "one or more values": lambda: Value([]),
    "not int": lambda: Value(3),
    "not set": lambda: Value({"a", "b"}),
    "use router.Choice": lambda: Value([nn.Identity()]),
    "cannot hold NaN": lambda: Value([1, math.nan]),
    "call router.attach": lambda: Value([1, 2])(),
    "0 or more, not -1": lambda: make().router.sandwich(-1),
    "'depth', which is no gate": lambda: make().router.replay({"depth": 0}, partial=True),
    "takes 0 to 3, not 4": lambda: make().router.replay({"body.2.depth": 4}, partial=True),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        BAD[message]()


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.layer, self.part = Value([2, 4, 6, 8]), nn.Linear(4, 8), Skip(nn.Identity(), 0.5)
        self.gate = Gate(0.5, [])

    def forward(self, x):
        return self.layer(x)[:, : self.width()], self.gate()

    def encode(model, x):  # A method need not call it `self`.
        return model.layer(x)[:, : model.width()]

    def width_first(self, x):
        return self.width(), self.part(x)

    def skip_first(self, x):
        return self.part(x), self.width()

    def training_step(self, x):
        return self(x)[0].shape[1], self.width()


@pytest.mark.parametrize("grad", [True, False])
def test_a_gate_read_after_a_forward_gives_what_ran_and_draws_nothing(grad):
    model, unread, x, widths = router.attach(Sliced(), 0), router.attach(Sliced(), 0), torch.ones(1, 4), set()
    for _ in range(30):
        with torch.set_grad_enabled(grad):
            (y, scale), _ = model(x), unread(x)
        assert (model.width(), model.width(), model.gate()) == (y.shape[1], y.shape[1], scale)
        assert model.router.route == unread.router.route
        widths.add(y.shape[1])
    assert widths == {2, 4, 6, 8}


def test_a_read_follows_a_replay_and_eval_mode():
    model = router.attach(Sliced(), 0)
    with model.router.replay({"width": 0}, partial=True):
        model(torch.ones(1, 4))
    assert model.width() == 2
    with model.router.replay({"width": 1}, partial=True):
        assert model.width() == 4
    assert model.eval().width() == 8


def test_a_loop_that_calls_the_parts_itself_draws_a_route_for_each_round():
    model, widths = router.attach(Sliced(), 0), set()
    model(x := torch.ones(1, 4))
    for _ in range(30):
        width, _ = model.width(), model.part(x)
        assert width == model.width.values[model.router.route["width"]]
        widths.add(width)
    assert len(widths) == 4


def width_of(model):
    return model.width()


@pytest.mark.parametrize("compiled", [False, True])
def test_another_method_draws_on_each_call_after_a_forward(compiled):
    model, fresh, x = router.attach(Sliced(), 0), router.attach(Sliced(), 0), torch.ones(1, 4)
    encode = torch.compile(model.encode, backend="eager") if compiled else model.encode
    model(x), fresh.encode(x)
    widths = [encode(x).shape[1] for _ in range(20)]
    assert widths == [fresh.encode(x).shape[1] for _ in range(20)]
    assert len(set(widths)) == 4


@pytest.mark.parametrize("method", ["width_first", "skip_first"])
def test_another_method_takes_one_route_whatever_was_read_before(method):
    model, twin, x = router.attach(Sliced(), 0), router.attach(Sliced(), 0), torch.ones(1, 4)
    for _ in range(20):
        assert model(x)[0].shape[1] == width_of(model)
        width, y = getattr(model, method)(x)[:: 1 if method == "width_first" else -1]
        twin(x), twin(x)
        assert {"width": model.width.values.index(width), "part": int(y[0, 0] > 1)}.items() < twin.router.route.items()


def test_the_method_that_called_the_model_reads_what_ran():
    model = router.attach(Sliced(), 0)
    assert {model.training_step(torch.ones(1, 4)) for _ in range(30)} == {(2, 2), (4, 4), (6, 6), (8, 8)}
