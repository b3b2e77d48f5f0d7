"""The router off the CPU: on the stand-in device, and with the same tests on CUDA, where one GPU is enough."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router
from tests.device.standin import NAME

from . import nets, patterns
from .test_checkpointing import train_pyramids
from .test_exact import CASES, assert_varied
from .test_training import run_uneven, train_scaled
from .twin import Twin, train


def place(device, world, backend):
    marks = [pytest.mark.ranks(world, backend), *[pytest.mark.gpu] * (device == "cuda")]
    return pytest.param(device, marks=marks, id=f"{backend}-{world}")


# gloo lets two ranks share a GPU. NCCL does not, so with one GPU it has a world of one.
TWO = [place(NAME, 2, NAME), place("cuda", 2, "gloo")]
ONE = [place(NAME, 1, NAME), place("cuda", 1, "gloo")]
ALL = [*TWO, ONE[0], place("cuda", 2 if torch.cuda.device_count() > 1 else 1, "nccl")]
WRAPPERS = ["static", "distribute", "distribute-small-chunks"]


@pytest.mark.parametrize("device", ALL)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", ["seq", "ours", "ours-reentrant"])
def test_ranks_on_a_device_match_the_reference_on_the_cpu(device, wrapper, kind):
    spec = "seq", nets.LIN, (kind, nets.MIXED)
    train(wrapper, patterns.accumulate_after_step_0, steps=5, spec=spec, device=device)


@pytest.mark.parametrize("device", TWO)
@pytest.mark.parametrize("name", list(CASES)[::23])  # A prime, so that the wrappers take turns.
def test_a_share_of_the_exactness_cases_holds_on_a_device(device, name):
    assert_varied(CASES[name](device=device, steps=6))


@pytest.mark.parametrize("device", ALL)
@pytest.mark.parametrize(("wrapper", "reentrant"), [("static", False), (WRAPPERS[2], True)])
def test_checkpointing_with_sync_batchnorm_changes_nothing(device, wrapper, reentrant):
    train_pyramids(wrapper, reentrant, nn.BatchNorm1d, device)


@pytest.mark.parametrize("device", ALL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_a_device_skips_the_same_steps(device, dtype):
    train_scaled("distribute", dtype, device)


@pytest.mark.parametrize("device", ALL)
def test_join_on_a_device_matches_the_reference(device):
    run_uneven(Twin("distribute", device=device), patterns.search, (3, 7)[: dist.get_world_size()], by_all=True)


@pytest.mark.parametrize("device", ONE)
def test_routes_on_a_device_equal_the_cpus_after_fused_steps_and_a_weight_step_never_waits(device):
    on_waits = torch.get_device_module(device).set_sync_debug_mode

    def routes(where):
        torch.manual_seed(0)
        model = router.attach(nets.Net(nets.MIXED, router), seed=0).to(where, torch.float64)
        optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.3, fused=True), []
        x = torch.randn(4, nets.WIDTH, dtype=torch.float64).to(where)
        for step in range(18):
            # The first forward after the logits have moved reads them once.
            on_waits("error" if step % 3 == 2 else "default")
            with model.router.phase("weights" if step % 3 else "architecture"):
                y, cost = model(x)
            (y.square().mean() + cost).backward()
            on_waits("default")
            optimizer.step()
            optimizer.zero_grad()
            seen.append(model.router.route)
        return seen

    assert routes(device) == routes("cpu")


@pytest.mark.parametrize("device", ONE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_on_autograds_thread_compiles_nothing_again(device, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return router.checkpoint(self[0], x, reentrant=reentrant).sum()

    def backend(graph, _):
        compiled_on.append(threading.current_thread())
        return graph

    compiled_on, x = [], torch.ones(2, 4, device=device, requires_grad=True)
    torch.compiler.reset()
    model = torch.compile(Checkpointed(nn.Sequential(nn.Linear(4, 4), nn.Tanh())).to(device), backend=backend)
    counts = []
    for autograds_threads in (1, 2):  # A loader's pinning thread sets a count, and a newer thread inherits it.
        probe = x.clone()
        probe.register_hook(lambda _, count=autograds_threads: torch.set_num_threads(count))
        probe.sum().backward()
        model(x).backward()
        counts.append(len(compiled_on))
    assert torch.get_num_threads() == 1
    assert 0 < counts[0] == counts[1]
