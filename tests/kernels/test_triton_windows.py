"""The vision towers' fused attention."""

import pytest
import torch

from support.kernel_checks import assert_close, normal


@pytest.mark.parametrize(
    ("head_dim", "windows", "rotates"),
    [
        (80, [(2, 4), (1, 64)], True),
        (72, [(1, 135)], True),
        (64, [(1, 70), (2, 3)], False),
        (8, [(1, 20)], True),
    ],
    ids=str,
)
def test_windows_match_float64(triton_kernels, head_dim, windows, rotates):
    lengths = [length for count, length in windows for _ in range(count)]
    kernels, patches = triton_kernels, sum(lengths)
    qkv = normal(kernels, patches, 3, 2, head_dim)
    q, k, v = qkv.cpu().double().unbind(1)
    rotation = None
    if rotates:
        angles = torch.rand(patches, head_dim // 2) * 7
        cos, sin = angles.cos(), angles.sin()
        rotation = torch.stack([cos, sin]).to(kernels.device)
        turn = torch.complex(cos, sin)[:, None]
        turned = (torch.complex(*x.float().chunk(2, dim=-1)) * turn for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1).to(kernels.dtype).double() for x in turned)

    window = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    scores = torch.einsum("qhd,khd->hqk", q, k) * head_dim**-0.5
    weights = scores.masked_fill(window[:, None] != window, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
    starts = torch.tensor([0, *lengths]).cumsum(0).to(kernels.device, torch.int32)
    assert_close(kernels.varlen_attention(qkv, rotation, starts, max(lengths)), expected)
