"""Finds out whether NVIDIA's driver is the reason that torch sees no GPU."""

import ctypes

import torch


def driver_problem() -> str | None:
    """Explain a driver that is too old. One runs any CUDA up to its own major version."""
    needed, version = torch.version.cuda, _driver_version()
    if not (needed and version) or version // 1000 >= int(needed.split(".")[0]):
        return None
    return (
        f"NVIDIA's driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too old "
        f"for this torch, built for CUDA {needed}. Update the driver, or install a torch for "
        f"CUDA {version // 1000}"
    )


def _driver_version() -> int:
    """Such as 12020 for CUDA 12.2, or 0 if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value
