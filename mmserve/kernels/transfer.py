"""Copies between the host and a device, and a timer, none of which makes the host wait."""

import time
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


class AsyncTimer:
    """Times the work that is queued between its creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def seconds(self) -> float:
        """It is 0 while a GPU has yet to finish the work."""
        if not self._is_cuda:
            return float(self._end - self._start)
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else 0.0

    def _mark(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
