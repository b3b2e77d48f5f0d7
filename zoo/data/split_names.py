"""What the name of a folder or a table says: which split it is, or that it is no class."""

import re
from functools import lru_cache
from typing import NamedTuple

_WORDS = {"train": "train(ing|val)?", "val": "val(id(ation)?)?", "test": "test(ing)?"}
_FILLER = "(data)?set|data|images?|imgs?|labels?|folder|dir|split|part"
_NO_CLASS = "images?|imgs?|unknown|unlabell?ed"


class Named(NamedTuple):
    """`seg_train` is the split `train`, with `seg` as the `rest`. `TrainImages_2` has no rest."""

    split: str | None
    rest: str


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(4096)
def parse(name: str) -> Named:
    splits, rest = set(), []
    for word in _words(name):
        found = [split for split, spelt in _WORDS.items() if re.fullmatch(f"({spelt})({_FILLER})?", word)]
        splits.update(found)
        rest += [] if found or re.fullmatch(_FILLER, word) else [word]
    split = "train" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else None
    return Named(split, " ".join(rest))


def split_of_path(path: str) -> str | None:
    """The split that the first such folder of a file's relative path names."""
    return next(filter(None, (parse(folder).split for folder in path.split("/")[:-1])), None)


def is_no_class(name: str) -> bool:
    """Whether a folder that lies alone in a split only holds its images, as `test/images` and `test/test` do."""
    return bool(re.fullmatch(_NO_CLASS, name.lower()) or (parse(name).split and not parse(name).rest))


def is_storage(name: str) -> bool:
    """Whether the name suggests a share of the images, as `images_002` and `part0` do, and not a kind of image."""
    words = _words(name)
    kinds = f"{_FILLER}|photos|jpe?g(images)?|png|batch|shard|chunk|fold"
    return is_no_class(name) or any(re.fullmatch(kinds, word) for word in words)


def is_masks(name: str) -> bool:
    return bool(re.search("mask|annot|segment|trimap|ground.?truth|^labels?$", name.lower()))


def is_aside(name: str) -> bool:
    """Whether a folder beside a split is one of the usual extras."""
    return is_storage(name) or is_masks(name) or bool(re.search("pred|extra|sample|meta|eval|infer", name.lower()))
