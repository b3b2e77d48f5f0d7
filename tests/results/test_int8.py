"""Int8 keeps the layers that suffer in float, and no file is written that loses more than two points."""

import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from tests.results.test_onnx import brief_timing  # noqa: F401
from zoo.deploy import quantize
from zoo.deploy.runtime import OnnxModel
from zoo.deploy.writers import to_onnx
from zoo.errors import InputError
from zoo.inference import int8
from zoo.inference.saved import Saved

SHADES = torch.linspace(0, 1, 40)


@pytest.fixture(scope="module")
def fragile():
    """Says whether an image is light. After its third layer, a useless channel is 1,000 times the size of the other."""
    layers = [nn.Conv2d(1, 2, 1), *(nn.Conv2d(2, 2, 1) for _ in range(7))]
    gains = [[1, 1], [1, 1], [1, 1000], *[[1, 0]] * 5]
    with torch.no_grad():
        for layer, gain in zip(layers, gains, strict=True):
            layer.weight.copy_(torch.diag(torch.tensor(gain))[:, :, None, None] if layer.in_channels > 1 else 1)
            layer.bias.zero_()
        head = nn.Linear(2, 2)
        head.weight.copy_(torch.tensor([[-20.0, 0], [20, 0]])), head.bias.copy_(torch.tensor([10, -10]))
    net = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Flatten(), head)
    return to_onnx(net, (1, 1, 1), classes=["dark", "light"], mean=0, std=1)


def test_only_the_layers_that_suffer_stay_in_float(fragile):
    batches = lambda: [(SHADES.view(-1, 1, 1, 1), (SHADES > 0.5).long())]  # noqa: E731
    best = quantize.quantize(OnnxModel(fragile), batches, batches)
    assert torch.equal(best.model(batches()[0][0]).argmax(1), batches()[0][1])
    assert 2 in best.recipe.in_float and len(best.recipe.in_float) <= 3
    kernels = [
        each.data_type for each in onnx.load_from_string(best.model.content).graph.initializer if len(each.dims) == 4
    ]
    assert onnx.TensorProto.INT8 in kernels


def test_a_file_that_loses_too_much_is_written_only_by_force(fragile, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(quantize, "_FLOAT_SHARES", ())
    for shade in range(0, 256, 4):
        (folder := tmp_path / "data" / ("light" if shade > 127 else "dark")).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), shade).save(folder / f"{shade}.png")
    saved, path = Saved("net", OnnxModel(fragile), None, None), tmp_path / "net.int8.onnx"
    images = int8.images_for(saved, {"data": str(tmp_path / "data")})
    with pytest.raises(InputError, match=r"not written: int8 loses 50\.00 points.*--force"):
        int8.write_int8(saved, fragile, images, path, force=False)
    assert not path.exists()
    int8.write_int8(saved, fragile, images, path, force=True)
    assert path.exists() and "warning: int8 loses 50.00 points" in capsys.readouterr().err
