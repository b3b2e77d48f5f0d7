"""The data cache. Finds a copy of a named data set on disk, or has torchvision download it, once for all ranks."""

import http.client
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from zoo.errors import InputError
from zoo.util.checks import one_line
from zoo.util.files import draft_in, publish

SYSTEM_FOLDER = Path("/usr/share/datasets")
TIMEOUT_S = 60


def cache_folder() -> Path:
    """Where downloaded data sets and shard indexes are kept."""
    if folder := os.environ.get("ZOO_DATA"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dynamic-zoo" / "data"


def locate(
    name: str, folder: str | None, layout: str, files: list[str], download: Callable[[Path], object], archive: str = ""
) -> Path:
    """The folder that holds all of `files`.

    `download(root)` puts them in `root/layout`. If `archive` lies in the folder, it is unpacked instead of fetched.
    """
    if folder is None:
        root = cache_folder() / name
        roots = [root, Path("data", name), Path(name), SYSTEM_FOLDER / name]
        # MNIST and Fashion-MNIST use the same file names, so loose files in ./data could be either.
        places = [place for base in roots for place in (base / layout, base)] + [Path("data", layout)]
    else:
        root = Path(folder).expanduser()
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Name one that holds {name}, or an empty one to download into.")
        places = [root / layout, root, root / "raw", root / name]
    for place in places:
        if _holds(place, files):
            return place
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if not _holds(root / layout, files):  # unless another rank fetched it meanwhile
                _fetch(root, name, layout, download, archive)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise InputError(
            f"found no copy of {name}, and cannot download it to {root}: {one_line(error).rstrip('.')}. "
            f"Name a copy with --data {name}:FOLDER."
        ) from None
    return root / layout


def _holds(place: Path, files: list[str]) -> bool:
    return all(os.path.isfile(place / file) or os.path.isfile(place / f"{file}.gz") for file in files)


def _fetch(root: Path, name: str, layout: str, download: Callable[[Path], object], archive: str) -> None:
    """Downloads beside the final place and then renames, so that neither a kill nor another rank meets half a file."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_S)  # torchvision sets none, and a silent server would hold every rank for ever
    try:
        with draft_in(root, name) as staging:
            staging.mkdir()
            if archive and (root / archive).is_file():
                shutil.copyfile(root / archive, staging / archive)
            download(staging)
            (root / layout).mkdir(parents=True, exist_ok=True)
            for file in (staging / layout).iterdir():
                publish(file, root / layout / file.name)
    finally:
        socket.setdefaulttimeout(timeout)
