"""Every reduction of the decoder, behind one interface with a CPU and a Triton back end."""

import logging
import os

import torch

from mmserve.config import ConfigError
from mmserve.kernels.interface import Kernels

logger = logging.getLogger("mmserve")


def resolve_device(kernels: str, device: str) -> str:
    if device == "auto":
        return "cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device cuda was asked for, but torch finds no GPU")
    return device


def load_kernels(
    name: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    quantize: bool = False,
    attention: str = "auto",
) -> Kernels:
    """Resolve the options together. What was asked for is given or refused, never swapped."""
    device = resolve_device(name, device)
    if name == "auto":
        name = "triton" if device == "cuda" else "cpu"
    if may_round := dtype == "auto":
        dtype = "bfloat16" if device == "cuda" else "float16" if quantize else "float32"
    if attention == "flashinfer" and (device != "cuda" or dtype == "float32"):
        raise ConfigError("attention flashinfer needs a GPU, and bfloat16 or float16")

    if name == "cpu":
        if device != "cpu":
            raise ConfigError("the cpu kernels cannot run on device cuda")
        from mmserve.kernels.cpu import CpuKernels

        return CpuKernels(getattr(torch, dtype), in_int16=may_round)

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
