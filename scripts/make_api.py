"""Writes docs/api.md from the docstrings of the public names.

python -m scripts.make_api
"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import router
import zoo

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

Every name in `router.__all__` and `zoo.__all__`. A function that is marked *collective* must be called on every rank.
This page is made from the docstrings: edit those, and run `python -m scripts.make_api`."""
_WIDTH = 110


def signature(name: str, function: Any) -> str:
    """The call, without `self` and without annotations, whose text differs between versions of Python."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in given])
    lines = [f"{name}("]
    for part in str(bare)[1:].replace("<factory>", "...").split(", "):
        lines += ["    "] * (len(lines[-1] + part) > _WIDTH)
        lines[-1] += f"{part}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",")


def markdown(docstring: str) -> str:
    """An `Args:` section becomes a list. Other indented lines are code already."""

    def listed(section: re.Match[str]) -> str:
        return re.sub(r"^    (?! )(.+?): ", r"- `\1`: ", section[1], flags=re.MULTILINE).replace("\n        ", "\n  ")

    return re.sub(r"^Args:\n((?:    .*\n?)+)", listed, inspect.cleandoc(docstring), flags=re.MULTILINE)


def members(cls: type) -> Iterator[str]:
    """The class's own public methods and properties that have a docstring."""
    for name, member in vars(cls).items():
        is_attribute = isinstance(member, property | cached_property)
        if name.startswith("_") or not (is_attribute or inspect.isroutine(member)):
            continue
        if docstring := getattr(member, "__func__", member).__doc__:
            title = name if is_attribute else " ".join(signature(name, getattr(cls, name)).split())
            yield f"**`{title}`**: {markdown(docstring)}"


def entry(package: ModuleType, name: str) -> Iterator[str]:
    thing, full = getattr(package, name), f"{package.__name__}.{name}"
    if not thing.__doc__:
        raise ValueError(f"{full} has no docstring")
    yield f"### {full}"
    is_class = isinstance(thing, type)
    if thing is not router.Router and not (is_class and issubclass(thing, Exception)):  # Users do not build these.
        yield f"```text\n{signature(full, thing.__init__ if is_class else thing)}\n```"
    yield markdown(thing.__doc__)
    yield from members(thing) if is_class else ()


def page() -> str:
    parts = [INTRODUCTION]
    for package in (router, zoo):
        names = sorted(package.__all__, key=str.lower)
        parts += [f"## {package.__name__}", inspect.cleandoc(package.__doc__ or "").partition("\n\n")[0]]
        parts.append(",\n".join(f"[`{name}`](#{package.__name__}{name.lower()})" for name in names))
        parts += [part for name in names for part in entry(package, name)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
