"""How a model was made, which it carries as `model.zoo_recipe` so that it can be saved."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zoo.errors import InputError
from zoo.exits import EarlyExits, without_exits
from zoo.exits.stored import entry_of
from zoo.models import from_timm
from zoo.models.base import BlockNetwork
from zoo.models.from_torchvision import torchvision_names
from zoo.pretrained.build import build
from zoo.pretrained.config import DATA_KEYS, Config
from zoo.pretrained.sameness import layers_of
from zoo.supernets import Supernet
from zoo.supernets.elastic import Elastic
from zoo.supernets.elastic.stored import layout_of, parse_layout, reshape

# timm reads these when it opens the folder itself.
_TIMM_KEYS = ("first_conv", "classifier", "fixed_input_size")
_CREDIT_KEYS = ("license", "origin_url")


@dataclass
class Recipe:
    """`pool` is the pooling that the options give. `inherited` says that the weights started as someone's file."""

    architecture: str
    options: dict[str, Any]
    pool: str | None
    inherited: bool = False


def pool_of(model: nn.Module) -> str | None:
    for holder in (model, getattr(model, "head", None)):
        for name in ("global_pool", "pool_type"):
            pool = getattr(holder, name, None)
            if isinstance(pool := getattr(pool, "pool_type", pool), str):
                return pool
    return None


def _found_recipe(model: Any, elastic: dict[str, Any] | None) -> Recipe | None:
    """For a model that timm or torchvision built, and that we changed: the name that gives the same layers, if any."""
    name, size = model.pretrained_cfg.get("architecture"), tuple(model.pretrained_cfg["input_size"][1:])
    by_timm = {name: from_timm.size_option(name, size)} if name and from_timm.is_timm_name(name) else {}
    for name, options in (by_timm or {name: {} for name in torchvision_names(like=model)}).items():
        with suppress(InputError), torch.device("meta"):
            twin = build(name, _num_classes(model), model.in_chans, options, size, None)
            if elastic:
                reshape(twin, parse_layout(elastic))
            if layers_of(twin) == layers_of(model):
                return Recipe(name, options, pool_of(twin), inherited=True)
    return None


def _recipe(model: Any, elastic: dict[str, Any] | None, changed: bool) -> Recipe:
    recipe: Recipe | None = vars(model).get("zoo_recipe") or (_found_recipe(model, elastic) if changed else None)
    if hasattr(model, "registered_as"):  # It may never have passed through create_model.
        options = model.options() | (model.search_options() if isinstance(model, Supernet) else {})
        pool = getattr(model, "own_pool", "avg") if isinstance(model, BlockNetwork) else pool_of(model)
        return Recipe(model.registered_as, options, pool, bool(recipe and recipe.inherited))
    if recipe is None:
        raise InputError(
            f"no config can rebuild this {type(model).__name__}: save_model takes a whole model from "
            "zoo.create_model, without features_only, or a network from zoo.extract. Save its state_dict instead"
        )
    return recipe


def _num_classes(model: Any) -> int:
    """People also replace the classifier by assignment, which leaves `num_classes` behind."""
    classifier = model.get_classifier() if hasattr(model, "get_classifier") else None
    if isinstance(classifier, nn.Identity):
        return 0
    return classifier.out_features if isinstance(classifier, nn.Linear) else int(model.num_classes)


def describe(model: Any) -> Config:
    """The config that builds the model as it now is. Published accuracy is left out: the weights may have moved."""
    exits = entry_of(model) if isinstance(model, EarlyExits) else None
    elastic = layout_of(model := without_exits(model))
    model = model.model if isinstance(model, Elastic) else model
    recipe, num_classes, own = (
        _recipe(model, elastic, bool(elastic or exits)),
        _num_classes(model),
        model.pretrained_cfg,
    )
    keys = DATA_KEYS + _TIMM_KEYS + (_CREDIT_KEYS if recipe.inherited else ())
    cfg = {key: own[key] for key in keys if own.get(key) is not None}
    if num_classes and len(own.get("label_names") or ()) == num_classes:
        cfg["label_names"] = own["label_names"]
    unsaved = ("seed", "dtype", "pretrained", "checkpoint_path", "cache_dir", "device")  # They built no layer.
    options = {key: value for key, value in recipe.options.items() if not key.startswith(unsaved)}
    pool = None if pool_of(model) == recipe.pool else pool_of(model)
    return Config(recipe.architecture, num_classes, model.in_chans, options, cfg, pool, elastic=elastic, exits=exits)
