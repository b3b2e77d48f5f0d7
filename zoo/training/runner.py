"""A model as the settings ask to run it: distributed, compiled, checkpointed, and fed in micro-batches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

import router
from zoo.models.searchable import Output
from zoo.training.context import Context
from zoo.training.optimizing import GuardedOptimizer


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
            convert_sync_batchnorm(model, world.group)  # In place, below the root.
        self._ddp = router.distribute(model, process_group=world.group) if world.size > 1 else None
        module: nn.Module = model if self._ddp is None else self._ddp
        self._call = torch.compile(module) if settings.compile else module

    def close(self) -> None:
        """A model that holds a process group cannot be copied."""
        for module in self._model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.process_group = None

    def accumulate(
        self,
        images: Tensor,
        targets: Tensor,
        loss_of: Callable[[Any, Tensor], Tensor],
        optimizer: GuardedOptimizer,
        hold_route: bool = True,
    ) -> dict[str, Any]:
        """Leaves the global batch's gradients on the parameters. Returns this rank's part of the metrics."""
        context, losses = self._context, []
        parts = context.micro_batches(images, targets)
        hold_route = hold_route and not context.settings.route_per_micro_batch
        for index, (part, part_targets, weight) in enumerate(parts):
            with ExitStack() as stack:
                if self._ddp is not None and index < len(parts) - 1:
                    stack.enter_context(self._ddp.no_sync())
                if self._router is not None and hold_route and index:
                    stack.enter_context(self._router.replay(self._router.route))
                with context.autocast():
                    output = self._call(part)
                    loss = loss_of(output, part_targets) * weight
                optimizer.backward(loss)
            losses.append(loss.detach())
        latency = {"expected_cost": output.latency.detach()} if isinstance(output, Output) else {}
        return {"loss": sum(losses[1:], losses[0])} | latency
