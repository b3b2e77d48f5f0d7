"""A new kind of supernet is one file, this one, and one line of the registry."""

import torch
from torch import nn

import router
import zoo
from tests.models.helpers import predict, stir
from zoo import registry
from zoo.costs import Budget, Setup
from zoo.supernets import Supernet
from zoo.supernets.slicing import narrowed, sliced_conv, sliced_linear, sliced_norm


class Widths(Supernet):
    """Two convolutions whose widths, and the second's kernel, are gates."""

    registered_as = "widths"

    def __init__(self, num_classes=3, in_chans=3, *, image_size=8, seed=None):
        super().__init__()
        self.num_classes, self.in_chans, self.input_size = num_classes, in_chans, (in_chans, image_size, image_size)
        self.pretrained_cfg = {"input_size": self.input_size, "mean": (0,) * in_chans, "std": (1,) * in_chans}
        self.first, self.second, self.kernel = router.Value([2, 4]), router.Value([3, 6]), router.Value([1, 3])
        self.convs = nn.ModuleList([nn.Conv2d(in_chans, 4, 3), nn.Conv2d(4, 6, 3, padding=1)])
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(6, num_classes)
        self.price(None)
        router.attach(self, seed)

    def forward(self, x):
        x = sliced_norm(self.norm, sliced_conv(self.convs[0], x, self.first())).relu()
        x = sliced_conv(self.convs[1], x, self.second(), self.kernel())
        return self.priced(sliced_linear(self.head, x.mean((2, 3))))

    def subnet(self, route):
        first, second, kernel = (self.gates()[name].values[pick] for name, pick in self.checked(route).items())
        layers = [narrowed(self.convs[0], self.in_chans, first), narrowed(self.norm, first), nn.ReLU()]
        layers += [narrowed(self.convs[1], first, second, kernel), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, narrowed(self.head, second))

    def options(self):
        return {"image_size": self.input_size[-1]}


def test_it_is_priced_timed_saved_and_exported_for_a_budget(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "widths", registry.Entry(f"{__name__}:Widths"))
    model, x = stir(zoo.create_model("widths", target_ms=0.005)), torch.randn(2, 3, 8, 8)
    assert model.budget == Budget(5000, "macs")
    assert model.cost_table({"first": 0, "second": 1, "kernel": 1}) == 36 * (27 * 2 + 2 * 6 * 9) + 6 * 3
    model.price(Setup(runtime="onnxruntime"), seconds=0)
    model.merits = {"first": [3, 0], "second": [0, 1], "kernel": [2, 0]}
    opened = zoo.create_model(zoo.save_model(model, tmp_path / "model"))
    assert opened.cost_table == model.cost_table and opened.cost_unit == "ms"
    with model.router.replay({"first": 0, "second": 1, "kernel": 0}):
        torch.testing.assert_close(predict(opened.export(1e3), x), predict(model, x))
