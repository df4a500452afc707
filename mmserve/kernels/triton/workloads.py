"""The inputs on which the tuner compares and times the tiles of each kernel."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE, DeltaNetConfig
from mmserve.kernels.interface import READ, STATE_COLUMNS, WRITE, AttentionBatch, Experts, Matrix
from mmserve.kernels.quantized import FP8_NAN, MIDDLE_CODES, QuantizedWeight, Scheme
from mmserve.kernels.triton.attention import AttentionShape
from mmserve.kernels.triton.backend import TritonKernels
from mmserve.kernels.triton.choices import KernelShape
from mmserve.kernels.triton.experts import ExpertsShape
from mmserve.kernels.triton.matmul import MatmulShape
from mmserve.kernels.triton.recurrence import RecurrenceShape
from mmserve.kernels.triton.states import GATE_COLUMNS, Sequences, Tokens
from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv
from mmserve.kernels.triton.windows import WindowShape

# The sizes are dense where a GPU's last wave of programs may be nearly empty.
MATMUL_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1536, 2048, 4096)
# Attention's results are rounded to 16 bits, so millions are needed to reveal a changed order.
QUERY_LENGTHS, SEQUENCES, CONTEXT = (1, 2, 4, 8, 16, 32, 1024), 32, 2000
WINDOW_LENGTHS, PATCHES = (64, 4000), 8000
RECURRENCE_LENGTHS = (1, 16, 512)
EXPERT_ROWS = (4, 32, 256, 1024, 4096)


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

    def _operands(
        self, rows: int, n: int, shape: MatmulShape | ExpertsShape
    ) -> tuple[Tensor, Matrix]:
        """Every other row's products cancel in pairs. Its results are then nothing but rounding
        errors, which show a change in the order of a sum even after they are rounded to 16 bits.
        """
        k, half = shape.in_features, shape.in_features // 2
        # Large enough that the errors do not vanish in float16.
        x = self._normal(rows, k, std=32)
        x[::2, half:] = 0
        x[::2, k - half :] = -x[::2, :half].flip(1)
        x[1::2] *= 2**-10 * k**-0.5
        if shape.scheme:
            return x, self._kernels.pack(self._quantized_weight(n, k, shape.scheme))
        weight, scales = _mirror(self._normal(n, k, std=32)), None
        if shape.quantized:
            weight = weight.clamp_(-127, 127).to(torch.int8)
            scales = torch.ones(n, device=self._kernels.device)
        return x, Matrix(weight, None, n, k, scales)

    def _quantized_weight(self, n: int, k: int, scheme: Scheme) -> QuantizedWeight:
        """An output's groups share a scale and a zero point, or its products would not cancel."""
        middle, groups = MIDDLE_CODES[scheme.code_type], scheme.num_groups(k)
        codes = torch.empty((n, k), dtype=torch.uint8, device=self._kernels.device)
        # fp8's codes are the positive ones below NaN.
        _mirror(codes.random_(2 * middle or FP8_NAN, generator=self._generator))
        scales = self._normal(n, 1, std=64 / (middle or 128)).to(scheme.scale_dtype)
        zero_points = codes[:, :1].expand(n, groups) if scheme.has_zero_points else None
        return QuantizedWeight(scheme, codes, scales.expand(n, groups), zero_points)


def _mirror(weight: Tensor) -> Tensor:
    """Make each row's second half the reverse of its first, in place."""
    k = weight.shape[1]
    weight[:, k - k // 2 :] = weight[:, : k // 2].flip(1)
    return weight


class _Matmul(Workload):
    shape: MatmulShape

    def __init__(self, kernels: TritonKernels, shape: MatmulShape, largest: int) -> None:
        super().__init__(kernels)
        tiles = kernels.tiles.matmul
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        if shape.scheme and tiles.weight_only:
            self.candidates = tiles.weight_only
        self.sizes = MATMUL_ROWS[: bisect_left(MATMUL_ROWS, largest) + 1]
        self._x, self._matrix = self._operands(self.sizes[-1], shape.out_features, shape)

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
        tiles = kernels.tiles.attention.tiles_for(shape.head_dim)
        self.shape, self.reference, self.candidates = shape, tiles[0], tiles[1:]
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


class _Recurrence(Workload):
    def __init__(self, kernels: TritonKernels, shape: RecurrenceShape) -> None:
        super().__init__(kernels)
        tiles, config = kernels.tiles.recurrence, DeltaNetConfig(*shape, conv_size=1)
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        self.sizes, rows = RECURRENCE_LENGTHS, max(RECURRENCE_LENGTHS)
        self._states = kernels.new_states(config, 1, 2 * SEQUENCES, 0)
        self._states.recurrent.normal_(generator=self._generator)
        # Keys of about unit length and gates below 1 keep the state finite.
        qkv = self._normal(rows, config.conv_width, std=shape.key_dim**-0.5).float()
        gates = self._normal(rows, shape.value_heads, GATE_COLUMNS.value).float().sigmoid_()
        self._tokens = Tokens(qkv, gates)

    def prepare(self, size: int) -> Callable[[], Tensor]:
        """Decoding, chains of drafts, or one prefill. No launch changes a state that is read."""
        count = min(SEQUENCES, len(self._tokens.qkv) // size)
        starts, slots = self._range(0, count * size + 1, size), self._range(count)
        state_slots = slots.new_full((count, size, STATE_COLUMNS), -1)
        state_slots[:, 0, READ], state_slots[:, -1, WRITE] = slots, SEQUENCES + slots
        lengths = self._range(1, size + 1).repeat(count)
        no_trees = lengths, torch.full_like(slots, size), lengths.new_empty((len(lengths), 0))
        sequences = Sequences(starts[:-1], starts[1:], state_slots.flatten(0, 1), no_trees, size)
        tokens = Tokens(*(tensor[: count * size] for tensor in self._tokens))
        return partial(self._kernels.recurrence, tokens, self._states, 0, sequences)


class _Experts(Workload):
    shape: ExpertsShape

    def __init__(self, kernels: TritonKernels, shape: ExpertsShape, largest: int) -> None:
        super().__init__(kernels)
        tiles, (count, per_row, n) = kernels.tiles.experts, shape[:3]
        self.shape, self.reference, self.candidates = shape, tiles.reference, tiles.candidates
        self.sizes = EXPERT_ROWS[: bisect_left(EXPERT_ROWS, largest) + 1]
        self._inputs_per_row = 1 if shape.output == "gated" else per_row
        inputs = self.sizes[-1] * self._inputs_per_row
        self._x, matrix = self._operands(inputs, count * n, shape)
        self._experts = Experts(matrix, count, n)
        self._logits = self._normal(self.sizes[-1], count).float()

    def prepare(self, size: int) -> Callable[[], Tensor]:
        kernels, x = self._kernels, self._x[: size * self._inputs_per_row]
        routing = kernels.route(self._logits[:size], self.shape.experts_per_row, normalize=True)
        return partial(kernels.experts_matmul, x, routing, self._experts, self.shape.output)

    def suits(self, tile: Tile, size: int) -> bool:
        """As for a dense matmul, by the rows that an expert has on average."""
        rows = cdiv(size * self.shape.experts_per_row, self.shape.num_experts)
        return min(rows / 4, 128) <= tile.rows <= 2 * block_size_for(rows)


def workload_for(kernels: TritonKernels, shape: KernelShape, largest: int) -> Workload:
    if isinstance(shape, MatmulShape):
        return _Matmul(kernels, shape, largest)
    if isinstance(shape, AttentionShape):
        return _Attention(kernels, shape)
    if isinstance(shape, RecurrenceShape):
        return _Recurrence(kernels, shape)
    if isinstance(shape, ExpertsShape):
        return _Experts(kernels, shape, largest)
    return _Windows(kernels, shape)
