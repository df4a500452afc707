"""A checkpoint's tensors by name. It notes which were read, so that none is ignored in silence."""

import logging
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmserve.config import MIB, ConfigError, QuantizationConfig
from mmserve.kernels.quantized import QuantizedWeight, Weight
from mmserve.loading.quantized_formats import ACTIVATION_SCALES, FLOAT_TYPES, StoredLayer
from mmserve.loading.weights import Weights, short_name

logger = logging.getLogger("mmserve")

# Older releases of transformers saved these buffers, which follow from the config.
_SAVED_BUFFERS = ("*rotary*.inv_freq", "*.position_ids")
_MAX_NAMES_SHOWN = 6
_MAX_RESIDENT_BYTES = 256 * MIB


class _Entry(NamedTuple):
    file: Path
    stored_name: str
    read: Callable[[], Tensor]


class StoredWeights(Weights):
    """The tensors of a model or a draft head, under the names that `rename` gives them."""

    def __init__(
        self,
        files: Iterable[Path],
        rename: Callable[[str], str] = short_name,
        quantization: QuantizationConfig | None = None,
        shapes_only: bool = False,
    ) -> None:
        """Where two files hold a tensor of one name, the later file counts."""
        self.quantization, self._shapes_only = quantization, shapes_only
        self._entries: dict[str, _Entry] = {}
        self._read: set[_Entry] = set()
        safetensors = _SafetensorsReader()
        for file in files:
            self._folder = file.parent
            readers = _open_pickle(file) if file.suffix == ".bin" else safetensors.open(file)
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
        layer = name.removesuffix(".weight")
        if name not in self and self.has_layer(layer):
            raise self._quantised(layer)
        if (tensor := self._take(name)).dtype not in FLOAT_TYPES:
            raise self._quantised(f"{self._entries[name].stored_name} ({tensor.dtype})")
        return self._checked(name, tensor, shape)

    def get_any(self, name: str, *shape: int) -> Tensor:
        """As `get`, but the tensor may also hold integers."""
        return self._checked(name, self._take(name), shape)

    def linear(self, layer: str, out_features: int, *in_shape: int) -> Weight:
        def find(kind: str) -> Tensor | None:
            return self._take(f"{layer}.{kind}") if f"{layer}.{kind}" in self else None

        if self.quantization and len(in_shape) == 1:
            stored = StoredLayer(layer, out_features, in_shape[0], self.quantization, find)
            if weight := stored.read():
                self._skip_zero_bias(f"{layer}.bias")
                return weight
        return self.get(f"{layer}.weight", out_features, *in_shape).flatten(1)

    def fused_experts(self, name: str, shape: tuple[int, int, int], transposed: bool) -> Weight:
        if f"{name}_scale" in self:
            raise ConfigError(
                f"{name} holds all experts with a {name}_scale, which is not supported: quantised "
                "experts must be separate layers, or fp8 in blocks"
            )
        if not (self.quantization and f"{name}_scale_inv" in self):
            return super().fused_experts(name, shape, transposed)
        tensors = self._take(name), self._take(f"{name}_scale_inv")
        if any(tensor.ndim != 3 or len(tensor) != shape[0] for tensor in tensors):
            raise ConfigError(
                f"{name} and its scales must be a matrix for each of {shape[0]} experts"
            )
        experts = []
        for codes, scales in zip(*(t.mT if transposed else t for t in tensors), strict=True):
            find = {"weight": codes, "weight_scale_inv": scales}.get
            if not (weight := StoredLayer(name, *shape[1:], self.quantization, find).read()):
                raise ConfigError(f"{name} has scales, but is not quantised")
            experts.append(weight)
        return QuantizedWeight.combine(torch.stack, experts)

    def check_all_read(self, unused: Iterable[str] = ()) -> None:
        """An unread tensor means that the model is not what its config says, so its answers would
        be wrong. `unused` has glob patterns of the names that are known to be of no use.
        """
        patterns = (*_SAVED_BUFFERS, *unused, *(ACTIVATION_SCALES if self.quantization else ()))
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

    def _take(self, name: str) -> Tensor:
        entry = self._entry(name)
        if entry not in self._read and self.on_read:
            self.on_read()
        self._read.add(entry)
        return entry.read().to("meta") if self._shapes_only else entry.read()

    def _checked(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise ConfigError(
                f"{self._entries[name].stored_name} has shape {list(tensor.shape)}, but the config "
                f"calls for {list(shape)}"
            )
        return tensor

    def _skip_zero_bias(self, name: str) -> None:
        """AutoGPTQ gave every layer a bias, which is zero where the model has none."""
        if name in self and not self._entries[name].read().any():
            self._take(name)

    def _quantised(self, name: str) -> ConfigError:
        if self.quantization:
            return ConfigError(f"{name} is quantised, which is supported only for linear layers")
        return ConfigError(f"{name} is quantised, but its config.json has no quantization_config")

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ConfigError(f"the checkpoint in {self._folder} has no tensor {name}")
        return self._entries[name]


class _SafetensorsReader:
    """Keeps files open, since parsing a header for each of 50,000 tensors would take minutes.

    It closes them now and then, so that the pages that have been read do not stay resident.
    """

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._num_bytes = 0

    def open(self, file: Path) -> dict[str, Callable[[], Tensor]]:
        names = self._handle(file).keys()
        return {name: partial(self._read, file, name) for name in names}

    def _read(self, file: Path, name: str) -> Tensor:
        tensor: Tensor = self._handle(file).get_tensor(name)
        self._num_bytes += tensor.nbytes
        if self._num_bytes > _MAX_RESIDENT_BYTES:
            self._files, self._num_bytes = {}, 0
        return tensor

    def _handle(self, file: Path) -> Any:
        if file not in self._files:
            try:
                self._files[file] = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{file} cannot be read: {error}") from error
        return self._files[file]


def _open_pickle(file: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle may raise anything
        raise ConfigError(f"{file} cannot be read as plain weights") from error
    if not (isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))):
        raise ConfigError(f"{file} holds something other than plain weights by name")
    return {name: partial(stored.__getitem__, name) for name in stored}
