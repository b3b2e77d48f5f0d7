"""What a name given to `create_model` stands for: an architecture, its options, and where its weights are."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm

from zoo.errors import InputError, naming
from zoo.models import from_timm
from zoo.models.space import SPACES
from zoo.pretrained.build import builder_of, keywords
from zoo.pretrained.catalog import PUBLISHED
from zoo.pretrained.config import Config
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import Location, is_remote, open_saved
from zoo.registry import NETWORK, REGISTRY
from zoo.util.checks import short_repr, suggest

TIMM_PREFIX = "timm/"


@dataclass
class Source:
    """`config` is None for a name. `weights` are then the published ones, except for timm's, which timm fetches."""

    label: str
    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: Location | None = None
    config: Config | None = None

    @property
    def is_timm(self) -> bool:
        return builder_of(self.architecture) is None


def _stored_options(config: Config) -> dict[str, Any]:
    if (builder := builder_of(config.architecture)) is None:
        if not from_timm.is_timm_name(config.architecture):
            hint = suggest(config.architecture, [*REGISTRY, NETWORK, *timm.list_models()])
            raise InputError(f"architecture {short_repr(config.architecture)} is no model of the zoo's or timm's{hint}")
        from_timm.check_stored_options(config.options)
        from_timm.check_size(config.architecture, config.num_classes, config.options)
        return config.options
    known = keywords(builder)
    if config.architecture == NETWORK and "architecture" not in config.options:
        raise InputError("model_args.architecture is missing")
    if "drop_rate" in config.options and "drop_rate" not in known:
        raise InputError(f"stochastic_depth is set, but a {config.architecture} skips no blocks")
    for key, names in (("space", SPACES), ("latency_table", ())):
        if isinstance(value := config.options.get(key), str) and value not in names:
            raise InputError(
                f"model_args.{key} must be written out, not {short_repr(value)}: a config opens no other file"
            )
    for key in sorted(config.options.keys() - known):
        warnings.warn(f"model_args.{key} is ignored: {config.architecture} has no such option", stacklevel=5)
    return {key: value for key, value in config.options.items() if key in known}


def _unknown(name: str) -> InputError:
    if name.startswith(TIMM_PREFIX):
        hint = suggest(name.removeprefix(TIMM_PREFIX), timm.list_models()).replace("mean ", f"mean {TIMM_PREFIX}")
        return InputError(f"timm has no model {short_repr(name.removeprefix(TIMM_PREFIX))}{hint}")
    if os.sep in name or name.endswith((".json", ".config")):
        return InputError(f"{name[:300]} is not a saved folder or a config file: there is nothing at that path")
    hint = f" (did you mean {TIMM_PREFIX}{name}?)" if from_timm.is_timm_name(name) else suggest(name, REGISTRY)
    return InputError(f"there is no model, folder or file {short_repr(name)}{hint}; `zoo list` prints the models")


def resolve(name: str | os.PathLike[str], cache: Cache) -> Source:
    """A registered name wins over a folder of that name, which `./NAME` or a `Path` reaches."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a model's name must be a string or a path, not {short_repr(name)}")
    if isinstance(name, str):
        if name in REGISTRY:
            return Source(name, name, weights=PUBLISHED[name].file if name in PUBLISHED else None)
        if name.startswith(TIMM_PREFIX) and (bare := name.removeprefix(TIMM_PREFIX)) in REGISTRY:
            return resolve(bare, cache)
        if name.startswith(TIMM_PREFIX) and from_timm.is_timm_name(bare):
            return Source(name, bare)
        if not is_remote(name) and not (name and os.path.exists(os.path.expanduser(name))):
            raise _unknown(name)
    saved = open_saved(name if isinstance(name, str) else Path(name), cache)
    with naming(saved.location):
        options = _stored_options(saved.config)
    return Source(str(saved.location), saved.config.architecture, options, saved.weights, saved.config)
