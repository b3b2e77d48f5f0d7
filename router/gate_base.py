"""The base class of gates: all that the router needs to know of one."""

from typing import NoReturn

from torch import nn

Part = nn.Module | nn.Parameter
ROUTER_NAMES = ("router", "gate_router")  # Where `attach` puts it: the second if the model has its own `router`.


class BaseGate(nn.Module):
    """A module at which a route takes one of several branches. `attach` sets its `engine`, `index` and `path`."""

    learns = False  # Whether it is a `BaseChoice`.
    owns_branches = True  # Whether `branches` lists all that it may leave idle.
    runs_branch = True  # False if a call only returns the draw, for the caller to act on.

    def __init__(self) -> None:
        super().__init__()
        self.engine: object = None  # Read it with `engine_of`.
        self.index, self.path = -1, ""

    @property
    def num_branches(self) -> int:
        return len(self.branches())

    def branches(self) -> list[list[Part]]:
        """For each branch, the modules and parameters that run only on it."""
        raise TypeError(f"{type(self).__name__} does not say what it switches")

    def probabilities(self) -> list[float]:
        """The probability of each branch, for a gate that does not learn."""
        raise TypeError(f"{type(self).__name__} has no fixed probabilities")

    def draw(self, uniform: float) -> int:
        """The branch for a random number from 0 to 1, for a gate that does not learn."""
        raise TypeError(f"{type(self).__name__} has no fixed probabilities")

    def likeliest(self) -> int:
        """The branch taken in eval mode."""
        raise TypeError(f"{type(self).__name__} has no eval mode")

    def by_size(self) -> list[int]:
        """The branches from the smallest to the largest, for the sandwich rule."""
        return list(range(self.num_branches))

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile a routed model. Use torch.jit.trace in eval mode, or `zoo export`."
        )

    def locate(self, places: dict[int, tuple[nn.Module, str]]) -> None:
        """Called by `attach` with the parent and attribute name of each module and parameter, by `id`."""


class BaseChoice(BaseGate):
    """A gate whose probabilities are the softmax of a parameter, and whose branches may have costs."""

    learns = True
    candidates: nn.ModuleList
    logits: nn.Parameter
    costs: tuple[float, ...] | None


def named_gates(module: nn.Module) -> dict[str, BaseGate]:
    """The gates in `module`, itself included, by module name. Empty for a fixed network."""
    return {name: gate for name, gate in module.named_modules() if isinstance(gate, BaseGate)}


class BaseRouter(nn.Module):
    """What `attach` leaves on a model. It is no child of it, and so adds no layer to a `Sequential`.

    Tools that look a state-dict key up, as accelerate's FSDP2 loader does, expect a module at each step of its path.
    """


def router_name(module: nn.Module) -> str:
    """The attribute that holds the module's own router; empty if it has none."""
    for name in ROUTER_NAMES:
        if isinstance(vars(module).get(name), BaseRouter):
            return name
    return ""
