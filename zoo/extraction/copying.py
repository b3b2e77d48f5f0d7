"""Copies a routed model, or parts of it, without anything that `router.attach` added."""

import copy
from typing import Any

from torch import Tensor, nn

from router import Router
from router.engine import Engine
from router.entry import Entry
from zoo.errors import InputError


def unwrapped(model: Any) -> nn.Module:
    """The model inside DDP, `router.distribute`, `torch.compile` or a weight average."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}")
    inner = dict(model.named_children())
    is_wrapper = type(model).__module__.startswith(("torch.", "router.")) and not isinstance(model, nn.Sequential)
    return unwrapped(found) if is_wrapper and (found := inner.get("module", inner.get("_orig_mod"))) else model


def _hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [value for name, value in vars(module).items() if name.endswith("_hooks") and isinstance(value, dict)]


def _is_routers(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("router.")


class Copier:
    """Makes the parts of one copy of `model`. What is shared in the model is shared among them.

    With `share_weights` the parameters are the model's own memory, and take no gradient.
    """

    def __init__(self, model: nn.Module, share_weights: bool = False) -> None:
        self._model, self._memo = model, dict[int, Any]()
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, Router | Engine | Entry) or name == "_router_entries":
                    self._memo[id(value)] = None
                elif name == "process_group":
                    self._memo[id(value)] = value
                elif isinstance(value, Tensor) and not value.is_leaf:  # An output that the module kept.
                    self._memo[id(value)] = value.detach().clone()
            self._memo |= {id(hook): None for hooks in _hooks(module) for hook in hooks.values() if _is_routers(hook)}
        if share_weights:
            self._memo |= {id(weight): nn.Parameter(weight.detach(), False) for weight in model.parameters()}

    def __call__(self, part: Any) -> Any:
        return copy.deepcopy(part, self._memo)

    def replace(self, part: Any, new: Any) -> None:
        """In the copy, `new` stands wherever `part` does in the model."""
        self._memo[id(part)] = new

    def made_from(self, part: Any) -> Any:
        """None if it has not been copied."""
        return self._memo.get(id(part))

    def finish(self) -> Any:
        """The whole copy."""
        result = self(self._model)
        for module in self._model.modules():
            if type(new := self.made_from(module)) is not type(module):
                continue
            for name, value in vars(module).items():
                if isinstance(value, Entry) and value.inner is not None:
                    vars(new)[name] = self(value.inner)
                elif isinstance(value, Router | Entry) or name == "_router_entries":
                    vars(new).pop(name, None)
            for hooks in _hooks(new):
                for key in [key for key, hook in hooks.items() if hook is None]:
                    del hooks[key]
        return result


def copy_of(module: nn.Module) -> Any:
    """`copy.deepcopy`, but with no router, and also of a model whose SyncBatchNorm holds a process group."""
    return Copier(module).finish()
