"""Reads the YAML tables of the ProxylessNAS authors, and fetches the one that they published."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.costs.layers import Ms, key_of
from zoo.costs.table import CostTable
from zoo.errors import InputError, naming
from zoo.models.architecture import Block
from zoo.models.layers import Layer
from zoo.models.published import PROXYLESS_FILES
from zoo.util.checks import short_repr
from zoo.util.download import fetch
from zoo.util.schema import validate
from zoo.util.text import unique_keys

PUBLISHED_NAMES = ("mobile", "mobile_trim")
PUBLISHED_URL = f"{PROXYLESS_FILES}/mobile_trim.yaml"
PUBLISHED_HASH = "git-sha1:1087d06e639b3f19cd08651a1b9dc29b61a82ce9"

_N = r"[1-9]\d{0,6}"
_NAME = re.compile(
    rf"(?P<kind>conv|conv_1|logits|expanded_conv)-input:(?P<in_size>{_N})x(?P=in_size)x(?P<in_width>{_N})"
    rf"-output:(?:(?P<size>{_N})x(?P=size)x)?(?P<width>{_N})"
    rf"(?:-expand:(?P<expand>{_N}(?:\.\d{{1,9}})?)-kernel:(?P<kernel>{_N})-stride:(?P<stride>{_N})-idskip:(?P<skip>[01]))?",
    re.IGNORECASE,
)


def fetch_published() -> Path:
    return fetch(PUBLISHED_URL, expected_hash=PUBLISHED_HASH, max_bytes=1 << 20)


def is_authors(text: str) -> bool:
    return bool(re.search(r"(?im)^[\s\"'{]{0,20}(conv|conv_1|logits|expanded_conv)-input:", text))


def _layer(name: Any) -> Layer:
    match = _NAME.fullmatch(str(name).strip())
    kind = match["kind"].lower() if match else ""
    if not match or (kind == "expanded_conv") != bool(match["expand"]) or (kind == "logits") == bool(match["size"]):
        raise InputError(f"{str(name)[:120]!r} is not a layer's name, such as Conv-input:224x224x3-output:112x112x32")
    in_size, in_width, size, width = (int(match[part] or 1) for part in ("in_size", "in_width", "size", "width"))
    if kind == "conv":
        layer = Layer("stem", in_size, in_width, width, 3, -(-in_size // size))
    elif kind == "expanded_conv":
        stride, skip = int(match["stride"]), match["skip"] == "1"
        with naming(name):
            block = Block(int(match["kernel"]), float(match["expand"]), width, stride, residual=skip)
        layer = Layer.of_block(block, in_size, in_width, "")
    else:
        layer = Layer("head" if kind == "conv_1" else "classifier", in_size, in_width, width)
    if layer.size != size:
        raise InputError(f"{name} cannot be: that input and stride give an output of {layer.size} px")
    return layer


def _mean(name: str, value: Any) -> float:
    given = {str(key).lower(): part for key, part in value.items()} if isinstance(value, Mapping) else {}
    if "mean" not in given:
        raise InputError(f"{name} must have a 'mean:' line under it, not {short_repr(value)}")
    return validate(Ms, given["mean"], f"the time of {name}")


def read_authors(values: Mapping[Any, Any]) -> CostTable:
    pairs = ((key_of(_layer(name)), _mean(name, value)) for name, value in values.items())
    return CostTable("ms", layers=unique_keys(pairs), origin="authors")
