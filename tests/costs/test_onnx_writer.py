"""Our own ONNX writer, and PyTorch's exporter, which writes what that does not know."""

import onnxruntime
import pytest
import torch
from torch import nn

import zoo
from tests.models.helpers import predict, stir
from zoo.costs.onnx_export import own_onnx
from zoo.deploy import write_onnx


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


KNOWN = [
    [nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveMaxPool2d(2)],
    [nn.BatchNorm2d(4, affine=False), nn.ReLU6(), nn.AvgPool2d(3, 2, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(2)],
    [nn.Conv2d(4, 4, 3, 2, 2, 2, groups=4), nn.SiLU(), nn.AvgPool2d(3, ceil_mode=True), nn.Dropout(), nn.Hardsigmoid()],
    [Calls(lambda x: torch.cat([x * x.mean((2, 3), keepdim=True).sigmoid(), x / 2 - 1], 1).amax((-2, -1)))],
    [Calls(lambda x: x.view(len(x), -1)), nn.Linear(4 * 7 * 7, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()],
    [Calls(lambda x: torch.add(x, x.relu(), alpha=0.3)), Calls(lambda x: nn.functional.pad(x, (1, 2, 0, 3, 0, 4)))],
]
UNKNOWN = [
    nn.GELU(),
    nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    Calls(lambda x: x if x.sum() > 0 else -x),
    Calls(lambda x: x + torch.ones(x.shape)),
    Calls(lambda x: 1 - x),
    Calls(lambda x: torch.sub(x, x.relu(), alpha=2)),
    nn.ConstantPad2d(1, 2.0),
    nn.AdaptiveAvgPool2d(2),
]


@pytest.mark.parametrize("layers", KNOWN)
def test_standard_layers_are_written_directly(layers):
    model, x = stir(nn.Sequential(nn.Conv2d(3, 4, 3), *layers)).eval(), torch.randn(5, 3, 9, 9)
    (output,) = onnxruntime.InferenceSession(own_onnx(model, ["batch", 3, 9, 9])).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), predict(model, x))


@pytest.mark.parametrize("layer", UNKNOWN)
def test_what_it_could_get_wrong_is_left_to_pytorch(layer):
    assert own_onnx(nn.Sequential(nn.Conv2d(3, 4, 3), layer).eval(), ["batch", 3, 9, 9]) is None


def test_a_resnet_with_gates_gives_its_logits_at_any_batch_size_and_names_no_path(tmp_path):
    model = zoo.create_model("timm/resnet10t", num_classes=3, drop_rate=0.5, channels=(4,) * 4, stem_width=4)
    stir(model).act1 = nn.GELU()
    path = write_onnx(model, (3, 32, 32), tmp_path / "model.onnx")
    assert model.training
    assert b".py" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for batch in (1, 5):
        x = torch.randn(batch, 3, 32, 32)
        (output,) = session.run(["output"], {"input": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(output), predict(model, x), rtol=1e-4, atol=1e-5)
