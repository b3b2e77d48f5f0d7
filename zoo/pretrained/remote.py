"""A file on a web server or on the Hugging Face hub, behind one interface."""

import urllib.parse
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from zoo.util.checks import one_line
from zoo.util.download import HTML_PROBLEM, MAX_BYTES, DownloadError, NoSuchFile, fetch, hash_mismatch, is_html, offline

HUB_PREFIXES = ("hf-hub:", "hf_hub:")


@dataclass(frozen=True)
class Cache:
    """Where downloads go, if not to the usual caches, and whether to fetch again what is there."""

    folder: str | Path | None = None
    force: bool = False


@dataclass(frozen=True)
class WebFile:
    url: str
    expected_hash: str | None = None

    def __str__(self) -> str:
        return self.url

    def beside(self, name: str, expected_hash: str | None) -> "WebFile":
        return WebFile(urllib.parse.urljoin(self.url, urllib.parse.quote(name)), expected_hash)

    def get(self, cache: Cache, check: Callable[[Path], object], max_bytes: int = MAX_BYTES) -> Path:
        return fetch(
            self.url,
            expected_hash=self.expected_hash,
            check=check,
            max_bytes=max_bytes,
            cache_dir=cache.folder,
            force=cache.force,
        )


@dataclass(frozen=True)
class HubFile:
    """`repo` is `owner/name`, or `owner/name@revision`. The hub's own client caches, locks and retries."""

    repo: str
    name: str = "model.safetensors"
    expected_hash: str | None = None

    def __str__(self) -> str:
        return f"hf-hub:{self.repo}/{self.name}"

    def beside(self, name: str, expected_hash: str | None) -> "HubFile":
        return HubFile(self.repo, name, expected_hash)

    def get(self, cache: Cache, check: Callable[[Path], object], max_bytes: int = MAX_BYTES) -> Path:
        """`check` and `max_bytes` are left to the reader: a file that we refuse may be another library's."""
        repo, _, revision = self.repo.partition("@")
        try:
            found = hf_hub_download(
                repo,
                self.name,
                revision=revision or None,
                cache_dir=cache.folder,
                force_download=cache.force,
                local_files_only=offline(),
            )
        except Exception as error:  # The client's errors, and those of whichever HTTP library it uses.
            unanswered = isinstance(error, errors.LocalEntryNotFoundError) and not offline()
            kind = NoSuchFile if isinstance(error, errors.EntryNotFoundError) and not unanswered else DownloadError
            raise kind(f"cannot download {self}: {_reason(error)}") from error
        path = Path(found)
        if problem := _damage(path, self.expected_hash):
            if not offline():  # Or the client would serve the bad copy for ever.
                for entry in (path.resolve(), path):
                    with suppress(OSError):
                        entry.unlink()
            raise DownloadError(f"cannot download {self}: {problem}")
        return path


@dataclass(frozen=True)
class EitherFile:
    """A file and, for a server that does not have it, another in its place."""

    first: WebFile | HubFile
    second: WebFile | HubFile

    def __str__(self) -> str:
        return f"{self.first} (or {str(self.second).rpartition('/')[2]})"

    def get(self, cache: Cache, check: Callable[[Path], object]) -> Path:
        try:
            return self.first.get(cache, check)
        except NoSuchFile:
            with suppress(NoSuchFile):
                return self.second.get(cache, check)
            raise


def _damage(path: Path, expected_hash: str | None) -> str | None:
    try:
        with path.open("rb") as file:
            return HTML_PROBLEM if is_html(file.read(1024)) else hash_mismatch(path, expected_hash)
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"


def _reason(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = (
            "HF_HUB_OFFLINE is set" if offline() else f"the hub did not answer ({one_line(error.__cause__ or error)})"
        )
        return (
            f"it is not in the cache, and {cause}; run `zoo download` where there is a network, with the same HF_HOME"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and HF_TOKEN does not open it"
    if isinstance(error, errors.EntryNotFoundError):
        return "the repository has no such file"
    return one_line(error)
