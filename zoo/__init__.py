"""Dynamic networks, their pretrained files, and a trainer. After `import zoo`, timm knows the models.

Names are imported on first use, so that the command line can answer without loading torch.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from zoo.errors import InputError

if TYPE_CHECKING:
    from zoo.costs import CostTable, price
    from zoo.depth import add_layerdrop, add_stochastic_depth, register_block
    from zoo.exits import add_early_exits, set_thresholds
    from zoo.extraction import extract, recalibrate
    from zoo.factory import create_model
    from zoo.job.launch import search
    from zoo.models.space import Space, register_candidate
    from zoo.registry import list_models
    from zoo.save import save_model, save_proxylessnas
    from zoo.searching import Searcher
    from zoo.supernets.elastic import make_elastic

__version__ = "0.2.0"
__all__ = [
    "CostTable",
    "InputError",
    "Searcher",
    "Space",
    "add_early_exits",
    "add_layerdrop",
    "add_stochastic_depth",
    "create_model",
    "extract",
    "list_models",
    "make_elastic",
    "price",
    "recalibrate",
    "register_block",
    "register_candidate",
    "save_model",
    "save_proxylessnas",
    "search",
    "set_thresholds",
]
_HOMES = {
    "costs": ("CostTable", "price"),
    "depth": ("add_layerdrop", "add_stochastic_depth", "register_block"),
    "exits": ("add_early_exits", "set_thresholds"),
    "extraction": ("extract", "recalibrate"),
    "factory": ("create_model",),
    "job.launch": ("search",),
    "models.space": ("Space", "register_candidate"),
    "save": ("save_model", "save_proxylessnas"),
    "registry": ("list_models",),
    "searching": ("Searcher",),
    "supernets.elastic": ("make_elastic",),
}


def __getattr__(name: str) -> Any:
    if name in ("data", "deploy", "latency", "models"):
        return importlib.import_module(f"zoo.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"zoo.{home}"), name)
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _AfterTimm:
    """An import hook that registers our models as soon as timm has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == "timm" else []
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                if module.__name__ == "timm":  # A zip file's loader serves all its modules.
                    importlib.import_module("zoo.timm_entry")

            spec.loader.exec_module = load_and_register
        return spec


if "timm" in sys.modules:
    importlib.import_module("zoo.timm_entry")
else:
    sys.meta_path.insert(0, _AfterTimm())
