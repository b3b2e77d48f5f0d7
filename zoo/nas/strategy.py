"""The interface between a run and a search algorithm."""

from abc import ABC, abstractmethod
from typing import Any

from zoo.models.searchable import Searchable
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.phase import Phase, PhaseRunner, steps_in


class Strategy(ABC):
    """Trains a supernet, and leaves its pick as the likeliest path within the budget. It holds no state."""

    shares_weights = False  # Whether the zoo's supernet does, unless `--share-weights` says.

    def with_defaults(self, settings: Settings, per_epoch: int) -> Settings:
        """Fills in the settings that only this strategy reads."""
        return settings

    @abstractmethod
    def phases(self, settings: Settings, per_epoch: int) -> list[Phase]:
        """Those before the export and its fine-tuning."""

    def finetuning(self, settings: Settings, per_epoch: int) -> Phase:
        return Phase("finetune", steps_in(settings.finetune_epochs, per_epoch), settings.finetune_lr)

    @abstractmethod
    def runner(
        self, context: Context, model: Searchable, phase: Phase, start: int, saved: dict[str, Any] | None
    ) -> PhaseRunner:
        """Collective. `start` is the first step to take, and `saved` the `state_dict` of a resumed phase's runner."""

    def warnings(self, settings: Settings, per_epoch: int) -> list[str]:
        """What to say before a search that is unlikely to work."""
        return []
