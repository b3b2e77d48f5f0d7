"""Ways to start a job that occur only beside GPUs. Each is provoked on the CPU where it can be, and run on CUDA."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import router
from tests.scripts import python

from . import nets
from .test_frameworks import as_launched
from .test_integrations import SPEC, Model, forget_accelerate, rows
from .twin import batch


def test_the_trainer_without_a_launcher_keeps_to_one_of_several_gpus(tmp_path):
    from transformers import TrainingArguments

    from router.integrations.transformers import RoutedTrainer

    forget_accelerate()
    options = {"per_device_train_batch_size": 1, "max_steps": 3, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path, use_cpu=True, bf16=True, **options)
    arguments._n_gpu = 4  # What it finds on a machine with four.
    with pytest.warns(UserWarning, match="1 of the 4.*torchrun --nproc-per-node 4"):
        trainer = RoutedTrainer(model := Model(), arguments, train_dataset=rows(8))
    trainer.train()
    assert trainer.model_wrapped is model
    assert (len(model.routes), len(trainer.get_train_dataloader())) == (3, 8)
    forget_accelerate()


def assert_rank_0s_model_trains(model, source, device="cpu"):
    """`source` is an unsharded model that was built as rank 0 built its own."""
    for step in range(4):
        x = batch(step, 0, 0).float()
        ours, theirs = model(x.to(device))[0], source(x)[0]
        assert model.router.route == source.router.route
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)
        ours.sum().backward()
        theirs.sum().backward()
    for ours, theirs in zip(model.parameters(), source.parameters(), strict=True):
        grad = None if ours.grad is None else ours.grad.full_tensor().cpu()
        torch.testing.assert_close(grad, theirs.grad, rtol=1e-4, atol=1e-5)


def built_by(rank):
    torch.manual_seed(rank)
    return router.attach(nets.Net(("seq", nets.LIN, *SPEC[2:]), router), rank)


def ram_efficient():
    from accelerate import FullyShardedDataParallelPlugin

    return FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=True)


@pytest.mark.ranks(2)
def test_accelerates_ram_efficient_loading_gives_all_ranks_rank_0s_weights_and_stream():
    from accelerate.utils.fsdp_utils import fsdp2_prepare_model

    with as_launched():  # `Accelerator` itself offers FSDP only on a GPU.
        state = SimpleNamespace(fsdp_plugin=ram_efficient())
        accelerator = SimpleNamespace(state=state, is_main_process=not dist.get_rank(), mixed_precision="no")
        accelerator.device = torch.device("cpu")
        accelerator.torch_device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("shard",))
        accelerator.parallelism_config = SimpleNamespace(fsdp_dim_names=["shard"])
        model = fsdp2_prepare_model(accelerator, built_by(dist.get_rank()))
    assert_rank_0s_model_trains(model, built_by(0))


@pytest.mark.gpu
@pytest.mark.ranks(min(2, max(1, torch.cuda.device_count())), "nccl", alone=True)
def test_accelerates_ram_efficient_loading_on_gpus():
    from router.integrations.accelerate import RoutedAccelerator

    with as_launched():
        accelerator, model = RoutedAccelerator(fsdp_plugin=ram_efficient()), built_by(dist.get_rank())
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert_rank_0s_model_trains(model, built_by(0), "cuda")


@pytest.mark.gpu
@pytest.mark.ranks(min(2, max(1, torch.cuda.device_count())), "cpu:gloo,cuda:nccl", alone=True)
def test_shard_takes_the_gpus_under_a_backend_for_each_device():
    model = router.shard(built_by(dist.get_rank()))
    assert {parameter.device.type for parameter in model.parameters()} == {"cuda"}
    assert_rank_0s_model_trains(model, built_by(0), "cuda")


@pytest.mark.gpu
def test_the_trainer_without_a_launcher_trains_on_a_gpu(tmp_path):
    """With several GPUs this is the real case. With one, it is told of more."""
    code = """
import sys, torch, router
from transformers import TrainingArguments
from router.integrations.transformers import RoutedTrainer
class Model(torch.nn.Sequential):
    def forward(self, x, labels=None):
        return {"loss": super().forward(x).square().mean()}
model = router.attach(Model(torch.nn.Linear(4, 4), router.Skip(torch.nn.Linear(4, 4), 0.5)))
arguments = TrainingArguments(sys.argv[1], max_steps=4, save_strategy="no")
arguments._n_gpu = max(2, arguments.n_gpu)
trainer = RoutedTrainer(model, arguments, train_dataset=[{"x": torch.ones(4), "labels": 0}] * 64)
trainer.train()
print(trainer.model_wrapped is model, model[0].weight.device)
"""
    assert python("-c", code, tmp_path).stdout.endswith("True cuda:0\n")
