"""Things that happen to a training run between its steps, or within one."""

import copy
import threading
from contextlib import contextmanager
from unittest import mock

import torch

from .twin import Real, batch


@contextmanager
def failing_once(twin, fails=True):
    """The next forward runs out of memory in the head, after its route was drawn, and is tried again."""
    call, waiting = Real.call, [fails]

    def retry(side, x):
        if waiting.pop() if waiting else False:
            with twin.net.head.register_forward_pre_hook(mock.Mock(side_effect=torch.OutOfMemoryError)):
                try:
                    call(side, x)
                except torch.OutOfMemoryError:
                    pass
                else:
                    raise AssertionError("the forward did not reach the head")
        return call(side, x)

    with mock.patch.object(Real, "call", retry):
        yield


def load_with_assign(twin):
    twin.model.load_state_dict(copy.deepcopy(twin.model.state_dict()), assign=True)


def extra_forward(twin):
    twin.model(batch(0, 0, 0))


def later_stream(twin):
    state = copy.deepcopy(twin.model.state_dict())
    state["router.stream"][-2] += 16
    twin.model.load_state_dict(state)


def monitor_in_a_thread(twin):
    thread = threading.Thread(target=torch.no_grad()(twin.model), args=(batch(0, 0, 0),))
    thread.start()
    thread.join()


def train_a_copy(twin):
    copy.deepcopy(twin.model)(batch(0, 0, 0))[0].sum().backward()


def unfreeze(twin):
    for net in (twin.net, twin.plain_net):
        net.requires_grad_(True)


def freeze(twin):
    for net in (twin.net, twin.plain_net):
        net.body[0].requires_grad_(False)


def new_head(twin):
    twin.net.head = copy.deepcopy(twin.net.head)
