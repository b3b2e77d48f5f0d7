"""Tries a model on the task's example, before any step is taken."""

import torch
from torch import nn

from zoo.errors import InputError
from zoo.settings import Settings
from zoo.tasks import Task
from zoo.training.context import call, predictions
from zoo.training.optimizing import make_optimizer
from zoo.training.routes import check_rule


def try_model(model: nn.Module, task: Task) -> bool:
    """Runs the model on the task's example. Returns whether a BatchNorm sees only one value of each sample."""
    values: list[int] = []
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(lambda _, args: values.append(args[0][0, 0].numel())) for norm in norms]
    inputs, targets = task.example()
    with torch.no_grad():
        try:
            output = call(model.to(memory_format=task.memory_format).eval(), inputs)
        except (RuntimeError, AssertionError, ValueError, TypeError, LookupError) as error:
            raise task.misfit(error) from None
        finally:
            model.train()
            for hook in hooks:
                hook.remove()
        task.check_outputs(predictions(output), targets)
    return 1 in values


def check_model(model: nn.Module, settings: Settings, task: Task, ranks: int) -> None:
    """Finds out now what would otherwise end the first step with a traceback."""
    check_rule(settings.routes, model, settings.model)
    if settings.batch_size < (shares := ranks * settings.accumulate):
        parts = f" in {settings.accumulate} micro-batches each" * (settings.accumulate > 1)
        raise InputError(f"--batch-size {settings.batch_size} is too small to be shared by {ranks} ranks{parts}")
    if settings.checkpoint_activations and not hasattr(model, "set_grad_checkpointing"):
        raise InputError("--checkpoint-activations needs a model with a set_grad_checkpointing method")
    if not any(parameter.requires_grad for name, parameter in model.named_parameters() if not name.endswith("logits")):
        raise InputError("the model has no weights to train")
    make_optimizer(model, settings, 1e-3)
    if try_model(model, task) and settings.batch_size < 2 * shares and not settings.sync_bn:
        raise InputError(f"BatchNorm would see one value at this size. Give a --batch-size of {2 * shares} or more.")
