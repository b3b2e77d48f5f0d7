"""The models again, as functions of a state dict and a route, written from their papers. No code of ours is used."""

import torch
from torch.nn import functional as F


def _conv_bn(w, conv, bn, x, stride=1, groups=1, eps=1e-5, training=True):
    kernel = w[f"{conv}.weight"]
    x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2, groups=groups)
    statistics = (None, None) if training else (w[f"{bn}.running_mean"], w[f"{bn}.running_var"])
    return F.batch_norm(x, *statistics, w[f"{bn}.weight"], w[f"{bn}.bias"], training, eps=eps)


def classify(w, x, name="classifier"):
    return F.linear(x.mean((2, 3)), w[f"{name}.weight"], w[f"{name}.bias"])


def cifar_resnet20(w, x, route=None):
    """The output of each group. With no route it is the paper's test-time network."""
    mode, maps = {"training": route is not None}, []
    x = _conv_bn(w, "stem.conv", "stem.bn", x, **mode).relu()
    for index in range(9):
        at, stride, y = f"blocks.{index}.skip.branch", 2 if index in (3, 6) else 1, x
        if stride == 2:
            y = F.avg_pool2d(x, 2)
            y = torch.cat([y, torch.zeros_like(y)], 1)
        if scale := 1 - 0.5 * (index + 1) / 9 if route is None else route[index]:
            inner = _conv_bn(w, f"{at}.conv1", f"{at}.bn1", x, stride, **mode).relu()
            y = y + scale * _conv_bn(w, f"{at}.conv2", f"{at}.bn2", inner, **mode)
        x = y.relu()
        maps.append(x)
    return maps[2::3]


def resnet18(w, x, route):
    """The output of the stem and of each stage, with kept branches divided by their survival."""
    maps = [_conv_bn(w, "conv1", "bn1", x, 2).relu()]
    x = F.max_pool2d(maps[0], 3, 2, 1)
    for index in range(8):
        at, stride = f"layer{index // 2 + 1}.{index % 2}", 2 if index in (2, 4, 6) else 1
        y = _conv_bn(w, f"{at}.downsample.0", f"{at}.downsample.1", x, 2) if stride == 2 else x
        if route[index]:
            inner = _conv_bn(w, f"{at}.conv1", f"{at}.bn1", x, stride).relu()
            y = y + _conv_bn(w, f"{at}.conv2", f"{at}.bn2", inner) / (1 - 0.5 * (index + 1) / 8)
        x = y.relu()
        maps.append(x)
    return maps[::2]


def _layer(w, at, x, **options):
    return _conv_bn(w, f"{at}.conv", f"{at}.bn", x, eps=1e-3, **options)


def supernet(w, x, route):
    """For a space with no first block and two stages of two, the second of stride 2. Candidate 2 is the zero."""
    x, maps = F.relu6(_layer(w, "stem", x, stride=2)), []
    for index, way in enumerate(route):
        if way != 2:
            at = f"blocks.{index}.candidates.{way}"
            y = F.relu6(_layer(w, f"{at}.expand", x))
            y = F.relu6(_layer(w, f"{at}.depthwise", y, stride=2 if index == 2 else 1, groups=y.shape[1]))
            y = _layer(w, f"{at}.project", y)
            x = x + y if x.shape == y.shape else y
        maps.append(x)
    return maps[1::2]


def supernet_head(w, x):
    return F.relu6(_layer(w, "head", x))


def convnext(w, x, route):
    """The output of each stage of timm's test_convnext, for a last drop rate of 0.5."""

    def norm(at, x):
        return F.layer_norm(x, x.shape[-1:], w[f"{at}.weight"], w[f"{at}.bias"], 1e-5)

    def norm2d(at, x):
        return norm(at, x.movedim(1, -1)).movedim(-1, 1)

    def conv(at, x, **options):
        return F.conv2d(x, w[f"{at}.weight"], w[f"{at}.bias"], **options)

    def linear(at, x):
        return F.linear(x, w[f"{at}.weight"], w[f"{at}.bias"])

    x, maps, count = norm2d("stem.1", conv("stem.0", x, stride=4)), [], 0
    for stage, depth in enumerate((1, 2, 4, 2)):
        if stage:
            x = conv(f"stages.{stage}.downsample.1", norm2d(f"stages.{stage}.downsample.0", x), stride=2)
        for index in range(depth):
            at, count = f"stages.{stage}.blocks.{index}", count + 1
            if route[count - 1]:
                y = norm(f"{at}.norm", conv(f"{at}.conv_dw", x, padding=3, groups=x.shape[1]).movedim(1, -1))
                y = linear(f"{at}.mlp.fc2", F.gelu(linear(f"{at}.mlp.fc1", y), approximate="tanh"))
                x = x + (y * w[f"{at}.gamma"]).movedim(-1, 1) / (1 - 0.5 * count / 9)
        maps.append(x)
    return maps
