"""References that keep a model out of cycles, so that `del` frees it. Unlike `weakref`'s, they copy and pickle."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch import nn

T = TypeVar("T")


class Ref(Generic[T]):
    """A weak proxy, which has no attributes once its target is gone. A copy of it refers to the copy of its target."""

    def __init__(self, target: T | None) -> None:
        self.__target = None if target is None else weakref.ref(target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (target := self.__target and self.__target()) is None:
            raise AttributeError(name)
        return getattr(target, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.__target and self.__target(),)


class WeakList(Generic[T]):
    """A list of weak references. Iterating gives the living items; `slots` keeps the places of the dead."""

    def __init__(self, items: Iterable[T | None] = ()) -> None:
        self._items = [None if item is None else weakref.ref(item) for item in items]

    def append(self, item: T) -> None:
        self._items.append(weakref.ref(item))

    def slots(self) -> list[T | None]:
        return [None if item is None else item() for item in self._items]

    def __getitem__(self, index: int) -> T | None:
        return None if (item := self._items[index]) is None else item()

    def __iter__(self) -> Iterator[T]:
        return iter([item for ref in self._items if ref is not None and (item := ref()) is not None])

    def __bool__(self) -> bool:
        return any(item is not None for item in self.slots())


class ModuleAttribute:
    """Something stored on a module that refers back to it, without the cycle that would delay freeing it.

    It may outlive the module, as in `make_model().forward(x)`. So when the module dies this keeps its other
    attributes, and makes an equal module of them if one is asked for.
    """

    _RUNTIME = ("_module", "_type", "_attributes")

    def __init__(self, module: nn.Module) -> None:
        self._type, self._attributes = type(module), vars(module)
        self._module: Callable[[], nn.Module | None] = weakref.ref(module, self._on_death)

    def _on_death(self, _: object) -> None:
        def refers_back(value: object) -> bool:
            return isinstance(value[0] if type(value) is list and value else value, ModuleAttribute)

        self._attributes = {name: value for name, value in self._attributes.items() if not refers_back(value)}

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            module = object.__new__(self._type)
            vars(module).update(self._attributes)
            self._module = lambda: module
        return module

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module} | {k: v for k, v in vars(self).items() if k not in self._RUNTIME}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModuleAttribute.__init__(self, state.pop("module"))
        vars(self).update(state)


class BoundMethod(ModuleAttribute):
    """`functools.partial(function, module, *args)`, to be stored on that module."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, *args: Any) -> None:
        super().__init__(module)
        self.function, self.args = function, args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *self.args, *args, **kwargs)
