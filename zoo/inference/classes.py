"""Which of a model's outputs each class of some data is, and what the outputs are called."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key

from zoo.errors import InputError
from zoo.inference.saved import Saved
from zoo.pretrained.catalog import imagenet_labels
from zoo.util.checks import some


def output_names(saved: Saved) -> list[str]:
    count, names = saved.model.num_classes, saved.model.pretrained_cfg.get("label_names")
    if not names and saved.place is None:
        names = imagenet_labels(saved.name, count)
    return list(names or map(str, range(count)))


def _synsets(names: Sequence[str] | None, count: int) -> list[str] | None:
    """The WordNet ids of the outputs, if they may be ImageNet's: they have its class names, or none."""
    if not (subset := infer_imagenet_subset({"num_classes": count})):
        return None
    imagenet = ImageNetInfo(subset)
    return imagenet.label_names() if not names or list(names) == list(imagenet.label_descriptions()) else None


def _in_timms_order(every: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """Folders as timm numbers them: c2 before c10, whatever the case. A data set with its own order keeps it."""
    order = sorted(every, key=natural_key) if list(every) == sorted(every) else list(every)
    other = "" if order == list(every) else f". torchvision's would be {some(every)}: to say which, save label names"
    warn(f"the model's classes have no names, so the data's are taken in timm's order: {some(order)}{other}")
    return order


def _loose(name: str) -> str:
    """No folder can be called T-shirt/top."""
    return re.sub(r"[\s/:_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _by_name(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    exact, loose = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[unicodedata.normalize("NFC", name)].append(index)
        loose[_loose(name)].append(index)
    matches = {name: exact.get(name) or loose.get(_loose(name), []) for name in classes}
    if unknown := [repr(name) for name, found in matches.items() if not found]:
        raise InputError(
            f"the data has classes that the model lacks: {some(unknown)}. The model's are "
            f"{some(map(repr, names), 10)}. Rename or remove those classes."
        )
    if twice := [repr(name) for name, found in matches.items() if len(found) > 1]:
        raise InputError(f"more than one of the model's classes is called {some(twice)}. Label the data by number.")
    return [matches[name][0] for name in classes]


def match(classes: Sequence[str], every: Sequence[str], model: Any, warn: Callable[[str], None]) -> list[int]:
    """An output for each of `classes`, which are those of the data's (`every`) that have images to score."""
    names, count = model.pretrained_cfg.get("label_names"), model.num_classes
    numbered = all(re.fullmatch("[0-9]{1,18}", name) for name in classes)
    # One folder for each output, such as 1 to 102, is a list of names like any other.
    one_each = not names and len(every) == count and not all(name.isdecimal() and int(name) < count for name in every)
    if numbered and not one_each and not any(name.isdecimal() for name in names or ()):
        if beyond := [name for name in classes if int(name) >= count]:
            raise InputError(f"the data has classes that the model lacks: {some(beyond)}. It has 0 to {count - 1}.")
        if names:
            warn(f"the data's classes are numbers, so they are taken as the model's, from 0 for {names[0]!r}")
        return [int(name) for name in classes]
    if all(re.fullmatch(r"n\d{8}", name) for name in classes) and (synsets := _synsets(names, count)):
        return _by_name(classes, synsets)
    if names:
        return _by_name(classes, names)
    if len(every) != count:
        raise InputError(
            f"the model has {count:,} classes with no names, and the data has {len(every):,}: "
            f"{some(map(repr, every))}. Name each class by the number of its output."
        )
    places = {name: index for index, name in enumerate(_in_timms_order(every, warn))}
    return [places[name] for name in classes]
