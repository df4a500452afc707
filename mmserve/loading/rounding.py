"""Quantises 16-bit weights at load, with no calibration.

Every step is exact or rounds a single element, so all processors give the same codes.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmserve.kernels.quantized import QuantizedWeight, Scheme

INT4 = Scheme("int4", 64, torch.float16, has_zero_points=True)
INT8 = Scheme("int8", 0, torch.float32, has_zero_points=True)
_WEIGHTS_AT_ONCE = 2**18  # so that the temporary tensors stay in the cache


def _empty_weight(scheme: Scheme, shape: tuple[int, ...], device: torch.device) -> QuantizedWeight:
    groups = *shape[:-1], scheme.num_groups(shape[-1])
    return QuantizedWeight(
        scheme,
        torch.empty(shape, dtype=torch.uint8, device=device),
        torch.empty(groups, dtype=scheme.scale_dtype, device=device),
        torch.empty(groups, dtype=torch.uint8, device=device) if scheme.has_zero_points else None,
    )


def round_weight(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """`weight` is [..., out, in]. Each group's codes span its range of values."""
    result = _empty_weight(scheme, weight.shape, weight.device)
    if weight.is_meta:
        return result
    rows, targets = weight.flatten(0, -2), result.map(lambda tensor: tensor.flatten(0, -2))
    width = rows.shape[1]
    size, step = scheme.group_size or width, max(1, _WEIGHTS_AT_ONCE // width)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        groups = F.pad(rows[part].float(), (0, -width % size)).unflatten(1, (-1, size))
        round_groups = _round_to_fp8 if scheme.code_type == "fp8" else _round_to_integers
        codes, scales, zero_points = round_groups(groups, scheme)
        targets.codes[part], targets.scales[part] = codes.flatten(1)[:, :width], scales[:, :, 0]
        if targets.zero_points is not None:
            targets.zero_points[part] = zero_points[:, :, 0]
    return result


def _stored_scales(spans: Tensor, steps: int, scheme: Scheme) -> Tensor:
    """Codes are chosen for a scale as it will be stored, which is never 0."""
    limits = torch.finfo(scheme.scale_dtype)
    smallest = max(limits.tiny * limits.eps, 1e-30)
    return (spans / steps).clamp_(min=smallest).to(scheme.scale_dtype).float()


def _round_to_integers(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    top = 15 if scheme.code_type == "int4" else 255
    low, high = groups.amin(2, True).clamp_(max=0), groups.amax(2, True).clamp_(min=0)
    if scheme.has_zero_points:
        scales = _stored_scales(high - low, top, scheme)
        zero_points = (-low / scales).round_().clamp_(0, top)
    else:
        scales = _stored_scales(high.maximum(-low), top // 2, scheme)
        zero_points = torch.full_like(scales, top // 2 + 1)
    return (groups / scales).round_().add_(zero_points).clamp_(0, top), scales, zero_points


def _round_to_fp8(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    top = int(torch.finfo(torch.float8_e4m3fn).max)
    scales = _stored_scales(groups.abs().amax(2, True), top, scheme)
    codes = (groups / scales).clamp_(-top, top).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, scales, torch.zeros_like(scales)
