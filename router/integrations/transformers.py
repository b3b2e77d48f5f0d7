"""`RoutedTrainer`: the `Trainer` of transformers with `router.distribute`."""

import warnings

from torch import nn
from transformers import Trainer

from .accelerate import RoutedAccelerator
from .shared import Models, read_streams, write_streams

__all__ = ["RoutedTrainer"]


class RoutedTrainer(Trainer):
    """Stands in for `Trainer`. For a subclass of that, write `class Mine(RoutedTrainer, Seq2SeqTrainer)`."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = RoutedAccelerator  # `Trainer` names the class, and ours adds no state.
        if (count := self.args.n_gpu) > 1:  # `Trainer` would use `nn.DataParallel`, whose replicas share one router.
            self.args._n_gpu = 1
            warnings.warn(
                f"RoutedTrainer uses one GPU in each process, so this job trains on 1 of the {count}. To use them all, "
                f"start it with: torchrun --nproc-per-node {count} SCRIPT",
                stacklevel=3,
            )

    def _routed_models(self) -> Models:
        return {} if self.model is None else {"model": self.model}

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            write_streams(self._routed_models(), output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        read_streams(self._routed_models(), resume_from_checkpoint)
