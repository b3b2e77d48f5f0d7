"""The five kernels that PyTorch's SyncBatchNorm calls and has only for GPUs, as formulas for the stand-in."""

import torch


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _sum(x):
    """For each channel."""
    return x.sum([0, *range(2, x.dim())])


def _by_channel(x, *vectors):
    return [vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors]


def _stats(x, eps):
    variance, mean = torch.var_mean(_wide(x), [0, *range(2, x.dim())], correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x, weight, bias, mean, invstd, eps):
    weight, bias, mean, invstd = _by_channel(x, weight, bias, mean, invstd)
    return ((x - mean) * invstd * weight + bias).to(x.dtype)


def _backward_sums(grad, x, mean, invstd, *_):
    plain, centred = _sum(_wide(grad)), _sum(grad * (x - _by_channel(x, mean)[0]))
    return plain, centred, centred * invstd, plain.clone()


def _backward(grad, x, mean, invstd, weight, plain, centred, counts):
    total = counts.sum()
    mean, invstd, weight, plain, centred = _by_channel(x, mean, invstd, weight, plain / total, centred / total)
    return ((grad - plain - (x - mean) * invstd**2 * centred) * invstd * weight).to(x.dtype)


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
