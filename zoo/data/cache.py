"""Where downloads and shard indexes are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("ZOO_DATA"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dynamic-zoo" / "data"
