"""The user's own torch data sets and loaders, opened as splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from router.tensors import tensors_in
from zoo.data import Split
from zoo.data.dataset import MAX_HELD_OUT, generator
from zoo.errors import InputError, naming

NAMES = ("train", "val", "test")
MAX_STREAMED = 1_000_000  # Samples of an iterable data set, which is read into memory.
_WHOLE = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)
_LABELS = ("labels", "label", "targets", "target")


@dataclass(frozen=True)
class Reader:
    """A data set, with the function that makes a batch of its samples."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def batch(self, indices: Sequence[int]) -> tuple[Any, Any]:
        """The model's inputs, and the targets: a sample's last part, or in a dict its labels."""
        parts = self.collate([self.dataset[index] for index in indices])
        if isinstance(parts, Mapping) and (key := next((key for key in _LABELS if key in parts), None)):
            return {name: value for name, value in parts.items() if name != key}, parts[key]
        if not isinstance(parts, list | tuple) or len(parts) < 2:
            raise InputError("a sample must be (inputs, target), (input, ..., target), or a dict that has 'labels'")
        inputs = parts[0] if len(parts) == 2 else parts[:-1]
        return tuple(inputs) if isinstance(inputs, list) else inputs, parts[-1]


@dataclass(frozen=True)
class Samples:
    """Disjoint splits, whose stores are `Reader`s."""

    name: str
    identity: dict[str, Any]
    train: Split
    arch: Split | None
    val: Split
    test: Split | None
    classes: tuple[str, ...] = ()
    image_size = notice = None

    @property
    def identity_now(self) -> dict[str, Any]:
        return self.identity

    def describe(self) -> list[str]:
        splits = (self.train, self.arch, self.val, self.test)
        return [f"Data: {self.name}; {', '.join(f'{len(each):,} {each.name}' for each in splits if each)} samples."]

    def preprocessing(self) -> dict[str, Any]:
        return {}


def by_split(source: Any) -> dict[str, Any] | None:
    """The data sets or loaders in what the user gave, by split. None if it is anything else."""
    given = source if isinstance(source, list | tuple | Mapping) else [source]
    parts = dict(given) if isinstance(given, Mapping) else dict(zip(NAMES, given, strict=False))
    are_data = all(isinstance(part, Dataset | DataLoader) for part in parts.values())
    return parts if are_data and "train" in parts and len(parts.keys() & NAMES) == len(given) else None


def _split(name: str, source: Any) -> Split:
    """Batches are drawn by their number, so that a run resumes exactly: of a loader, only the samples count."""
    loader = source if isinstance(source, DataLoader) else DataLoader(source)
    dataset: Any = loader.dataset
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(dataset, IterableDataset):
        dataset, sampler = list(islice(dataset, MAX_STREAMED + 1)), None
        if len(dataset) > MAX_STREAMED:
            raise InputError(f"an IterableDataset is read into memory, and may have {MAX_STREAMED:,} samples at most")
    elif not isinstance(sampler, (*_WHOLE, torch_data.SubsetRandomSampler)):
        raise InputError(
            "the trainer draws its own batches, so it cannot follow this loader's sampler. Give the data set, or "
            "keep the loader in a loop of your own with zoo.Searcher."
        )
    indices = np.unique(np.asarray(getattr(sampler, "indices", range(len(dataset))), np.int64))
    if not len(indices):
        raise InputError("it has no samples")
    store: Any = Reader(dataset, loader.collate_fn)
    for tensor in tensors_in(store.batch(indices.take(range(3), mode="wrap").tolist())) or [torch.zeros(())]:
        if tensor.shape[:1] != (3,):
            raise InputError(
                f"a batch must hold tensors with its samples first, but one of 3 has {tuple(tensor.shape)}"
            )
    return Split(name, store, indices)


def open_samples(source: Any, seed: int, search: bool) -> Samples:
    """A tenth of the training samples is held out for validation, unless that is given, and a tenth for a search."""
    splits = {}
    for name, part in (by_split(source) or {}).items():
        with naming(f"the {name} data"):
            splits[name] = _split(name, part)
    train, wanted = splits["train"], ["val"] * ("val" not in splits) + ["arch"] * search
    if len(train) <= len(wanted):
        raise InputError(f"the train data has {len(train)} sample(s): too few to hold out {' and '.join(wanted)}")
    order, count = generator(seed, "hold out").permutation(train.indices), min(len(train) // 10 or 1, MAX_HELD_OUT)
    for at, name in enumerate(wanted):
        splits[name] = replace(train, name=name, indices=np.sort(order[at * count : (at + 1) * count]))
    splits["train"] = replace(train, indices=np.sort(order[len(wanted) * count :]))
    store: Any = train.store
    identity: dict[str, Any] = {f"{name} samples": len(split) for name, split in splits.items()}
    identity["types"] = [str(tensor.dtype) for tensor in tensors_in(store.batch(train.indices[:1].tolist()))]
    name = type(store.dataset).__name__
    return Samples(name, identity, splits["train"], splits.get("arch"), splits["val"], splits.get("test"))
