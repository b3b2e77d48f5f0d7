"""What a name, a folder, a file, a URL or `hf-hub:owner/repo` stands for: an architecture, options and weights."""

import os
import re
import urllib.parse
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm

from zoo.errors import InputError, naming
from zoo.models import from_timm
from zoo.models.own_names import PACKAGED
from zoo.models.space import SPACES
from zoo.pretrained import authors
from zoo.pretrained.build import builder_of, keywords
from zoo.pretrained.catalog import PUBLISHED, name_for, packaged_folder
from zoo.pretrained.config import CONFIG_NAME, Config, parse_config
from zoo.pretrained.remote import HUB_PREFIXES, Cache, EitherFile, HubFile, WebFile
from zoo.pretrained.weights import State, read_weights
from zoo.registry import NETWORK, REGISTRY
from zoo.util.checks import short_repr, suggest
from zoo.util.download import is_url
from zoo.util.text import MAX_BYTES, read_json

Location = Path | WebFile | HubFile | EitherFile
PICKLED_NAME = "pytorch_model.bin"
# Where timm looks for a folder's weights, in order.
_TIMM_PATTERNS = (PICKLED_NAME, "pytorch_model.pth", "model.pth", "*.safetensors", "*.pth", "*.pth.tar", "*.bin")
TIMM_PREFIX = "timm/"


@dataclass
class Source:
    """A model and its weights. A name has no `config`, and its published `weights` unless timm fetches those."""

    label: str
    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: Location | None = None
    config: Config | None = None

    @classmethod
    def saved(cls, location: Location, config: Config, weights: Location | None) -> "Source":
        return cls(str(location), config.architecture, config.options, weights, config)

    @property
    def is_timm(self) -> bool:
        return builder_of(self.architecture) is None


def is_remote(name: object) -> bool:
    return is_url(name) or (isinstance(name, str) and name.startswith(HUB_PREFIXES))


def read_config(path: Path, label: object = None) -> Config:
    with naming(label or path):
        with suppress(OSError), path.open("rb") as file:  # read_json says why it cannot be read.
            if re.match(rb'PK|\x80\x02|(?s:....)\0{4}\{"', file.read(10)):
                raise InputError("it holds weights, not a config; name the model, and give this file as its weights")
        if not authors.is_authors_config(values := read_json(path)):
            return parse_config(values)
        run = {}
        if path.name == authors.CONFIG_NAME and (beside := path.with_name(authors.RUN_CONFIG_NAME)).is_file():
            with naming(beside.name):
                run = read_json(beside)
        return authors.parse_authors_config(values, run)


def _weights_beside(path: Path, config: Config) -> Path:
    """The weights that go with the config at `path` or, if there are none, where they should be."""
    files = [path.with_name(name) for name in ([config.weights] if config.weights else authors.WEIGHTS_NAMES)]
    if config.by_timm and not files[0].is_file():
        found = next(filter(None, (sorted(path.parent.glob(pattern)) for pattern in _TIMM_PATTERNS)), files)
        if len(found) > 1:
            warnings.warn(f"{path.parent} holds {len(found)} files of weights; taking {found[0].name}", stacklevel=6)
        return found[0]
    return next((file for file in files if file.is_file()), files[0])


def _open_folder(folder: Path) -> Source:
    path = next((folder / name for name in (CONFIG_NAME, authors.CONFIG_NAME) if (folder / name).is_file()), None)
    if path is None:
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / CONFIG_NAME).is_file() else ""
        raise InputError(f"{folder} holds no saved model: it has no {CONFIG_NAME} or {authors.CONFIG_NAME}{hint}")
    config = read_config(path)
    return Source.saved(path, config, _weights_beside(path, config))


def _open_remote(name: str, cache: Cache) -> Source:
    file: WebFile | HubFile
    if not is_url(name):
        file = HubFile(name.partition(":")[2], CONFIG_NAME)
    elif name.partition("?")[0].endswith("/"):
        file = WebFile(urllib.parse.urljoin(name, CONFIG_NAME))
    else:
        file = WebFile(name)
    config = read_config(file.get(cache, read_config, MAX_BYTES), file)
    weights = file.beside(config.weights, config.weights_hash) if config.weights else None
    if weights and config.by_timm:
        return Source.saved(file, config, EitherFile(weights, file.beside(PICKLED_NAME, None)))
    return Source.saved(file, config, weights)


def _open_saved(name: str | os.PathLike[str], cache: Cache) -> Source:
    """Reads and checks the config. The weights are only located."""
    if is_remote(name):
        return _open_remote(str(name), cache)
    path = Path(name).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if not path.is_file():
        raise InputError(f"{path} is not a saved folder or a config file")
    config = read_config(path)
    weights = _weights_beside(path, config) if config.weights else None
    return Source.saved(path, config, weights if weights and weights.exists() else None)


def locate_weights(name: str | os.PathLike[str]) -> Location:
    """The file that `weights=` names."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"weights must be a path, a URL or hf-hub:owner/repo, not {type(name).__name__}")
    if is_url(name):
        return WebFile(str(name))
    if is_remote(name):
        return EitherFile(HubFile(repo := str(name).partition(":")[2]), HubFile(repo, PICKLED_NAME))
    path = Path(name).expanduser()
    return (_open_folder(path).weights or path) if path.is_dir() else path


def local_weights(location: Location, cache: Cache) -> Path:
    return location if isinstance(location, Path) else location.get(cache, read_weights)


def fetch_weights(location: Location, cache: Cache) -> State:
    return read_weights(local_weights(location, cache), location)


def _registered_options(name: str, cache: Cache) -> dict[str, Any]:
    """The options that a name stands for, with the architecture if that must be downloaded."""
    if file := PUBLISHED[name].config if name in PUBLISHED else None:
        with naming(f"the architecture of {name}"):
            return read_config(file.get(cache, read_config, MAX_BYTES), file).options
    return dict(REGISTRY[name].options) if name in REGISTRY else {}


def _stored_options(config: Config) -> dict[str, Any]:
    """Those of a config's options that its architecture takes."""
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
    if ours := name_for(name):
        return InputError(f"there is no model, folder or file {name!r}; the zoo calls that network {ours}")
    if os.sep in name or name.endswith((".json", ".config")):
        return InputError(f"{name[:300]} is not a saved folder or a config file: there is nothing at that path")
    hint = f" (did you mean {TIMM_PREFIX}{name}?)" if from_timm.is_timm_name(name) else suggest(name, REGISTRY)
    return InputError(f"there is no model, folder or file {short_repr(name)}{hint}; `zoo list` prints the models")


def resolve(name: str | os.PathLike[str], cache: Cache, pretrained: bool = False) -> Source:
    """What `name` stands for. A registered name wins over a folder, which `./NAME` or a `Path` reaches.

    With `pretrained`, a name whose weights come with the package stands for that saved model.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a model's name must be a string or a path, not {short_repr(name)}")
    if isinstance(name, str) and name.startswith("local-dir:"):  # As timm names a folder.
        name = Path(name.partition(":")[2])
    if isinstance(name, str):
        if pretrained and name in PACKAGED:
            return resolve(packaged_folder(name), cache)
        if name in REGISTRY:
            weights = PUBLISHED[name].file if name in PUBLISHED else None
            return Source(name, name, _registered_options(name, cache), weights)
        if name.startswith(TIMM_PREFIX) and (bare := name.removeprefix(TIMM_PREFIX)) in REGISTRY:
            return resolve(bare, cache, pretrained)
        if name.startswith(TIMM_PREFIX) and from_timm.is_timm_name(bare):
            return Source(name, bare)
        if not is_remote(name) and not (name and os.path.exists(os.path.expanduser(name))):
            raise _unknown(name)
    saved = _open_saved(name if isinstance(name, str) else Path(name), cache)
    assert saved.config
    with naming(saved.label):
        return replace(saved, options=_registered_options(saved.architecture, cache) | _stored_options(saved.config))
