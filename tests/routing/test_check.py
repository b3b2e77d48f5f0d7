"""`python -m router.check` passes where all is well, names a planted fault, and ends whatever happens."""

import json
import subprocess
import sys

import pytest
import torch

from router.check.exactness import PATTERNS
from tests.scripts import python, torchrun

# A test's lines run first. `only` leaves one pattern, and no timing.
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
import router
from router.check import __main__ as check, exactness, timing
timing.MAX_ROUNDS, distribute, rank = 3, router.distribute, int(os.environ.get("RANK", 0))
def only(*names):
    exactness.PATTERNS, timing.WORKS = {{name: exactness.PATTERNS[name] for name in names}}, {{}}
def plant(fault):
    router.distribute = lambda model, **options: fault(distribute(model, **options))
{}
sys.exit(check.main())
"""
GPU_ONLY = ["SyncBatchNorm", "SyncBatchNorm, with ranks that differ", "side streams"]


def run(lines, *flags, nproc=2, device="cpu"):
    words = "-c", SCRIPT.format(lines), "--json", "--device", device, *flags
    done = torchrun(*words, nproc=nproc, check=False) if nproc else python(*words, check=False)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert done.returncode == bool(found["failed"]), done.stderr
    return found


def names(entries):
    return [entry.partition(":")[0] for entry in entries]


def test_under_torchrun_it_passes_and_says_what_the_cpu_cannot_try(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "router.check", "--json", "--device", "cpu"]
    *table, last = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=200).splitlines()
    found = json.loads(last)
    assert list(found) == ["passed", "failed", "skipped", "ratios"]
    assert (found["failed"], names(found["skipped"])) == ([], GPU_ONLY)
    assert set(PATTERNS) - set(GPU_ONLY) < set(found["passed"])
    assert len(found["ratios"]) == 3 and all(ratio > 0 for ratio in found["ratios"].values())
    assert sum("2 rank(s) on 1 host(s), over gloo" in line for line in table) == 1
    assert all(any(line.startswith(f"| {name} ") for line in table) for name in [*PATTERNS, *found["ratios"]])


def test_alone_it_names_what_needs_more_ranks():
    found = run("", nproc=0)
    assert not found["failed"] and "skips" in found["passed"]
    assert "ranks that differ: needs two ranks or more: start it with torchrun" in found["skipped"]


def test_on_a_device_it_tries_sync_batchnorm():
    lines = "from tests.device import standin; standin.install(); only('SyncBatchNorm', 'mixed precision')"
    assert run(lines, device="standin")["passed"] == ["all-reduce", "SyncBatchNorm", "mixed precision"]


FAULTS = {
    "is off by": "plant(lambda ddp: [ddp.module.rest.head.bias.register_hook(lambda g: g * 1.0001), ddp][1])",
    "is idle but has a gradient": """
def zeros(loss, backward=torch.Tensor.backward):
    backward(loss)
    for p in models.pop().parameters() if loss.grad_fn and models else ():
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
models, torch.Tensor.backward = [], zeros
plant(lambda ddp: [ddp.register_forward_hook(lambda *_: models.append(ddp)), ddp][1])""",
    "step 0: the gradient of": "plant(lambda ddp: setattr(ddp, 'require_backward_grad_sync', False) or ddp)",
}


@pytest.mark.parametrize("says", FAULTS)
def test_it_catches_a_planted_fault_and_goes_on(says):
    found = run(f"only('skips', 'stock DDP with static_graph')\n{FAULTS[says]}")
    assert names(found["failed"]) == ["skips"] and says in found["failed"][0]
    assert found["passed"] == ["all-reduce", "stock DDP with static_graph"]


@pytest.mark.parametrize(
    ("on_rank_1", "says"),
    [("time.sleep(100)", "did not finish it"), ("1 / 0", "rank 1: ZeroDivisionError"), ("os._exit(1)", "rank")],
)
def test_a_rank_that_hangs_raises_or_dies_ends_it_with_a_report(on_rank_1, says):
    lines = f"only('skips', 'choices'); plant(lambda ddp: {on_rank_1} if rank else ddp)"
    found = run(lines, "--timeout", 3)
    assert found["failed"][0].startswith("skips: ") and says in found["failed"][0]
    assert names(found["failed"] + found["skipped"]) == ["skips", "choices"]


def test_a_backend_that_cannot_start_is_reported():
    found = run("", "--backend", "nonesuch", nproc=0)
    assert names(found["failed"]) == ["process group"] and not found["passed"]


@pytest.mark.gpu
@pytest.mark.parametrize("nproc", sorted({2, max(1, torch.cuda.device_count())}))
def test_it_passes_on_the_gpus(nproc):
    found = run("", nproc=nproc, device="cuda")
    assert not found["failed"] and "side streams" in found["passed"]
    assert nproc == 1 or not found["skipped"]
