"""Fine-tunes a pretrained language model with LayerDrop, on a text file or on Python's own reference manual.

torchrun --nproc-per-node 2 examples/layerdrop.py [--model distilbert/distilgpt2] [--text FILE] [--output FOLDER]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import router
import zoo
from router.integrations.transformers import RoutedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path)
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", help="where to save the model, which stock transformers opens")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]
model = zoo.add_layerdrop(AutoModelForCausalLM.from_pretrained(args.model), args.rate)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=torch.cuda.device_count() < 2,
    )
    trainer = RoutedTrainer(model, arguments, train_dataset=rows[:-16], eval_dataset=rows[-16:])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
router.verify(model)
if args.output:
    trainer.save_model(args.output)
if trainer.is_world_process_zero():
    print(f"held-out loss {before:.3f} -> {after:.3f}; the last step kept {list(model.router.route.values())}")
trainer.accelerator.end_training()
