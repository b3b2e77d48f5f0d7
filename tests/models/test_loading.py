"""Configs and weights files: as people save them, wrong, and hostile."""

import os
import time

import pytest
import safetensors.torch
import torch

import zoo
from tests.models.helpers import edit, same_weights, stir, tiny


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("save", [zoo.save_model, zoo.save_proxylessnas])
def test_a_config_with_a_byte_order_mark_crlf_and_extra_keys_loads(tmp_path, save, encoding):
    model = tiny()
    path = next(file for file in save(model, tmp_path).iterdir() if "config" in file.name)
    text = path.read_text().replace("{\n", '{\n"note": "é",\n').replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    if save is zoo.save_model:  # There it may be a misspelt option.
        with pytest.warns(UserWarning, match=r"model_args\.note is ignored"):
            assert same_weights(zoo.create_model(tmp_path), model)
    else:
        assert same_weights(zoo.create_model(tmp_path), model)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("version", 4, "version is 4.*upgrade"),
        ("version", ..., "version is missing"),
        ("architecture", ..., "architecture is missing"),
        ("architecture", "sd_resnet1000000", "architecture 'sd_resnet1000000' is no model"),
        ("architecture", "local-dir:elsewhere", "is no model"),
        ("num_classes", "three", "num_classes must be"),
        ("num_classes", 10**12, "num_classes must be"),
        ("label_names", ["a"], "label_names must have 3"),
        ("model_args.architecture", ..., "model_args.architecture is missing"),
        ("model_args.architecture", "stem4 " + "k3e1c4 " * 10**6 + "head8", "architecture: the number of blocks"),
        ("model_args.architecture", "stem4 " + "k3e32c8192 " * 9 + "head8", "architecture: .* parameters"),
        ("model_args.architecture", "stem4 k4e1c4 head8", "architecture: block 0: kernel must be odd"),
        ("model_args.bn_eps", float("nan"), "bn_eps must be"),
        ("stochastic_depth", 0.5, "stochastic_depth is set"),
        ("pretrained_cfg.input_size", [3, 10**6, 16], r"input_size\[1\]"),
        ("pretrained_cfg.std", [1, 0, 1], r"std\[1\]"),
        ("weights.file", "../other.safetensors", "weights.file must be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_missing_or_absurd_value_is_refused_quickly_by_name(saved, field, value, message):
    edit(path := saved[1] / "config.json", field, value)
    start = time.process_time()
    with pytest.raises(zoo.InputError, match=message) as caught:
        zoo.create_model(saved[1])
    assert time.process_time() - start < 3 and str(path) in str(caught.value) and len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("timm/test_vit", "depth", 10**6, "model_args.depth holds"),
        ("timm/test_vit", "depth", 60_000, "depth.*weight tensors"),
        ("timm/test_vit", "embed_dim", 60_000, "embed_dim.*parameters"),
        ("timm/test_vit", "checkpoint_path", "other.pth", "checkpoint_path is not allowed"),
        ("proxyless", "space", "other.yaml", "model_args.space must be written out"),
        ("proxyless", "latency_table", "other.json", "model_args.latency_table must be written out"),
    ],
)
def test_stored_options_can_neither_exhaust_memory_nor_open_files(tmp_path, name, field, value, message):
    zoo.save_model(zoo.create_model(name, space="small" if name == "proxyless" else None), tmp_path)
    edit(tmp_path / "config.json", f"model_args.{field}", value)
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"version": 1', "not valid JSON.*line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"version": 1, "version": 2}', "given twice"),
        (b"PK\x03\x04", "holds weights"),
        (b" " * (17 << 20), "larger than"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(tmp_path / "config.json")


def test_the_size_limit_holds_for_a_model_that_needs_real_tensors(tmp_path, monkeypatch):
    def create(*_, **__):
        return torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(int(torch.tensor(3000)))))

    zoo.save_model(zoo.create_model("timm/test_vit"), tmp_path)
    monkeypatch.setattr("timm.create_model", create)
    with pytest.raises(zoo.InputError, match="weight tensors"):
        zoo.create_model(tmp_path)


def test_a_null_option_takes_its_default(saved):
    edit(saved[1] / "config.json", "model_args.bn_eps", None)
    assert zoo.create_model(saved[1]).bn_eps == 1e-3


def test_a_runs_folder_points_to_its_model(tmp_path):
    zoo.save_model(tiny(), tmp_path / "model")
    with pytest.raises(zoo.InputError, match=r"did you mean .*model\?"):
        zoo.create_model(tmp_path)


@pytest.mark.parametrize("adapted", [{}, {"num_classes": 9, "in_chans": 1}], ids=["as saved", "adapted"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head.bn.bias": None}, "head.bn.bias is missing"),
        ({"extra.weight": torch.ones(1)}, "extra.weight is not in the model"),
        ({"head.bn.bias": torch.ones(9)}, r"head.bn.bias has shape \[9\]"),
        ({"head.bn.bias": torch.ones(8, dtype=torch.int64)}, "not floats"),
        ({"classifier.weight": torch.ones(4, 8)}, "classifier.weight has"),
        ({"stem.conv.weight": torch.ones(4, 2, 3, 3)}, "stem.conv.weight has shape"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_an_error(saved, change, message, adapted):
    model, folder = saved
    state = {key: value for key, value in (model.state_dict() | change).items() if value is not None}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(folder, **adapted)


def test_a_weights_file_is_adapted_only_when_the_classes_are_asked_for(tmp_path):
    source = stir(zoo.create_model("sd_resnet20", num_classes=4))
    torch.save(source.state_dict(), file := tmp_path / "four.pth")
    with pytest.raises(zoo.InputError, match=r"classifier\.weight has shape"):
        zoo.create_model("sd_resnet20", weights=file)
    assert same_weights(zoo.create_model("sd_resnet20", weights=file, num_classes=4), source)
    assert same_weights(zoo.create_model("sd_resnet20", weights=file, num_classes=6).blocks, source.blocks)


def test_a_checkpoint_saved_from_ddp_loads(saved, tmp_path):
    other = tiny()
    state = {f"module.{key}": value for key, value in other.state_dict().items()}
    torch.save({"epoch": 3, "model": state}, tmp_path / "last.pt")
    assert same_weights(zoo.create_model(saved[1], weights=tmp_path / "last.pt"), other)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_code(saved, tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, file := tmp_path / "bad.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(zoo.InputError, match="could run code"):
        zoo.create_model(saved[1], weights=file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cannot read weights"),
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_weights_are_named(saved, damage, message):
    file = saved[1] / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(saved[1])
