"""A routed model under the `Trainer` of transformers.

torchrun --nproc-per-node 2 examples/with_trainer.py
"""

import tempfile

import torch
from common import batch, say, small_network
from torch import Tensor, nn
from transformers import PrinterCallback, TrainingArguments

import router
from router.integrations.transformers import RoutedTrainer


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = small_network()

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.cross_entropy(self.network(images), labels)}


torch.manual_seed(0)
data = [{"images": image, "labels": label} for image, label in zip(*batch(torch.device("cpu"), 512), strict=True)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=30,
        learning_rate=0.03,
        gradient_accumulation_steps=2,
        logging_steps=2,
        disable_tqdm=True,
        use_cpu=torch.cuda.device_count() < 2,
    )
    trainer = RoutedTrainer(Classifier(), arguments, train_dataset=data)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
for entry in trainer.state.log_history[:-1]:
    say(f"step {entry['step']}: loss {entry['loss']:.3f}")
router.verify(trainer.model)
say("the ranks agree")
trainer.accelerator.end_training()
