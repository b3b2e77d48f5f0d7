"""A routed model under Hugging Face accelerate with `static_graph=True`.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from common import batch, say, small_network
from torch import nn

import router

options = DistributedDataParallelKwargs(static_graph=True)
accelerator = Accelerator(cpu=torch.cuda.device_count() < 2, kwargs_handlers=[options])
model = small_network()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.02))
for step in range(30):
    images, labels = batch(accelerator.device)
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    say(f"step {step}: loss {loss.item():.3f}")
router.verify(model)
say("the ranks agree")
accelerator.end_training()
