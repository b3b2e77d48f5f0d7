import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from tests.data.files import make_folder, make_shard, numbers, read_all, take
from zoo.data import Augment, eval_batches, load_data, train_batches
from zoo.data.augment import shift
from zoo.errors import InputError

PLAIN = Augment(crop=False, flip=False)
HEAVY = Augment(rand_augment="rand-m9-n2-mstd0.5")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    make_folder(root, {"train/a": 12, "train/b": 11, "val/a": 3, "val/b": 2}, size=32)
    return str(root)


@pytest.fixture(params=["memory", "memory enlarged", "files", "files enlarged", "shards"])
def data(request, folder, tmp_path):
    kind, _, enlarged = request.param.partition(" ")
    shard = make_shard(tmp_path / "a.tar", {number: number % 3 for number in range(26)})
    return load_data({"memory": None, "files": folder, "shards": str(shard)}[kind], image_size=72 if enlarged else None)


def joined(batches):
    return torch.cat([torch.cat([b.images.flatten(1), b.labels[:, None]], 1) for b in batches])


def generator_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def test_global_batch_is_the_same_for_any_start_workers_and_ranks(data):
    options = {"batch_size": 7, "augment": HEAVY}
    expected = take(8, data, **options)
    assert torch.equal(joined(take(4, data, start=4, workers=2, **options)), joined(expected[4:]))
    for world_size in (2, 3, 7):
        ranks = []
        for rank in range(world_size):
            random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
            ranks.append(take(6, data, start=2, rank=rank, world_size=world_size, **options))
        for slices, whole in zip(zip(*ranks, strict=True), expected[2:], strict=True):
            assert {len(part.labels) for part in slices} <= {7 // world_size, -(-7 // world_size)}
            assert torch.equal(joined(slices), joined([whole]))
    assert not torch.equal(joined(take(8, data, seed=1, **options)), joined(expected))


@pytest.mark.parametrize("workers", [0, 1])
def test_global_generators_do_not_move(folder, workers):
    before = generator_states()
    data = load_data(folder, image_size=72, search=True)
    take(2, data, batch_size=4, augment=Augment(rand_augment="rand-tweights"), workers=workers)
    list(eval_batches(data, data.val, batch_size=2, workers=workers))
    assert generator_states() == before


def test_each_epoch_is_a_new_order_with_no_image_twice(folder):
    data = load_data(folder)
    batches = take(8, data, batch_size=5, augment=PLAIN)
    first, second = ([n for batch in epoch for n in numbers(batch.images)] for epoch in (batches[:4], batches[4:]))
    assert len(set(first)) == len(set(second)) == 20 and first != second
    assert [label for batch in batches for label in batch.labels.tolist()] == [int(n >= 12) for n in first + second]


def test_a_far_start_costs_nothing(sample):
    (alone,) = take(1, sample, batch_size=4, start=10**15 + 1)
    assert torch.equal(alone.images, take(2, sample, batch_size=4, start=10**15)[1].images)


def test_a_split_smaller_than_the_batch_is_repeated_to_fill_it(folder):
    data = load_data(folder)
    (batch,) = take(1, data, data.val, batch_size=15, augment=PLAIN)
    assert sorted(numbers(batch.images)) == sorted([*range(23, 28)] * 3)


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_evaluation_counts_each_image_once_even_with_more_ranks_than_images(folder, world_size):
    data = load_data(folder)
    ranks = [eval_batches(data, data.val, batch_size=2, rank=r, world_size=world_size) for r in range(world_size)]
    assert [n for batches in ranks for batch in batches for n in numbers(batch.images)] == [*range(23, 28)]


def test_evaluation_of_images_in_memory_is_the_same_on_any_number_of_ranks(sample):
    shared = [b for r in range(3) for b in eval_batches(sample, sample.test, batch_size=128, rank=r, world_size=3)]
    assert np.array_equal(torch.cat([b.images for b in shared])[:, 0], sample.test.store.pixels[..., 0])
    assert np.array_equal(torch.cat([b.labels for b in shared]), sample.test.store.labels)


@pytest.mark.parametrize(("size", "reach"), [(28, 2), (32, 4)])
def test_small_images_are_shifted_to_every_offset_in_reach_and_no_further(folder, size, reach):
    data = load_data(folder, image_size=size)
    data = dataclasses.replace(data, train=dataclasses.replace(data.train, indices=np.array([0])))
    padded = pad(read_all(data, data.train)[0][0], (reach,) * 4)
    offsets = range(2 * reach + 1)
    expected = {padded[:, y : y + size, x : x + size].numpy().tobytes() for y in offsets for x in offsets}
    (batch,) = take(1, data, batch_size=700, augment=Augment(flip=False))
    assert {image.numpy().tobytes() for image in batch.images} == expected


@pytest.mark.parametrize(
    ("usual", "asked", "flips"), [(True, None, 1), (False, None, 0), (False, True, 1), (True, False, 0)]
)
def test_half_the_images_are_mirrored_if_the_data_or_the_user_wants_it(sample, usual, asked, flips):
    data = dataclasses.replace(sample, flip=usual)
    plain = take(1, data, batch_size=400, augment=PLAIN)[0].images
    images = take(1, data, batch_size=400, augment=Augment(crop=False, flip=asked))[0].images
    changed = (images != plain).flatten(1).any(1)
    assert torch.equal(images[changed], plain[changed].flip(3))
    assert 160 < changed.sum() < 240 if flips else not changed.any()


@pytest.mark.parametrize("augment", [Augment(flip=False), Augment(False, False, "rand-m9-p1-n3")])
def test_each_copy_of_an_image_is_augmented_in_its_own_way(folder, augment):
    data = load_data(folder, image_size=72)
    batches = take(2, data, data.val, batch_size=15, augment=augment)
    assert batches[0].images.shape == (15, 3, 72, 72)
    assert len({image.numpy().tobytes() for batch in batches for image in batch.images}) >= 28


def test_augmenting_leaves_the_stored_images_alone(sample):
    before = sample.train.store.pixels.copy()
    take(1, sample, batch_size=64, augment=Augment(crop=False, rand_augment="rand-m9"))
    assert np.array_equal(sample.train.store.pixels, before)


@pytest.mark.parametrize(
    "config", ["", "m9", "rand-m", "rand-q3", "rand-m9.5", "rand-p2", "rand-tx", "rand-n99-tweights", 9]
)
def test_a_mistyped_rand_augment_is_refused_at_once(config):
    with pytest.raises(InputError, match=r"like rand-m9-n2-mstd0\.5"):
        Augment(rand_augment=config)


@pytest.mark.parametrize(
    "options", [{"batch_size": 2, "world_size": 3}, {"batch_size": 0}, {"batch_size": 2, "workers": -1}]
)
def test_impossible_batches_are_refused_before_the_first_is_asked_for(sample, options):
    with pytest.raises(InputError, match=r"--batch-size|workers"):
        train_batches(sample, sample.train, seed=0, **options)


def test_a_given_shift_moves_that_far_and_mirrors_the_edges():
    pixels, corner = np.arange(1, 17, dtype=np.uint8).reshape(1, 4, 4, 1), np.zeros((1, 2))
    assert shift(pixels, corner, 1)[0, :2, :, 0].tolist() == [[6, 5, 6, 7], [2, 1, 2, 3]]
    assert np.array_equal(shift(pixels, corner, 0), pixels) and shift(pixels, corner, 32)[0, 0, 0] == 16


def test_small_images_are_decoded_once_and_give_the_batches_that_files_do(folder, monkeypatch):
    data = load_data(folder)
    kept = take(12, data, batch_size=7)
    with monkeypatch.context() as patches:
        patches.setattr("zoo.data.batches.read_image", None)
        assert torch.equal(joined(take(12, data, batch_size=7)), joined(kept))
    monkeypatch.setattr("zoo.data.batches.MAX_KEPT_BYTES", 0)
    assert torch.equal(joined(take(12, data, batch_size=7, workers=0)), joined(kept))


def test_an_image_is_flipped_in_every_other_epoch(sample):
    split = dataclasses.replace(sample.train, indices=sample.train.indices[:1])
    first, second, third = (b.images for b in take(3, sample, split, batch_size=1, augment=Augment(crop=False)))
    assert torch.equal(first, third) and torch.equal(first.flip(-1), second) and not torch.equal(first, second)
