"""Dynamic networks, their pretrained files, and a trainer. Importing it registers the models with timm."""

from zoo.depth import add_stochastic_depth, register_block
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.job.library import search
from zoo.models.space import Space
from zoo.pretrained.save import save_model, save_proxylessnas
from zoo.registry import list_models
from zoo.timm_entry import register_with_timm as _register_with_timm

__all__ = [
    "InputError",
    "Space",
    "add_stochastic_depth",
    "create_model",
    "list_models",
    "register_block",
    "save_model",
    "save_proxylessnas",
    "search",
]

_register_with_timm()
