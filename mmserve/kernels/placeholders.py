"""Stand-ins for a layer's inputs and activations while its kernel calls are recorded.

They hold no values. So whatever a tape could not repeat, such as arithmetic in torch or a branch on
the number of tokens, raises `NotRecordable` instead of being left out of the tape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What a kernel's Python wrapper needs to know of a weight.
_ALLOWED_ON_WEIGHTS = frozenset({"data_ptr", "dtype", "is_contiguous", "shape"})
_INTEGER_OPERATORS = (
    "bool index int float neg eq ne lt le gt ge add radd sub rsub mul rmul floordiv rfloordiv "
    "truediv rtruediv mod rmod and rand lshift rshift"
)


class NotRecordable(Exception):
    """A layer did something other than call a kernel."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A size or an address that is known only at replay. It can only be passed to a kernel."""

    name: str


def _refuse(operator: str) -> Callable[..., NoReturn]:
    def method(self: Variable, *_: object) -> NoReturn:
        raise NotRecordable(f"it uses {self.name} in Python (__{operator}__)")

    return method


for _operator in _INTEGER_OPERATORS.split():
    setattr(Variable, f"__{_operator}__", _refuse(_operator))
setattr(Variable, "__hash__", _refuse("hash"))  # noqa: B010


@dataclass(frozen=True, eq=False)
class Input(Variable):
    """A variable that each replay reads from its arguments, at a dotted path of attributes."""

    path: str


@dataclass(frozen=True, eq=False)
class InputAddress(Input):
    """The address of the tensor at the path."""

    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class InputSize(Input):
    """One dimension of the tensor at the path."""

    axis: int


@dataclass(frozen=True, eq=False)
class Buffer(Variable):
    """The address of a kernel's output."""

    bytes_per_token: int


@dataclass(frozen=True, eq=False)
class Struct(Variable):
    """The address of a C++ struct of 64-bit fields, some of which are variables."""

    fields: tuple[int | Variable, ...]


class TokenCount(InputSize):
    """The number of tokens in the batch, which is the first dimension of every activation."""


class Placeholder(Tensor):
    """A contiguous tensor whose address is a variable. Its dimensions may be variables too."""

    address: Variable
    _sizes: tuple[int | Variable, ...]
    _dtype: torch.dtype

    def __new__(cls, address: Variable, dtype: torch.dtype, *shape: int | Variable) -> Any:
        with torch._C.DisableTorchFunction():
            self = torch.empty(0).as_subclass(cls)
        self.address, self._dtype, self._sizes = address, dtype, shape
        return self

    def __init__(self, address: Variable, dtype: torch.dtype, *shape: int | Variable) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.address.name})"

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._sizes

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._dtype

    def data_ptr(self) -> Any:
        return self.address

    def is_contiguous(self, *_: Any, **__: Any) -> bool:
        return True


class RefuseTorch(TorchFunctionMode):
    """Refuses every torch operation, on placeholders and on weights alike."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.__name__
        if name == "__get__":  # a property
            name = function.__self__.__name__
        if name not in _ALLOWED_ON_WEIGHTS:
            raise NotRecordable(f"it calls torch's `{name}`")
        return function(*arguments, **keywords or {})
