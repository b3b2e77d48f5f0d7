"""Batches for training and evaluation. Each is a function of its number, so resuming needs no stored state."""

import functools
import sys
from collections.abc import Generator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image

from zoo.data.augment import Augment, Framing, centre_crop, rand_augment, random_resized_crop, shift
from zoo.data.dataset import Data, Split, generator
from zoo.data.decode import CorruptImage, read_image
from zoo.data.depth import to_bytes
from zoo.data.stores import MemoryStore, Store
from zoo.data.workers import default_workers, prefetch
from zoo.errors import InputError
from zoo.util.console import printable

MAX_SUBSTITUTES = 100
MAX_KEPT_BYTES = 256 << 20  # Of each store's decoded images, in each rank. Decoding costs as much as a small network.
Pixels = Image.Image | np.ndarray
_DECODED: "WeakKeyDictionary[Store, dict[object, dict[int, Pixels]]]" = WeakKeyDictionary()
_USUAL = Augment()


@dataclass(frozen=True, eq=False)
class Batch:
    images: torch.Tensor  # uint8, NCHW
    labels: torch.Tensor  # int64
    skipped: tuple[str, ...] = ()  # the corrupt files that were met

    def pin_memory(self) -> "Batch":
        return Batch(self.images.pin_memory(), self.labels.pin_memory(), self.skipped)


def steps_per_epoch(split: Split, batch_size: int) -> int:
    return max(1, len(split) // batch_size)


def train_batches(
    data: Data,
    split: Split,
    *,
    batch_size: int,
    seed: int,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    augment: Augment = _USUAL,
    workers: int | None = None,
    pin_memory: bool = False,
    balance: bool = False,
) -> Generator[Batch, None, None]:
    """This rank's slice of global batches `start`, `start + 1` and so on, without end.

    Every batch is full: a split smaller than `batch_size` is repeated. Close the generator to stop its workers.
    With `balance`, each epoch holds every class equally often.
    """
    _check(batch_size, rank, world_size, workers)
    if batch_size < world_size:
        raise InputError(f"a batch of {batch_size} cannot be shared by {world_size} ranks. Raise --batch-size.")
    if start < 0:
        raise ValueError(f"the first step cannot be negative, and is {start}")
    if workers is None:
        workers = 0 if _is_in_memory(data, split) and not augment.rand_augment else default_workers(world_size)
    make = _Training(data, split, batch_size, seed, _share(batch_size, rank, world_size), augment, balance)
    return prefetch(make, range(start, sys.maxsize), workers, pin_memory)


def eval_batches(
    data: Data,
    split: Split,
    *,
    batch_size: int,
    rank: int = 0,
    world_size: int = 1,
    workers: int | None = None,
    pin_memory: bool = False,
) -> Generator[Batch, None, None]:
    """This rank's share of the split, unpadded, in batches of its share of the global `batch_size`.

    Ranks may get different numbers of batches, or none. A batch whose files were all skipped has no images.
    """
    _check(batch_size, rank, world_size, workers)
    indices = split.indices[_share(len(split), rank, world_size)]
    size = -(-batch_size // world_size)
    starts = range(0, len(indices), size)
    if workers is None:
        workers = 0 if _is_in_memory(data, split) or len(starts) < 2 else default_workers(world_size)
    make = functools.partial(_eval_batch, data, split, indices, size)
    return prefetch(make, starts, min(workers, len(starts)), pin_memory)


def to_device(batch: Batch, data: Data, device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor]:
    """Normalised float32 channels-last images, and labels. Only bytes are copied; the device does the arithmetic."""
    images = batch.images.to(device, non_blocking=True).to(torch.float32, memory_format=torch.channels_last)
    mean, std = _statistics(tuple(data.mean), tuple(data.std), images.device)
    return images.sub_(mean).div_(std), batch.labels.to(device, non_blocking=True)


@functools.lru_cache(maxsize=16)
def _statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    both = 255 * torch.tensor([mean, std], dtype=torch.float32, device="cpu")
    return both.view(2, -1, 1, 1).to(device, non_blocking=True).unbind()


def _check(batch_size: int, rank: int, world_size: int, workers: int | None) -> None:
    if batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, and is {batch_size}.")
    if workers is not None and workers < 0:
        raise InputError(f"the number of workers must be 0 or more, and is {workers}.")
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} among {world_size}")


def _share(count: int, rank: int, world_size: int) -> slice:
    each, extra = divmod(count, world_size)
    first = rank * each + min(rank, extra)
    return slice(first, first + each + (rank < extra))


def _is_ready(data: Data, split: Split) -> bool:
    """Whether the images lie in memory in their final shape, so that a whole batch is one indexing."""
    if data.framing not in (None, Framing.of_training(data.image_size)):
        return False
    shape = (data.image_size, data.image_size, data.channels)
    return isinstance(split.store, MemoryStore) and split.store.pixels.shape[1:] == shape and data.shifts


def _kept(data: Data, store: Store) -> dict[int, Pixels] | None:
    """The small images that were decoded before, by index. None if all of the store's would take too much memory."""
    if not data.shifts or len(store.labels) * data.channels * data.image_size**2 > MAX_KEPT_BYTES:
        return None
    return _DECODED.setdefault(store, {}).setdefault(
        (data.channels, data.crop, tuple(data.mean), str(data.pixel_range)), {}
    )


def _is_in_memory(data: Data, split: Split) -> bool:
    """Whether workers would have nothing to do, at least after the first epoch."""
    return _is_ready(data, split) or _kept(data, split.store) is not None


def _framed(data: Data, image: Image.Image) -> Image.Image:
    is_usual = data.framing is None and data.crop_mode == "center" and not data.whole_images
    return centre_crop(image, data.image_size) if is_usual else data.crop.apply(image, data.mean)


def _stack(data: Data, images: list[Pixels]) -> np.ndarray:
    pixels = np.array([np.asarray(image) for image in images], np.uint8)
    sides = (data.framing.height, data.framing.width) if data.framing else (data.image_size, data.image_size)
    return pixels.reshape(len(images), *sides, data.channels)


def _batch(pixels: np.ndarray, labels: np.ndarray, skipped: list[str]) -> Batch:
    images = torch.from_numpy(np.ascontiguousarray(pixels)).permute(0, 3, 1, 2)
    return Batch(images, torch.from_numpy(labels.astype(np.int64)), tuple(skipped))


def _eval_batch(data: Data, split: Split, share: np.ndarray, size: int, first: int) -> Batch:
    store, indices = split.store, share[first : first + size]
    if isinstance(store, MemoryStore) and _is_ready(data, split):
        return _batch(to_bytes(store.pixels[indices], data.pixel_range), store.labels[indices], [])
    images, kept, skipped, decoded = [], [], [], _kept(data, store)
    decoded = {} if decoded is None else decoded
    for index in indices.tolist():
        try:
            if index not in decoded:
                image = read_image(store, index, data.channels, data.image_size, data.pixel_range)
                decoded[index] = np.asarray(_framed(data, image))
            images.append(decoded[index])
            kept.append(index)
        except CorruptImage as error:
            if not data.skip_corrupt:
                raise
            skipped.append(error.path)
    return _batch(_stack(data, images), store.labels[kept], skipped)


def _balanced(split: Split, rng: np.random.Generator) -> np.ndarray:
    """As many images as the split has, with the classes taking turns. A class repeats only once it is used up."""
    shuffled = rng.permutation(split.indices)
    labels = split.store.labels[shuffled]
    by_class, counts = shuffled[np.argsort(labels, kind="stable")], np.unique(labels, return_counts=True)[1]
    turn, place = np.divmod(np.arange(len(split)), len(counts))
    classes = rng.permutation(len(counts))[place]
    return by_class[(np.cumsum(counts) - counts)[classes] + turn % counts[classes]]


@dataclass
class _Training:
    """Makes this rank's share of any training step's batch."""

    data: Data
    split: Split
    batch_size: int
    seed: int
    share: slice
    augment: Augment
    balance: bool
    _shuffled: tuple[int, np.ndarray] | None = None  # the latest epoch and its order

    def __call__(self, step: int) -> Batch:
        data, store, augment = self.data, self.split.store, self.augment
        indices, skipped = self._indices(step), list[str]()
        if isinstance(store, MemoryStore) and _is_ready(data, self.split):
            pixels = to_bytes(store.pixels[indices], data.pixel_range)
        else:
            images, decoded = list[Pixels](), _kept(data, store)
            for row, position in enumerate(range(self.batch_size)[self.share]):
                if decoded and (known := decoded.get(int(indices[row]))) is not None:
                    images.append(known)
                    continue
                rng = self._generator("image", step, position)
                indices[row], image = self._read(int(indices[row]), rng, skipped)
                if augment.crop and not data.shifts:
                    if data.crop_mode == "squash":
                        image = image.resize(
                            (min(max(image.size), 4 * data.image_size),) * 2, Image.Resampling.BILINEAR
                        )
                    images.append(random_resized_crop(image, data.image_size, rng))
                else:
                    images.append(np.asarray(_framed(data, image)))
                    if decoded is not None:
                        decoded[int(indices[row])] = images[-1]
            pixels = _stack(data, images)
        # Drawn for the global batch, so that an image's numbers do not depend on which rank has it.
        draws = self._generator("batch", step).random((self.batch_size, 4))[self.share]
        if augment.crop and data.shifts:
            pixels = shift(pixels, draws[:, :2], augment.shift)
        epoch = step // steps_per_epoch(self.split, self.batch_size)
        if data.flip if augment.flip is None else augment.flip:
            # Each image is flipped in every other epoch (Jordan, 2024), so none is seen one way twice running.
            flipped = (self._flipped_first[indices] + epoch) % 2 == 1
            pixels[flipped] = pixels[flipped].take(np.arange(data.image_size)[::-1], axis=2)
        if augment.turn:  # The skip in every fourth epoch brings each turn together with each flip.
            turns = (self._turned_first[indices] + epoch + epoch // 4) % 4
            for count in (1, 2, 3):
                pixels[turns == count] = np.rot90(pixels[turns == count], count, (1, 2))
        if augment.rand_augment:
            rand_augment(pixels, augment.rand_augment, data.mean, draws[:, 3])
        return _batch(pixels, store.labels[indices], skipped)

    @functools.cached_property
    def _flipped_first(self) -> np.ndarray:
        return self._generator("flips").integers(2, size=len(self.split.store.labels))

    @functools.cached_property
    def _turned_first(self) -> np.ndarray:
        return self._generator("turns").integers(4, size=len(self.split.store.labels))

    def _generator(self, purpose: str, *counters: int) -> np.random.Generator:
        return generator(self.seed, f"{self.split.name} {purpose}", *counters)

    def _indices(self, step: int) -> np.ndarray:
        epoch, number = divmod(step, steps_per_epoch(self.split, self.batch_size))
        if self._shuffled is None or self._shuffled[0] != epoch:
            rng = self._generator("order", epoch)
            self._shuffled = epoch, rng.permutation(_balanced(self.split, rng) if self.balance else self.split.indices)
        positions = number * self.batch_size + np.arange(self.batch_size)[self.share]
        return self._shuffled[1].take(positions, mode="wrap")

    def _read(self, index: int, rng: np.random.Generator, skipped: list[str]) -> tuple[int, Image.Image]:
        data = self.data
        for _ in range(MAX_SUBSTITUTES):
            try:
                return index, read_image(self.split.store, index, data.channels, data.image_size, data.pixel_range)
            except CorruptImage as error:
                if not data.skip_corrupt:
                    raise
                skipped.append(error.path)
                last = f"{error.path}: {error.reason}"
                index = int(rng.choice(self.split.indices))
        problem = f"{MAX_SUBSTITUTES} {self.split.name} images in a row cannot be read, too many for --skip-corrupt"
        raise InputError(printable(f"{problem}. The last is {last}. Check that the data is complete and mounted."))
