"""Refuses to train a model that FSDP has sharded."""

from torch import nn

from ..engine import Engine, register_backend
from ..torch_internals import is_sharded

REFUSAL = "FSDP is not supported: it does not leave idle parameters alone. Use router.distribute(model) or DDP."


@register_backend
def _find(engine: Engine, module: nn.Module) -> None:
    if any(map(is_sharded, [module, *engine.gates])):
        raise RuntimeError(REFUSAL)
