"""A routed model under FSDP2, saved after its first step and resumed through `torch.distributed.checkpoint`.

torchrun --nproc-per-node 2 examples/sharded.py FOLDER
"""

import sys

import torch
import torch.distributed.checkpoint as dcp
from common import batch, run, say, small_network
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import router


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = router.shard(small_network())
    return model, torch.optim.AdamW(model.parameters(), lr=0.03)


def resume(folder: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, optimizer = build()
    weights, moments = get_state_dict(model, optimizer)
    router.drop_unsaved_state(moments, folder)  # A branch that had never run has no optimizer state.
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return model, optimizer


def train(device: torch.device) -> None:
    folder = sys.argv[1]
    model, optimizer = build()
    for step in range(30):
        images, labels = batch(device)
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}")
        if step == 0:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
            model, optimizer = resume(folder)
            say("resumed")
    router.verify(model)
    say("the ranks agree")


run(train)
