"""The inputs on which the tuner compares and times the tiles of each kernel."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch, Matrix
from mmserve.kernels.triton.attention import AttentionShape
from mmserve.kernels.triton.backend import TritonKernels
from mmserve.kernels.triton.choices import KernelShape
from mmserve.kernels.triton.matmul import MatmulShape
from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv
from mmserve.kernels.triton.windows import WindowShape

# The sizes are dense where a GPU's last wave of programs may be nearly empty.
MATMUL_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1536, 2048, 4096)
# Attention's results are rounded to 16 bits, so millions are needed to reveal a changed order.
QUERY_LENGTHS, SEQUENCES, CONTEXT = (1, 2, 4, 8, 16, 32, 1024), 32, 2000
WINDOW_LENGTHS, PATCHES = (64, 4000), 8000


class Workload(ABC):
    shape: KernelShape
    sizes: tuple[int, ...]
    reference: Tile
    candidates: tuple[Tile, ...]

    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = kernels
        self._generator = torch.Generator(kernels.device if kernels.device.type == "cuda" else None)

    @abstractmethod
    def prepare(self, size: int) -> Callable[[], Tensor]:
        """One launch at this size, always on the same values."""

    def suits(self, tile: Tile, size: int) -> bool:
        return self.shape.allows(tile, size)

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device)
        return values.normal_(std=std, generator=self._generator)

    def _range(self, *arguments: int) -> Tensor:
        return torch.arange(*arguments, dtype=torch.int32, device=self._kernels.device)


class _Matmul(Workload):
    """Every other row's products cancel in pairs. Its results are then nothing but rounding errors,
    which show a change in the order of a sum even after they are rounded to 16 bits.
    """

    shape: MatmulShape

    def __init__(self, kernels: TritonKernels, shape: MatmulShape, largest: int) -> None:
        super().__init__(kernels)
        tiles, (n, k) = kernels.tiles.matmul, shape[:2]
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        self.sizes = MATMUL_ROWS[: bisect_left(MATMUL_ROWS, largest) + 1]
        # Large enough that the errors do not vanish in float16.
        weight, self._x = self._normal(n, k, std=32), self._normal(self.sizes[-1], k, std=32)
        half = k // 2
        weight[:, k - half :] = weight[:, :half].flip(1)
        self._x[::2, half:] = 0
        self._x[::2, k - half :] = -self._x[::2, :half].flip(1)
        self._x[1::2] *= 2**-10 * k**-0.5
        scales = None
        if shape.quantized:
            weight = weight.clamp_(-127, 127).to(torch.int8)
            scales = torch.ones(n, device=kernels.device)
        self._matrix = Matrix(weight, None, n, k, scales)

    def prepare(self, size: int) -> Callable[[], Tensor]:
        kernels = self._kernels
        operations: dict[str, Callable[[Tensor, Matrix], Tensor]] = {
            "linear": kernels.linear,
            "logits": kernels.logits,
            "gated": kernels.linear_silu_mul,
            "parts": partial(kernels.partial_sums, part_length=self.shape.part_length),
        }
        return partial(operations[self.shape.output], self._x[:size], self._matrix)

    def suits(self, tile: Tile, size: int) -> bool:
        """Skip tiles that would be mostly padding, or that would read the weights many times."""
        return super().suits(tile, size) and min(size / 8, 128) <= tile.rows <= block_size_for(size)


class _Attention(Workload):
    shape: AttentionShape

    def __init__(self, kernels: TritonKernels, shape: AttentionShape) -> None:
        super().__init__(kernels)
        tiles = kernels.tiles.attention
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        self.sizes, pages = QUERY_LENGTHS, SEQUENCES * cdiv(CONTEXT, PAGE_SIZE)
        self._cache = kernels.new_cache(1, pages, shape.kv_heads, shape.head_dim)
        for stored in (self._cache.keys, self._cache.values):
            stored.normal_(generator=self._generator)
        self._page_table = self._range(pages).view(SEQUENCES, -1)
        self._q = self._normal(2 * max(self.sizes), shape.heads * shape.head_dim, std=2)

    def prepare(self, size: int) -> Callable[[], Tensor]:
        """Decoding, trees of a root and its children, or at the largest size two prefills."""
        count, root = min(SEQUENCES, len(self._q) // size), CONTEXT - size
        is_tree = self.shape.has_trees and size < max(self.sizes)
        indexes = root + self._range(size).repeat(count)
        paths = torch.stack([torch.full_like(indexes, root), indexes], dim=1)
        batch = AttentionBatch(
            query_starts=self._range(0, count * size + 1, size),
            req_indexes=self._range(count),
            page_table=self._page_table,
            lengths=(indexes.clamp(max=root + 1) if is_tree else indexes) + 1,
            tree_starts=indexes.new_full((count,), root if is_tree else CONTEXT),
            paths=paths if self.shape.has_trees else paths[:, :0],
            max_query_len=size,
        )
        # Named by class, or FlashInfer's back end would run its own kernel for every tile.
        kernels, q = self._kernels, self._q[: count * size]
        TritonKernels.plan_attention(kernels, batch, self._cache, self.shape.heads, replayed=False)
        return partial(TritonKernels.attention, kernels, q, self._cache, 0, batch)


class _Windows(Workload):
    def __init__(self, kernels: TritonKernels, shape: WindowShape) -> None:
        super().__init__(kernels)
        tiles = kernels.tiles.window
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        self.sizes, self._qkv = WINDOW_LENGTHS, self._normal(PATCHES, 3, *shape, std=1.5)

    def prepare(self, size: int) -> Callable[[], Tensor]:
        starts = self._range(0, PATCHES + size, size).clamp_(max=PATCHES)
        return partial(self._kernels.varlen_attention, self._qkv, None, starts, size)


def workload_for(kernels: TritonKernels, shape: KernelShape, largest: int) -> Workload:
    if isinstance(shape, MatmulShape):
        return _Matmul(kernels, shape, largest)
    if isinstance(shape, AttentionShape):
        return _Attention(kernels, shape)
    return _Windows(kernels, shape)
