"""What start-up asks of the GPU: its name, its memory, and the time that a kernel takes."""

from collections.abc import Callable

import torch
from torch import Tensor


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name, self.total_bytes = torch.cuda.get_device_name(device), self._memory()[1]

    def used_bytes(self) -> int:
        """The memory in use by all processes, not counting what torch's allocator has cached."""
        torch.cuda.empty_cache()
        free, total = self._memory()
        return total - free

    def time(self, launch: Callable[[], Tensor]) -> float:
        """Triton empties the L2 cache before each run, as a step's other layers would."""
        from triton.testing import do_bench

        return float(do_bench(launch, warmup=1, rep=4, return_mode="median"))

    def _memory(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self._device.index)


def find_gpu(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None
