"""Records the calls that one forward makes on its inputs, so that they can be written as ONNX or run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from router.tensors import map_tensors, replace, tensors_in

_READS_VALUES = ("item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__int__")


class Call(NamedTuple):
    """A call of a PyTorch function or a module, with the very tensors that it took and gave."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


class Tape(TorchFunctionMode):
    """While it is entered, keeps each PyTorch call that depends on `inputs`.

    All else is a constant, such as a slice of a weight. `branches` says whether the code looked at a tensor's values,
    after which other inputs may give other calls.
    """

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.varying = {id(tensor): tensor for tensor in tensors_in(inputs)}
        self.branches = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        call = Call(func, args, kwargs, args[0] if func is Tensor.__setitem__ else result)
        if not any(id(tensor) in self.varying for tensor in tensors_in((args, kwargs))):
            self.constant(call)
        elif made := tensors_in(call.result):
            self.varying |= {id(tensor): tensor for tensor in made}
            self.add(call)
        else:
            self.branches |= call.name in _READS_VALUES
        return result

    def add(self, call: Call) -> None:
        self.calls.append(call)

    def constant(self, call: Call) -> None:
        """Called in place of `add` for a call that does not depend on the inputs."""


class Replay(nn.Module):
    """Some consecutive calls of a tape, as a module. It takes tensors like `inputs`, and gives those of `wanted`."""

    def __init__(self, calls: Sequence[Call], inputs: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs, self.wanted = list(map(id, inputs)), list(map(id, wanted))  # The calls keep them alive.
        self.parts = nn.ModuleList(call.function for call in calls if isinstance(call.function, nn.Module))
        varying = {*self.inputs, *(id(tensor) for call in calls for tensor in tensors_in(call.result))}
        # Most calls take their tensors by position and give one. Searching containers would double a small call's time.
        self.calls = [
            (
                call,
                isinstance(call.result, Tensor)
                and varying & {*map(id, tensors_in(call[1:3]))} <= {*map(id, call.args)},
            )
            for call in calls
        ]

    def forward(self, *inputs: Tensor) -> Any:
        now = dict(zip(self.inputs, inputs, strict=True))
        for (function, args, kwargs, result), is_flat in self.calls:
            if is_flat:
                now[id(result)] = function(*[now.get(id(arg), arg) for arg in args], **kwargs)
                continue
            args, kwargs = map_tensors(lambda tensor: now.get(id(tensor), tensor), (args, kwargs))
            made = function(*args, **kwargs)
            now.update(zip(map(id, tensors_in(result)), tensors_in(args[0] if made is None else made), strict=False))
        return now[self.wanted[0]] if len(self.wanted) == 1 else tuple(now[key] for key in self.wanted)


class _Positional(nn.Module):
    def __init__(self, module: nn.Module, example: Any) -> None:
        super().__init__()
        self.module, self.example, self.inputs = module, example, tensors_in(example)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = replace(self.example, self.inputs, inputs)
        return tuple(tensors_in(self.module(*args, **kwargs)))


def as_positional(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[nn.Module, list[Tensor]]:
    """The same call as a module that takes only tensors, as timing and exporting need, and those tensors."""
    inputs = tensors_in((args, kwargs))
    return module if len(args) == len(inputs) == 1 and args[0] is inputs[0] and not kwargs else _Positional(
        module, (args, kwargs)
    ).train(module.training), inputs
