"""A tracer records one route. That is refused if the route is random, and right if it is not."""

import copy
import pickle

import onnxruntime
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import router

from . import nets
from .nets import LIN, WIDTH

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))
TRACERS = {
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(X),
    "jit": lambda model: torch.jit.trace(model, X),
    "export": lambda model: torch.export.export(model, (X,)).module(),
}
GATES = {"Skip": ("skip", 0.5, LIN), "Gate": ("gate", 0.5, LIN), "Choice": nets.CHOICE, "Value": nets.SLICED}


def make(gate):
    return router.attach(nets.build(("seq", LIN, gate), router, {}), 0)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_random_route_is_not_recorded_but_an_eval_or_replayed_one_is(tracer, gate):
    model, trace = make(GATES[gate]), TRACERS[tracer]
    model(X)  # A gate that the tracer calls must not pass for one that is read after this forward.
    with pytest.raises(RuntimeError, match=r"one random route of this routed model.*eval mode.*replay"):
        trace(model)
    with model.router.replay(model.router.sandwich(0)[-1]):
        torch.testing.assert_close(trace(model)(2 * X), model(2 * X))
    model.eval()
    for route in model.router.sandwich(0):
        with model.router.replay(route):
            traced, copied, expected = trace(model), trace(copy.deepcopy(model)), model(2 * X)
        torch.testing.assert_close((traced(2 * X), copied(2 * X)), (expected, expected))
    if (tracer, gate) == ("export", "Choice"):
        with pytest.raises(RuntimeError, match=r"cannot read the logits of '1.inner'.*likeliest"):
            trace(model)
        with model.router.replay(model.router.likeliest()):
            traced = trace(model)
    else:
        traced = trace(model)
    torch.testing.assert_close(traced(2 * X), model(2 * X))


def test_a_copy_takes_the_replayed_route_until_its_block_ends_and_a_pickle_never_does():
    model = router.attach(nn.ModuleList([router.Value([1, 2, 3]), router.Value([1, 2, 3])])).eval()
    with model.router.replay({"0": 0}, partial=True):
        with model.router.replay({"1": 1}, partial=True):
            copied, pickled = copy.deepcopy(copy.deepcopy(model)), pickle.loads(pickle.dumps(model))
            assert [[value() for value in each] for each in (copied, pickled)] == [[1, 2], [3, 3]]
        assert [value() for value in copied] == [1, 3]
    assert [value() for value in copied] == [3, 3]


def test_an_onnx_file_holds_the_replayed_route(tmp_path):
    model = make(nets.CHOICE).eval()
    default = model(X)
    with model.router.replay(model.router.likeliest() | {"1.inner": 1}):
        torch.onnx.export(model, (X,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
        expected = model(X)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)
    assert not torch.allclose(expected, default)


def test_a_branch_that_always_survives_may_be_traced_in_training():
    model = make(("skip", 1.0, LIN))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(X), model(X))


def test_scripting_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"cannot compile a routed model.*torch.jit.trace in eval mode"):
        torch.jit.script(nn.Sequential(make(GATES["Skip"]).eval()))
