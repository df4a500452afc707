"""The model's arithmetic, behind one interface with a CPU and a Triton back end."""

import logging
import os

import torch

from mmserve.config import ConfigError
from mmserve.kernels.driver import driver_problem
from mmserve.kernels.interface import Kernels

logger = logging.getLogger("mmserve")


def resolve_device(kernels: str, device: str) -> str:
    if device == "cpu" or (device == "auto" and kernels == "cpu"):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    problem = driver_problem()
    if device == "cuda":
        reason = f": {problem}" if problem else ""
        raise ConfigError(f"device cuda was asked for, but torch finds no GPU{reason}")
    if problem:
        logger.warning("\n*** THE GPU IS NOT USED: the model runs on the CPU. %s ***\n", problem)
    return "cpu"


def load_kernels(
    name: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    quantize: bool = False,
    attention: str = "auto",
    kv_cache_dtype: str = "auto",
) -> Kernels:
    """Resolve the options together. An explicit choice is honoured or refused, never replaced."""
    device = resolve_device(name, device)
    if name == "auto":
        name = "triton" if device == "cuda" else "cpu"
    is_auto = dtype == "auto"
    if device == "cuda":
        dtype = _gpu_dtype(dtype)
    elif is_auto:
        dtype = "float16" if quantize else "float32"
    if attention == "flashinfer" and (device != "cuda" or dtype == "float32"):
        raise ConfigError("attention flashinfer needs a GPU, and bfloat16 or float16")

    if name == "cpu":
        if device != "cpu":
            raise ConfigError("the cpu kernels cannot run on device cuda")
        from mmserve.kernels.cpu import CpuKernels

        cache_dtype = None if kv_cache_dtype == "auto" else getattr(torch, kv_cache_dtype)
        return CpuKernels(getattr(torch, dtype), in_int16=is_auto, cache_dtype=cache_dtype)

    check_triton_cache_dtype(kv_cache_dtype, getattr(torch, dtype))
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device == "cpu" and not interpreted:
        raise ConfigError("the triton kernels need a GPU, or TRITON_INTERPRET=1 to run on a CPU")
    if interpreted and dtype == "bfloat16":
        raise ConfigError("Triton's interpreter miscomputes bfloat16: use float32 or float16")
    try:
        from mmserve.kernels.triton.backend import TritonKernels
    except ModuleNotFoundError as error:
        raise ConfigError(f"the triton kernels need the {error.name} package") from error
    if attention == "auto":
        return TritonKernels(torch.device(device), getattr(torch, dtype))

    from mmserve.kernels.flashinfer.backend import FlashInferKernels

    kernels = FlashInferKernels(torch.device(device), getattr(torch, dtype))
    logger.warning(
        "FlashInfer's attention gives up the same-answer promise: a request's tokens and logprobs "
        "may change with the load, the caches and speculation"
    )
    return kernels


def check_triton_cache_dtype(kv_cache_dtype: str, dtype: torch.dtype) -> None:
    """Triton's attention gives keys and values to the tensor cores in the queries' type."""
    if kv_cache_dtype != "auto" and getattr(torch, kv_cache_dtype) != dtype:
        name = str(dtype).removeprefix("torch.")
        raise ConfigError(
            f"the triton kernels keep the KV cache in the activations' type, which is {name}: "
            f"use kv_cache_dtype auto, or dtype {kv_cache_dtype}"
        )


def _gpu_dtype(dtype: str) -> str:
    if dtype not in ("auto", "bfloat16"):
        return dtype
    major, minor = torch.cuda.get_device_capability()
    if major < 8 and dtype == "bfloat16":
        raise ConfigError(f"bfloat16 needs sm_80, and this GPU is sm_{major}{minor}: use float16")
    return "bfloat16" if major >= 8 else "float16"
