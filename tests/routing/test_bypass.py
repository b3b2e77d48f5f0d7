"""With no gates to count forwards: a rank that skips a backward pass, and a forward that goes round the wrapper."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist

import router
from router import OutOfStepError

from .means import assert_same_gradients, perceptron, squares, train_beside
from .twin import assert_same_everywhere, batch

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("zero_loss", [False, True])
def test_a_rank_that_skips_a_backward_pass_raises_on_all_in_that_step(zero_loss, accumulates, training):
    ddp, rank = train_beside(perceptron(4).train(training), steps=1), dist.get_rank()
    with pytest.raises(OutOfStepError, match=r"no backward pass number 0 on rank 0; 1 on rank 1.*any_rank"):
        for step in range(1 + rank):
            if accumulates:
                with ddp.no_sync():
                    squares(ddp, step, rank).backward()
            loss = squares(ddp, step, rank)
            if step == rank:
                loss.backward()
            elif zero_loss:
                torch.zeros((), requires_grad=True).backward()


def test_what_that_message_advises_works():
    def loss(call, step, rank):
        return 0 * call(batch(step, rank, 0)).sum() if step == rank else squares(call, step, rank)

    train_beside(perceptron(4), loss)


def more_crops(call, step, rank):
    return sum(squares(call, step + crop, rank) for crop in range(1 + rank))


def ignores_a_crop(call, step, rank):
    return sum([squares(call, step + crop, rank) for crop in range(2)][: 1 + rank])


def validates_alone(call, step, rank):
    if rank:
        squares(call.eval(), step, rank)
        with torch.no_grad():
            squares(call.train(), step, rank)
    return squares(call, step, rank)


def attacks_alone(call, step, rank):
    x = batch(step, rank, 0).requires_grad_()
    return call(x + torch.autograd.grad(call(x).sum(), x)[0].sign() if rank else x).square().mean()


@pytest.mark.parametrize("loss", [more_crops, ignores_a_crop, validates_alone, attacks_alone])
def test_ranks_may_make_different_forwards_if_none_drops_a_step(loss):
    train_beside(perceptron(4), loss)


@pytest.mark.parametrize("first", [0, 2])
def test_a_forward_through_the_inner_model_is_averaged(first):
    def loss(call, step, rank):
        return squares(call if step < first else call.module, step, rank)

    train_beside(perceptron(4, 4), loss, 4, plain_loss=squares)


def test_a_routed_model_that_is_called_round_its_wrapper_keeps_equal_gradients_and_statistics():
    model = router.attach(torch.nn.Sequential(torch.nn.BatchNorm1d(6), router.Skip(torch.nn.BatchNorm1d(6), 0.5)))
    ddp = router.distribute(model.double())
    for step in range(4):
        ddp.zero_grad()
        squares(model, step, dist.get_rank()).backward()
        assert (model[1].branch.weight.grad is not None) == model.router.route["1"]
        assert_same_everywhere([t is None or t.tolist() for t in (*(p.grad for p in ddp.parameters()), *ddp.buffers())])


def test_one_on_a_single_rank_raises_on_all():
    ddp, rank = train_beside(perceptron(4), steps=1), dist.get_rank()
    with pytest.raises(OutOfStepError, match=r"on rank 1 alone, a backward pass did not go through the wrapper"):
        squares(ddp.module if rank else ddp, 0, rank).backward()


def test_a_rank_may_make_one_for_itself_but_not_train_on_it_by_mistake():
    ddp, rank = train_beside(model := perceptron(4), steps=1), dist.get_rank()
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    if rank:
        with ddp.no_sync():
            squares(model, 0, rank).backward()
        squares(model.eval(), 0, rank).backward()  # As for a saliency map.
        with pytest.raises(RuntimeError, match=r"not averaged.*Call the wrapper in place of its \.module"):
            optimizer.step()
        model.train().zero_grad()
    squares(ddp, 1, rank).backward()
    sum(squares(plain, 1, other) / 2 for other in range(2)).backward()
    assert_same_gradients(model, plain)
    optimizer.step()


def test_a_wrapper_that_was_dropped_in_a_cycle_or_whose_group_is_gone_leaves_the_model_alone():
    gc.disable()
    try:
        ddp = router.distribute(model := perceptron(4), timeout=5)
        ddp.loop = [ddp]
        del ddp
        kept = router.distribute(other := perceptron(4), process_group=(group := dist.new_group()), timeout=5)
        dist.destroy_process_group(group)
        if dist.get_rank():
            for net in (model, other):
                squares(net, 0, 1).backward()
            assert_same_gradients(kept.module, model)
    finally:
        gc.enable()
    dist.barrier()
