"""Runs each test that takes `kernels` on every back end.

Triton decides at import whether it interprets, so the interpreted back ends get a process of their
own: test_interpreter.py starts it.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from support.interpreter import speed_up_interpreter


def cpu(cache_dtype, instruction_set):
    from mmserve.kernels.cpu import CpuKernels, instruction_sets

    if instruction_set not in instruction_sets():
        pytest.skip(f"needs a processor with {instruction_set}")
    return CpuKernels(cache_dtype, instruction_set)


def triton(device, dtype, with_gpu_tiles=False):
    pytest.importorskip("triton")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    from mmserve.kernels.triton.backend import TritonKernels
    from mmserve.kernels.triton.tiles import gpu_tiles

    if device == "cpu":
        speed_up_interpreter()
    tiles = None
    if with_gpu_tiles:
        # Two of them take one warp's work a program, and attention starts a thousand programs.
        # That is too slow to interpret.
        tiles = gpu_tiles(dtype)
        merge = replace(tiles.attention.merge, rows=1024)
        attention = replace(tiles.attention, merge=merge, programs=2)
        tiles = replace(tiles, attention=attention, summary=replace(tiles.summary, rows=64))
        # Likewise, most of the recurrence's programs would find no sequence.
        tiles = replace(tiles, recurrence=replace(tiles.recurrence, sequences=2))
    return TritonKernels(torch.device(device), dtype, tiles)


COMPILED = {
    **{
        f"{build}-{dtype}": partial(cpu, getattr(torch, dtype), build)
        for build in ("avx512", "avx512-novnni", "avx2-vnni", "avx2", "neon", "portable")
        for dtype in ("float32", "bfloat16", "float16")
    },
    "cuda-float32": partial(triton, "cuda", torch.float32),
    "cuda-bfloat16": partial(triton, "cuda", torch.bfloat16),
    "cuda-float16": partial(triton, "cuda", torch.float16),
}
INTERPRETED = {
    "interpreted-float32": partial(triton, "cpu", torch.float32),
    # The GPU's own tiles, so that their indexing is proved too.
    "interpreted-float16": partial(triton, "cpu", torch.float16, with_gpu_tiles=True),
}
BACK_ENDS = INTERPRETED if os.environ.get("TRITON_INTERPRET") == "1" else COMPILED


@pytest.fixture(params=BACK_ENDS)
def kernels(request):
    torch.manual_seed(0)
    return BACK_ENDS[request.param]()


@pytest.fixture(params=[name for name in BACK_ENDS if BACK_ENDS[name].func is triton])
def triton_kernels(request):
    torch.manual_seed(0)
    return BACK_ENDS[request.param]()
