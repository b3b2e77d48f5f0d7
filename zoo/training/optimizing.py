"""Optimizer steps that all ranks skip together when a loss is not finite, decided on the device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from timm.optim import create_optimizer_v2, get_optimizer_class, list_optimizers
from timm.scheduler import create_scheduler_v2
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

import router
from router.torch_internals import flatten, unflatten_into
from zoo.errors import InputError
from zoo.models.heads import classifiers_of
from zoo.settings import Settings
from zoo.training.muon import ConvMuon, normalised_filters
from zoo.training.phase import Phase
from zoo.util.checks import one_line, suggest

MUON = "conv-muon"
_FUSED = (SGD, Adam, AdamW)


def make_optimizer(model: nn.Module, settings: Settings, lr: float) -> Optimizer:
    name, known = settings.optimizer.lower(), list_optimizers(exclude_filters=["bnb*", "fused*", "adahessian"])
    if name not in (known := [MUON, *known]):
        raise InputError(
            f"--optimizer {name} is neither {MUON} nor one that the trainer takes from timm{suggest(name, known)}"
        )
    logits = {id(module.logits) for module in model.modules() if isinstance(module, router.Choice)}
    spared: set[str] = getattr(model, "no_weight_decay", set)()
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (settings.weight_decay, 0.0)]
    groups.append({"params": [], "muon": True})
    groups.append({"params": [], "weight_decay": 0.0, "lr_scale": settings.head_lr_scale})  # timm's schedules read it.
    named = settings.head_lr_scale != 1 and hasattr(model, "pretrained_cfg")
    head = {parameter for layer in classifiers_of(model) for parameter in layer.parameters()} if named else set()
    filters = normalised_filters(model) if name == MUON else set()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in logits:
            undecayed = not settings.decay_all and (parameter.ndim <= 1 or key in spared)
            groups[3 if parameter in head else 2 if parameter in filters else undecayed]["params"].append(parameter)
    groups = [group for group in groups if group["params"]]
    if name == MUON:
        return ConvMuon(groups, lr, settings.momentum, settings.weight_decay)
    fused = {"fused": True} if get_optimizer_class(name, bind_defaults=False) in _FUSED else {}
    try:
        optimizer = create_optimizer_v2(groups, name, lr, settings.weight_decay, settings.momentum, **fused)
    except (ValueError, TypeError) as error:
        raise InputError(f"--optimizer {name} cannot be used with these settings: {one_line(error)}") from None
    if isinstance(optimizer, SGD) and settings.momentum:
        # Fused SGD fails if only some parameters have a buffer, and leaves them unset if its first step is skipped.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def make_schedule(optimizer: Optimizer, settings: Settings, phase: Phase, per_epoch: int) -> Callable[[int], None]:
    """Sets the learning rate for a step. It depends on the step's number alone, so a checkpoint need not hold it."""
    epochs = settings.lr_warmup_epochs
    warmup = min(phase.steps, phase.steps // 20 if epochs is None else round(epochs * per_epoch))
    constant = settings.schedule == "constant" or not phase.decays
    schedule, _ = create_scheduler_v2(
        optimizer,
        "multistep" if constant else "poly" if settings.schedule == "linear" else settings.schedule,
        num_epochs=max(1, phase.steps),  # timm's epochs are our steps.
        # timm lowers the learning rate one step before a milestone.
        decay_milestones=[] if constant else [round(share * phase.steps) + 1 for share in settings.milestones],
        decay_rate=1.0 if settings.schedule in ("poly", "linear") else 0.1,
        warmup_epochs=warmup,
        warmup_lr=phase.lr / (warmup + 1),
    )
    return schedule.step


class GuardedOptimizer:
    """An optimizer with its loss scale and clipping."""

    def __init__(self, optimizer: Optimizer, device: torch.device, fp16: bool, clip: float | None = None) -> None:
        self.optimizer, self._clip, self._device = optimizer, clip, device
        self._scaler = torch.amp.GradScaler(device.type, enabled=fp16)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def backward(self, loss: Tensor) -> None:
        # An infinite loss can have finite gradients. This makes them NaN, and averaging then tells every rank.
        self._scaler.scale(loss * (1 + 0 * loss.detach())).backward()

    def unscale(self, parameters: Iterable[Tensor]) -> None:
        """Takes the loss scale out of the gradients of parameters that it does not step."""
        for parameter in parameters if self._scaler.is_enabled() else ():
            if parameter.grad is not None:
                parameter.grad /= self._scaler.scale(parameter.new_ones(()))

    def step(self) -> Tensor:
        """Returns whether it was skipped. Only a fused optimizer can skip without the host reading that."""
        active = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not active:
            return torch.zeros((), dtype=torch.bool, device=self._device)
        self._scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in active], foreach=True)
        skipped = ~norm.isfinite()
        if self._clip is not None:
            nn.utils.clip_grads_with_norm_(active, self._clip, norm, foreach=True)
        if self.optimizer.defaults.get("fused"):
            vars(self.optimizer)["found_inf"] = skipped.float()  # As GradScaler tells it.
            self.optimizer.step()
        elif not skipped:
            self.optimizer.step()
        self._scaler.update()
        for parameter in active:
            parameter.grad = None
        return skipped

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps the learning rates, which a resumed run may have changed."""
        rates = [{k: v for k, v in group.items() if k in ("lr", "initial_lr")} for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(state["optimizer"])
        for group, kept in zip(self.optimizer.param_groups, rates, strict=True):
            group.update(kept)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


class Statistics:
    """A copy of the running statistics, to take back what a skipped step did to them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            (getattr(module, "weight", None), [(buffer, buffer.clone()) for buffer in module.buffers(recurse=False)])
            for module in model.modules()
            if getattr(module, "running_var", None) is not None
        ]

    def active(self) -> list[tuple[Tensor, Tensor]]:
        """Those of the layers that ran, as their gradients tell: to be asked before these are cleared."""
        return [
            pair
            for weight, pairs in self._layers
            if weight is None or weight.grad is not None or not weight.requires_grad
            for pair in pairs
        ]

    @torch.no_grad()
    def keep_unless(self, skipped: Tensor, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for buffers, copies in _by_dtype(pairs):
            new = flatten(buffers)
            # A variance can overflow while the loss stays finite.
            good = torch.where(skipped | ~new.isfinite(), flatten(copies), new)
            unflatten_into(good, buffers)
            unflatten_into(good, copies)


def _by_dtype(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    kinds: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for buffer, copy in pairs:
        buffers, copies = kinds.setdefault(buffer.dtype, ([], []))
        buffers.append(buffer)
        copies.append(copy)
    return kinds.values()
