"""What needs CUDA. Each test shares its body with one that runs on the CPU."""

import pytest
import torch
from torch import nn

import router

from . import nets, patterns
from .test_checkpointing import train_pyramids
from .test_training import run_uneven, train_scaled
from .twin import Twin, train

pytestmark = pytest.mark.gpu
# gloo lets two ranks share one GPU.
BACKENDS = [pytest.param(name, marks=pytest.mark.ranks(2, name)) for name in ("gloo", "nccl")]
WRAPPERS = ["static", "distribute", "distribute-small-chunks"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", ["seq", "ours", "ours-reentrant"])
def test_ranks_on_cuda_match_the_reference_on_the_cpu(backend, wrapper, kind):
    train(wrapper, patterns.accumulate_after_step_0, spec=("seq", nets.LIN, (kind, nets.MIXED)), device="cuda")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_sync_batchnorm_changes_nothing(backend, wrapper, reentrant):
    train_pyramids(wrapper, reentrant, nn.BatchNorm1d, "cuda")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_cuda_skips_the_same_steps(backend, dtype):
    train_scaled("distribute", dtype, "cuda")


@pytest.mark.parametrize("backend", BACKENDS)
def test_join_on_cuda_matches_the_reference(backend):
    run_uneven(Twin("distribute", device="cuda"), patterns.search, (3, 7), by_all=True)


def test_routes_on_cuda_equal_the_cpus_after_fused_steps_and_a_weight_step_never_waits():
    def routes(device):
        torch.manual_seed(0)
        model = router.attach(nets.Net(nets.MIXED, router), seed=0).to(device, torch.float64)
        optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.3, fused=True), []
        x = torch.randn(4, nets.WIDTH, dtype=torch.float64).to(device)
        for step in range(18):
            # The first forward after the logits have moved reads them once.
            torch.cuda.set_sync_debug_mode("error" if step % 3 == 2 else "default")
            with model.router.phase("weights" if step % 3 else "architecture"):
                y, cost = model(x)
            (y.square().mean() + cost).backward()
            torch.cuda.set_sync_debug_mode("default")
            optimizer.step()
            optimizer.zero_grad()
            seen.append(model.router.route)
        return seen

    assert routes("cuda") == routes("cpu")
