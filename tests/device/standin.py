"""A second device for machines with no GPU: a PyTorch backend, written in Python, whose memory is the host's.

A tensor on it is a plain tensor whose storage says "standin:0". A kernel takes CPU views of its arguments, refuses
mixed devices as CUDA does, and runs the CPU's kernel. PyTorch treats it as the accelerator, and gives it an autograd
thread. `install` cannot be undone and must precede the first backward, so only processes of their own call it.
"""

import time
from functools import partial

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from . import sync_batchnorm

NAME = "standin"
aten = torch.ops.aten
_CPU, _HOST_KERNEL = torch.device("cpu"), torch.DispatchKeySet(torch.DispatchKey.CPU)
_set_storage = aten.set_.source_Storage_storage_offset.redispatch
# CUDA too takes these from the host: the source or target of a copy, and indices.
_TAKE_HOST_TENSORS = {"copy_", "_foreach_copy_", "index", "index_put_", "_index_put_impl_"}
_WAIT = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}  # The host needs their answer, or its size.
_HALVED = ("conv1d", "conv2d", "linear", "matmul", "mm", "bmm", "addmm")  # By autocast.
_libraries = []  # A library's kernels go when it does.


def _point(tensor, storage, like):
    """Gives `tensor` this storage, in the layout of `like`."""
    return _set_storage(_HOST_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host  # Which owns the memory.
    return storage


def _is_ours(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _map(function, value):
    """Over lists and tuples, several times as fast as PyTorch's `tree_map`."""
    return type(value)([_map(function, item) for item in value]) if type(value) in (list, tuple) else function(value)


def _to_host(value):
    if not _is_ours(value):
        return _CPU if isinstance(value, torch.device) else value
    view, storage = torch.empty(0, dtype=value.dtype, device=_CPU), value.untyped_storage()
    if not storage.nbytes():
        return view.new_empty(value.shape)
    return view.set_(storage.host, value.storage_offset(), value.shape, value.stride())


def _to_device(host):
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(blank, _device_storage(host.untyped_storage()), host)


def _waits(name, args):
    if name == "copy_":
        return args[0].device != args[1].device and not (_is_ours(args[0]) and any(args[2:]))  # `non_blocking`
    return name in _WAIT


def _check_arguments(name, args, tensors):
    if _Module.sync_debug_mode == "error" and _waits(name, args):
        raise RuntimeError(f"called a synchronizing operation: {name}")
    if name not in _TAKE_HOST_TENSORS and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu")
    if name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"):
        for weight, *others in zip(*filter(None, args[:4]), strict=True):
            long_sides = [axis for axis, size in enumerate(weight.shape) if size > 1]
            if any(other.stride(axis) != weight.stride(axis) for other in others for axis in long_sides):
                raise RuntimeError(f"{name} needs a weight, its gradient and its state in one layout")


def _compute(op, *args, **kwargs):
    given = {}  # The tensors, by the ids of their views on the host.

    def argument(value):
        view = _to_host(value)
        if isinstance(value, torch.Tensor):
            given[id(view)] = value, view
        return view

    def result(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _to_device(value)

    host_args, host_kwargs = _map(argument, args), {key: _map(argument, value) for key, value in kwargs.items()}
    _check_arguments(op.overloadpacket.__name__, args, [tensor for tensor, _ in given.values()])
    results = op(*host_args, **host_kwargs)
    for tensor, view in given.values():
        if view.shape != tensor.shape:  # The kernel has resized it.
            _point(tensor, _device_storage(view.untyped_storage()), view)
    return _map(result, results)


def _copy_from(source, target, non_blocking=False):
    _to_host(target).copy_(_to_host(source))
    return target


def _autocast(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(value):
        return value.to(dtype) if _is_ours(value) and value.is_floating_point() and value.itemsize < 8 else value

    with torch.autocast(NAME, enabled=False):
        return op(*map(cast, args), **kwargs)


def _collective(op, *args):
    """gloo works on the same memory."""
    result = op(*_map(_to_host, args))
    return (args[0], result[-1]) if isinstance(result, tuple) else result


def _register_kernels():
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("aten", "c10d", "_"))
    kernels, collectives, fallbacks = _libraries
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # The convolutions would ask an unknown device for kernels of other names.
    names = {"aten::convolution", "aten::convolution_backward", "aten::copy_"}
    names.update(name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name[:6] == "aten::")
    for name in names:
        if not has_kernel(name, "CompositeImplicitAutograd"):
            packet, _, overload = name[6:].partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            reads_no_values = op.is_view or packet in ("set_", "is_set_to")
            kernel = partial(op.redispatch, _HOST_KERNEL) if reads_no_values else partial(_compute, op)
            kernels.impl(op, kernel, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    for name, kernel in sync_batchnorm.KERNELS.items():
        kernels.impl(name, kernel, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, dtype in (dict.fromkeys(_HALVED) | {"cross_entropy_loss": torch.float32}).items():
        kernels.impl(name, partial(_autocast, getattr(aten, name).default, dtype), "AutocastPrivateUse1")
    for name in ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "barrier"):
        op = getattr(torch.ops.c10d, name).default
        collectives.impl(op, partial(_collective, op), "PrivateUse1", allow_override=True)

    # A backend in Python has no allocator of pinned memory, so ordinary memory passes for it.
    def unpinned(kernel, keys, *args, **kwargs):
        return kernel.call_boxed(keys, *args, **{**kwargs, "pin_memory": False})

    for op in (aten.empty.memory_format, aten.empty_strided.default):
        kernel = partial(unpinned, torch.library.get_kernel(op, "CPU"))
        kernels.impl(op, kernel, "CPU", with_keyset=True, allow_override=True)
    kernels.impl("is_pinned", lambda *_: True, "CPU")


class _Module(backend_registration._DummyBackendModule):
    """`torch.standin`. Its kernels draw from the host's generator."""

    _initialized = True
    sync_debug_mode = "default"
    device = staticmethod(lambda device: torch.accelerator.device_index(0))

    def set_sync_debug_mode(self, mode):
        _Module.sync_debug_mode = mode

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self, including_emulation=True):
        return True

    def get_device_name(self, device):
        return "stand-in"

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)


class _Event:
    """Kernels have ended when they return, so the host's clock is the device's."""

    def __init__(self, device=None, *, enable_timing=False):
        self._at = None

    def record(self):
        self._at = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end._at - self._at) * 1e3


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    return _device_storage(storage.host.clone()) if storage.device.type == NAME else clone(storage)


def install():
    """Makes the stand-in this process's accelerator, and returns its name."""
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
        _register_kernels()
        dist.Backend.backend_capability["gloo"].append(NAME)
        dist.Backend.default_device_backend_map[NAME] = "gloo"
        # What a backend in Python cannot register: allocation, events and waiting.
        torch.UntypedStorage.clone = _clone_storage
        torch.Event = _Event
        torch.accelerator.synchronize = lambda device=None: None
    return NAME
