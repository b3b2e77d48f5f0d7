"""Each routed class does a whole job as the class that it replaces does it on a reference that really skips.

The job accumulates from its first step, runs in bf16, clips, evaluates, and saves only the weights that train.
"""

import json
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import router
from router.integrations.shared import read_streams

from . import nets, reference
from .test_frameworks import as_launched
from .twin import OPTIMIZERS, Twin, assert_same_everywhere, batch

# At a survival of 0.5 the scale is exact in bf16, so the reference rounds as the gates do.
SPEC = ("seq", ("frozen", nets.LIN), ("skip", 0.5, nets.LIN), ("gate", 0.5, nets.LIN), ("skip", 0.5, nets.LIN))
STEPS, SAVED, CLIP = 6, 3, 0.05


class Model(nn.Module):
    """Routed, or with `routes` the reference that takes them. It notes its routes and its precision."""

    def __init__(self, routes=None, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nets.Net(SPEC, router if routes is None else reference)
        router.attach(self.net, seed) if routes is None else reference.attach(self.net)
        self.given, self.routes, self.evaluations = routes, [], []

    def forward(self, x, labels=None):
        if self.given and self.training:
            reference.Orders.route = self.given[len(self.routes)]
        y, _ = self.net(x)
        assert y.dtype == torch.bfloat16
        loss = y.float().square().mean()
        if self.training:
            self.routes.append(reference.Orders.route if self.given else self.net.router.route)
        else:
            self.evaluations.append(loss.item())
        return {"loss": loss}


def rows(count):
    return [{"x": batch(number, 0, 0).float(), "labels": 0} for number in range(count)]


def is_adapter(name, *_):
    return "body.0" not in name and "router" not in name


def by_hand(model, optimizer, steps, backward, clip, no_sync, save):
    for step in steps:
        for number in range(2):
            with nullcontext() if number else no_sync(model):
                backward(model(batch(step, dist.get_rank(), number).float())["loss"])
        clip()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == SAVED:
            save()
    with torch.no_grad():
        model.eval()(batch(0, 0, 0).float())


def with_fabric(model, folder, resume):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    from router.integrations.lightning import RoutedStrategy

    strategy = (DDPStrategy if model.given else RoutedStrategy)(find_unused_parameters=True)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, precision="bf16-mixed")
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, OPTIMIZERS["adamw"](model.parameters()))
    state = {"model": wrapped, "optimizer": optimizer}
    if resume:
        assert fabric.load(folder / "saved", state, strict=False) == {}
    by_hand(
        wrapped,
        optimizer,
        range(SAVED * resume, STEPS),
        fabric.backward,
        lambda: fabric.clip_gradients(wrapped, optimizer, max_norm=CLIP),
        fabric.no_backward_sync,
        lambda: fabric.save(folder / "saved", state, filter={"model": is_adapter}),
    )


def with_accelerate(model, folder, resume):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    from router.integrations.accelerate import RoutedAccelerator

    def keep_the_adapter(_, weights, __):
        weights[0] = {name: value for name, value in weights[0].items() if is_adapter(name)}

    options = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    kind = Accelerator if model.given else RoutedAccelerator
    accelerator = kind(cpu=True, mixed_precision="bf16", kwargs_handlers=options)
    wrapped, optimizer = accelerator.prepare(model, OPTIMIZERS["adamw"](model.parameters()))
    accelerator.register_save_state_pre_hook(keep_the_adapter)
    if resume:
        accelerator.load_state(folder, strict=False)
    by_hand(
        wrapped,
        optimizer,
        range(SAVED * resume, STEPS),
        accelerator.backward,
        lambda: accelerator.clip_grad_norm_(model.parameters(), CLIP),
        accelerator.no_sync,
        lambda: accelerator.save_state(folder),
    )


def with_lightning(model, folder, resume):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    from router.integrations.lightning import RoutedStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.strict_loading = model, False

        def configure_optimizers(self):
            return OPTIMIZERS["adamw"](self.parameters())

        def training_step(self, row):
            return self.model(row["x"])["loss"]

        validation_step = training_step

        def on_save_checkpoint(self, saved):
            saved["state_dict"] = {name: value for name, value in saved["state_dict"].items() if is_adapter(name)}

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=(DDPStrategy if model.given else RoutedStrategy)(find_unused_parameters=True),
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        gradient_clip_val=CLIP,
        max_epochs=2,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    )
    loaders = DataLoader(rows(4 * SAVED)), DataLoader(rows(2))
    trainer.fit(Module(), *loaders, ckpt_path=folder / "epoch=0.ckpt" if resume else None)


def with_trainer(model, folder, resume):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    from router.integrations.transformers import RoutedTrainer

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        max_steps=STEPS,
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=CLIP,
        save_steps=SAVED,
        label_names=["labels"],
        disable_tqdm=True,
    )
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=r".*(branch\.0|head)"))
    trainer = (Trainer if model.given else RoutedTrainer)(adapted, arguments, train_dataset=rows(4 * STEPS))
    if not model.given:
        trainer.evaluate(rows(2))  # This prepares the model, and must not stop training from wrapping it.
    trainer.train(str(folder / f"checkpoint-{SAVED}") if resume else None)
    trainer.evaluate(rows(2))
    dist.barrier()
    assert not (folder / f"checkpoint-{SAVED}" / "model.safetensors").exists()


def forget_accelerate():
    """It keeps its settings, such as the precision, for the whole process."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("job", [with_lightning, with_fabric, with_accelerate, with_trainer])
def test_a_job_matches_the_stock_class_and_resumes_its_routes(job, tmp_path):
    def run(model, name, resume=False):
        forget_accelerate()
        with as_launched():
            job(model, tmp_path / name, resume)
        forget_accelerate()
        dist.barrier()
        return model

    ours = run(Model(), "ours")
    assert len(ours.routes) == 2 * STEPS
    assert len({tuple(route.values()) for route in ours.routes}) > 3
    assert_same_everywhere(ours.routes)
    router.verify(ours)
    stock, resumed = run(Model(ours.routes), "stock"), run(Model(seed=1), "ours", resume=True)
    torch.testing.assert_close(list(ours.parameters()), list(stock.parameters()))
    assert ours.evaluations[-1] == pytest.approx(stock.evaluations[-1])
    assert resumed.routes == ours.routes[2 * SAVED :]
    assert all(map(torch.equal, resumed.parameters(), ours.parameters()))


@pytest.mark.ranks(2)
def test_accelerate_wraps_once_compiles_last_and_syncs_on_demand():
    from accelerate import DistributedDataParallelKwargs
    from accelerate.utils import DDPCommunicationHookType

    from router.integrations.accelerate import RoutedAccelerator

    def late_sync(side):
        with side.no_sync():
            losses = side.loss(), side.loss()
        side.backward(losses[0])
        with accelerator.trigger_sync_in_backward(side.twin.ddp):
            side.backward(losses[1])

    with as_launched():
        accelerator = RoutedAccelerator(cpu=True)
        twin = Twin(lambda model, **_: accelerator.prepare(router.distribute(model)))
        assert twin.ddp.module is twin.model
        assert accelerator.prepare(twin.ddp) is twin.ddp
        for _ in range(3):
            twin.step(late_sync)
        twin.check()
        with pytest.raises(RuntimeError, match="wrapped twice"):
            accelerator.prepare(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))
        forget_accelerate()
        options = [DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.BF16)]
        accelerator = RoutedAccelerator(cpu=True, dynamo_backend="eager", kwargs_handlers=options)
        compiled = accelerator.prepare(model := nn.Linear(2, 2))
        assert compiled._orig_mod.reduce_dtype == torch.bfloat16
        assert accelerator.unwrap_model(compiled, keep_torch_compile=False) is model
    forget_accelerate()


@pytest.mark.ranks(2)
def test_wrapping_twice_is_harmless_or_refused():
    ddp = router.distribute(nn.Linear(2, 2))
    assert router.distribute(ddp) is ddp
    with pytest.raises(RuntimeError, match="wrapped twice"):
        router.distribute(nn.Sequential(ddp))
    with pytest.raises(RuntimeError, match="wrapped twice"):
        nn.parallel.DistributedDataParallel(ddp)(torch.ones(2))
    first = Twin("distribute")
    if first.rank:
        first.ddp(batch(0, 0, 0))  # No backward reaches it.
    earlier, first.ddp = first.ddp, router.distribute(first.model, timeout=20)
    for _ in range(3):
        first.step(lambda side: side.backward(side.loss()))
    first.check()
    assert earlier is not first.ddp


STORED = {"version": 1, "streams": {"model": [[7, 3, 0]]}}


def test_streams_of_version_1_load(tmp_path):
    ours, unbroken = Model(seed=1), Model(seed=7)
    (tmp_path / "router_streams.json").write_text(json.dumps(STORED))
    read_streams({"model": ours}, tmp_path)
    for _ in range(3):
        unbroken.net(torch.ones(2, nets.WIDTH))
    assert torch.equal(ours.state_dict()["net.router.stream"], unbroken.state_dict()["net.router.stream"])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (json.dumps(STORED | {"version": 2}), "needs a newer"),
        (json.dumps(STORED | {"streams": {"model": [[1, 2, 0], [3, 4, 0]]}}), "for 2 routers, and the model has 1"),
        (json.dumps(STORED)[:20], "cannot load the route streams"),
        ("[1]", "cannot load the route streams"),
    ],
)
def test_streams_that_do_not_fit_are_refused_and_missing_ones_warn(tmp_path, text, says):
    with pytest.warns(UserWarning, match="holds no route stream"):
        read_streams({"model": Model()}, tmp_path)
    (tmp_path / "router_streams.json").write_text(text)
    with pytest.raises(ValueError, match=says):
        read_streams({"model": Model()}, tmp_path)
