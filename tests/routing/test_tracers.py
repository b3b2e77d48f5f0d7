"""A tracer records one route. That is refused if the route is random, and right if it is not."""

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
}
GATES = {"Skip": ("skip", 0.5, LIN), "Gate": ("gate", 0.5, LIN), "Choice": nets.CHOICE, "Value": nets.SLICED}


def make(gate):
    return router.attach(nets.build(("seq", LIN, gate), router, {}), 0)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_random_route_is_not_recorded_but_an_eval_or_replayed_one_is(tracer, gate):
    model, trace = make(GATES[gate]), TRACERS[tracer]
    with pytest.raises(RuntimeError, match=r"one random route of this routed model.*eval mode.*replay"):
        trace(model)
    with model.router.replay(model.router.sandwich(0)[-1]):
        torch.testing.assert_close(trace(model)(2 * X), model(2 * X))
    torch.testing.assert_close(trace(model.eval())(2 * X), model(2 * X))


def test_a_branch_that_always_survives_may_be_traced_in_training():
    model = make(("skip", 1.0, LIN))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(X), model(X))


def test_scripting_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"cannot compile a routed model.*torch.jit.trace in eval mode"):
        torch.jit.script(nn.Sequential(make(GATES["Skip"]).eval()))
