"""What each gate computes in one process, and what it refuses."""

import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import router
from router import Choice, Gate, Skip

from . import nets
from .nets import BN, LIN, WIDTH
from .twin import OPTIMIZERS, WRAPPERS


def attached(*layers):
    return router.attach(nn.Sequential(*layers), seed=1)


@pytest.mark.parametrize(
    ("paper", "training", "kept", "scale"),
    [(False, True, 1, 4), (False, True, 0, 0), (False, False, 1, 1), (True, True, 1, 1), (True, False, 1, 0.25)],
)
def test_skip_and_gate_scale_their_branch(paper, training, kept, scale):
    branch, shortcut, x = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(4, 3)
    skip = attached(Skip(branch, 0.25, shortcut, paper_scaling=paper)).train(training)
    with skip.router.replay({"0": kept}):
        torch.testing.assert_close(skip(x), shortcut(x) + scale * branch(x))
    block = router.attach(nn.ModuleList([Gate(0.25, [branch], paper_scaling=paper), branch])).train(training)
    with block.router.replay({"0": kept}):
        assert block[0]() == scale


def test_eval_keeps_every_branch_and_takes_the_likeliest_candidate():
    model = attached(Skip(nn.Identity(), 0.01), Choice([nets.Zero(), nn.Tanh(), nn.Identity()])).eval()
    model[1].logits.data[1] = 0.01
    x = torch.randn(4)
    assert all(torch.equal(model(x), torch.tanh(2 * x)) for _ in range(10))
    assert model.router.route == {}


def test_attach_adds_no_layer_and_a_gate_renames_no_key():
    model = attached(nets.Block(router, 0.5, nn.Linear(WIDTH, WIDTH)), Choice([Skip(nn.Identity(), 0.5)]))
    assert len(model) == 2
    assert list(router.strip(model.state_dict())) == ["0.gamma", "0.branch.weight", "0.branch.bias", "1.logits"]
    model(torch.randn(2, WIDTH))
    assert list(model.router.route) == ["0.gate", "1", "1.candidates.0"]


def test_draws_fit_the_stated_probabilities_and_are_independent():
    model = attached(Skip(nn.Identity(), 0.8), Skip(nn.Identity(), 0.3), Choice([nn.Identity() for _ in range(3)]))
    model[2].logits.data = torch.tensor([0.6, 0.3, 0.1]).log()
    x, count, forwards, samples = torch.zeros(1), 3000, Counter(), Counter()
    for _ in range(count):
        model(x)
        forwards[tuple(model.router.route.values())] += 1
        samples[tuple(model.router.sample().values())] += 1
    for seen in (forwards, samples):
        expected = {(a, b, c): count * (0.2, 0.8)[a] * (0.7, 0.3)[b] * (0.6, 0.3, 0.1)[c] for a, b, c in seen}
        assert len(seen) == 12
        assert sum((seen[key] - mean) ** 2 / mean for key, mean in expected.items()) < 31.3  # Chi-square, p = 0.001.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_idle_branches_run_zero_flops(wrapper):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(5, WIDTH))[0].sum().backward()
        return counter.get_total_flops()

    model = router.attach(nets.Net(("seq", ("choice", LIN, LIN, LIN), ("skip", 0.5, LIN), ("gate", 0.5, LIN)), router))
    ddp, one_layer = WRAPPERS[wrapper](model), flops(nets.Net(LIN, router))
    with model.router.replay({"body.0": 1, "body.1": 0, "body.2.gate": 0}):
        assert flops(ddp) == one_layer > 0
    with model.router.replay({"body.0": 1, "body.1": 1, "body.2.gate": 0}):
        assert flops(ddp) > one_layer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["default", "static", "static-views", "find-unused", "distribute"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_idle_block_keeps_weights_optimizer_state_and_statistics_bit_for_bit(wrapper, optimizer):
    model = router.attach(nets.Net(("seq", LIN, ("skip", 0.5, BN)), router))
    ddp, optimizer, block = WRAPPERS[wrapper](model), OPTIMIZERS[optimizer](model.parameters()), model.body[1]

    def step(kept):
        with model.router.replay({"body.1": kept}):
            ddp(torch.randn(5, WIDTH))[0].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state = [value for parameter in block.parameters() for value in optimizer.state[parameter].values()]
        return [tensor.clone() for tensor in (*block.state_dict().values(), *state)]

    step(1)
    before = step(0)  # By now rank 0's statistics have reached the others.
    for _ in range(3):
        assert all(map(torch.equal, step(0), before))
    assert not any(map(torch.equal, step(1), before))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
def test_overflow_in_an_idle_branch_reaches_neither_output_nor_gradients(wrapper):
    model = router.attach(nets.Net(("seq", LIN, ("skip", 0.5, LIN), ("choice", LIN, LIN)), router))
    model.body[1].branch[0].weight.data.fill_(math.inf)
    model.body[2].candidates[1][0].weight.data.fill_(math.nan)
    ddp = WRAPPERS[wrapper](model)
    with model.router.replay({"body.1": 0, "body.2": 0}):
        y, _ = ddp(torch.randn(5, WIDTH))
    y.sum().backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    assert len(grads) == 6
    assert all(tensor.isfinite().all() for tensor in (y, *grads))


def test_backward_works_when_all_that_trains_was_skipped():
    model = attached(Skip(nn.Linear(2, 2), 0.0))
    model(torch.randn(2)).sum().backward()
    assert all(p.grad is None for p in model.parameters())


def drawn_from(*logits):
    model = attached(Choice([nn.Identity(), nn.Identity()]))
    model[0].logits.data = torch.tensor(logits)
    return model(torch.zeros(1))


def steer():
    return attached(Skip(nn.Identity(), 0.5)).router


def with_own_router():
    model = nn.Module()
    model.router = model.gate_router = nn.Linear(2, 2)
    return model


BAD = {
    "from 0 to 1, not 1.5": lambda: Skip(nn.Identity(), 1.5),
    "from 0 to 1, not nan": lambda: Gate(math.nan, []),
    "must be an nn.Module": lambda: Skip(torch.tanh, 0.5),
    "owns modules and parameters, not str": lambda: Gate(0.5, ["conv"]),
    "not part of the model": lambda: attached(Gate(0.5, [nn.Linear(2, 2)])),
    "one or more candidates": lambda: Choice([]),
    "needs 1 finite costs": lambda: Choice([nn.Identity()], [1, 2]),
    "finite costs, not .inf": lambda: Choice([nn.Identity()], [math.inf]),
    "call router.attach": lambda: Skip(nn.Identity(), 0.5)(torch.zeros(1)),
    "has both attributes": lambda: router.attach(with_own_router()),
    "the logits of '0' are": lambda: drawn_from(0.0, math.nan),
    "no entry for gate '0'": lambda: steer().replay({}),
    "'1', which is no gate": lambda: steer().replay({"0": 1, "1": 1}),
    "takes 0 to 1, not 2": lambda: steer().replay({"0": 2}),
    "takes 0 to 1, not 0.5": lambda: steer().replay({"0": 0.5}),
    "the phase is one of": lambda: steer().phase("arch"),
    "the estimator is one of": lambda: steer().phase("both", estimator="three-path"),
    "needs a Choice with costs": lambda: steer().expected_cost(),
    "needs a process group": lambda: router.distribute(nn.Linear(2, 2)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError, RuntimeError, FloatingPointError), match=message):
        BAD[message]()


def test_router_imports_nothing_beyond_torch_and_the_standard_library():
    code = (
        "import sys, torch; before = set(sys.modules); import router; "
        "new = {name.split('.')[0] for name in set(sys.modules) - before}; "
        "print(sorted(new - sys.stdlib_module_names - {'torch'}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(router.__file__).parents[1])
    assert printed.strip() == "['router']"
