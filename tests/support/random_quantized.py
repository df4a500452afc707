"""Random quantised weights and LoRA factors, which the kernel tests share."""

import torch

from mmserve.kernels.interface import LoraFactors
from mmserve.kernels.quantized import QuantizedWeight, Scheme

# Each kind of code meets each type of scale, and groups of a half, one and several blocks of 64.
SCHEMES = [
    Scheme("int4", 32, torch.bfloat16),
    Scheme("int4", 64, torch.float16, has_zero_points=True),
    Scheme("int4", 96, torch.float32, has_zero_points=True),
    Scheme("int4", 0, torch.float16),
    Scheme("int8", 32, torch.float16, has_zero_points=True),
    Scheme("int8", 128, torch.bfloat16, has_zero_points=True),
    Scheme("int8", 0, torch.float32),
    Scheme("fp8", 32, torch.float16),
    Scheme("fp8", 128, torch.float32),
    Scheme("fp8", 0, torch.bfloat16),
]
TYPICAL_CODE = {"int4": 6, "int8": 100, "fp8": 100}


def scheme_name(scheme):
    name = f"{scheme.code_type}-{scheme.group_size}-{str(scheme.scale_dtype)[6:]}"
    return name + "-zero_points" * scheme.has_zero_points


def random_quantized(scheme, *shape):
    """Any codes, and scales of both signs. A product with normal rows is about 0.3 in size."""
    levels = 16 if scheme.code_type == "int4" else 256
    codes = torch.randint(levels, shape, dtype=torch.uint8)
    if scheme.code_type == "fp8":
        codes[codes % 128 == 127] -= 1  # not NaN
    groups = *shape[:-1], scheme.num_groups(shape[-1])
    size = 0.3 / TYPICAL_CODE[scheme.code_type] / shape[-1] ** 0.5
    scales = (torch.rand(groups) + 0.5) * torch.randn(groups).sign() * size
    zero_points = torch.randint(levels, groups).byte() if scheme.has_zero_points else None
    return QuantizedWeight(scheme, codes, scales.to(scheme.scale_dtype), zero_points)


def random_factors(rank, in_features, out_features, scale=0.7):
    """Values that every dtype holds exactly, so that one reference serves every back end."""

    def exact(rows, depth):
        return torch.randint(-127, 128, (rows, depth)) * 2.0 ** -(7 + depth.bit_length() // 2)

    return LoraFactors(exact(rank, in_features), exact(out_features, rank), scale)
