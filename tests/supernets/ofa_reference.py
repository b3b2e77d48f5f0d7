"""A small Once-for-All supernet as a function of weights in the authors' keys. It uses no code of ours."""

import torch
from torch.nn import functional as F

ARCHITECTURE = (
    "stem8s2-hswish k3e1c8-relu k7e6c8s2-relu k7e6c8-relu k7e6c8-relu "
    "k7e6c16-hswish-se k7e6c16-hswish-se k7e6c16-hswish-se head16-hswish mix12-hswish"
)
KERNELS, EXPANSIONS, DEPTHS = (3, 5, 7), (3, 4, 6), (1, 2, 3)
_SQUEEZED = {24: 8, 32: 8, 48: 16, 64: 16, 96: 24}


def weights(seed=0):
    generator, state = torch.Generator().manual_seed(seed), {}

    def tensor(key, *shape, around=0.0):
        noise = torch.randn(shape, generator=generator, dtype=torch.float64)
        state[key] = around + noise * (noise[0].numel() ** -0.5 if len(shape) > 1 else 0.1)

    def layer(name, *shape, elastic=False):
        tensor(f"{name}.conv{'.conv' * elastic}.weight", *shape)
        for key in ("weight", "bias", "running_mean", "running_var"):
            tensor(f"{name}.bn{'.bn' * elastic}.{key}", shape[0], around=float(key in ("weight", "running_var")))

    layer("first_conv", 8, 3, 3, 3)
    layer("blocks.0.conv.depth_conv", 8, 1, 3, 3)
    layer("blocks.0.conv.point_linear", 8, 8, 1, 1)
    for index, (inputs, outputs) in enumerate([(8, 8)] * 3 + [(8, 16), (16, 16), (16, 16)], 1):
        at, mid = f"blocks.{index}.conv", 6 * inputs
        layer(f"{at}.inverted_bottleneck", mid, inputs, 1, 1, elastic=True)
        layer(f"{at}.depth_conv", mid, 1, 7, 7, elastic=True)
        layer(f"{at}.point_linear", outputs, mid, 1, 1, elastic=True)
        tensor(f"{at}.depth_conv.conv.7to5_matrix", 25, 25)
        tensor(f"{at}.depth_conv.conv.5to3_matrix", 9, 9)
        for name, shape in (("reduce", (_SQUEEZED[mid], mid)), ("expand", (mid, _SQUEEZED[mid]))) * (index > 3):
            tensor(f"{at}.depth_conv.se.fc.{name}.weight", *shape, 1, 1)
            tensor(f"{at}.depth_conv.se.fc.{name}.bias", shape[0])
    layer("final_expand_layer", 16, 16, 1, 1)
    tensor("feature_mix_layer.conv.weight", 12, 16, 1, 1)
    tensor("classifier.linear.weight", 3, 12)
    tensor("classifier.linear.bias", 3)
    return state


def _hswish(x):
    return x * F.relu6(x + 3) / 6


def logits(w, x, kernels, expansions, depths, training):
    def conv_bn(x, kernel, bn, stride=1, groups=1):
        x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2, groups=groups)
        scale, bias, *statistics = (
            w[f"{bn}.{key}"][: len(kernel)] for key in ("weight", "bias", "running_mean", "running_var")
        )
        return F.batch_norm(x, *([None, None] if training else statistics), scale, bias, training, eps=1e-5)

    def fixed(x, name, **options):
        return conv_bn(x, w[f"{name}.conv.weight"], f"{name}.bn", **options)

    x = _hswish(fixed(x, "first_conv", stride=2))
    x = x + fixed(fixed(x, "blocks.0.conv.depth_conv", groups=8).relu(), "blocks.0.conv.point_linear")
    for index in [*range(depths[0]), *range(3, 3 + depths[1])]:
        at, mid, act = f"blocks.{index + 1}.conv", x.shape[1] * expansions[index], _hswish if index >= 3 else F.relu
        y = act(conv_bn(x, w[f"{at}.inverted_bottleneck.conv.conv.weight"][:mid], f"{at}.inverted_bottleneck.bn.bn"))
        taps = w[f"{at}.depth_conv.conv.conv.weight"][:mid]
        while (side := taps.shape[-1] - 2) >= kernels[index]:
            matrix = w[f"{at}.depth_conv.conv.{side + 2}to{side}_matrix"]
            taps = (taps[..., 1:-1, 1:-1].flatten(1) @ matrix.T).reshape(mid, 1, side, side)
        y = act(conv_bn(y, taps, f"{at}.depth_conv.bn.bn", 2 if index == 0 else 1, mid))
        if index >= 3:
            fc, few = f"{at}.depth_conv.se.fc", _SQUEEZED[mid]
            z = y.mean((2, 3)) @ w[f"{fc}.reduce.weight"][:few, :mid, 0, 0].T + w[f"{fc}.reduce.bias"][:few]
            z = z.relu() @ w[f"{fc}.expand.weight"][:mid, :few, 0, 0].T + w[f"{fc}.expand.bias"][:mid]
            y = y * (F.relu6(z + 3) / 6)[..., None, None]
        y = conv_bn(y, w[f"{at}.point_linear.conv.conv.weight"][:, :mid], f"{at}.point_linear.bn.bn")
        x = x + y if index % 3 else y
    x = _hswish(fixed(x, "final_expand_layer")).mean((2, 3))
    x = _hswish(x @ w["feature_mix_layer.conv.weight"].flatten(1).T)
    return x @ w["classifier.linear.weight"].T + w["classifier.linear.bias"]


def lists_of(route):
    """A route's kernels, expansions and depths."""
    kernels, expansions = (
        [options[route[f"blocks.{index}.{gate}"]] for index in range(1, 7)]
        for gate, options in (("kernel", KERNELS), ("expansion", EXPANSIONS))
    )
    return kernels, expansions, [DEPTHS[route[f"blocks.{index}.depth"]] for index in (1, 4)]
