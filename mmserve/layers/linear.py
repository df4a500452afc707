"""Embeddings and linear layers. Each holds one rank's shard of its weights."""

from torch import Tensor

from mmserve.kernels.interface import SumsInParts
from mmserve.layers.projection import Projection, Slots
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part

_FEW_ROWS = 32  # up to this many, one large collective is faster than two small ones


class Embedding:
    def __init__(self, loader: Loader, vocab_size: int, width: int) -> None:
        self._ranks, self._dtype = loader.ranks, loader.kernels.dtype
        self._shard_sizes = loader.ranks.split(width)
        table = loader.weights.get("embed_tokens.weight", vocab_size, width)
        # A CPU computes in float32, which would double the memory of a 16-bit table.
        dtype = table.dtype if loader.kernels.name == "cpu" else self._dtype
        own = table[:, loader.ranks.shard(self._shard_sizes)]
        self._table = loader.hold("embed_tokens", own, dtype)

    def __call__(self, token_ids: Tensor) -> Tensor:
        columns = self._table.index_select(0, token_ids).to(self._dtype)
        return self._ranks.gather(columns, self._shard_sizes)


class Linear:
    def __init__(self, loader: Loader, name: str, out: int, width: int, bias: bool = False) -> None:
        self._kernels, self._ranks = loader.kernels, loader.ranks
        self._shard_sizes = loader.ranks.split(out)
        part = Part(name, out, (width,), loader.ranks.shard(self._shard_sizes))
        self._projection = Projection(loader, [part], bias)
        (self.matrix,) = self._projection.matrices

    def __call__(self, x: Tensor, slots: Slots = None) -> Tensor:
        return self._ranks.gather(self._projection(x, slots), self._shard_sizes)

    def logits(self, x: Tensor) -> Tensor:
        return self._ranks.gather(self._kernels.logits(x, self.matrix), self._shard_sizes)


class RowParallelLinear:
    """A linear layer that is sharded along its input, which therefore needs no all-gather.

    The kernels already sum a large K in fixed parts. Each rank computes some of those parts, and
    they are added in the usual order, so the bits are the same as on one rank.
    """

    def __init__(self, loader: Loader, name: str, out: int, width: int, bias: bool) -> None:
        assert isinstance(loader.kernels, SumsInParts)
        self._kernels, self._ranks = loader.kernels, loader.ranks
        self._part_length = loader.kernels.part_length(width)
        shard = -(-width // self._part_length) // loader.ranks.size * self._part_length
        self.input_shard_sizes = [min(shard, width - start) for start in range(0, width, shard)]
        weight = loader.weights.get(f"{name}.weight", out, width)
        self.matrix = loader.pack(name, weight[:, loader.ranks.shard(self.input_shard_sizes)])
        self._bias = loader.tensor(f"{name}.bias", out) if bias else None

    @staticmethod
    def is_cheaper(loader: Loader, out: int, width: int) -> bool:
        """Whether the ranks can own equal numbers of parts, and would then send fewer bytes."""
        kernels, size = loader.kernels, loader.ranks.size
        # An adapter needs the whole input row, and the kernels cannot split quantised weights.
        is_quantized = loader.rounding != "none" or loader.weights.quantization
        if size == 1 or loader.adapters or is_quantized or not isinstance(kernels, SumsInParts):
            return False
        parts = -(-width // kernels.part_length(width))
        return parts % size == 0 and 4 * out * parts // size < width * kernels.dtype.itemsize

    def __call__(self, x: Tensor) -> Tensor:
        kernels, ranks = self._kernels, self._ranks
        parts = kernels.partial_sums(x, self.matrix, self._part_length)
        if len(x) <= _FEW_ROWS:
            return kernels.add_parts(ranks.gather_rows(parts), self._bias)
        local_rows = kernels.add_parts(ranks.scatter_parts(parts), self._bias)
        return ranks.gather_rows(local_rows)[: len(x)]
