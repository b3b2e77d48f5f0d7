"""Reads and writes a pickle as plain data. Nothing that the file names is imported or called, so it runs no code."""

import io
import pickle
import re
import shutil
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from zoo.errors import InputError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first of the five pickles in torch.save's format before zip files.
_ALIGNMENT = 64  # Of a tensor's bytes in the zip file, which `torch.load(mmap=True)` relies on.
_DEPTH = 20_000  # A routed model's gates all refer to one another.
_BUILTINS = "set frozenset slice complex bytes bytearray getattr object dict list tuple float bool type"
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow"
_OPERATORS = f"{_ARITHMETIC} {' '.join('i' + each for each in _ARITHMETIC.split())} neg pos abs"
# All that a model needs of the standard library.
_STANDARD = {
    "builtins": f"{_BUILTINS} range int str",
    "__builtin__": f"{_BUILTINS} xrange long unicode",
    "_codecs": "encode",
    "array": "array _array_reconstructor",
    "collections": "defaultdict deque Counter",
    "copy_reg": "_reconstructor",
    "copyreg": "_reconstructor",
    "datetime": "date datetime time timedelta timezone",
    "functools": "partial",
    "logging": "getLogger",
    "operator": _OPERATORS,
    "_operator": _OPERATORS,
    "re": "compile _compile",
    "zoneinfo": "ZoneInfo ZoneInfo._unpickle",
    "pathlib": "Path PosixPath WindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath",
    "types": "SimpleNamespace",
    "argparse": "Namespace",
}
# The functions that a model's pickle calls. Classes, whose names have a capital, may be called too.
_CALLED = re.compile(
    r"torch[\w.]*:(_rebuild_\w+|_load_from_bytes|_get_layout|device)"
    r"|numpy[\w.]*:(_reconstruct|_frombuffer|scalar|dtype)"
    r"|zoo.costs.table:CostTable.from_dict"
)
_STANDARD_MODULES = {*sys.stdlib_module_names, "__builtin__", "copy_reg", "commands"}
_PATH = re.compile(r"[\w.-]+:[\w.]+")  # A module that was loaded from a folder may have a hyphen.


class Name(type):
    """Stands for a class or function that a pickle names. Assign `path` to rename it throughout the file."""

    path: str

    def __call__(cls: Any, *args: Any) -> Any:
        node = cls.__new__(cls, *args)
        node.is_call = True
        return node


class Node(metaclass=Name):
    """Stands for an object: the arguments that make it, and the state, items and entries that it is then given."""

    path = ""
    args: tuple[Any, ...]
    state: Any = None
    is_call = False  # Otherwise it is made by `__new__`.
    items: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, *args: Any) -> "Node":
        node = super().__new__(cls)
        node.args, node.items, node.entries = args, [], []
        return node

    def __call__(self, *args: Any) -> "Node":
        """Of all objects, only a class's attribute may be called. Old protocols fetch one with `getattr`."""
        if not self.path.endswith(":getattr") or not isinstance(self.args[0], Name):
            raise pickle.UnpicklingError(f"it would call a {self.path.replace(':', '.')} when opened")
        return name(f"{self.args[0].path}.{self.args[1]}")(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


def name(path: str) -> Any:
    """The stand-in for "module:attribute". Calling it gives the stand-in for a call."""
    if not _PATH.fullmatch(path):  # It is written as it is, and a newline would end it early.
        raise pickle.UnpicklingError(f"{path[:100]!r} is not the name of a class or function")
    return Name("Node", (Node,), {"path": path})


def instance(path: str, state: Any) -> Node:
    """The stand-in for an object of that class, with those attributes."""
    node = Node.__new__(name(path))
    node.state = state
    return node


class _Storage:
    """A reference to a tensor's bytes, which lie elsewhere in the file."""

    def __init__(self, key: Any) -> None:
        self.key = key


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.name = cache(name)

    def find_class(self, module: str, attribute: str) -> Any:
        if (module, attribute) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] in _STANDARD_MODULES and attribute not in _STANDARD.get(module, "").split():
            raise pickle.UnpicklingError(f"it would run {module}.{attribute} when opened, which no model needs")
        return self.name(f"{module}:{attribute}")

    def persistent_load(self, key: Any) -> Any:
        return key[1] if key[0] == "module" else _Storage(key)  # Before zip files, a class came with its source.


class _Writer(pickle._Pickler):
    """The pickler that is written in Python: the other one imports each name to check it."""

    write: Callable[[bytes], object]
    save_reduce: Callable[..., None]

    def persistent_id(self, value: Any) -> Any:
        return value.key if isinstance(value, _Storage) else None

    def save_global(self, value: Any, *rest: Any, **options: Any) -> None:
        if not isinstance(value, Name):
            super().save_global(value, *rest, **options)  # type: ignore[misc]  # The stubs omit it.
        elif "." in value.path.partition(":")[2]:
            owner, _, attribute = value.path.rpartition(".")
            self.save_reduce(getattr, (name(owner), attribute))
        else:
            self.write(pickle.GLOBAL + value.path.replace(":", "\n").encode() + b"\n")

    def reducer_override(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return NotImplemented
        if node.is_call:
            _check_call(node.path)
        make = (type(node), node.args) if node.is_call else (__newobj__, (type(node), *node.args))
        return *make, node.state, iter(node.items), iter(node.entries)


def __newobj__() -> None:
    """The pickler knows this name: it writes a call of the class's `__new__`."""


def walk(root: Any) -> list[Any]:
    """Every `Node` and `Name` in the graph, once, outermost first."""
    found, seen = [root], {id(root)}
    for value in found:
        if isinstance(value, Node):
            parts = [type(value), value.args, value.state, value.items, value.entries]
        elif isinstance(value, dict):  # An OrderedDict may have attributes.
            parts = [*dict.keys(value), *dict.values(value), getattr(value, "__dict__", None)]
        elif isinstance(value, _Storage):
            parts = [value.key]
        else:
            parts = list(value) if isinstance(value, list | tuple | set | frozenset) else []
        for part in parts:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return [value for value in found if isinstance(value, Node | Name)]


def _check_call(path: str) -> None:
    """Refuses a call that no model needs. The writer asks, so it sees every call that the new file would make."""
    module, _, attribute = path.partition(":")
    if module.partition(".")[0] in _STANDARD_MODULES:
        is_needed = attribute in _STANDARD.get(module, "").split()
    else:
        is_needed = attribute.rpartition(".")[2].lstrip("_")[:1].isupper() or bool(_CALLED.fullmatch(path))
    if not is_needed:
        raise pickle.UnpicklingError(f"it would run {module}.{attribute} when opened, which no model needs")


def _rewrite_pickle(source: BinaryIO, target: BinaryIO, change: Callable[[Any], None]) -> Any:
    start = source.tell()
    protocol = max(2, header[1]) if len(header := source.read(2)) == 2 and header[:1] == pickle.PROTO else 2
    source.seek(start)
    change(graph := _Reader(source).load())
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEPTH))
    try:
        _Writer(target, protocol).dump(graph)
    finally:
        sys.setrecursionlimit(limit)
    return graph


def _rewrite_archive(source: BinaryIO, target: BinaryIO, change: Callable[[Any], None]) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        paths = [path.partition("/")[2] for path in old.namelist()]
        if "data.pkl" not in paths or "constants.pkl" in paths:  # The latter is TorchScript's.
            raise pickle.UnpicklingError("torch.save did not write this zip file")
        for path, entry in zip(paths, old.infolist(), strict=True):
            copy = zipfile.ZipInfo(entry.filename)
            # A local header takes 30 bytes, the name, this field, and 20 more for sizes of 64 bits.
            padding = -(target.tell() + 30 + len(entry.filename.encode()) + 4 + 20) % _ALIGNMENT
            copy.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with old.open(entry) as reading, new.open(copy, "w", force_zip64=True) as writing:
                if path == "data.pkl":
                    _rewrite_pickle(io.BytesIO(reading.read()), writing, change)  # type: ignore[arg-type]
                else:
                    shutil.copyfileobj(reading, writing)


def rewrite(path: Path, target: BinaryIO, change: Callable[[Any], None]) -> None:
    """Copies what `torch.save` or `pickle.dump` wrote, after `change` has edited its graph in place."""
    try:
        with path.open("rb") as source:
            is_archive = source.read(4) == b"PK\x03\x04"
            source.seek(0)
            if is_archive:
                _rewrite_archive(source, target, change)
            elif _rewrite_pickle(source, target, change) == _LEGACY_MAGIC:
                for _ in range(4):
                    _rewrite_pickle(source, target, change)
                shutil.copyfileobj(source, target)
    except (InputError, OSError):
        raise
    except Exception as error:  # A damaged pickle may raise anything.
        raise InputError(f"cannot migrate {path} as a pickled model: {str(error) or type(error).__name__}") from error
