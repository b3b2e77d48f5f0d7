"""Labels files, Tiny-ImageNet's layout, and the notice about the crop."""

import shutil
import unicodedata

import pytest
from PIL import Image, ImageOps

from tests.data.files import labelled, make_folder, png, read_all, refusal, take, write
from zoo.data import load_data
from zoo.data.augment import Framing
from zoo.data.division import Past
from zoo.data.load import open_source

LABELS = ["Cat", "café, au lait", "Cat", "café, au lait", "Cat", "café, au lait"]
SPLITS = ["train"] * 4 + ["val", "test"]
ROWS = [(f"images/{n}.png", label, split) for n, (label, split) in enumerate(zip(LABELS, SPLITS, strict=True))]
CLEAN = "file,label,split\n" + "".join(f'{file},"{label}",{split}\n' for file, label, split in ROWS)


@pytest.fixture
def sheet(tmp_path):
    for number in range(8):
        write(tmp_path / "images" / f"{number}.png", png(number))
    return lambda text, encoding="utf-8": str(write(tmp_path / "labels.csv", text.encode(encoding)))


def lines(header, form):
    return header + "".join(form.format(*row) for row in ROWS)


def test_each_row_gives_an_image_its_label_and_split(sheet):
    data = load_data(sheet(CLEAN))
    assert data.classes == ("Cat", "café, au lait") and data.notice is None
    found = [labelled(data, split) for split in (data.train, data.val, data.test)]
    assert found == [dict(enumerate(LABELS[:4])), {4: LABELS[4]}, {5: LABELS[5]}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (lines("Class\tSet\tFile Name\n", "{1}\t{2}\t{0}\n"), "utf-8"),
        (lines("My photos;;\n;;\nimage_path;Category;Subset\n", " {} ; {}\xa0;{}\n;;\n") + "Total;6;\nMay\n", "utf-8"),
        (lines(",id,filename,class id,labels,data set\n", '0,7,./{0},3,"{1}",{2}\n'), "utf-8"),
        (CLEAN.replace("/", "\\").replace("val\n", "Validation\n"), "utf-8"),
        (unicodedata.normalize("NFD", CLEAN), "utf-8"),
        (CLEAN + CLEAN, "utf-8"),
        ("\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]), "utf-8"),
    ],
)
def test_a_sheet_as_people_save_it_is_the_same_data(sheet, text, encoding):
    expected = load_data(sheet(CLEAN)).identity
    assert load_data(sheet(text, encoding)).identity == expected


def test_paths_start_from_the_file_and_may_be_absolute(sheet, tmp_path):
    expected = load_data(sheet(CLEAN)).identity
    assert load_data(sheet(CLEAN.replace("images/", f"{tmp_path}/images/"))).identity == expected
    above = load_data(str(write(tmp_path / "lists" / "a.csv", CLEAN.replace("images/", "../images/").encode())))
    assert labelled(above, above.val) == {4: "Cat"}


def test_numbers_are_ordered_by_value_and_val_is_held_out_without_a_split_column(sheet):
    data = load_data(sheet("label,path\n" + "".join(f"{[10, 2, 2, 10][n % 4]},images/{n}.png\n" for n in range(8))))
    assert (data.classes, len(data.train), len(data.val), data.test) == (("2", "10"), 6, 2, None)


def test_test_rows_with_no_labels_are_left_out_with_a_notice(sheet):
    data = load_data(sheet(CLEAN.replace('"café, au lait",test', ",test")))
    assert data.test is None and "1 test rows" in data.notice


@pytest.mark.parametrize(
    ("row", "words", "mended"),
    [
        ("images/9.png,Cat,train", "row 8: there is no image images/9.png", "images/6.png,Cat,train"),
        ("images/6.png, ,train", "row 8: images/6.png has no label", "images/6.png,Cat,train"),
        ("images/6.png,,test", "row 8: images/6.png has no label", "images/6.png,Cat,test"),
        (",Cat,train", "row 8: it names no file", ""),
        ("./images/0.png,Dog,train", "row 8: images/0.png has two labels, 'Dog' here and 'Cat' in row 2", ""),
        ("images/0.png,Cat,val", "row 8: images/0.png has two splits", ""),
        ("images/6.png,Cat,", "row 8: images/6.png has no split", "images/6.png,Cat,val"),
        ("images/6.png,Cat,tarin", "row 8: the split must be train, val or test", "images/6.png,Cat,train"),
        ("images/6.png,cat,train", "in row 8 differ only in letter case", "images/6.png,small cat,train"),
        ("images/6.png,a, b,train", "row 8: it has more cells", 'images/6.png,"a, b",train'),
        ('images/6.png,"a,val\nimages/7.png,b",val', "unclosed quote", ""),
        (
            "images/6.png,Dog,val",
            "row 8: there are no training images of 'Dog'",
            "images/6.png,Dog,val\nimages/7.png,Dog,train",
        ),
    ],
)
def test_a_bad_row_is_named_and_the_advice_mends_it(sheet, row, words, mended):
    message = refusal(sheet(CLEAN + row))
    assert words in message and "labels.csv" in message
    assert len(load_data(sheet(CLEAN + mended)).train) >= 4


def test_skip_corrupt_passes_over_a_missing_image(sheet):
    path = sheet(CLEAN + "images/9.png,Cat,val")
    assert "--skip-corrupt" in refusal(path)
    data = load_data(path, skip_corrupt=True)
    assert labelled(data, data.val) == {4: "Cat"}


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        (CLEAN, "utf-16", "save it as UTF-8"),
        (CLEAN, "cp1252", "save it as UTF-8"),
        (CLEAN.partition("\n")[2], "utf-8", "Begin it with: file,label"),
        (CLEAN.replace("split", "class"), "utf-8", "'label' and 'class' could each be the label"),
        ("file,label\n", "utf-8", "no images"),
        (CLEAN.replace("train", "val"), "utf-8", "all its rows are test or val"),
    ],
)
def test_a_sheet_that_is_unclear_is_refused_by_its_cause(sheet, text, encoding, words):
    assert words in refusal(sheet(text, encoding))


def test_a_workbook_or_a_flat_folder_is_pointed_to_csv(tmp_path, sheet):
    assert "Save the sheet as CSV" in refusal(write(tmp_path / "labels.xlsx", b"PK"))
    assert "CSV file" in refusal(tmp_path / "images")
    assert len(open_source(sheet("file,label,split\nimages/0.png,Cat,test")).test.labels) == 1


@pytest.fixture
def tiny(tmp_path):
    make_folder(tmp_path, {"train/n01/images": 2, "train/n02/images": 2, "val/images": 2, "test/images": 2})
    write(tmp_path / "train" / "n01" / "n01_boxes.txt", b"0000.png\t0\t0\t7\t7\n")
    write(tmp_path / "val" / "val_annotations.txt", b"0005.png\tn01\t0\t3\t4\t6\n0004.png\tn02\t5\t5\t6\t7\n")
    return tmp_path


@pytest.mark.parametrize("homes", [("images", "images"), ("n02", "n01"), (".", ".")])
def test_tiny_imagenet_opens_as_it_unpacks_sorted_or_flat(tiny, homes):
    for name, home in zip(("0004.png", "0005.png"), homes, strict=True):
        (tiny / "val" / home).mkdir(exist_ok=True)
        (tiny / "val" / "images" / name).rename(tiny / "val" / home / name)
    data = load_data(str(tiny))
    assert (data.classes, data.test, labelled(data, data.val)) == (("n01", "n02"), None, {4: "n02", 5: "n01"})
    assert data.notice.count("Left out") == 1 and "cannot be scored" in data.notice
    assert open_source(str(tiny)).classes == open_source(str(tiny / "val")).classes == ("n01", "n02")


def test_a_part_of_tiny_imagenet_opens_with_the_annotations_of_all(tiny):
    write(path := tiny / "val" / "val_annotations.txt", b"8.png\tn03\n0004.png\tn01\n9.png\tn01\n0005.png\tn02\n")
    data = load_data(str(tiny))
    assert labelled(data, data.val) == {4: "n01", 5: "n02"}
    assert "Left out 2 row(s)" in data.notice
    write(path, b"8.png\tn01\n")
    assert "none of its images" in refusal(tiny)


def test_annotations_that_are_wrong_or_absent_are_named(tiny):
    write(path := tiny / "val" / "val_annotations.txt", b"0004.png\tn01\n0005.png\tn03\n")
    assert "val_annotations.txt: row 2: there are no training images of 'n03'" in refusal(tiny)
    path.unlink()
    assert "val/images has images but no class folders" in refusal(tiny)


def test_a_class_that_is_called_images_is_still_scored(tmp_path):
    make_folder(tmp_path, {"train/images": 2, "train/text": 2, "test/images": 1})
    data = load_data(str(tmp_path))
    assert labelled(data, data.test) == {4: "images"}


@pytest.mark.parametrize("size", [8, 80])
def test_long_images_are_stretched_so_that_their_ends_count(tmp_path, size):
    for number in range(8):
        image = Image.new("L", (10 * size, size), number)
        image.paste(255, (0, 0, 3 * size * (number % 2), size))
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        image.save(tmp_path / "ab"[number % 2] / f"{number}.png")
    data = load_data(str(tmp_path))
    assert data.preprocessing()["crop_mode"] == "squash" and "stretched" in data.notice
    images, labels = read_all(data, data.train)
    assert (images.flatten(1).amax(1) > 200).tolist() == labels.bool().tolist()
    batch = take(1, data, batch_size=48)[0]
    assert (batch.images[batch.labels == 1].flatten(1).amax(1) > 200).float().mean() > 0.4
    assert load_data(str(tmp_path), past=Past(resumed=True)).crop_mode == "center"


def test_a_crop_that_discards_most_is_mentioned_until_the_images_are_padded(tmp_path):
    make_folder(tmp_path / "wide", {"a": 2, "b": 2})
    shutil.copytree(tmp_path / "wide", tmp_path / "photos")
    for name, size in (("wide", (80, 10)), ("photos", (150, 100))):
        for path in (tmp_path / name).glob("*/*"):
            Image.new("RGB", size, (int(path.stem), 0, 0)).save(path)
    assert load_data(str(tmp_path / "photos")).notice is None
    notice = load_data(str(tmp_path / "wide")).notice
    assert "square crop discards most of 4 of the 4" in notice and "keeps 12%" in notice and "80x10" in notice
    for path in (tmp_path / "wide").glob("*/*"):
        ImageOps.pad(Image.open(path), (40, 40)).save(path)
    data = load_data(str(tmp_path / "wide"))
    assert data.notice is None and read_all(data, data.val)[0].shape[-1] == 40


@pytest.mark.parametrize(
    ("mode", "share", "kept"),
    [("center", 1, 0.25), ("center", 0.5, 1 / 16), ("border", 0.5, 0.5), ("squash", 0.5, 0.25)],
)
def test_the_share_that_each_kind_of_crop_keeps(mode, share, kept):
    assert Framing(8, 8, share, mode=mode).kept(400, 100) == Framing(8, 8, share, mode=mode).kept(100, 400) == kept
