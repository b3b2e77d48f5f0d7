"""Accumulation from the first step with a short last window, evaluation on rank 0 alone, and an early stop.

torchrun --nproc-per-node 2 examples/accumulate_and_stop.py [--one-route]
"""

import copy
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from common import batch, run, say, small_network
from torch import nn

import router


def train(device: torch.device) -> None:
    model = small_network().to(device)
    ddp = router.distribute(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.02)
    for epoch in range(100):
        for window in (4, 4, 2):
            # Without a replay, each micro-batch takes a route of its own.
            with model.router.replay(model.router.sample()) if "--one-route" in sys.argv else nullcontext():
                for index in range(window):
                    images, labels = batch(device)
                    with ddp.no_sync() if index < window - 1 else nullcontext():
                        loss = nn.functional.cross_entropy(ddp(images), labels)
                        (loss / window).backward()
            optimizer.step()
            optimizer.zero_grad()
            say(f"epoch {epoch}: loss {loss.item():.3f}")
        good_enough = False
        if dist.get_rank() == 0:
            snapshot, (images, labels) = copy.deepcopy(model).eval(), batch(device, 200)
            with torch.no_grad():
                good_enough = (snapshot(images).argmax(1) == labels).float().mean().item() > 0.9
        if router.any_rank(good_enough):
            say(f"stopped early, after epoch {epoch}")
            break
    router.verify(ddp)
    say("the ranks agree")


run(train)
