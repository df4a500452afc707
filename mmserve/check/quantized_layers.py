"""Which quantised matrices the checks and timings cover."""

from typing import NamedTuple

import torch

from mmserve.check.shapes import matrix_shapes
from mmserve.config import DecoderConfig, EngineOptions, ModelConfig
from mmserve.kernels.interface import Experts, Matrix
from mmserve.kernels.quantized import Scheme
from mmserve.runner.loading import Model

# Those of AWQ, of W8A8 and of FP8 by blocks.
COMMON_SCHEMES = (
    Scheme("int4", 128, torch.float16, has_zero_points=True),
    Scheme("int8", 0, torch.bfloat16),
    Scheme("fp8", 128, torch.float32),
)


class QuantizedMatrix(NamedTuple):
    scheme: Scheme
    out_features: int
    in_features: int

    def __str__(self) -> str:
        return f"{self.out_features} x {self.in_features}, {scheme_name(self.scheme)}"


class QuantizedLayers(NamedTuple):
    matrices: tuple[QuantizedMatrix, ...] = ()
    expert_schemes: tuple[Scheme, ...] = ()


def scheme_name(scheme: Scheme) -> str:
    """Such as `int4 g128 f16 zp`: the codes, the group size, the scales' type and zero points."""
    group = f"g{scheme.group_size}" if scheme.group_size else "channel"
    scales = str(scheme.scale_dtype).removeprefix("torch.").replace("float", "f")
    return f"{scheme.code_type} {group} {scales}" + " zp" * scheme.has_zero_points


def has_quantized_layers(config: ModelConfig, options: EngineOptions) -> bool:
    """Whether any layer has a Scheme. Those of quantization int8 have kernels of their own."""
    return bool(config.quantization) or options.quantization == "int4"


def layers_of(model: Model) -> QuantizedLayers:
    """Each scheme and shape that the model has, once."""
    matrices, expert_schemes = [], []
    for holdings in model.holdings.values():
        for _, held in holdings.items:
            if isinstance(held, Matrix) and held.scheme:
                matrices.append(QuantizedMatrix(held.scheme, held.out_features, held.in_features))
            elif isinstance(held, Experts) and held.matrix.scheme:
                expert_schemes.append(held.matrix.scheme)
    return QuantizedLayers(tuple(dict.fromkeys(matrices)), tuple(dict.fromkeys(expert_schemes)))


def common_layers(config: DecoderConfig, with_matrices: bool) -> QuantizedLayers:
    """Each type of code, in the MLP's two matrices and in any experts."""
    shapes = [matrix_shapes(config)[name] for name in ("gate_up", "down") if with_matrices]
    matrices = [QuantizedMatrix(scheme, *shape) for scheme in COMMON_SCHEMES for shape in shapes]
    return QuantizedLayers(tuple(matrices), COMMON_SCHEMES if config.moe else ())
