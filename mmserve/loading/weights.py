"""A checkpoint's tensors by name. It notes which were read, so that none is ignored in silence."""

import logging
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmserve.config import ConfigError

logger = logging.getLogger("mmserve")

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model)\.)+")
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Older releases of transformers saved these buffers, which follow from the config.
_SAVED_BUFFERS = ("*rotary*.inv_freq", "*.position_ids")
_MAX_NAMES_SHOWN = 6


def short_name(name: str) -> str:
    """`model.language_model.norm.weight` is `norm.weight`; `model.visual.*` is `visual.*`."""
    return _WRAPPERS.sub("", name)


class Weights(Protocol):
    def get(self, name: str, *shape: int) -> Tensor:
        """The host tensor of this name, in its stored type. It must have this shape.

        It may be a view of a file, which is read only where it is used: keep a copy, not the view.
        """

    def stored_shape(self, name: str) -> torch.Size | None:
        """Tells layouts apart. None if no such tensor is stored, as with random weights."""


class _Entry(NamedTuple):
    file: Path
    stored_name: str
    read: Callable[[], Tensor]


class StoredWeights:
    """The tensors of a model or a draft head, under the names that `rename` gives them."""

    def __init__(self, files: Iterable[Path], rename: Callable[[str], str] = short_name) -> None:
        """Where two files hold a tensor of one name, the later file counts."""
        self._entries: dict[str, _Entry] = {}
        self._read: set[_Entry] = set()
        for file in files:
            self._folder = file.parent
            readers = _open_pickle(file) if file.suffix == ".bin" else _open_safetensors(file)
            self._entries |= {rename(n): _Entry(file, n, read) for n, read in readers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def alias(self, name: str, other: str) -> None:
        """Read `name` from the tensor `other`, unless the checkpoint has its own."""
        self._entries.setdefault(name, self._entries[other])

    def shape(self, name: str) -> torch.Size:
        return self._entry(name).read().shape

    def stored_shape(self, name: str) -> torch.Size | None:
        return self.shape(name) if name in self else None

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self.get_any(name, *shape)
        if tensor.dtype not in _FLOAT_TYPES:
            problem = f"is {tensor.dtype}: quantised checkpoints are not supported"
            raise ConfigError(f"{self._entries[name].stored_name} {problem}")
        return tensor

    def get_any(self, name: str, *shape: int) -> Tensor:
        """As `get`, but the tensor may also hold integers."""
        entry = self._entry(name)
        if (tensor := entry.read()).shape != shape:
            raise ConfigError(
                f"{entry.stored_name} has shape {list(tensor.shape)}, but the config calls for "
                f"{list(shape)}"
            )
        self._read.add(entry)
        return tensor

    def check_all_read(self, unused: Iterable[str] = ()) -> None:
        """An unread tensor means that the model is not what its config says, so its answers would
        be wrong. `unused` has glob patterns of the names that are known to be of no use.
        """
        patterns = (*_SAVED_BUFFERS, *unused)
        unread = [
            entry
            for name, entry in self._entries.items()
            if entry not in self._read and not any(fnmatchcase(name, p) for p in patterns)
        ]
        # A file that gave nothing, such as an adapter's, is no part of the model.
        other_files = {entry.file for entry in unread} - {entry.file for entry in self._read}
        has_index = any(self._folder.glob("*.index.json"))
        for file in () if has_index else sorted(other_files):
            logger.warning("%s is not loaded: the model has none of its tensors", file)
        names = sorted(e.stored_name for e in unread if has_index or e.file not in other_files)
        if names:
            more = ", ..." if len(names) > _MAX_NAMES_SHOWN else ""
            raise ConfigError(
                f"the checkpoint in {self._folder} has {len(names)} tensor(s) that the model in "
                f"its config.json does not use: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}"
            )

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ConfigError(f"the checkpoint in {self._folder} has no tensor {name}")
        return self._entries[name]


def _open_safetensors(file: Path) -> dict[str, Callable[[], Tensor]]:
    def read(name: str) -> Tensor:
        # Opened again for each tensor, so that the file's pages do not stay resident.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor

    try:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{file} cannot be read: {error}") from error
    return {name: partial(read, name) for name in names}


def _open_pickle(file: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle may raise anything
        raise ConfigError(f"{file} cannot be read as plain weights") from error
    if not (isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))):
        raise ConfigError(f"{file} holds something other than plain weights by name")
    return {name: partial(stored.__getitem__, name) for name in stored}


class DummyWeights:
    """Seeded random weights, scaled so that activations stay finite."""

    def __init__(self, device: torch.device) -> None:
        self._device = "cuda" if device.type == "cuda" else "cpu"  # a host takes minutes for 7B

    def get(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, device=self._device).uniform_(-1, 1, generator=generator)
        if len(shape) > 1:
            inputs = shape[2:] if ".experts." in name and len(shape) == 3 else shape[1:]
            return values.mul_(math.prod(inputs) ** -0.5).bfloat16()
        return (values * 0.1 + name.endswith("weight")).bfloat16()

    def stored_shape(self, name: str) -> None:
        return None


class MetaWeights:
    """Shapes without values, for planning memory."""

    def get(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")

    def stored_shape(self, name: str) -> None:
        return None
