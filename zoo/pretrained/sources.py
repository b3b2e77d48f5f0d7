"""Finds the config and weights that a folder, a file, a URL or `hf-hub:owner/repo` stands for."""

import os
import re
import urllib.parse
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zoo.errors import InputError, naming
from zoo.pretrained import authors
from zoo.pretrained.config import CONFIG_NAME, Config, parse_config
from zoo.pretrained.remote import HUB_PREFIXES, Cache, HubFile, WebFile
from zoo.pretrained.weights import State, read_weights
from zoo.util.download import is_url
from zoo.util.text import MAX_BYTES, read_json

Location = Path | WebFile | HubFile


@dataclass(frozen=True)
class Saved:
    """A saved model: where its config is, that config, and its weights. `weights` is None if it has none."""

    location: Location
    config: Config
    weights: Location | None


def is_remote(name: object) -> bool:
    return is_url(name) or (isinstance(name, str) and name.startswith(HUB_PREFIXES))


def read_config(path: Path, label: object = None) -> Config:
    with naming(label or path):
        with suppress(OSError), path.open("rb") as file:  # read_json says why it cannot be read.
            if re.match(rb'PK|\x80\x02|(?s:....)\0{4}\{"', file.read(10)):
                raise InputError("it holds weights, not a config; name the model, and give this file as its weights")
        values = read_json(path)
        return authors.parse_authors_config(values) if authors.is_authors_config(values) else parse_config(values)


def _open_folder(folder: Path) -> Saved:
    path = next((folder / name for name in (CONFIG_NAME, authors.CONFIG_NAME) if (folder / name).is_file()), None)
    if path is None:
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / CONFIG_NAME).is_file() else ""
        raise InputError(f"{folder} holds no saved model: it has no {CONFIG_NAME} or {authors.CONFIG_NAME}{hint}")
    config = read_config(path)
    files = [folder / name for name in ([config.weights] if config.weights else authors.WEIGHTS_NAMES)]
    return Saved(path, config, next((file for file in files if file.is_file()), files[0]))


def _open_remote(name: str, cache: Cache) -> Saved:
    file: WebFile | HubFile
    if not is_url(name):
        file = HubFile(name.partition(":")[2], CONFIG_NAME)
    elif name.partition("?")[0].endswith("/"):
        file = WebFile(urllib.parse.urljoin(name, CONFIG_NAME))
    else:
        file = WebFile(name)
    config = read_config(file.get(cache, read_config, MAX_BYTES), file)
    return Saved(file, config, file.beside(config.weights, config.weights_hash) if config.weights else None)


def open_saved(name: str | os.PathLike[str], cache: Cache) -> Saved:
    """Reads and checks the config. The weights are only located."""
    if is_remote(name):
        return _open_remote(str(name), cache)
    path = Path(name).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if not path.is_file():
        raise InputError(f"{path} is not a saved folder or a config file")
    config = read_config(path)
    weights = path.with_name(config.weights) if config.weights else None
    return Saved(path, config, weights if weights and weights.exists() else None)


def locate_weights(name: str | os.PathLike[str]) -> Location:
    """The file that `weights=` names."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"weights must be a path, a URL or hf-hub:owner/repo, not {type(name).__name__}")
    if is_remote(name):
        return WebFile(str(name)) if is_url(name) else HubFile(str(name).partition(":")[2])
    path = Path(name).expanduser()
    return (_open_folder(path).weights or path) if path.is_dir() else path


def local_weights(location: Location, cache: Cache) -> Path:
    return location if isinstance(location, Path) else location.get(cache, read_weights)


def fetch_weights(location: Location, cache: Cache) -> State:
    return read_weights(local_weights(location, cache), location)
