"""Lightning and accelerate, the real packages, train a routed model as the reference does."""

import os
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from . import patterns
from .twin import OPTIMIZERS, Real, Twin

STEPS = 10


def as_launched():
    """The environment that torchrun gives. Both packages then use the process group that exists."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, names | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"})


def step_reference(twin):
    twin.optimizers[1].step()
    twin.optimizers[1].zero_grad()


def fit(twin, pattern, strategy):
    """With no pattern, Lightning runs the backward pass and the optimizer."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = twin.model, pattern is None
            twin.backward = self.manual_backward

        def configure_optimizers(self):
            return OPTIMIZERS["sgd"](self.parameters())

        def on_train_start(self):
            twin.copy_weights()

        def training_step(self, *_):
            self.side = Real(twin, twin.rank)
            if pattern is None:
                with patterns.in_turn(self.side):
                    return self.side.loss()
            pattern(self.side)
            self.optimizers().step()
            self.optimizers().zero_grad()
            return None

        def on_before_optimizer_step(self, _):
            twin.compare(pattern or patterns.search, self.side.routes)
            step_reference(twin)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(Module(), range(STEPS))


def strategy(routed):
    from lightning.pytorch.strategies import DDPStrategy

    from router.integrations.lightning import RoutedStrategy

    return RoutedStrategy() if routed else DDPStrategy(static_graph=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("manual", [None, patterns.search, patterns.backward_twice_without_zero_grad])
def test_lightning_matches_the_reference(routed, manual):
    twin = Twin(lambda model, **_: model)
    with as_launched():
        fit(twin, manual, strategy(routed))
    assert twin.steps == STEPS
    twin.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("routed", [False, True])
def test_accelerate_matches_the_reference(routed):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    from router.integrations.accelerate import RoutedAccelerator

    with as_launched():
        options = [] if routed else [DistributedDataParallelKwargs(static_graph=True)]
        accelerator = (RoutedAccelerator if routed else Accelerator)(cpu=True, kwargs_handlers=options)
        twin = Twin(lambda model, **_: accelerator.prepare(model))
        assert twin.ddp.static_graph
        twin.optimizers[0], twin.backward = accelerator.prepare(twin.optimizers[0]), accelerator.backward
        for _ in range(STEPS):
            twin.step(partial(patterns.accumulate, first=0 if routed else 1))
    twin.check()
