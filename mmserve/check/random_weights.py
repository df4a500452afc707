"""Random weights for the kernels, plain or quantised, and random LoRA adapters."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.adapter import Adapter, LoraModule
from mmserve.kernels.interface import Kernels, LoraFactors
from mmserve.kernels.quantized import FP8_NAN, QuantizedWeight, Scheme
from mmserve.loading.parts import Part

_TYPICAL_VALUE = {"int4": 6, "int8": 100, "fp8": 100}  # of a code, less its zero point
# Below 1, to leave room in the tolerances for a GPU's rounding of unpacked weights and of a @ x.
_RESULT_SIZE = 0.55


def random_weight(kernels: Kernels, out_features: int, in_features: int) -> Tensor:
    """In bfloat16, as checkpoints are, and made on the device."""
    weight = torch.empty(out_features, in_features, dtype=torch.bfloat16, device=kernels.device)
    return weight.normal_(std=in_features**-0.5)


def random_quantized_weight(kernels: Kernels, scheme: Scheme, *shape: int) -> QuantizedWeight:
    """Any codes and zero points, and scales of both signs."""
    device, groups = kernels.device, (*shape[:-1], scheme.num_groups(shape[-1]))
    levels = 16 if scheme.code_type == "int4" else 256
    codes = torch.randint(levels, shape, dtype=torch.uint8, device=device)
    if scheme.code_type == "fp8":
        codes.masked_fill_(codes & FP8_NAN == FP8_NAN, 0)
    scales = (torch.rand(groups, device=device) + 0.5) * torch.randn(groups, device=device).sign()
    scales *= _RESULT_SIZE / _TYPICAL_VALUE[scheme.code_type] / shape[-1] ** 0.5
    zero_points = None
    if scheme.has_zero_points:
        zero_points = torch.randint(levels, groups, dtype=torch.uint8, device=device)
    return QuantizedWeight(scheme, codes, scales.to(scheme.scale_dtype), zero_points)


def random_factors(rank: int, out_features: int, in_features: int) -> LoraFactors:
    """Values that both 16-bit types hold exactly, so that one reference serves every back end."""

    def exact(rows: int, depth: int) -> Tensor:
        return torch.randint(-127, 128, (rows, depth)) * 2.0 ** -(6 + depth.bit_length() // 2)

    return LoraFactors(exact(rank, in_features), exact(out_features, rank), _RESULT_SIZE)


def random_adapters(layers: Mapping[str, Part], max_rank: int) -> dict[str, Adapter]:
    """One on every layer, one on the decoder's, and one on every third, each with its own rank."""
    rng, names = np.random.default_rng(0), list(layers)

    def adapter(chosen: list[str], rank: int) -> Adapter:
        def normal(rows: int, depth: int) -> NDArray[np.float32]:
            return rng.standard_normal((rows, depth), np.float32) * np.float32(depth**-0.5)

        modules = {
            name: LoraModule(
                normal(rank, layers[name].in_features), normal(layers[name].out_features, rank), 0.2
            )
            for name in chosen
        }
        return Adapter(hashlib.sha256(rng.bytes(8)).digest(), modules)

    decoder = [name for name in names if name.startswith("layers.")]
    return {
        "whole": adapter(names, max_rank),
        "decoder": adapter(decoder, min(3, max_rank)),
        "sparse": adapter(names[::3], 1),
    }
