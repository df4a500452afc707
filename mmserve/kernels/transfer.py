"""Copies between the host and a device that do not make the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: type | None = None) -> Tensor:
    """A host copy to upload from. It is safe to drop: torch holds pinned memory until copied."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: type | None = None) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


class AsyncHostCopy:
    """Copies tensors as they will be once the work queued so far has run."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]
