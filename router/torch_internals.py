"""Every use of a private PyTorch name, with its reason. `test_private.py` fails when PyTorch changes one."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .references import BoundMethod
from .requirements import require

require("core")

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
_SKIPS_GUARDS = torch.__version__ < "2.14"
_frames = _C._dynamo.eval_frame


def _hidden(function: F, callees: object) -> F:
    """Marks the function itself. `torch.compiler.disable` imports the compiler, wraps each call, and stops exports."""
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees))
    vars(function)["_torchdynamo_disable"] = True  # A caller that is being traced then breaks its graph here.
    return function


def eager(function: F) -> F:
    """`torch.compile` traces neither this function nor its callees."""
    return _hidden(function, _frames._FrameAction.SKIP)


def eager_frame(function: F) -> F:
    """`torch.compile` leaves this function alone, but compiles what it calls."""
    return _hidden(function, _frames._FrameAction.DEFAULT)


def guard_on_requires_grad() -> None:
    """Stops torch 2.11 from reusing a graph compiled for frozen weights, without gradients, once they train."""
    if "torch._dynamo" in sys.modules and _SKIPS_GUARDS:
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


# What `torch.compile` has set to see this thread's calls; None outside a compiled call. Call it in an `eager_frame`.
compiler: Callable[[], object] = _frames.get_eval_frame_callback


@eager_frame
def call_under(compiler: object, function: Callable[..., Any], *args: Any) -> Any:
    """Calls with the compiler on again: PyTorch's checkpoint turns it off, and a recompute needs the same graphs."""
    before = _frames.set_eval_frame(compiler)
    try:
        return function(*args)
    finally:
        _frames.set_eval_frame(before)


# The autograd engine has no public way to say where it is, or to run something when it is done.


def backward_id() -> int:
    """Names the running backward pass; -1 outside one. A reentrant checkpoint starts one of its own."""
    return _C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def backward_accumulates() -> bool:
    """Whether this is a full `backward()`: not `autograd.grad` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    return _C._will_engine_execute_node(node)


def next_node_number() -> int:
    """The next autograd node's sequence number, which tells which forward a node belongs to."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def run_last(node: Any) -> None:
    """Makes the node run after all others that are ready: the engine takes the highest number first."""
    node._set_sequence_nr(0)


def in_function_forward() -> bool:
    """Tells a reentrant checkpoint's first run from `no_grad`: only the former turns forward-mode AD off too."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the outermost running backward pass has ended, and DDP has finished with it."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_end() -> None:
        outer = _C._current_autograd_node()
        if outer is None:
            queue(callback)  # Behind DDP's own callback, whenever that was queued.
            return

        def retry(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(retry)

    queue(at_end)


def version(tensor: Tensor) -> int:
    """Counts in-place changes without reading the device. A tensor made under `inference_mode` has no count."""
    return tensor._version


def is_recording() -> bool:
    """Whether FX, an export, TorchScript or a CUDA graph is recording the operations that run, to repeat them."""
    if torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# Loops over hundreds of tensors in each step: these run in C++, or skip building every tensor's name.


# An autograd node's sequence number. Of the nodes that are ready, the engine runs the highest first.
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def unflatten_into(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    copy_each([(tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)])


def copy_each(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies each pair's second tensor into its first: on a GPU in a few kernels, if their strides are equal."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)


def modules_of(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Like `modules()`, several times faster, but a shared module comes more than once."""
    found = list(roots)
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def parameters_of(roots: Iterable[nn.Module]) -> list[Tensor]:
    return [p for module in modules_of(roots) for p in module._parameters.values() if p is not None]


def live_parts(model: nn.Module) -> list[Iterable[object]]:
    """Views of each module's children and parameters, which follow later changes."""
    return [parts.values() for module in model.modules() for parts in (module._modules, module._parameters)]


def identities(tensors: Iterable[Tensor]) -> list[int]:
    """Unlike `id`, these change when `swap_tensors` puts another tensor behind a parameter."""
    return list(map(attrgetter("_cdata"), tensors))


def owns_memory(tensor: Tensor) -> bool:
    """Whether no other tensor shares its storage. The storage's Python object is the second user."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) == 2


def reinstall_gradient_hooks(parameter: Tensor) -> None:
    """After `swap_tensors`, a parameter still lists its post-accumulate hooks, but autograd no longer calls them."""
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


# DDP and FSDP.


def active_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running. A model has no other way to learn how it is distributed."""
    return DistributedDataParallel._get_active_ddp_module()


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either version, manages the module."""
    return "_is_fsdp_managed_module" in vars(module)


def ignored_names(model: nn.Module) -> set[str]:
    """The parameters and buffers that the model has told DDP to leave alone, such as a rank's own experts."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def is_stepped_in_backward(parameter: Tensor) -> bool:
    """Whether `_apply_optimizer_in_backward` has given it an optimizer, which only DDP's own reducer holds back."""
    return hasattr(parameter, "_in_backward_optimizers")


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return cast(Any, group._get_backend(device)).options._timeout


def joining(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def join_throws(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable and ddp._join_config.throw_on_early_termination


def is_reducing(ddp: DistributedDataParallel) -> bool:
    """Whether DDP has had some of this step's gradients, and still waits for others."""
    try:
        DistributedDataParallel._check_reducer_finalized(ddp)
    except RuntimeError:
        return True
    return False


def reduced_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters that DDP averages: those that trained when it was made. The order is the same on all ranks."""
    try:
        buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else []
    except RuntimeError:  # It cannot show a sparse bucket. Those that train now are the best guess.
        ignored = {id(p) for name, p in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}
        return [
            parameter
            for parameter in ddp.module.parameters()
            if parameter.requires_grad and id(parameter) not in ignored
        ]
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def comm_hooks(ddp: DistributedDataParallel) -> list[tuple[Callable[..., Any], object]]:
    """The registered communication hooks, each with its state."""
    return ddp._comm_hooks


def take_over_first_step(ddp: DistributedDataParallel) -> bool:
    """Whether the first step of `static_graph` is still to come. If so, `finish_first_step` must average it.

    DDP would do that from a node on the wrapper's output. But that node also runs for `autograd.grad`, asserts under
    `no_sync`, and is missing from a dataclass, from a copy of a used wrapper, and from a backward inside the forward.
    """
    if not ddp.static_graph or not hasattr(ddp, "reducer"):
        return False
    # Any true value keeps DDP out. Ours, met again, marks a copy of the wrapper, whose reducer is new.
    started, vars(ddp)["_static_graph_delay_allreduce_enqueued"] = ddp._static_graph_delay_allreduce_enqueued, "router"
    return started is not True


def finish_first_step(ddp: DistributedDataParallel, arm: bool = False) -> None:
    """Averages the gradients of the first step of `static_graph`. With `arm`, even if its forward was not to sync."""
    if arm:
        ddp.reducer.prepare_for_backward([])
    cast(Any, ddp.reducer)._delay_all_reduce()
    if active_ddp() is ddp:
        ddp.reducer = cast(Any, _FinishedReducer(ddp))


class _FinishedReducer:
    """Stands in for the reducer until its next task. Lightning finishes the first step too, which would raise."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp, self.reducer = ddp, ddp.reducer

    def __getattr__(self, name: str) -> Any:
        if name != "_check_reducer_finalized":
            self.ddp.reducer = self.reducer
        return (lambda: None) if name == "_delay_all_reduce" else getattr(self.reducer, name)


def _copy_then(ddp: DistributedDataParallel, then: Callable[[Any, int], None], is_last: bool) -> None:
    DistributedDataParallel._sync_final_model(ddp, is_last)
    then(ddp, ddp._authoritative_rank)


def after_join(ddp: DistributedDataParallel, then: Callable[[Any, int], None]) -> None:
    """Calls `then(ddp, rank)` each time `join` has ended by copying the weights of the last `rank` to all."""
    vars(ddp)["_sync_final_model"] = BoundMethod(_copy_then, ddp, then)


class BareDDP(DistributedDataParallel):
    """DDP's checks, first broadcast and `no_sync`, without the reducer, whose buckets hold every gradient."""

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> None:
        """It would make the reducer."""

    def _set_static_graph(self) -> None:
        """Scripts from before the `static_graph` argument call this."""
        self.static_graph = True

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not dist.group.WORLD:
            raise RuntimeError("only a wrapper on the default process group can be copied or pickled: use its .module")
        return {key: value for key, value in vars(self).items() if key != "process_group"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.process_group = cast(dist.ProcessGroup, dist.group.WORLD)

    def running(self) -> AbstractContextManager[None]:
        """Makes this the `active_ddp()`."""
        return self._inside_ddp_forward()

    def end_join(self, is_last: bool) -> None:
        self._sync_final_model(is_last)
