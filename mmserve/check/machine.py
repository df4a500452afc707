"""Facts about the hardware and the installed packages."""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

from mmserve.kernels.interface import Kernels

_PACKAGES = ("mmserve", "torch", "triton", "transformers", "flashinfer-python")


def machine_facts(kernels: Kernels, quantization: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"processor": processor_name(), "threads": torch.get_num_threads()}
    if kernels.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(kernels.device)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        facts["gpu"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"
        facts["cuda"] = torch.version.cuda
    facts |= {"device": kernels.device.type, "kernels": kernels.name}
    facts["dtype"] = str(kernels.cache_dtype).removeprefix("torch.")
    facts["products"] = str(kernels.matmul_dtype).removeprefix("torch.")
    facts["quantization"] = quantization
    facts["python"] = sys.version.split()[0]
    for package in _PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        facts[package] = found.version if found else "not installed"
    return facts


def free_host_memory() -> int:
    """Returns bytes, respecting a container's limit. It avoids psutil, which may be missing."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.virtual_memory().available)
    free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup versions 2 and 1
        file = Path("/sys/fs/cgroup", name)
        if file.exists() and (limit := file.read_text().strip()).isdigit():
            free = min(free, int(limit) - resident)
    return free


def processor_name() -> str:
    file = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", file.read_text()) if file.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
