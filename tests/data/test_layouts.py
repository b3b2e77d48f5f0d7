"""Well-known data sets, laid out as they unpack."""

import json
import shutil

import numpy as np
import pytest

from tests.data.files import labelled, make_folder, png, refusal, write
from zoo.data import load_data
from zoo.data.load import open_source

KINDS = ("cat", "dog", "frog")
NUMBERS = {"train": range(12), "val": range(20, 23), "test": range(30, 33), "other": range(40, 43)}


def kind(number):
    return KINDS[number % 3]


def images(root, **forms):
    """Each form is a split's file name, of the image's number `n`, its class `k` and its place `i` in the split."""
    for split, form in forms.items():
        for place, n in enumerate(NUMBERS[split]):
            write(root / form.format(n=n, k=kind(n), i=place, p=n % 2), png(n))


def table(path, header, **forms):
    hot = lambda n: ", ".join(str(int(kind(n) == each)) for each in KINDS)  # noqa: E731
    rows = [
        f.format(n=n, k=kind(n), i=i, p=n % 2, hot=hot(n), c=n % 3)
        for s, f in forms.items()
        for i, n in enumerate(NUMBERS[s])
    ]
    write(path, "\n".join([header, *rows]).strip().encode())


def check(source, *own):
    """The data has every image under its true class, and of val and test those in `own`."""
    data = load_data(str(source))
    truth = {split: {n: kind(n) for n in NUMBERS[split]} for split in NUMBERS}
    assert data.classes == KINDS
    assert labelled(data, data.train, *[data.val] * ("val" not in own)) == truth["train"]
    assert "val" not in own or labelled(data, data.val) == truth["val"]
    assert (data.test and labelled(data, data.test)) == (truth["test"] if "test" in own else None)
    return data


FOLDERS = {
    "Intel scenes": {
        "train": "seg_train/seg_train/{k}/",
        "test": "seg_test/seg_test/{k}/",
        "other": "seg_pred/seg_pred/",
    },
    "cats and dogs": {"train": "d/training_set/{k}/", "test": "d/test_set/{k}/", "other": "d/single_prediction/"},
    "Fruits 360": {"train": "Training/{k}/", "test": "Test/{k}/", "other": "test-multiple_fruits/"},
    "ASL alphabet": {"train": "asl_train/asl_train/{k}/", "other": "asl_test/asl_test/"},
    "GTSRB": {"train": "GTSRB/Final_Training/Images/{k}/", "other": "GTSRB/Final_Test/Images/"},
    "chest X-ray": {"train": "x/train/{k}/", "val": "x/val/{k}/", "test": "x/test/{k}/", "other": "x/x/train/{k}/"},
    "malaria": {"train": "cell_images/{k}/", "other": "cell_images/cell_images/{k}/"},
    "Food-11": {"train": "training/{k}/", "val": "validation/{k}/", "test": "evaluation/{k}/"},
    "camel case": {"train": "TrainSet/{k}/", "val": "Val Data/{k}/", "test": "testset2/{k}/"},
    "a wrapper with split words": {"train": "my_test_run/train/{k}/", "val": "my_test_run/valid/{k}/"},
    "splits inside classes": {"train": "{k}/train/", "test": "{k}/test/"},
    "test beside the classes": {"train": "{k}/", "test": "test/{k}/"},
    "Dogs vs. Cats": {"train": "train/train/{k}.", "other": "test1/test1/"},
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folders_read_as_they_unpack(tmp_path, name):
    images(tmp_path, **{split: folder + "{n}.jpg" for split, folder in FOLDERS[name].items()})
    data = check(tmp_path, *FOLDERS[name])
    assert ("Left out" in (data.notice or "")) == ("other" in FOLDERS[name])


@pytest.mark.parametrize(
    "names",
    [
        ("bullet_train", "cat", "test_tube"),
        ("invalid", "valid"),
        ("test1", "test2"),
        ("car", "train"),
        ("mask", "no_mask"),
    ],
)
def test_a_class_may_have_a_split_word_in_its_name(tmp_path, names):
    make_folder(tmp_path, dict.fromkeys(names, 3))
    assert load_data(str(tmp_path)).classes == names


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (("cat", "dog", "test"), "test is a split"),
        (("car", "ship", "train/fast", "train/slow"), "train is a split"),
        (("color/cat", "color/dog", "grey/cat", "grey/dog"), "each is a data set of its own, with cat, dog"),
    ],
)
def test_folders_with_two_readings_are_refused_and_the_advice_settles_it(tmp_path, folders, words):
    make_folder(tmp_path / "data", dict.fromkeys(folders, 3))
    classes = tuple(sorted({folder.partition("/")[0] for folder in folders}))
    message = refusal(tmp_path / "data")
    assert words in message and f"the classes are {', '.join(classes)}" in message
    shutil.move(tmp_path / "data", tmp_path / "train")
    assert load_data(str(tmp_path)).classes == classes


@pytest.mark.parametrize("folders", [("images", "annotations/trimaps"), ("train/images", "train/masks")])
def test_images_and_their_masks_are_not_two_classes(tmp_path, folders):
    make_folder(tmp_path, dict.fromkeys(folders, 3))
    assert "only describes images" in refusal(tmp_path)


KAGGLE = {
    "APTOS": ("train.csv", "id_code,diagnosis", "a{n},{k}", "train_images/a{n}.png", "test_images/b{n}.png"),
    "cassava": ("train.csv", "image_id,label", "{n}.jpg,{k}", "train_images/{n}.jpg", "test_images/{n}.jpg"),
    "CIFAR-10": ("trainLabels.csv", "id,label", "{i},{k}", "train/{i}.png", "test/{i}.png"),
    "dog breeds": ("labels.csv", "id,breed", "{n},{k}", "train/{n}.jpg", "test/{n}.jpg"),
    "cactus": ("train.csv", "id,has_cactus", "{n}.jpg,{k}", "train/train/{n}.jpg", "test/test/{n}.jpg"),
    "whales": ("train.csv", "Image,Id", "{n}.jpg,{k}", "train/{n}.jpg", "test/{n}.jpg"),
    "plant pathology": ("train.csv", "image_id,cat,dog,frog", "T_{n},{hot}", "images/T_{n}.jpg", "images/U_{n}.jpg"),
    "HAM10000": (
        "meta.csv",
        "lesion_id,image_id,dx,dataset",
        "h,I{n},{k},vidir",
        "part_{p}/I{n}.jpg",
        "part_0/{n}.jpg",
    ),
    "ids as floats": ("train.csv", "id,label", "{n}.0,{k}", "train/{n}.jpg", "test/{n}.jpg"),
    "lost zeros": ("labels.csv", "id,label", "{n},{k}", "{n:05}.jpg", "x{n}.jpg"),
    "ids with dots": ("labels/a.csv", "id,label", "1.2.{n},{k}", "images/1.2.{n}.png", "masks/1.2.{i}.png"),
    "another's paths": ("train.csv", "path,label", "C:\\me\\img\\{n}.jpg,{k}", "img/{n}.jpg", "old/{i}.jpg"),
}


@pytest.mark.parametrize("name", KAGGLE)
def test_a_table_of_ids_finds_its_images_whether_it_or_its_folder_is_named(tmp_path, name):
    file, header, row, train, test = KAGGLE[name]
    images(tmp_path, train=train, other=test)
    table(tmp_path / file, header, train=row)
    table(tmp_path / "sample_submission.csv", header, other=row)
    table(tmp_path / "test.csv", header.partition(",")[0] + ",sex", other="{n},m")
    assert check(tmp_path).identity == check(tmp_path / file).identity


def test_a_missing_training_image_is_not_replaced_by_the_test_image_of_that_id(tmp_path):
    images(tmp_path, train="train/{i}.png", test="test/{i}.png")
    table(tmp_path / "labels.csv", "id,label", train="{i},{k}")
    (tmp_path / "train" / "1.png").unlink()
    assert "row 3: there is no image 1" in refusal(tmp_path)


def test_each_split_may_have_its_own_table(tmp_path):
    images(tmp_path, train="images/{n}.jpg", val="images/{n}.jpg", test="images/{n}.jpg")
    for split in ("train", "val", "test"):
        table(tmp_path / f"{split}.csv", "filename,label", **{split: "{n}.jpg,{k}"})
    assert check(tmp_path, "val", "test").identity == check(tmp_path / "train.csv", "val", "test").identity
    assert len(open_source(str(tmp_path / "test.csv")).train.labels) == 3


@pytest.mark.parametrize(
    ("name", "header", "row", "inner"),
    [
        ("_classes.csv", "filename, cat, dog, frog", "{n}.jpg, {hot}", ""),
        ("_classes.csv", "cat,dog,frog,filename,remarks", "{hot},{n}.jpg,seen", ""),
        ("metadata.csv", "file_name,text,label", "part{p}/{n}.jpg,a photo,{k}", "part{p}/"),
        ("metadata.csv", "file_name,label", "site{p}/{n}.jpg,{k}", "site{p}/"),
        ("metadata.csv", "file_name,text", "{k}/{n}.jpg,a photo", "{k}/"),
        ("metadata.jsonl", "", '{{"file_name": "{n}.jpg", "label": "{k}", "box": [1, 2]}}', ""),
    ],
)
def test_roboflow_and_hugging_face_keep_a_table_in_each_split(tmp_path, name, header, row, inner):
    for split, folder in (("train", "train"), ("val", "valid"), ("test", "test")):
        images(tmp_path / folder, **{split: inner + "{n}.jpg"})
        table(tmp_path / folder / name, header, **{split: row})
    data = check(tmp_path, "val", "test")
    if "label" in header + row or "cat" in header:
        assert check(tmp_path / "train" / name, "val", "test").identity == data.identity


def test_one_table_over_split_folders_takes_its_splits_from_them(tmp_path):
    images(tmp_path, train="train/{n}.jpg", test="test/{n}.jpg")
    table(tmp_path / "metadata.csv", "file_name,label", train="train/{n}.jpg,{k}", test="test/{n}.jpg,{k}")
    check(tmp_path, "test")


def test_a_table_that_numbers_the_class_folders_labels_a_flat_test_folder(tmp_path):
    images(tmp_path, train="Train/{k}/{n}.png", test="Test/{n}.png", other="Meta/{i}.png")
    table(tmp_path / "Train.csv", "Width,ClassId,Path", train="8,{c},Train/{k}/{n}.png")
    table(tmp_path / "Test.csv", "Width,ClassId,Path", test="8,{c},Test/{n}.png")
    table(tmp_path / "Meta.csv", "Path,ClassId", other="Meta/{i}.png,{c}")
    check(tmp_path, "test")


def test_tables_with_two_readings_are_refused(tmp_path):
    images(tmp_path / "a", train="site{p}/{n}.jpg")
    table(tmp_path / "a" / "labels.csv", "id,label", train="{n},{k}")
    assert all(words in refusal(tmp_path / "a") for words in ("labels.csv", "folders site0, site1"))
    check(tmp_path / "a" / "labels.csv")
    images(tmp_path / "b", train="images/{n}.jpg")
    for name, row in (("fine.csv", "{n},{k}"), ("coarse.csv", "{n},{p}")):
        table(tmp_path / "b" / name, "id,label", train=row)
    assert all(name in refusal(tmp_path / "b") for name in ("fine.csv", "coarse.csv"))
    write(tmp_path / "b" / "small" / "3.jpg", png(99))
    assert "3 could be images/3.jpg or small/3.jpg" in refusal(tmp_path / "b" / "fine.csv")


def test_several_labels_for_one_image_are_refused(tmp_path):
    images(tmp_path, train="train/{n}.jpg")
    table(path := tmp_path / "train" / "_classes.csv", "filename, cat, dog, frog", train="{n}.jpg, 1, {p}, 0")
    assert "row 3: it has several labels (cat, dog)" in refusal(tmp_path)
    path.unlink()
    write(path.with_name("metadata.jsonl"), json.dumps({"file_name": "0.jpg", "labels": ["a", "b"]}).encode())
    assert "row 1: it has several labels" in refusal(tmp_path)


@pytest.mark.parametrize(
    "names", [("1", "1,000", "5", "5,000"), ("01", "1", "1.0", "1.000"), ("1.0", "2.0", "10.0", "11.0")]
)
def test_labels_are_text(tmp_path, names):
    images(tmp_path, train="{n}.png")
    write(tmp_path / "a.csv", "".join(["file,label", *(f'\n{n}.png,"{names[n % 4]}"' for n in range(12))]).encode())
    data = load_data(str(tmp_path / "a.csv"))
    assert data.classes == names and labelled(data, data.train, data.val) == {n: names[n % 4] for n in range(12)}


def arrays(split):
    pixels = np.random.default_rng(len(split)).integers(0, 256, (len(NUMBERS[split]), 8, 8, 3), np.uint8)
    pixels[:, 0, 0] = [(n, 0, 0) for n in NUMBERS[split]]
    return pixels, np.array(NUMBERS[split]) % 3


@pytest.mark.parametrize(
    ("keys", "pixels", "labels"),
    [
        (("{}_images", "{}_labels"), lambda x: x, lambda y: y[:, None]),
        (("x_{}", "y_{}"), lambda x: x.transpose(0, 3, 1, 2), lambda y: np.eye(3)[y]),
        (("X_{}", "Y_{}"), lambda x: x / np.float32(255), lambda y: y.astype(str)),
    ],
)
def test_arrays_in_an_npz_file(tmp_path, keys, pixels, labels):
    splits = {split: arrays(split) for split in ("train", "val", "test")}
    named = {
        k.format(s): f(a) for s, pair in splits.items() for k, f, a in zip(keys, (pixels, labels), pair, strict=True)
    }
    np.savez_compressed(tmp_path / "bloodmnist.npz", **named)
    for data in (load_data(str(tmp_path)), load_data(str(tmp_path / "bloodmnist.npz"))):
        for split in (data.train, data.val, data.test):
            assert labelled(data, split) == {n: str(n % 3) for n in NUMBERS[split.name]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train_labels": np.array([print] * 12)}, "pickled objects"),
        ({"train_labels": np.ones((12, 14))}, "several labels"),
        ({"train_labels": np.arange(5)}, "12 images"),
        ({"train_images": np.zeros((12, 8, 8, 8))}, "Volumes"),
        ({"test_images": np.zeros((2, 8, 8))}, "Name the arrays"),
    ],
)
def test_arrays_that_are_no_labelled_images_are_refused(tmp_path, changes, words):
    np.savez(tmp_path / "a.npz", **dict(zip(("train_images", "train_labels"), arrays("train"), strict=True)) | changes)
    assert words in refusal(tmp_path / "a.npz")
