"""Each width as a network of its own, from torch and torchvision alone, and the way its weights lie in a model's."""

import torch
import torchvision
from torch import nn

WIDTHS = (0.25, 0.5, 0.75, 1.0)


def conv(inputs, outputs, kernel, stride=1):
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class Add(nn.Module):
    def __init__(self, branch, shortcut=()):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet(depth, width, classes, channels):
    counts, base = ((3, 3, 3), int(16 * width)) if depth == 20 else ((3, 4, 6, 3), int(64 * width))
    layers = [*conv(channels, base, 3), nn.ReLU()]
    if depth == 50:
        layers = [*conv(channels, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = base
    for stage, count in enumerate(counts):
        for stride in [2 if stage else 1] + [1] * (count - 1):
            outputs = mid = base * 2**stage
            if depth == 20:
                branch = [*conv(inputs, mid, 3, stride), nn.ReLU(), *conv(mid, mid, 3)]
            else:
                branch = [*conv(inputs, mid, 1), nn.ReLU(), *conv(mid, mid, 3, stride), nn.ReLU()]
                branch += conv(mid, outputs := 4 * mid, 1)
            layers.append(Add(branch, conv(inputs, outputs, 1, stride) if inputs != outputs else ()))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def convnet(stages, classes, channels):
    """`stages` has the channels and the depth of each. For images whose last map is 4 by 4."""
    layers = []
    for outputs, depth in stages:
        first, norm = conv(channels, channels := outputs, 3)
        layers += [first, nn.MaxPool2d(2, ceil_mode=True), norm, nn.ReLU()]
        layers += [Add(conv(outputs, outputs, 3)) for _ in range(depth - 1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * channels, classes))


def plain(name, width, classes=3, channels=3):
    if name == "slim_mobilenetv2":
        network = torchvision.models.MobileNetV2(classes, width, dropout=0)
        network.features[1].use_res_connect = False  # At width 0.25, rounding gives it one that the others lack.
        return network
    if name == "slim_fashion":
        return convnet([(int(32 * width), 1), (int(64 * width), 2), (int(96 * width), 1)], classes, channels)
    return resnet(int(name[-2:]), width, classes, channels)


def keys_at(state, pick):
    """Of a slimmable network's tensors, those that the width with this index uses, in the order of its layers."""
    return [key for key in state if key != "router.stream" and (".norms." not in key or f".norms.{pick}." in key)]


def corner(tensor, like):
    return tensor[tuple(slice(size) for size in like.shape)]


def filled(network, state, keys):
    """Loads the first channels of these tensors. Returns the key that each of the network's parameters came from."""
    own = network.double().state_dict()
    sources = dict(zip(own, keys, strict=True))
    network.load_state_dict({name: corner(state[sources[name]], value) for name, value in own.items()})
    return {parameter: sources[name] for name, parameter in network.named_parameters()}


def add_gradients(total, sources, state, scale):
    for parameter, key in sources.items():
        whole = total.setdefault(key, torch.zeros_like(state[key], dtype=torch.float64))
        corner(whole, parameter).add_(parameter.grad, alpha=scale)
        parameter.grad = None


def unsettled(model):
    """With BatchNorms that all differ, as trained ones do."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor, low in ((norm.weight, 0.5), (norm.running_var, 0.5), (norm.bias, -0.3), (norm.running_mean, 0)):
                nn.init.uniform_(tensor, low, low + 0.6)
    return model
