"""Downloads into torch's hub cache. A file appears there whole and checked, or not at all."""

import hashlib
import io
import os
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.hub
from filelock import FileLock
from huggingface_hub.file_download import http_get

from zoo.errors import InputError
from zoo.util.checks import one_line
from zoo.util.files import draft_in, publish

MAX_BYTES = 16 << 30
HTML_PROBLEM = "the server sent an HTML page; use a link to the raw file, or sign in to the proxy"
_CHUNK = 1 << 20


class DownloadError(InputError):
    """A file could not be fetched, or is not the file that was asked for."""


class NoSuchFile(DownloadError):
    """The server has no such file or, offline, the cache has none."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def is_html(start: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)", start, re.IGNORECASE))


def offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def file_hash(path: Path, kind: str = "sha256") -> str:
    """`sha256:HEX`, or `git-sha1:HEX`, the name of the file's blob in git."""
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if kind == "git-sha1" else hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return f"{kind}:{digest.hexdigest()}"


def hash_mismatch(path: Path, expected: str | None) -> str | None:
    """What is wrong with the file's hash, if anything."""
    if expected and (actual := file_hash(path, expected.partition(":")[0])) != expected:
        return f"its hash is {actual}, but should be {expected}"
    return None


def cache_path(url: str, expected_hash: str | None = None, cache_dir: str | Path | None = None) -> Path:
    """Named after the whole URL, because many URLs end in `model.safetensors`."""
    key = hashlib.sha256(f"{url} {expected_hash or ''}".encode()).hexdigest()[:24]
    name = re.sub(r"[^\w.-]", "_", urllib.parse.urlsplit(url).path.rpartition("/")[2], flags=re.ASCII)[-80:]
    return Path(cache_dir or Path(torch.hub.get_dir(), "dynamic-zoo")).expanduser() / f"{key}-{name}"


class _Draft(io.BufferedWriter):
    """Stops a transfer as soon as it is known to be wrong."""

    limit = received = 0

    def write(self, chunk: Any) -> int:
        if not self.tell() and is_html(chunk):
            raise DownloadError(HTML_PROBLEM)
        self.received += len(chunk)
        if self.received > self.limit:
            raise DownloadError(f"it is larger than the limit of {self.limit:,} bytes")
        return super().write(chunk)


def _download(url: str, part: Path, max_bytes: int) -> None:
    """The hub's client shows progress, and resumes a transfer that is cut or stalls. It sends no token here."""
    with _Draft(io.FileIO(part, "w")) as file:
        file.limit = max_bytes
        try:
            http_get(url, file, displayed_filename=part.stem.partition("-")[2])
        except DownloadError:
            raise
        except Exception as error:  # Those of whichever HTTP library the client uses.
            status = getattr(getattr(error, "response", None), "status_code", None)
            kind = NoSuchFile if status == 404 else DownloadError
            raise kind(f"the server answered HTTP {status}" if status else one_line(error)) from error


def fetch(
    url: str,
    *,
    expected_hash: str | None = None,
    check: Callable[[Path], object] | None = None,
    max_bytes: int = MAX_BYTES,
    cache_dir: str | Path | None = None,
    force: bool = False,
) -> Path:
    """The cached copy of `url`. `check` raises InputError for a fresh download that must not enter the cache."""
    try:
        path = cache_path(url, expected_hash, cache_dir)
    except ValueError as error:
        raise DownloadError(f"{url} is not a valid URL: {error}") from error

    def cached() -> bool:
        return not force and path.is_file() and not hash_mismatch(path, expected_hash)

    if cached():  # Before the lock, so that a read-only cache works.
        return path
    if offline():
        raise NoSuchFile(
            f"{url} is not in {path.parent}, and HF_HUB_OFFLINE is set; "
            "run `zoo download` where there is a network, with the same TORCH_HOME"
        )
    try:
        (path.parent / ".locks").mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".locks" / f"{path.name[:24]}.lock"), draft_in(path.parent, path.name) as part:
            if not cached():  # Another rank may have fetched it while this one waited.
                _download(url, part, max_bytes)
                if problem := hash_mismatch(part, expected_hash):
                    raise DownloadError(problem)
                if check:
                    check(part)
                publish(part, path)
    except InputError as error:
        kind = NoSuchFile if isinstance(error, NoSuchFile) else DownloadError
        raise kind(f"cannot download {url}: {str(error).replace(str(part), 'the file')}") from error
    except OSError as error:
        raise DownloadError(f"cannot write to the cache {path.parent}: {error.strerror}; set TORCH_HOME") from error
    return path
