"""Downloads into torch's hub cache. A file appears there whole and checked, or not at all."""

import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch.hub
from filelock import FileLock
from tqdm import tqdm

from zoo.errors import InputError
from zoo.util.checks import one_line
from zoo.util.console import printable
from zoo.util.files import draft_in, publish

ATTEMPTS = 3
FIRST_PAUSE_S = 1.0
TIMEOUT_S = 15.0
MAX_BYTES = 16 << 30
HTML_PROBLEM = "the server sent an HTML page; use a link to the raw file, or sign in to the proxy"
_CHUNK = 1 << 20


class DownloadError(InputError):
    """A file could not be fetched, or is not the file that was asked for."""


class NoSuchFile(DownloadError):
    """The server has no such file or, offline, the cache has none."""


class _Transient(Exception):
    """A failure that another attempt may not have."""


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


def _timeout() -> float:
    text = os.environ.get("ZOO_DOWNLOAD_TIMEOUT") or str(TIMEOUT_S)
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text) or not float(text):
        raise InputError(f"ZOO_DOWNLOAD_TIMEOUT must be a number of seconds above 0, not {text!r}")
    return float(text)


def _copy(response: http.client.HTTPResponse, file: BinaryIO, label: str, max_bytes: int) -> None:
    total = response.length
    too_large = DownloadError(f"it is larger than the limit of {max_bytes:,} bytes")
    if total is not None and total > max_bytes:
        raise too_large
    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, delay=0.5) as bar:
        while chunk := response.read1(_CHUNK):
            if not file.tell() and is_html(chunk):
                raise DownloadError(HTML_PROBLEM)
            if file.tell() + len(chunk) > max_bytes:
                raise too_large
            try:
                file.write(chunk)
            except OSError as error:
                raise DownloadError(f"cannot write {file.name}: {error.strerror}") from error
            bar.update(len(chunk))
    if total is not None and file.tell() < total:
        raise _Transient(f"the body was cut off after {file.tell():,} of {total:,} bytes")


def _attempt(url: str, part: Path, max_bytes: int) -> None:
    timeout = _timeout()
    address = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
    request = urllib.request.Request(address, headers={"User-Agent": "dynamic-zoo"})
    with part.open("wb") as file:
        try:
            with urllib.request.urlopen(request, timeout=timeout) as response:
                _copy(response, file, part.stem.partition("-")[2], max_bytes)
        except urllib.error.HTTPError as error:
            error.close()
            refusal = NoSuchFile if error.code == 404 else DownloadError
            kind = _Transient if error.code >= 500 or error.code in (408, 429) else refusal
            raise kind(f"the server answered HTTP {error.code} {error.reason}") from error
        except (http.client.InvalidURL, UnicodeError) as error:
            raise DownloadError(f"it is not a valid URL: {one_line(error)}") from error
        except http.client.IncompleteRead as error:
            raise _Transient("the body was cut off") from error
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                reason = f"it stalled, and timed out after {timeout:g} s (ZOO_DOWNLOAD_TIMEOUT sets that)"
            raise _Transient(reason) from error


def _download(url: str, part: Path, max_bytes: int) -> None:
    for attempt in range(ATTEMPTS):
        try:
            return _attempt(url, part, max_bytes)
        except _Transient as error:
            if attempt + 1 == ATTEMPTS:
                raise DownloadError(f"{error}; tried {ATTEMPTS} times") from error
            time.sleep(FIRST_PAUSE_S * 2**attempt)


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
