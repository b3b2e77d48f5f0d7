"""A folder as it unpacks: class folders, tables of labels or labels in file names, with or without splits."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.labels_file import ANNOTATIONS, OWN_TABLES, TABLE_FOLDERS, Labels, read_rows, split_of_table
from zoo.data.layout import Place, as_classes, find_places, image_folders, loose_images, refuse_masks, unwrapped
from zoo.data.listing import children, walk
from zoo.data.parts import Listed, Part, Row, assemble
from zoo.data.split_names import is_no_class, is_storage, parse
from zoo.data.stores import canonical
from zoo.data.tables import NoLabels
from zoo.errors import InputError
from zoo.util.checks import some

_LAYOUT = "Put the images in a folder for each class, as in train/cat/1.jpg or cat/1.jpg."
_OR_LABELS = "Or list each file and its label in a CSV file, and give that as --data."


def _tables_in(folder: str) -> list[str]:
    names = [name for name in children(folder)[1] if name.lower().endswith((".csv", ".tsv", ".jsonl", ANNOTATIONS))]
    return [os.path.join(folder, name) for name in names if not re.search("submi|^sample", name.lower())]


def _tables(top: str, root: str) -> Iterator[tuple[str, str | None]]:
    """Each table that may hold labels, with its split: from `top` down to `root`, and in the splits' folders there."""
    levels = [root]
    while levels[-1] != top:
        levels.append(os.path.dirname(levels[-1]))
    for level in levels:
        beside = [os.path.join(level, name) for name in children(level)[0] if TABLE_FOLDERS.fullmatch(name)]
        for path in (
            path
            for folder in (level, *beside)
            if folder == level or folder not in levels
            for path in _tables_in(folder)
        ):
            yield path, None if os.path.basename(path) in OWN_TABLES else split_of_table(path)
    for name in image_folders(root):
        folder, split = os.path.join(root, name), parse(name).split
        while split:
            yield from ((path, split_of_table(path) or split) for path in _tables_in(folder))
            if len(inner := image_folders(folder)) != 1:
                break
            folder = os.path.join(folder, inner[0])


def _has_classes(place: Place | None) -> bool:
    return place is not None and not (len(place.classes) < 2 and all(map(is_no_class, place.classes)))


def _pairs(place: Place, listed: Listed) -> set[tuple[str, str]]:
    """Each label of the rows inside the place, with each class folder that holds one. A loose image has ""."""
    inside = os.path.join(os.path.relpath(place.root, listed.root), "").removeprefix("./")
    if inside.startswith(".."):  # The table lies in one of the place's folders.
        return {(row.label, os.path.basename(listed.root)) for row in listed.rows}
    rows = (row for row in listed.rows if row.name.startswith(inside))
    return {(row.label, place.classes.get(row.name.removeprefix(inside).partition("/")[0], "")) for row in rows}


def _judge(train: Place, found: dict[str, Labels], has_splits: bool) -> dict[str, str] | None:
    """Between class folders and tables. None if a table has the labels, else the class folder of each table's label.

    Tables that have nothing to say of these images leave `found`.
    """
    renamed: dict[str, str] | None = {}
    for path, labels in list(found.items()):
        if "train" not in labels.parts:
            continue
        names = dict(pairs := _pairs(train, labels.parts["train"]))
        if pairs and len(names) == len(pairs) == len(set(names.values())) and all(names.values()):
            # The two agree, but only the table may have the splits.
            renamed = names if renamed is not None and (has_splits or len(labels.parts) == 1) else None
        elif pairs and all(is_storage(folder) for _, folder in pairs):
            renamed = None
        elif not pairs or labels.guessed:
            del found[path]
        elif os.path.basename(path) in OWN_TABLES:
            renamed = None
        else:
            raise InputError(
                f"the classes can be read in two ways. Either they are the labels in {path}: then give that file "
                f"as --data. Or they are the folders {some(train.classes)}: then move that file away."
            )
    return renamed


def _only_table(split: str, found: dict[str, Labels]) -> Labels | None:
    """The table that labels a split. One that is named for the split wins over one that is not."""
    having = [path for path, labels in found.items() if split in labels.parts]
    having = [path for path in having if split_of_table(path) == split] or having
    if len({tuple(row[1:] for row in found[path].parts[split].rows) for path in having}) > 1:
        raise InputError(f"the {split} labels could be those in {' or those in '.join(having)}. Give one as --data.")
    return found[having[0]] if having else None


def _choose(places: dict[str, Place], found: dict[str, Labels], notes: list[str]) -> dict[str, Part]:
    """For each split, its class folders or its rows. Folders that only store the images give way to a table."""
    parts: dict[str, Part] = {split: place for split, place in places.items() if place.classes}
    renamed = _judge(places["train"], found, len(places) > 1) if "train" in parts else {}
    if renamed is None:
        listed = {split for labels in found.values() for split in labels.parts}
        parts = {s: places[s] for s in parts if s not in listed and not all(map(is_storage, places[s].classes))}
        renamed = {}
    used: list[Labels] = []
    for split in ("train", "val", "test"):
        if split not in parts and (table := _only_table(split, found)) and table.goes_with(next(iter(used), None)):
            rows = [row._replace(label=renamed.get(row.label, row.label)) for row in table.parts[split].rows]
            parts[split] = table.parts[split]._replace(rows=rows)
            used += [] if table in used else [table]
    notes += [note for table in used for note in table.notes]
    return parts


def _from_file_names(place: Place) -> Listed | None:
    """cat.0.jpg and dog.0.jpg. Other spellings, such as IMG_1.jpg and DSC_1.jpg, need not be labels at all."""
    names = list(filter(is_image_name, children(place.root)[1]))
    matches = [re.fullmatch(r"([^\W\d_][^.]*)\.\d+\.\w+", name) for name in names]
    rows = [Row(0, match[0], canonical(match[1]), "") for match in matches if match]
    counts = Counter(row.label for row in rows)
    return Listed(place.root, place.root, rows) if len(rows) == len(names) > len(counts) > 1 else None


def _unlabelled(root: str, problems: list[InputError]) -> InputError:
    if not any(map(is_image_name, walk(root))):
        packed = next((name for name in walk(root) if name.lower().endswith((".zip", ".7z", ".rar", ".parquet"))), None)
        return InputError(f"{root} has no images. {_LAYOUT}" + f" Those in {packed} must be unpacked." * bool(packed))
    tried = f" ({problems[0]})" if problems else ""
    return InputError(f"{root} has images but no class folders. {_LAYOUT} {_OR_LABELS}{tried}")


def read_folder(top: str, skip_corrupt: bool, needs_train: bool = True) -> Source:
    top, notes = os.path.abspath(top), list[str]()
    root, found, problems = unwrapped(top), {}, list[InputError]()
    for path, split in _tables(top, root):
        try:
            found[path] = read_rows(path, split, skip_corrupt)
        except InputError as error:
            problems.append(error)
    try:
        places = find_places(root, notes)
    except InputError:
        if not any("train" in labels.parts and not labels.guessed for labels in found.values()):
            raise
        places = {}  # A table has the labels, so the folders' names need not make sense.
    if not _has_classes(train := places.get("train")) and train:
        places["train"] = Place(train.root, {})
    parts = _choose(places, found, notes)
    for split, place in places.items():
        if split not in parts and (listed := _from_file_names(place)):
            parts[split] = listed
    _check(root, places, parts, problems, needs_train, notes)
    return assemble(top, parts, needs_train, notes)


def _check(
    root: str,
    places: dict[str, Place],
    parts: dict[str, Part],
    problems: list[InputError],
    needs_train: bool,
    notes: list[str],
) -> None:
    """Refuses what lacks labels, and notes what is left out. A broken table counts unless real classes make it moot."""
    lacking = [split for split in places if split not in parts]
    train = parts.get("train")
    if lacking or not isinstance(train, Place) or all(map(is_storage, train.classes)):
        for error in problems:
            if not isinstance(error, NoLabels):
                raise error
    for split in lacking:
        if split != "test" or not parts:
            raise _unlabelled(places[split].root, problems)
        notes.append(f"Left out {places[split].root}: its images have no labels, so they cannot be scored.")
    if needs_train and train is None:
        named = some(os.path.basename(place.root) for place in places.values())
        raise InputError(f"{root} has {named}, but no train folder with images. {_LAYOUT}")
    for part in parts.values():
        if isinstance(part, Place):
            refuse_masks(part)
            if loose := loose_images(part.root):
                notes.append(f"Left out {loose:,} image(s) in {part.root} that are in no class folder.")
    if isinstance(train, Listed):  # Its rows may name any folder.
        notes[:] = [note for note in notes if not note.endswith("not train, val or test.")]


def read_plain_folder(top: str) -> Source:
    """Each folder as a class, whatever its name or its content suggests."""
    return assemble(top := os.path.abspath(top), {"train": as_classes(unwrapped(top))}, True, [])
