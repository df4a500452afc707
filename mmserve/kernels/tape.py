"""Records the native calls that Python layers make, so that C++ can replay them in one call.

This does for the CPU what a CUDA graph does for a GPU: without it, Python would be a third of a
small model's forward pass. csrc/tape.h replays the calls, and knows nothing else about them.
"""

import struct
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from operator import attrgetter, getitem
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmserve.config import ConfigError
from mmserve.kernels.native import address
from mmserve.kernels.placeholders import (
    Buffer,
    Input,
    InputAddress,
    InputSize,
    NotRecordable,
    Placeholder,
    RefuseTorch,
    Struct,
    Variable,
)

_CACHE_LINE = 64
_get_dtype, _is_contiguous = attrgetter("dtype"), Tensor.is_contiguous


class Call(NamedTuple):
    function: Any  # of the extension
    arguments: tuple[Any, ...]  # numbers, packed structs and variables


@dataclass(frozen=True)
class Segment:
    """The calls of one layer. The next layer's `x` is this one's `result`."""

    calls: list[Call]
    x: Buffer
    result: Buffer


class Recorder:
    """Takes the extension's place, and notes each call instead of making it."""

    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension
        self._calls: list[Call] = []
        self._earlier_buffers: dict[int, Buffer] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self._extension, name)
        return lambda *arguments: self._calls.append(Call(function, arguments))

    def record(self, name: str, layer: Callable[[Tensor], Tensor], x: Placeholder) -> Segment:
        """Run `layer` on the placeholder x, whose address is a `Buffer`."""
        self._calls = []
        try:
            with RefuseTorch():
                result = layer(x)
            if not isinstance(result, Placeholder) or result.shape[1:] != x.shape[1:]:
                raise NotRecordable("its result is not shaped like its input")
            if result is x or not isinstance(result.address, Buffer):
                raise NotRecordable("its result is one of its inputs")
            arguments = [value for call in self._calls for value in call.arguments]
            used = _variables_in([*arguments, result.address])
            buffers = {id(each): each for each in used if isinstance(each, Buffer)}
            # A replay may start at any layer, so no layer can rely on an earlier one's scratch.
            if buffers.keys() & self._earlier_buffers.keys():
                raise NotRecordable("it reads an activation that an earlier layer kept")
            self._earlier_buffers |= buffers
        # torch raises a TypeError when it is given a variable as a size.
        except (NotRecordable, TypeError) as error:
            raise ConfigError(
                f"{name} cannot be recorded: {error}{_location(error)}. A layer may compute only "
                "through Kernels, because the CPU records its kernel calls once and replays them"
            ) from error
        assert isinstance(x.address, Buffer)
        return Segment(self._calls, x.address, result.address)


def _variables_in(values: Iterable[Any]) -> Iterator[Variable]:
    for value in values:
        if isinstance(value, Struct):
            yield from _variables_in(value.fields)
        elif isinstance(value, Variable):
            yield value


def _location(error: Exception) -> str:
    """The innermost line outside torch and this package, which is the line to mend."""
    internal = str(Path(torch.__file__).parent), str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(internal)), None)
    return f", in `{frame.line}` ({frame.filename}:{frame.lineno})" if frame else ""


class _Source(IntEnum):
    """Where a word of the tape comes from. See `Operand` in csrc/tape.h."""

    CONSTANT = 0
    INPUT = 1
    SCRATCH = 2
    STRUCT = 3


class Program:
    """Successive segments, joined and encoded for the extension's `replay`.

    The first segment reads `x`, and the last one writes `out`. Every other buffer is scratch.
    """

    def __init__(self, segments: Sequence[Segment], x: Input, out: Input) -> None:
        # Variables refuse to be hashed or compared, so they are looked up by identity.
        self._aliases: dict[int, Variable] = {id(segments[0].x): x, id(segments[-1].result): out}
        self._aliases |= {id(after.x): before.result for before, after in pairwise(segments)}
        calls = [call for segment in segments for call in segment.calls]
        uses = [self._variables(call) for call in calls]
        self._offsets, self.scratch_width = _assign_scratch(uses)
        self._inputs = _InputReader({id(each): each for used in uses for each in used}.values())
        self._struct_starts: dict[Any, int] = {}  # equal structs are stored once
        self._struct_words: list[tuple[int, int]] = []
        self._first_struct = sum(1 + len(call.arguments) for call in calls) + 1
        words = [word for call in calls for word in self._encode_call(call)]
        words += [(_Source.CONSTANT, 0), *self._struct_words]
        self._operands = b"".join(struct.pack("2q", *word) for word in words)
        self._num_words = len(words)

    def replay(self, extension: ModuleType, arguments: Any, num_tokens: int) -> None:
        """Each `Input` names an attribute of `arguments`."""
        inputs = self._inputs.read(arguments)
        extension.replay(self._operands, self._num_words, inputs, num_tokens, self.scratch_width)

    def _variables(self, call: Call) -> list[Variable]:
        return [self._aliases.get(id(each), each) for each in _variables_in(call.arguments)]

    def _encode_call(self, call: Call) -> list[tuple[int, int]]:
        kernel_address, formats = call.function.__self__, call.function.__doc__
        arguments = zip(call.arguments, formats, strict=True)
        return [(_Source.CONSTANT, kernel_address), *(self._encode(*pair) for pair in arguments)]

    def _encode(self, value: Any, format: str = "q") -> tuple[int, int]:
        value = self._aliases.get(id(value), value)
        if isinstance(value, Input):
            return _Source.INPUT, self._inputs.indexes[id(value)]
        if isinstance(value, Buffer):
            return _Source.SCRATCH, self._offsets[id(value)]
        if isinstance(value, Struct | bytes):
            fields = value.fields if isinstance(value, Struct) else memoryview(value).cast("q")
            words = tuple(map(self._encode, fields))
            if words not in self._struct_starts:
                self._struct_starts[words] = self._first_struct + len(self._struct_words)
                self._struct_words += words
            return _Source.STRUCT, self._struct_starts[words]
        return _Source.CONSTANT, struct.unpack("q", struct.pack(format, value))[0]


class _InputReader:
    """Reads a program's inputs. It runs in every step, so `map` keeps its loops out of Python."""

    def __init__(self, variables: Collection[Variable]) -> None:
        addresses = [each for each in variables if isinstance(each, InputAddress)]
        sizes = [each for each in variables if isinstance(each, InputSize)]
        numbers = [each for each in variables if type(each) is Input]
        inputs = [*addresses, *sizes, *numbers]
        self.indexes = {id(each): index for index, each in enumerate(inputs)}
        self._addresses, self._axes = addresses, [each.axis for each in sizes]
        self._dtypes = [each.dtype for each in addresses]
        paths = [
            f"{each.path}.shape" if isinstance(each, InputSize) else each.path for each in inputs
        ]
        self._get_values = attrgetter(*paths)
        self._pack = struct.Struct(f"{len(inputs)}q").pack

    def read(self, arguments: Any) -> bytes:
        values, first_size = self._get_values(arguments), len(self._dtypes)
        tensors, numbers = values[:first_size], values[first_size + len(self._axes) :]
        if list(map(_get_dtype, tensors)) != self._dtypes or not all(map(_is_contiguous, tensors)):
            for tensor, expected in zip(tensors, self._addresses, strict=True):
                address(tensor, expected.dtype)  # raises the error that an eager call would
        sizes = map(getitem, values[first_size:], self._axes)
        return self._pack(*map(Tensor.data_ptr, tensors), *sizes, *numbers)


def _assign_scratch(uses: Sequence[Sequence[Variable]]) -> tuple[dict[int, int], int]:
    """Each buffer's offset by its id, and the total size, all in bytes per token.

    uses[i] holds the variables of call i. A buffer takes over a slot whose last use has passed, so
    the working set stays in the processor's caches: a dense layer needs only two slots.
    """
    last_use = {id(buffer): index for index, buffers in enumerate(uses) for buffer in buffers}
    slot_of: dict[int, int] = {}
    widths: list[int] = []
    busy_until: list[int] = []
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if id(buffer) in slot_of or not isinstance(buffer, Buffer):
                continue
            slot = next((i for i, end in enumerate(busy_until) if end < index), len(widths))
            if slot == len(widths):
                widths.append(0)
                busy_until.append(0)
            slot_of[id(buffer)], busy_until[slot] = slot, last_use[id(buffer)]
            width = buffer.bytes_per_token
            widths[slot] = max(widths[slot], width + -width % _CACHE_LINE)
    starts = [0, *accumulate(widths)]
    return {key: starts[slot] for key, slot in slot_of.items()}, starts[-1]
