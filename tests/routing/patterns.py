"""Ways in which people run forward and backward between two optimizer steps."""

import contextlib

import torch


def plain(side):
    side.backward(side.loss())


def extremes(side):
    """Steps that drop everything, on step 0 too, and that drop nothing."""
    names = list(side.twin.router.sample())
    everything = {name: 2 if name.endswith("inner") else 0 for name in names}
    routes = {0: everything, 3: dict.fromkeys(names, 1), 4: everything, 5: everything}
    with side.replay(routes[side.step]) if side.step in routes else contextlib.nullcontext():
        plain(side)


def in_turn(side):
    return side.phase(("weights", "architecture", "weights", "both")[side.step % 4])


def search(side):
    with in_turn(side):
        plain(side)


def architecture_first(side):
    with side.phase(("architecture", "weights", "both")[side.step % 3]):
        plain(side)


def backward_after_the_phase(side):
    with in_turn(side):
        loss = side.loss()
    side.backward(loss)


def two_forwards(side):
    with in_turn(side):
        side.backward(side.loss() + side.loss())


def two_phases_one_loss(side):
    losses = []
    for phase in ("weights", "architecture")[:: 1 if side.step % 2 else -1]:
        with side.phase(phase):
            losses.append(side.loss())
    side.backward(sum(losses))


def ignores_an_output(side):
    with side.phase(("both", "weights", "architecture", "both")[side.step % 4]):
        y, cost = side.forward()
        side.backward((cost, y.square().mean(), y.square().mean() + cost)[side.step % 3])


def ranks_use_different_outputs(side):
    with side.phase("both"):
        y, cost = side.forward()
        side.backward(cost if (side.rank + side.step) % 2 else y.square().mean())


def separate_backwards(side):
    with side.phase("both"):
        y, cost = side.forward()
        side.backward(y.square().mean(), retain_graph=True)
        side.backward(cost * (1 + side.rank))


def cost_outside(side):
    with in_turn(side):
        y, _ = side.forward()
        side.backward(y.square().mean() * (1 + side.net.cost()))


def cost_outside_alone(side):
    with side.phase("both"):
        side.backward(side.forward()[0].square().mean())
        side.backward(side.net.cost() * (1 + side.rank))


def penalty_on_all_weights(side):
    side.backward(side.loss() + 0.01 * (1 + side.rank) * sum(p.square().sum() for p in side.net.parameters()))


def gradient_penalty(side):
    y, _ = side.forward()
    (gradient,) = torch.autograd.grad(y.square().sum(), side.net.body[0][0].weight, create_graph=True)
    side.backward(0.01 * gradient.square().mean() + y.mean())  # A heavy one makes training diverge.


def accumulate(side, first=0):
    """Windows of three, and a short last one."""
    with in_turn(side):
        for _ in range(0 if side.step < first else 1 if side.step == 4 else 2):
            with side.no_sync():
                plain(side)
        plain(side)


def accumulate_with_different_outputs(side):
    """In the first micro-batch, one rank's loss reaches no weight."""
    with side.phase("both"):
        if side.step:
            with side.no_sync():
                y, cost = side.forward()
                side.backward(cost if side.rank else y.square().mean() + cost)
        plain(side)


def accumulate_after_step_0(side):
    accumulate(side, first=1)


def accumulate_one_route(side):
    with side.replay(side.sample()):
        accumulate(side)


def sandwich(side):
    """The largest network teaches the others, and only the last backward syncs."""
    largest, *others = side.sandwich()
    with side.no_sync(), side.replay(largest):
        teacher, _ = side.forward()
        side.backward(teacher.square().mean())
    for number, route in enumerate(others, 1):
        with side.no_sync() if number < len(others) else contextlib.nullcontext(), side.replay(route):
            side.backward((side.forward()[0] - teacher.detach()).square().mean())


def sandwich_in_one_loss(side):
    losses = []
    for route in side.sandwich():
        with side.replay(route):
            losses.append(side.loss())
    side.backward(sum(losses) / 4)


def input_gradient(side, **options):
    """The output, and the gradient of its sum by the input."""
    y, _ = side.forward(requires_grad=True)
    return y, torch.autograd.grad(y.sum(), side.input, **options)[0]


def r1_penalty(side):
    y, gradient = input_gradient(side, create_graph=True)
    side.backward(y.square().mean() + 0.01 * gradient.square().mean())


def penalty_alone(side):
    """No gradient passes through the output, and the head's bias gets none."""
    side.backward(0.01 * input_gradient(side, create_graph=True)[1].square().mean())


def adversarial(side):
    input_gradient(side)
    plain(side)


def backward_to_listed_inputs(side):
    with in_turn(side):
        side.backward(side.loss(), inputs=[p for p in side.net.parameters() if p.requires_grad])


def forwards_then_backwards(side):
    with in_turn(side):
        with side.no_sync():
            losses = [side.loss(), side.loss()]
        losses.append(side.loss())
    for loss in losses[:: 1 if side.step % 2 else -1]:
        side.backward(loss)


def backward_twice_without_zero_grad(side):
    plain(side)
    plain(side)


def unused_forward_first(side):
    if side.step == 0:
        side.loss()
    plain(side)


def two_weight_forwards(side):
    side.backward(side.loss() + side.loss())
