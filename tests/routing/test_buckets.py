"""Gradients live in the buckets that are sent, and behave for the user as separate tensors would."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import router

from .means import assert_same_gradients, perceptron, squares, train_beside
from .spies import peak_bytes

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("cap", [2e-3, None])]


def test_a_step_holds_each_gradient_once_and_nothing_when_they_are_cleared(cap):
    model, sent, all_reduce = perceptron(*[64] * 24), [], dist.all_reduce
    ddp, size = router.distribute(model, bucket_cap_mb=cap or 0.06), sum(p.nbytes for p in model.parameters())

    def spy(flat, **options):
        sent.append(flat.data_ptr())
        return all_reduce(flat, **options)

    with mock.patch.object(dist, "all_reduce", spy):
        peak = peak_bytes(lambda: squares(ddp, 0, dist.get_rank()).backward())
    assert size < peak < 1.25 * size
    assert {p.grad.untyped_storage().data_ptr() for p in model.parameters()} == set(sent)
    freed = [torch.multiprocessing.reductions.StorageWeakRef(p.grad.untyped_storage()) for p in model.parameters()]
    model.zero_grad()
    dist.barrier()  # A worker of gloo's may hold its last tensor for a moment.
    assert sum(not reference.expired() for reference in freed) <= 8


def test_a_large_gradient_is_sent_from_where_it_lies_unless_the_backward_pass_still_reads_it(cap):
    class Shifted(nn.Module):
        """The gradient of `shift` is a view of the one that goes on to `stem`."""

        def __init__(self):
            super().__init__()
            self.stem, self.head, self.other = nn.Linear(6, 64), nn.Linear(320, 4), nn.Linear(6, 4)
            self.shift = nn.Parameter(torch.randn(320))

        def forward(self, x):
            stem, other = self.stem(x), self.other(x)  # So that other gradients come between those two.
            return self.head((stem + self.shift.view(5, 64)).tanh().flatten()) + other

    made = []
    ddp = train_beside(model := Shifted().double(), wrap=lambda model: router.distribute(model, bucket_cap_mb=cap))
    model.head.weight.register_hook(lambda grad: made.append(grad.data_ptr()))
    squares(ddp, 0, dist.get_rank()).backward()
    assert (made == [model.head.weight.grad.data_ptr()]) == bool(cap)


def test_a_gradient_that_the_user_keeps_is_not_overwritten_and_may_be_detached(cap):
    ddp = router.distribute(model := perceptron(8, 8), bucket_cap_mb=cap)
    squares(ddp, 0, dist.get_rank()).backward()
    kept = [p.grad.detach_() for p in model.parameters()]
    values = copy.deepcopy(kept)
    model.zero_grad()
    squares(ddp, 1, dist.get_rank()).backward()
    assert all(map(torch.equal, kept, values))
    assert not any(map(torch.equal, kept, (p.grad for p in model.parameters())))


@pytest.mark.parametrize("own_memory", [False, True])
def test_gradients_that_are_zeroed_in_place_stay_where_they_are(cap, own_memory):
    model, plain = perceptron(8, 8), perceptron(8, 8)
    ddp, sizes, addresses = router.distribute(model, bucket_cap_mb=cap), [p.numel() for p in model.parameters()], set()
    if own_memory:  # As a flat optimizer arranges.
        for parameter, part in zip(model.parameters(), torch.zeros(sum(sizes)).double().split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        addresses.add(tuple(p.grad.data_ptr() for p in model.parameters()))
    for step in range(3):
        model.zero_grad(set_to_none=False), plain.zero_grad()
        with ddp.no_sync():
            squares(ddp, step, dist.get_rank()).backward()
        with mock.patch.object(torch, "cat", wraps=torch.cat) as packed:
            squares(ddp, step + 9, dist.get_rank()).backward()
        assert own_memory or step == 0 or not packed.called
        sum(squares(plain, step + more, rank) / 2 for rank in range(2) for more in (0, 9)).backward()
        assert_same_gradients(model, plain)
        addresses.add(tuple(p.grad.data_ptr() for p in model.parameters()))
    assert len(addresses) == 1


def test_gradients_keep_their_parameters_memory_format_even_if_the_ranks_formats_differ(cap):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 2)).double()

    def loss(call, step, rank):
        if step == 2 and dist.get_rank():
            call.to(memory_format=torch.contiguous_format)
        return call(torch.randn(2, 3, 5, 5, generator=torch.manual_seed(rank), dtype=torch.float64)).square().mean()

    def wrap(model):
        return router.distribute(model.to(memory_format=torch.channels_last), bucket_cap_mb=cap)

    ddp = train_beside(model, loss, 4, wrap)
    loss(ddp, 4, dist.get_rank()).backward()
    assert all(p.grad.stride() == p.stride() for p in (model[0].weight, model[2].weight))


def test_parameters_of_several_types_and_a_cast_after_wrapping_are_averaged(cap):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.empty = perceptron(8, 8), nn.Parameter(torch.zeros(0))
            self.phase, self.scale = nn.Parameter(torch.ones(3, dtype=torch.cfloat)), nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            x = x.to(self.net[0][0].weight.dtype)
            return self.net(x) * self.scale + (self.phase * x[0, :3]).abs().sum() + self.empty.sum()

    def loss(call, step, rank):
        if step == 1:
            getattr(call, "module", call).net.float()
        return squares(call, step, rank)

    train_beside(Mixed(), loss, wrap=lambda model: router.distribute(model, bucket_cap_mb=cap), rtol=1e-4, atol=1e-6)
