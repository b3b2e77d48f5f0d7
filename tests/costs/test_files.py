"""Tables in each form that users bring: ours, the authors', and a spreadsheet's."""

import csv
import hashlib
import json
import re
import shlex
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import zoo
from tests.models.server import Server
from zoo.cli import main
from zoo.costs import authors, open_table
from zoo.supernets.pricing import price_search

SPACE = {"widths": [8], "depths": [2], "strides": [2], "kernels": [3, 5], "expansions": [2], "stem": 8, "first": 0}
SPACE["head"] = 16
TIMES = {
    "stem-16x16x3-k3c8s2": 1.5,
    "block-8x8x8-k3e2c8s2": 2.25,
    "block-8x8x8-k5e2c8s2": 3.5,
    "block-4x4x8-k3e2c8s1": 0.75,
    "block-4x4x8-k5e2c8s1": 1234.5,
    "head-4x4x8-k1c16s1": 0.5,
    "classifier-4x4x16-c5": 0.125,
}
COSTS = 2.125, [(2.25, 3.5), (0.75, 1234.5, 0.0)]
CLEAN = "layer,ms\n" + "".join(f"{name},{ms}\n" for name, ms in TIMES.items())
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
THEIRS = "".join(
    f"{name}:\n  count: 9\n  mean: {ms}\n  var: 0.01\n"
    for name, ms in zip(
        [
            "Conv-input:16x16x3-output:8x8x8",
            *(f"expanded_conv-input:8x8x8-output:4x4x8-expand:2-kernel:{k}-stride:2-idskip:0" for k in (3, 5)),
            *(f"expanded_conv-input:4x4x8-output:4x4x8-expand:2-kernel:{k}-stride:1-idskip:1" for k in (3, 5)),
            "Conv_1-input:4x4x8-output:4x4x16",
            "Logits-input:4x4x16-output:5",
        ],
        TIMES.values(),
        strict=True,
    )
)
PUBLISHED = Path(__file__).parents[3] / "shared" / "proxylessnas" / "mobile_trim.yaml"


def costs(table, image_size=16):
    model = zoo.create_model("proxyless", num_classes=5, space=SPACE, image_size=image_size, latency_table=table)
    return costs_of(model)


def costs_of(model):
    rows = [gate.costs for gate in model.gates().values()]
    return model.cost_table(dict.fromkeys(model.gates(), 0)) - sum(row[0] for row in rows), rows


def write(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands marks": GERMAN.replace("1234,5", "1.234,5"),
    "quoted decimal commas": "layer,ms\n" + "".join(f'{n},"{str(t).replace(".", ",")}"\n' for n, t in TIMES.items()),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and empty rows": "My phone, in May;\n;\n" + GERMAN.replace("\n", "\n;\n"),
    "other letter case": CLEAN.upper(),
    "tabs": CLEAN.replace(",", "\t"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "notes and units": "Note,Layer,Latency (ms)\n" + "".join(f"ok,{n}, {t} ms\n" for n, t in TIMES.items()),
    "the authors' YAML": THEIRS,
    "the authors' YAML from Notepad": "\ufeff" + THEIRS.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    assert costs(write(tmp_path, SAVED[name])) == COSTS


@pytest.mark.parametrize("text", [CLEAN, THEIRS], ids=["csv", "yaml"])
@pytest.mark.parametrize("value", ["-3.5", "nan", "inf", "", "fast"])
def test_a_bad_time_is_refused_naming_its_entry(text, value, tmp_path):
    with pytest.raises(zoo.InputError, match=r"k5e2c8s2|kernel:5-stride:2"):
        costs(write(tmp_path, text.replace("3.5", value)))


def test_a_missing_layer_is_named_with_a_command_that_mends_it(tmp_path, monkeypatch):
    with pytest.raises(zoo.InputError, match="no entry for stage 1, block 0, k5e2") as caught:
        costs(write(tmp_path, CLEAN.replace("block-8x8x8-k5e2c8s2,3.5\n", "")))
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(str(caught.value).partition("with: zoo ")[2])) == 0
    with open("latency-template/latency.csv") as file:
        assert [row["layer"] for row in csv.DictReader(file)] == list(TIMES)


def test_another_resolution_is_refused(tmp_path):
    with pytest.raises(zoo.InputError, match="another resolution: images of 16 px"):
        costs(write(tmp_path, CLEAN), image_size=32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "block-8x8x8-k5e2c8s2,9\n", "k5e2c8s2 is given twice, as 3.5 and as 9"),
        (CLEAN.replace("3.5", "3,5"), "split by a comma"),
        (GERMAN.replace("1234,5", "1.234"), "ambiguous"),
        (GERMAN.replace("1234,5", "1\xa0234,5").encode("cp1252"), "save it as UTF-8"),
        (("# é\n" + THEIRS).encode("cp1252"), "save it as UTF-8"),
        ("", "empty"),
        ("<html>Sign in</html>", "nor a CSV file"),
        ('{"format": "dynamic-zoo cost table", "version": 3}', "upgrade"),
        ('{"format": "dynamic-zoo cost table", "version": 2, "unit": "ms", "layers": {"x": -1}}', "layers.x must be"),
        (THEIRS + "x: !!python/object/apply:os.getcwd []\n", "python/object"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, message, tmp_path):
    with pytest.raises(zoo.InputError, match=message):
        costs(write(tmp_path, content))


def test_a_huge_file_is_refused_quickly(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(1 << 33)
    began = time.monotonic()
    with pytest.raises(zoo.InputError, match="limit"):
        open_table(tmp_path / "huge.csv")
    assert time.monotonic() - began < 5


def test_the_template_has_a_running_onnx_file_for_each_row_and_is_read_back(tmp_path, capsys):
    sheet = tmp_path / "phone" / "latency.csv"
    command = ["profile", "--space", json.dumps(SPACE), "--image-size", "16", "--num-classes", "5"]
    assert main([*command, "--template", "--output", str(sheet.parent)]) == 0
    with sheet.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        session = onnxruntime.InferenceSession(sheet.parent / row["file"])
        side, _, width = map(int, row["layer"].split("-")[1].split("x"))
        (output,) = session.run(None, {session.get_inputs()[0].name: np.ones((1, width, side, side), np.float32)})
        assert output.shape[1] == int(re.search(r"c(\d+)(s\d)?$", row["layer"])[1])
    with pytest.raises(zoo.InputError, match="has no time"):
        costs(sheet)
    with sheet.open("w") as file:
        csv.writer(file).writerows([rows[0], *((row | {"ms": TIMES[row["layer"]]}).values() for row in rows)])
    assert costs(sheet) == COSTS
    assert main([*command, "--output", str(sheet)]) == 2
    assert "may be filled in" in capsys.readouterr().err
    assert costs(sheet) == COSTS


def test_a_table_survives_saving_alone_and_inside_a_model(tmp_path):
    table = open_table(write(tmp_path, THEIRS))
    assert costs(table.save(tmp_path / "latency.json")) == COSTS
    model = zoo.create_model("proxyless", num_classes=5, space=SPACE, image_size=16, latency_table=table)
    again = zoo.create_model(zoo.save_model(model, tmp_path / "model"))
    assert costs_of(again) == COSTS
    assert again.cost_unit == "ms"


def test_the_authors_table_downloads_by_name_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    body = THEIRS.encode()
    digest = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
    with Server() as server:
        server.files["/mobile_trim.yaml"] = body
        monkeypatch.setattr(authors, "PUBLISHED_URL", server.url + "/mobile_trim.yaml")
        monkeypatch.setattr(authors, "PUBLISHED_HASH", f"git-sha1:{digest}")
        assert costs("mobile") == costs("mobile") == COSTS
        assert server.gets["/mobile_trim.yaml"] == 1


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the authors' table has no licence, so it is not in this repository")
def test_the_published_table_prices_the_papers_space():
    body = PUBLISHED.read_bytes()
    assert f"git-sha1:{hashlib.sha1(b'blob %d%c' % (len(body), 0) + body).hexdigest()}" == authors.PUBLISHED_HASH
    model = zoo.create_model("proxyless", latency_table=PUBLISHED)
    expected = model.router.expected_cost().item() + costs_of(model)[0]
    assert (*model.cost_range(), expected) == pytest.approx((29.609, 191.030, 113.988), abs=1e-3)


def test_the_authors_classifier_is_scaled_to_other_classes_and_a_search_says_so(tmp_path, capsys):
    table = open_table(write(tmp_path, THEIRS, "phone.yaml"))
    model = zoo.create_model("proxyless", num_classes=20, space=SPACE, image_size=16, latency_table=table)
    assert costs_of(model)[0] == COSTS[0] + 3 * 0.125
    assert costs_of(zoo.create_model(zoo.save_model(model, tmp_path / "model"))) == costs_of(model)
    with pytest.raises(zoo.InputError, match="no entry for classifier"):  # A CSV table's owner can time it.
        zoo.create_model("proxyless", num_classes=20, space=SPACE, image_size=16, latency_table=write(tmp_path, CLEAN))

    price_search(model, tmp_path / "phone.yaml")
    assert "(0.125 ms for 5 classes) is scaled to 0.5 ms for 20" in capsys.readouterr().err


def test_a_released_table_with_a_negative_cost_for_each_layer_keeps_its_prices(tmp_path):
    stored = {"format": "dynamic-zoo latency table", "version": 1, "origin": "csv", "unit": "ms", "hardware": {}}
    stored["entries"] = {name: {"ms": ms, "spread": None} for name, ms in TIMES.items()}
    stored["calibration"] = {"scale": 2, "per_layer": -0.5, "overhead": -0.25}
    assert costs(stored) == (2.5 + 0.5 + 0 - 0.25, [(4.0, 6.5), (1.0, 2468.5, 0.0)])


def test_the_stored_tables_of_each_version_open():
    run = Path(__file__).parents[1] / "stored_v1" / "finished"
    old, supernet = json.loads((run / "latency.json").read_text()), zoo.create_model(run / "supernet")
    summary = json.loads((run / "summary.json").read_text())
    for source in (run / "latency.json", old):
        supernet.price(source)
        assert supernet.cost_table(supernet.checked(summary["path"])) == pytest.approx(summary["predicted_ms"])
    new = open_table(Path(__file__).with_name("table_v2.json"))  # Never write it again.
    assert (new.unit, new({"width": 1, "depth": 2}), new.setup.runtime) == ("ms", 6.75, "onnxruntime")
