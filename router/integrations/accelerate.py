"""`RoutedAccelerator`: Hugging Face's `Accelerator` with `router.distribute`."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import DistributedType, DynamoBackend, TorchDynamoPlugin
from torch import nn

from ..backends.routed.wrapper import RoutedDataParallel
from .shared import Models, read_streams, wrap, write_streams

__all__ = ["RoutedAccelerator"]


class RoutedAccelerator(Accelerator):
    """Stands in for `Accelerator`. Where that would use DDP, this uses `distribute`; otherwise it is the same."""

    def _uses_ddp(self) -> bool:
        if self.parallelism_config and self.parallelism_config.tp_enabled:
            return False
        return bool(self.multi_device or self.distributed_type == DistributedType.MULTI_CPU)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise RuntimeError(f"the router does not support {self.distributed_type.value}: use DDP or FSDP2")
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if evaluation_mode or not self._uses_ddp():
            return super().prepare_model(model, device_placement, evaluation_mode)
        if isinstance(inner := getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel):
            wrap(inner, {})  # Refuses a stock one.
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        compiler = self.state.dynamo_plugin
        if compiler.backend != DynamoBackend.NO and compiler.use_regional_compilation:
            raise ValueError("RoutedAccelerator does not take use_regional_compilation: compile the whole model")
        # As in `Accelerator`: autocast and the device, then the wrapper, then the compiler.
        was_prepared = getattr(model, "_is_accelerate_prepared", False)
        self.state.dynamo_plugin = TorchDynamoPlugin(backend=DynamoBackend.NO)
        try:
            model = super().prepare_model(model, device_placement, evaluation_mode=True)
        finally:
            self.state.dynamo_plugin = compiler
        model._is_accelerate_prepared = was_prepared  # Or a later `Accelerator` would leave it unwrapped.
        handler = self.ddp_handler or DistributedDataParallelKwargs()
        options = handler.to_kwargs()
        if self.multi_device and not self.verify_device_map(model):
            options["device_ids"] = [self.device]
        handler.register_comm_hook(model := wrap(model, options))
        if compiler.backend != DynamoBackend.NO:
            model = torch.compile(model, **compiler.to_kwargs())
        model._is_accelerate_prepared = True
        return model

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> AbstractContextManager[None]:
        return model.syncing() if isinstance(model, RoutedDataParallel) else Accelerator.trigger_sync_in_backward(model)

    def _numbered_models(self) -> Models:
        return {str(number): model for number, model in enumerate(self._models)}

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        folder = super().save_state(*args, **kwargs)
        if self.is_main_process or (self.project_configuration.save_on_each_node and self.is_local_main_process):
            write_streams(self._numbered_models(), folder)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        folders = []  # Only a hook is told which folder `load_state` chose.
        with self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            super().load_state(*args, **kwargs)
        read_streams(self._numbered_models(), folders[0])
