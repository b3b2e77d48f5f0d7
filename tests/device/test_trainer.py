"""The trainer off the CPU: on the stand-in device, and with the same tests on CUDA, where one GPU is enough."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import router
import zoo
from tests.ranks import Ranks
from tests.training.jobs import FIXED, ROOT, SEARCH, SPACE, before_step, rows, summary, train_here
from zoo.cli import main

from .standin import NAME
from .train import time_briefly

DEVICES = [NAME, pytest.param("cuda", marks=pytest.mark.gpu)]
SHORT = ["--batch-size", 24, "--epochs", 1.4, "--finetune-epochs", 0.5, "--optimizer", "nesterov", "--lr", 0.01]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def on_device(device):
    """Calls a function in a process whose accelerator is the device."""
    with closing(Ranks(1, NAME if device == NAME else "gloo")) as rank:
        rank.run(time_briefly)
        yield lambda function, *args: rank.run(partial(function, *args), timeout=280)[0]


def losses(run):
    return [row["loss"] for row in rows(run)]


@pytest.mark.skipif(sys.platform != "linux", reason="finds threads through /proc")
def test_the_main_job_runs_on_two_spawned_ranks_with_loader_workers_and_leaves_no_thread(device, shapes, tmp_path):
    script = ROOT / ("tests/device/train.py" if device == NAME else "train.py")
    flags = ["--model", "proxyless", "--space", SPACE, "--data", shapes, "--nproc", 2, "--workers", 1, "--lr", 0.02]
    flags += ["--batch-size", 16, "--epochs", 1, "--arch-every", 2, "--finetune-epochs", 3, "--ema-decay", 0.5]
    command = list(map(str, [sys.executable, script, *flags, "--output", tmp_path]))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert re.search(f"2 ranks over (gloo|NCCL) on {device}", done.stdout)
    found = summary(tmp_path)
    assert found["accuracy"] > 0.6 and f"on {device}" in found["measured_with"]
    assert list(dict.fromkeys(row["phase"] for row in rows(tmp_path))) == ["warmup", "search", "finetune"]
    table = zoo.create_model(tmp_path / "supernet").cost_table  # With no device.
    assert table(dict(zip(table.options, found["path"], strict=True))) == pytest.approx(found["predicted_ms"])
    if device == NAME:
        assert "more ranks than GPUs" in done.stderr
        threads = re.findall("threads at exit:.*", done.stdout)
        assert len(threads) == 3 and "gloo" not in str(threads)


def compile_and_train(*flags):
    """With no C compiler. The loader's pinning thread asks for one thread, and autograd's may inherit that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        torch.set_num_threads(2 if "--compile" in flags else 1)
        return train_here(*flags)


@pytest.mark.parametrize(
    "flags",
    [
        [*SEARCH, *SHORT, "--accumulate", 2, "--mixup", 0.4, "--clip-grad", 1, "--checkpoint-activations"],
        [*SEARCH, *SHORT, "--estimator", "two-path", "--ema-decay", 0.9],
        [*SEARCH, *SHORT, "--estimator", "reinforce"],
        [*SEARCH, *SHORT, "--estimator", "evolution", "--population", 2, "--generations", 1],
        [*FIXED, "--epochs", 0.4, "--optimizer", "lamb"],
    ],
    ids=["full", "two-path", "reinforce", "evolution", "stochastic-depth"],
)
def test_a_run_on_a_device_follows_the_one_on_the_cpu(on_device, flags, shapes, tmp_path):
    flags = [*flags, "--data", shapes, "--amp", "off", "--output"]
    assert train_here(*flags, tmp_path / "cpu") == 0
    assert on_device(train_here, *flags, tmp_path / "device", "--device", "auto") == 0
    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "cpu"), abs=0.02)  # CUDA convolves in TF32.


def test_a_compiled_search_with_checkpointed_activations_runs_on_a_device(on_device, shapes, tmp_path):
    flags = [*SEARCH, *SHORT, "--epochs", 1, "--finetune-epochs", 0, "--data", shapes, "--device", "auto"]
    flags += ["--space", SPACE.replace("depths: [3]", "depths: [2]"), "--amp", "off", "--workers", 1, "--output"]
    assert on_device(compile_and_train, *flags, tmp_path / "compiled", "--compile", "--checkpoint-activations") == 0
    assert on_device(compile_and_train, *flags, tmp_path / "eager") == 0
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), abs=0.02)


def train_until_step(step, *flags):
    with pytest.MonkeyPatch.context() as patch:
        before_step(step, lambda: os.kill(os.getpid(), 15), patch.setattr)
        return train_here(*flags)


def test_a_run_moves_between_a_device_and_the_cpu_and_is_exported_and_scored_on_the_device(on_device, shapes, tmp_path):
    flags = [*SEARCH, "--epochs", 1.5, "--finetune-epochs", 1, "--amp", "fp16", "--ema-decay", 0.9, "--data", shapes]
    flags += ["--resume", "--output", run := tmp_path / "run"]
    assert on_device(train_until_step, 4, *flags, "--device", "auto") == 143
    assert train_until_step(4, *flags) == 143
    assert on_device(train_here, *flags, "--device", "auto") == 0
    assert summary(run)["resumed_from_step"] >= 8
    assert on_device(main, ["export", str(run), "--target-macs", "1000"]) == 0
    assert len(json.loads((run / "front.json").read_text())["exports"]) >= 1
    assert on_device(main, ["evaluate", str(run)]) == 0


class OwnModel(nn.Sequential):
    def __init__(self):
        blocks = [nn.Sequential(nn.Conv2d(4, 4, size, padding=size // 2), BatchNormAct2d(4)) for size in (1, 3)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        super().__init__(nn.Conv2d(1, 4, 3), BatchNormAct2d(4), router.Choice(blocks, costs=[1, 2]), *head)


def search_with_sync_batchnorm(data, output):
    time_briefly()
    options = {"batch_size": 24, "workers": 0, "epochs": 1.4, "finetune_epochs": 1, "arch_every": 2, "ema_decay": 0.9}
    model = zoo.search(OwnModel(), data, sync_bn=True, output=output, quiet=True, **options).model
    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    assert len(norms) == 2 and all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
    return [norm(torch.full((1, 4, 1, 1), -1e4).to(norm.weight)).min().item() for norm in norms]


def test_sync_batchnorm_keeps_timms_activation_through_every_phase(device, shapes, tmp_path):
    with closing(Ranks(2, NAME if device == NAME else "gloo")) as ranks:
        assert ranks.run(partial(search_with_sync_batchnorm, shapes, tmp_path), timeout=280) == [[0, 0]] * 2
    assert summary(tmp_path)["measured_ms"] > 0


def test_profile_times_on_a_device(device, on_device, tmp_path):
    flags = ["--space", SPACE, "--image-size", "12", "--device", device, "--output", str(tmp_path / "table.json")]
    assert on_device(main, ["profile", *flags]) == 0
    stored = json.loads((tmp_path / "table.json").read_text())
    assert (stored["setup"]["device"], stored["setup"]["batch_size"]) == (device, 2) and stored["hardware"]["gpu"]
    assert len(set(stored["layers"].values())) > 1


def pretend_that_the_driver_has_a_gpu():
    count = torch._C._cuda_getDeviceCount  # Asking it is what spoils a later fork.
    torch._C._cuda_getDeviceCount = lambda: count() or 1
    torch.cuda.device_count = torch._C._cuda_getDeviceCount


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a PyTorch that was built for CUDA")
def test_two_ranks_train_on_the_cpu_of_a_machine_that_has_a_gpu(jobs, shapes):
    jobs.run(*FIXED, "--epochs", 0.2, "--data", shapes, "--output", "run", patch=pretend_that_the_driver_has_a_gpu)
    assert summary(jobs.folder / "run")["world_size"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--amp", "fp16", "--estimator", "two-path"], ["--sync-bn"], ["--compile"]])
def test_a_longer_search_learns_on_cuda(jobs, shapes, flags):
    options = ["--device", "cuda", "--epochs", 6, "--finetune-epochs", 8, "--data", shapes, "--output", "run"]
    job = jobs.start(*SEARCH, *options, *flags)
    assert job.wait(280) == 0, job.output
    assert summary(jobs.folder / "run")["accuracy"] > 0.8
