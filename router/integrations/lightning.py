"""`RoutedStrategy`: Lightning's `DDPStrategy` with `router.distribute`, for its `Trainer` and for `Fabric`."""

from collections.abc import Mapping
from typing import Any

from lightning.fabric import strategies as fabric
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .shared import STREAMS, Models, restore_streams, streams_of, wrap

__all__ = ["RoutedFabricStrategy", "RoutedStrategy"]


class RoutedFabricStrategy(fabric.DDPStrategy):
    """What a `RoutedStrategy` becomes when `Fabric` takes it. A subclass for `Fabric` derives from this."""

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        return wrap(module, {"device_ids": self._determine_ddp_device_ids(), **self._ddp_kwargs})

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        streams = streams_of(_modules_in(state))
        super().save_checkpoint(path, state | {STREAMS: streams} if streams else state, *args, **kwargs)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        rest = super().load_checkpoint(path, state, *args, **kwargs)
        if isinstance(state, dict) and state:
            restore_streams(_modules_in(state), rest.pop(STREAMS, None), path)
        return rest


def _modules_in(state: dict[str, Any]) -> Models:
    return {name: value for name, value in state.items() if isinstance(value, nn.Module)}


@fabric.DDPStrategy.register
class RoutedStrategy(DDPStrategy):
    """Stands in for `DDPStrategy`, and takes its arguments and those of `distribute`.

    `Trainer` and `Fabric` each have a class of that name, with methods that clash. This is the `Trainer`'s, until
    `Fabric` gives it a `precision`.
    """

    _precision = None  # `Fabric` reads it before then.
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is RoutedStrategy and "precision" in kwargs:
            return RoutedFabricStrategy(*args, **kwargs)
        strategy = super().__new__(cls)
        strategy._arguments = args, kwargs
        return strategy

    def _serve_fabric(self, precision: object) -> None:
        if type(self) is not RoutedStrategy:
            raise TypeError(f"for Fabric, derive {type(self).__name__} from RoutedFabricStrategy")
        args, kwargs = self._arguments
        strategy: Any = RoutedFabricStrategy(*args, **kwargs)
        strategy.accelerator, strategy.precision = self.accelerator, precision
        self.__dict__, self.__class__ = vars(strategy), type(strategy)

    precision = property(fset=_serve_fabric)

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        options = {"device_ids": self.determine_ddp_device_ids(), **self._ddp_kwargs}
        hook, wrapper = self._ddp_comm_hook, self._ddp_comm_wrapper
        return wrap(model, options, wrapper(hook) if hook and wrapper else hook, self._ddp_comm_state)

    def _register_ddp_hooks(self) -> None:
        """`_setup_model` has taken the hook."""

    def pre_backward(self, closure_loss: Tensor) -> None:
        """In manual optimization, this and `post_backward` drive DDP's reducer. `distribute` needs neither."""

    post_backward = pre_backward

    def _models(self) -> Models:
        return {} if self.lightning_module is None else {"model": self.lightning_module}

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        streams = streams_of(self._models())
        super().save_checkpoint(checkpoint | {STREAMS: streams} if streams else checkpoint, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        restore_streams(self._models(), checkpoint.get(STREAMS), "the checkpoint")
