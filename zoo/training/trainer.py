"""One phase's training step: the weights, and then a step on held-out data if its turn has come."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from timm.utils import ModelEmaV3
from torch import Tensor, nn

import router
from zoo.costs import Route
from zoo.runs.metrics import Row
from zoo.supernets import Output
from zoo.tasks.base import Loss
from zoo.tasks.teacher import in_place_loss
from zoo.training.context import Context, call, predictions
from zoo.training.optimizing import GuardedOptimizer, Statistics, make_optimizer, make_schedule
from zoo.training.phase import Phase, PhaseRunner
from zoo.training.routes import RouteRule


def _set_group(model: nn.Module, group: Any) -> None:
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.process_group = group


def _share_statistics(model: nn.Module, group: Any) -> None:
    """Converts each BatchNorm once: converting timm's `SyncBatchNormAct` again would drop its activation."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                parent.add_module(name, convert_sync_batchnorm(child))
    _set_group(model, group)


class ModelRunner:
    """Runs the forward and backward passes of a global batch."""

    def __init__(self, context: Context, model: nn.Module) -> None:
        """Collective. Gives every rank the first one's weights."""
        settings, world = context.settings, context.world
        self._context, self._model, self._router = context, model, getattr(model, "router", None)
        model.train()
        if settings.checkpoint_activations:
            model.set_grad_checkpointing()  # type: ignore[operator]
        if settings.sync_bn and world.size > 1:
            _share_statistics(model, world.group)
        self._ddp = router.distribute(model, process_group=world.group) if world.size > 1 else None
        module: nn.Module = model if self._ddp is None else self._ddp
        self._call = torch.compile(module) if settings.compile else module

    def close(self) -> None:
        """A model that holds a process group cannot be copied."""
        _set_group(self._model, None)

    def accumulate(
        self,
        inputs: Any,
        targets: Any,
        loss_of: Callable[..., Tensor],
        optimizer: GuardedOptimizer,
        hold_route: bool = True,
        routes_of: Callable[[], Sequence[Route]] = lambda: [{}],
    ) -> dict[str, Any]:
        """Leaves the global batch's gradients on the parameters. Returns this rank's part of the metrics.

        It runs each route of `routes_of()`. For all but the first, `loss_of` also gets what the first one gave.
        """
        context, losses, routes = self._context, [], list[Route]()
        parts = context.micro_batches(inputs, targets)
        hold_route = hold_route and not context.settings.route_per_micro_batch
        for index, (part, part_targets, weight) in enumerate(parts):
            routes, taught, more = (
                routes if hold_route and index else [*routes_of()],
                list[Any](),
                index < len(parts) - 1,
            )
            for number, route in enumerate(routes):
                with ExitStack() as stack:
                    if self._ddp is not None and (more or number < len(routes) - 1):
                        stack.enter_context(self._ddp.no_sync())
                    if self._router is not None and route:
                        stack.enter_context(self._router.replay(route, partial=True))
                    with context.autocast():
                        output = call(self._call, part)
                        loss = loss_of(output, part_targets, *taught) * weight
                    optimizer.backward(loss)
                losses.append(loss.detach())
                taught = taught or [output]
                if self._router is not None and more:
                    routes[number] = self._router.route  # With the gates that it left to be drawn.
        latency = {"expected_cost": output.latency.detach()} if isinstance(output, Output) else {}
        total = sum(losses[1:], losses[0])
        return {"loss": total / len(routes) if len(routes) > 1 else total} | latency


class HeldOutStep(Protocol):
    """What follows every `--arch-every` weight steps, on held-out data. It leaves the weights as they are."""

    def step(self, inputs: Any, targets: Any) -> Row: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class PhaseTrainer(PhaseRunner):
    """Trains the weights, with their optimizer, schedule and moving average."""

    def __init__(
        self,
        context: Context,
        model: nn.Module,
        phase: Phase,
        start: int,
        saved: dict[str, Any] | None,
        architect: Callable[[ModelRunner, GuardedOptimizer], HeldOutStep] | None = None,
    ) -> None:
        """Collective. `start` is the first step to take, and `saved` the `state_dict` of a resumed phase."""
        settings, data = context.settings, context.data
        self._context, self._phase, self.model = context, phase, model
        self._ema = None
        if settings.ema_decay and phase.final:  # Before SyncBatchNorm, whose process group cannot be copied.
            self._ema = ModelEmaV3(model, settings.ema_decay, use_warmup=True)
        self._runner = ModelRunner(context, model)
        optimizer = make_optimizer(model, settings, phase.lr)
        # Muon multiplies matrices, which other processors round otherwise: the ranks' weights would drift apart.
        orthogonalised = [p for group in optimizer.param_groups if group.get("muon") for p in group["params"]]
        self._rounded = [] if context.world.alike else orthogonalised
        self._set_rate = make_schedule(optimizer, settings, phase, context.per_epoch)
        self._weights = GuardedOptimizer(
            optimizer, context.world.device, context.amp_dtype == torch.float16, settings.clip_grad
        )
        self.architect = architect(self._runner, self._weights) if architect else None
        if saved:
            for name, part in self._parts().items():
                part.load_state_dict(saved[name])
        self._statistics = Statistics(model)
        self._rule = RouteRule(settings.routes, model, 0 if architect else phase.steps)
        split = data.train
        if phase.all_images and data.arch:
            split = replace(split, indices=np.union1d(split.indices, data.arch.indices))
        self._batches: list[Generator[Any, None, None]] = [context.training(split, phase.name, start)]
        if self.architect and data.arch:
            self._batches.append(context.training(data.arch, "architecture", start // settings.arch_every, plain=True))
        self._fetched: deque[Any] = deque()

    def _parts(self) -> dict[str, Any]:
        parts = {"weights": self._weights, "architect": self.architect, "ema": self._ema}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def contenders(self) -> dict[str, nn.Module]:
        return {"val": self.model} | ({"ema": self._ema.module} if self._ema else {})

    def _is_architects_turn(self, step: int) -> bool:
        return self.architect is not None and (step + 1) % self._context.settings.arch_every == 0

    def fetch(self, step: int) -> None:
        self._fetched += [next(batches) for batches in self._batches[: 1 + self._is_architects_turn(step)]]

    def _loss(self, loss: Loss, output: Any, targets: Any, taught: Any = None) -> Tensor:
        """Under the user's own loss the outputs need not be logits, so nothing is distilled."""
        if self._context.objective.loss:
            return loss(predictions(output), targets)
        return in_place_loss(loss, self._context.settings.distill, predictions(output), targets, predictions(taught))

    def step(self, step: int) -> Row:
        """A weight step never waits for the device."""
        context = self._context
        context.reseed(self._phase.name, step)
        self._set_rate(step)
        inputs, targets = context.tensors(self._fetched.popleft())
        with context.autocast():
            inputs, targets, loss = context.task.for_training(inputs, targets, context.teacher)
        self._rule.before_step(step, self._weights.optimizer)
        routes_of = partial(self._rule.routes, step)
        row = self._runner.accumulate(inputs, targets, partial(self._loss, loss), self._weights, routes_of=routes_of)
        active = self._statistics.active()
        stepped = [p.detach() for p in self._rounded if p.grad is not None]
        row["skipped"] = self._weights.step()
        context.world.take_rank0s(stepped)
        self._statistics.keep_unless(row["skipped"], active)
        if self._ema:
            self._ema.update(self.model, step + 1)
        if self.architect and self._is_architects_turn(step):
            row |= self.architect.step(*context.tensors(self._fetched.popleft()))
        return {"epoch": (step + 1) / context.per_epoch, "lr": self._weights.optimizer.param_groups[0]["lr"]} | row

    def close(self) -> None:
        self._runner.close()
        for batches in self._batches:
            batches.close()
