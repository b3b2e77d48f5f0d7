"""A routed model under Lightning. `--manual` searches, by manual optimization.

torchrun --nproc-per-node 2 examples/with_lightning.py [--manual]
"""

import sys

import lightning
import torch
from common import batch, say, small_network
from torch import Tensor, nn

import router
from router.integrations.lightning import RoutedStrategy


class Automatic(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = small_network()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)

    def training_step(self, step: int) -> Tensor | None:
        images, labels = batch(self.device)
        loss = nn.functional.cross_entropy(self.model(images), labels)
        say(f"step {step}: loss {loss.item():.3f}")
        return loss

    def on_train_end(self) -> None:
        router.verify(self.model)
        say("the ranks agree")


class Manual(Automatic):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, step: int) -> None:
        for phase in ("weights", "architecture"):  # The phase stands in for `toggle_optimizer`.
            with self.model.router.phase(phase):
                self.manual_backward(super().training_step(step))
            self.optimizers().step()
            self.optimizers().zero_grad()


trainer = lightning.Trainer(
    accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
    devices=2,
    strategy=RoutedStrategy(),
    max_epochs=1,
    barebones=True,
)
trainer.fit(Manual() if "--manual" in sys.argv else Automatic(), range(30))
