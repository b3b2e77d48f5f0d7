"""Where each labelled image lies in one WebDataset shard. Nothing is extracted."""

import contextlib
import hashlib
import json
import os
import tarfile
from typing import IO, NamedTuple

from zoo.data.cache import cache_folder
from zoo.data.decode import is_image_name
from zoo.data.listing import is_hidden
from zoo.errors import InputError, naming
from zoo.util.files import atomic_write
from zoo.util.text import decode

VERSION = 2
MAX_LABEL_BYTES = 2**20
MIN_CACHED_BYTES = 16 * 2**20
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


class Entry(NamedTuple):
    name: str
    offset: int
    size: int
    label: str | None


def index_shard(path: str) -> tuple[list[Entry], bool]:
    """The shard's images in order, and whether it is intact. Large shards are scanned once and not on every restart."""
    stat = os.stat(path)
    if stat.st_size < MIN_CACHED_BYTES:
        return _scan(path)
    stamp = [VERSION, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    key = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
    cached = cache_folder() / "shard-indexes" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged: scan again
        saved = json.loads(cached.read_bytes())
        if saved["stamp"] == stamp:
            return [Entry(*entry) for entry in saved["entries"]], True
    entries, intact = _scan(path)
    if intact:
        with contextlib.suppress(InputError):  # a read-only or full cache costs only time
            atomic_write(cached, json.dumps({"stamp": stamp, "entries": entries}))
    return entries, intact


def _scan(path: str) -> tuple[list[Entry], bool]:
    images: dict[str, tuple[str, int, int]] = {}
    labels: dict[str, str] = {}
    with open(path, "rb") as file:
        members, intact = _members(file, path)
        for name, offset, size in members:
            # A sample is the members whose names agree up to the first dot of the last part.
            folder, _, base = name.rpartition("/")
            stem, _, extension = base.partition(".")
            key, extension = f"{folder}/{stem}", extension.lower()
            if is_image_name(base):
                if key in images and images[key][0] == name:
                    raise InputError(f"{path} holds {name} twice. Give each sample its own name.")
                if key not in images or "." not in extension:  # 1.jpg, rather than 1.mask.png
                    images[key] = (name, offset, size)
            elif extension in ("cls", "cls.txt", "json") and size <= MAX_LABEL_BYTES:
                file.seek(offset)
                with naming(f"{path}:{name}"):
                    label = _label(file.read(size), extension)
                if label is not None and (extension != "json" or key not in labels):
                    labels[key] = label
    entries = [Entry(*image, labels.get(key)) for key, image in images.items()]
    return [entry for entry in entries if intact or entry.label is not None], intact


def _members(file: IO[bytes], path: str) -> tuple[list[tuple[str, int, int]], bool]:
    """The name, offset and size of each visible file that is complete, and whether the archive is."""
    members, places, length = [], {}, os.path.getsize(path)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isfile() and member.offset_data + member.size <= length:
                    places[member.name] = member.offset_data, member.size
                elif member.islnk() and member.linkname in places:  # how tar stores a hard link's second name
                    places[member.name] = places[member.linkname]
                else:
                    continue
                parts = [part for part in member.name.split("/") if part not in ("", ".", "..")]
                if not any(map(is_hidden, parts)):
                    members.append(("/".join(parts), *places[member.name]))
            # tarfile takes a missing or damaged header for the end. The true end is a block of zeros.
            file.seek(archive.offset)
            return members, file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        file.seek(0)
        if file.read(8).startswith(_COMPRESSED):
            raise InputError(f"{path} is compressed, which rules out random access. Decompress it.") from None
        return members, False


def _label(content: bytes, extension: str) -> str | None:
    if extension != "json":
        return decode(content).strip() or None
    try:
        record = json.loads(decode(content))
    except (ValueError, RecursionError):
        return None
    label = record.get("label", record.get("cls")) if isinstance(record, dict) else None
    return str(label) if isinstance(label, int | str) else None
