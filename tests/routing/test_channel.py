"""The ranks' checks travel over gloo where the job has it, and through its store where it has not. None is left out."""

import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import router
from router import OutOfStepError
from router.backends.channel import Channel

from . import patterns
from .test_collective_order import NCCL
from .twin import Twin, batch


@contextmanager
def store_of_a_launcher():
    """A group whose ranks met at a TCP store, and which claims to have no gloo. None may be connected."""
    server = None if dist.get_rank() else dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.broadcast_object_list(port := [server and server.port])
    store = server or dist.TCPStore("127.0.0.1", port[0])
    with (
        mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: store),
        mock.patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"),
        mock.patch.object(dist, "ProcessGroupGloo", side_effect=AssertionError("gloo was tried")),
    ):
        yield store
        dist.barrier()


@contextmanager
def unreachable_hosts():
    connect = dist.ProcessGroupGloo

    def fails_on_one_rank(*args):
        group = connect(*args)
        dist.barrier()
        if dist.get_rank():
            raise RuntimeError("connection refused")
        return group

    with mock.patch.object(dist, "ProcessGroupGloo", fails_on_one_rank):
        yield


@pytest.mark.ranks(3)
@pytest.mark.parametrize("network", [store_of_a_launcher, unreachable_hosts])
@pytest.mark.parametrize("wrapper", ["static", "distribute-small-chunks"])
def test_without_gloo_training_is_exact_and_a_fault_raises_on_all(wrapper, network):
    with network():
        twin = Twin(wrapper)
        for _ in range(3):
            twin.step(patterns.ranks_use_different_outputs)
        twin.check()
        if twin.rank == 2:
            twin.model(batch(0, 0, 0))
        with pytest.raises(OutOfStepError, match="training forwards: 4 on ranks 0, 1; 5 on rank 2"):
            twin.step(patterns.plain)


@pytest.mark.ranks(3)
def test_the_store_does_not_fill_up():
    with store_of_a_launcher() as store:
        channel, keys = Channel(dist.group.WORLD, torch.device("cpu"), timedelta(seconds=30)), []
        for number in range(60):
            assert channel.gather([number, channel.rank]) == {rank: [number, rank] for rank in range(3)}
            if number in (29, 59):
                store.num_keys(), dist.barrier()
                keys.append(store.num_keys())
                dist.barrier()
    assert keys[0] == keys[1]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("network", [store_of_a_launcher, nullcontext], ids=["store", "gloo"])
def test_a_rank_that_stops_alone_is_named_at_the_timeout(network):
    with network():
        ddp = router.distribute(torch.nn.Linear(2, 2), timeout=1.5)
        if (rank := dist.get_rank()) != 1:
            began = time.monotonic()
            with pytest.raises(OutOfStepError, match=rf"rank {rank} waited \d+ s for rank 1 .* timeout.*any_rank"):
                ddp(torch.ones(2)).sum().backward()
            assert time.monotonic() - began < 15
        dist.barrier()


@pytest.mark.gpu
@pytest.mark.ranks(NCCL[1], "nccl")
def test_a_job_on_nccl_needs_no_gloo_and_its_steps_never_wait_for_the_device():
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="no-such-interface"):
        twin = Twin("distribute-small-chunks", device="cuda")
    twin.step(patterns.plain)
    x = batch(0, 0, 0).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        twin.ddp(x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
