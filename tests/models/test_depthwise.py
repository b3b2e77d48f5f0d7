"""The CPU's faster depthwise backward pass, against PyTorch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from zoo.models.architecture import Block
from zoo.models.depthwise import with_fast_depthwise
from zoo.models.mbconv import MBConv


def case(kernel, stride, height=9, width=6, **options):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 8, kernel, stride, **{"padding": kernel // 2, "groups": 8, "bias": False} | options)
    x = torch.randn(3, 8, height, width).contiguous(memory_format=torch.channels_last)
    return conv.to(memory_format=torch.channels_last), x.requires_grad_()


def is_ours(y):
    return "Depthwise" in type(y.grad_fn).__name__


def two_derivatives(y, inputs):
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    return [*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)]


@pytest.mark.parametrize("sides", [(9, 6), (8, 8), (2, 3), (1, 1)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [5, 7, 9])
def test_first_and_second_derivatives_are_those_of_float64(kernel, stride, sides):
    conv, x = case(kernel, stride, *sides)
    y = with_fast_depthwise(conv, x)
    assert is_ours(y)
    assert torch.equal(y, conv(x))
    exact, wide = copy.deepcopy(conv).double(), x.detach().double().requires_grad_()
    expected = two_derivatives(exact(wide), [wide, exact.weight])
    for ours, theirs in zip(two_derivatives(y, [x, conv.weight]), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_has_its_weights_strides(stride, layout):
    conv, x = case(5, stride)
    conv.weight.data = torch.empty_like(conv.weight, memory_format=layout).normal_()
    with_fast_depthwise(conv, x).sum().backward()
    assert conv.weight.grad.stride() == conv.weight.stride()


@pytest.mark.parametrize(
    ("kernel", "stride", "options"),
    [(3, 1, {}), (5, 3, {}), (5, 2, {"height": 32}), (5, 1, {"bias": True}), (5, 1, {"groups": 4})]
    + [(5, 1, options) for options in ({"dilation": 2}, {"padding": 1}, {"padding": "same"})],
)
def test_other_convolutions_are_left_to_pytorch(kernel, stride, options):
    assert not is_ours(with_fast_depthwise(*case(kernel, stride, **options)))


def test_forward_mode_and_per_sample_gradients_work():
    conv, x = case(5, 1)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        ours, theirs = (forward_ad.unpack_dual(y).tangent for y in (with_fast_depthwise(conv, dual), conv(dual)))
    torch.testing.assert_close(ours, theirs)

    def gradients(run):
        def loss(weight, images):
            return run(lambda x: torch.func.functional_call(conv, {"weight": weight}, x), images).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(conv.weight, x.detach()[:, None])

    torch.testing.assert_close(gradients(with_fast_depthwise), gradients(lambda layer, x: layer(x)))


def test_a_block_takes_it_and_is_still_traced_and_scripted_as_plain_convolutions():
    block, seen = MBConv(8, Block(5, 2, 8)).to(memory_format=torch.channels_last), []
    x = case(5, 1)[1]
    with block.depthwise.conv.register_forward_hook(lambda _conv, _inputs, y: seen.append(is_ours(y))):
        y = block(x)
    assert seen == [True]
    for other in (torch.fx.symbolic_trace(block), torch.jit.script(block)):
        torch.testing.assert_close(other(x), y)
