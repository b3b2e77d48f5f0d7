"""A routed model under Hugging Face accelerate, with two batches to a step.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from common import batch, say, small_network
from torch import nn

import router
from router.integrations.accelerate import RoutedAccelerator

accelerator = RoutedAccelerator(cpu=torch.cuda.device_count() < 2, gradient_accumulation_steps=2)
model = small_network()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.02))
for step in range(60):
    images, labels = batch(accelerator.device)
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(images), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    say(f"step {step}: loss {loss.item():.3f}")
router.verify(model)
say("the ranks agree")
accelerator.end_training()
