"""Loads the C++ extension, and puts arguments in the form that its functions take.

The functions for arguments also accept placeholders, which is what makes every kernel recordable.
"""

import importlib.util
import os
import struct
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from mmserve.config import ConfigError
from mmserve.kernels.placeholders import Buffer, NotRecordable, Placeholder, Struct, TokenCount

# The types that weights and the KV cache are stored in, numbered as in csrc/storage.h.
_STORAGE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.int8)
STORAGE_CODES = {dtype: code for code, dtype in enumerate(_STORAGE_TYPES)}


def instruction_sets() -> list[str]:
    """The builds that were compiled and that this processor can run, the best last."""
    supported = str(load_extension("portable").instruction_sets).split()
    return [name for name in supported if importlib.util.find_spec(_module_name(name))]


def choose_instruction_set(wanted: str | None = None) -> str:
    """The build that is wanted, or else the one that the environment names, or else the best."""
    supported = instruction_sets()
    chosen = wanted or os.environ.get("MMSERVE_CPU_KERNELS") or supported[-1]
    if chosen not in supported:
        source = "" if wanted else " that MMSERVE_CPU_KERNELS names"
        raise ConfigError(
            f"this processor cannot run the {chosen} kernels{source}, only {', '.join(supported)}"
        )
    return chosen


def load_extension(instruction_set: str) -> ModuleType:
    # torch is imported by now, so the extension binds to torch's OpenMP and shares its threads.
    try:
        return importlib.import_module(_module_name(instruction_set))
    except ImportError as error:
        raise ConfigError(
            f"the CPU kernels are not built ({error}): install mmserve with pip, which needs a "
            "C++17 compiler"
        ) from error


def _module_name(instruction_set: str) -> str:
    return f"mmserve.kernels._{instruction_set.replace('-', '_')}"


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"the CPU kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()


def pack_struct(*fields: int) -> bytes:
    """A C++ struct whose fields are all 64 bits wide."""
    try:
        return struct.pack(f"{len(fields)}q", *fields)
    except NotRecordable:  # some fields are variables, so each replay will fill them in
        return cast(bytes, Struct("a struct's address", fields))


def new_output(rows: Any, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised [rows, width] tensor for a kernel to fill."""
    if isinstance(rows, TokenCount):
        buffer = Buffer("an activation's address", width * dtype.itemsize)
        return Placeholder(buffer, dtype, rows, width)
    return torch.empty(rows, width, dtype=dtype)


def new_output_like(x: Tensor) -> Tensor:
    return (
        new_output(x.shape[0], x.shape[1], x.dtype)
        if type(x) is Placeholder
        else torch.empty_like(x)
    )
