"""Which of a model's outputs each class of some data is, and what the outputs are called."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from zoo.data.identity import some
from zoo.errors import InputError
from zoo.inference.saved import Saved

_IMAGENET_CLASSES = 1000


def _imagenet() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo("imagenet-1k")


def output_names(saved: Saved) -> list[str]:
    model = saved.model
    if names := model.pretrained_cfg.get("label_names"):
        return list(names)
    published = saved.place is None and ("://" not in saved.name) and not re.match("hf.hub:(?!timm/)", saved.name)
    if published and model.num_classes == _IMAGENET_CLASSES:
        return list(_imagenet().label_descriptions())
    return [str(index) for index in range(model.num_classes)]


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
    if numbered and not any(name.isdecimal() for name in names or ()):
        if beyond := [name for name in classes if int(name) >= count]:
            raise InputError(f"the data has classes that the model lacks: {some(beyond)}. It has 0 to {count - 1}.")
        if names:
            warn(f"the data's classes are numbers, so they are taken as the model's, from 0 for {names[0]!r}")
        return [int(name) for name in classes]
    if names:
        return _by_name(classes, names)
    if count == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in classes):
        return _by_name(classes, _imagenet().label_names())
    if len(every) != count:
        raise InputError(
            f"the model has {count:,} classes with no names, and the data has {len(every):,}: "
            f"{some(map(repr, every))}. Name each class by the number of its output."
        )
    warn("the model's classes have no names, so the data's are taken in their own order, which for folders is sorted")
    places = {name: index for index, name in enumerate(every)}
    return [places[name] for name in classes]
