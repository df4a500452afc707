"""Keeps track of the weights on a device, so that they can be counted and replaced in place."""

from typing import TypeVar

from torch import Tensor

from mmserve.config import ConfigError
from mmserve.kernels.interface import Experts, Matrix
from mmserve.kernels.quantized import Scheme

Held = Tensor | Matrix | Experts
AnyHeld = TypeVar("AnyHeld", bound=Held)


class Holdings:
    """What one part of a model holds, in the order in which it was loaded."""

    def __init__(self) -> None:
        self.items: list[tuple[str, Held]] = []

    def keep(self, name: str, value: AnyHeld) -> AnyHeld:
        """Returns what the layer is to use."""
        self.items.append((name, value))
        return value

    @property
    def num_bytes(self) -> int:
        return sum(held_bytes(value) for _, value in self.items)


class StagedHoldings(Holdings):
    """New values for another's holdings. They wait on the host: a GPU has no room for both."""

    def __init__(self, current: Holdings) -> None:
        super().__init__()
        self._current = iter(current.items)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def keep(self, name: str, value: AnyHeld) -> AnyHeld:
        _, current = next(self._current)
        if not isinstance(value, Tensor) and _layout(value) != _layout(current):
            raise ConfigError(
                f"the matrix that starts with {name} is {_kind(value)} in the new weights, and "
                f"{_kind(current)} in those being served: that takes a restart"
            )
        self._copies += zip(_tensors(current), (new.cpu() for new in _tensors(value)), strict=True)
        assert isinstance(current, type(value))
        return current

    def commit(self) -> None:
        while self._copies:
            target, new = self._copies.pop()
            if target.dtype == new.dtype:
                target.copy_(new)
            else:  # A CPU's embedding table follows the files' type, and no tape has its address.
                target.data = new


def held_bytes(value: Held) -> int:
    return sum(tensor.nbytes for tensor in _tensors(value))


def _tensors(value: Held) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return (value.matrix if isinstance(value, Experts) else value).tensors


def held_scheme(value: Held) -> Scheme | None:
    if isinstance(value, Tensor):
        return None
    return (value.matrix if isinstance(value, Experts) else value).scheme


def _layout(value: Held) -> object:
    return held_scheme(value), [(tensor.shape, tensor.dtype) for tensor in _tensors(value)]


def _kind(value: Held) -> str:
    data = _tensors(value)[0]
    return f"{data.nbytes} bytes of {held_scheme(value) or data.dtype}"
