"""The blocks that the decoder and the draft heads share. Each holds one rank's share of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels, KVCache, Matrix, Placement, SumsInParts
from mmserve.model.ranks import ALONE, Ranks
from mmserve.model.weights import Weights

_FEW_ROWS = 32  # up to here a collective's latency costs more than its bytes


@dataclass
class Loader:
    """Brings this rank's share of a checkpoint's tensors onto the device."""

    weights: Weights
    kernels: Kernels
    ranks: Ranks = ALONE
    quantize: bool = False
    num_bytes: int = 0

    def hold(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        held = tensor.to(self.kernels.device, dtype, copy=True).contiguous()
        self.num_bytes += held.nbytes
        return held

    def norm(self, name: str, width: int) -> Tensor:
        return self.hold(self.weights.get(f"{name}.weight", width), torch.float32)

    def matrix(self, parts: dict[str, tuple[int, slice]], width: int, bias: bool) -> Matrix:
        """Stack layers that read one input. A part is a name: (out features, those to keep)."""

        def stack(kind: str, *shape: int) -> Tensor:
            get, items = self.weights.get, parts.items()
            return torch.cat(
                [get(f"{name}.{kind}", out, *shape)[own] for name, (out, own) in items]
            )

        weight = stack("weight", width)
        matrix = self.kernels.pack(weight, stack("bias") if bias else None, self.quantize)
        self.num_bytes += matrix.data.nbytes
        return matrix


class Embedding:
    def __init__(self, loader: Loader, vocab_size: int, width: int) -> None:
        self._ranks, self._dtype = loader.ranks, loader.kernels.dtype
        self._shares = loader.ranks.split(width)
        table = loader.weights.get("embed_tokens.weight", vocab_size, width)
        dtype = min(table.dtype, self._dtype, key=lambda dtype: dtype.itemsize)
        self._table = loader.hold(table[:, loader.ranks.own(self._shares)], dtype)

    def __call__(self, token_ids: Tensor) -> Tensor:
        columns = self._table.index_select(0, token_ids).to(self._dtype)
        return self._ranks.gather(columns, self._shares)


class Linear:
    def __init__(self, loader: Loader, name: str, out: int, width: int, bias: bool = False) -> None:
        self._kernels, self._ranks = loader.kernels, loader.ranks
        self._shares = loader.ranks.split(out)
        self.matrix = loader.matrix({name: (out, loader.ranks.own(self._shares))}, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.gather(self._kernels.linear(x, self.matrix), self._shares)

    def logits(self, x: Tensor) -> Tensor:
        return self._ranks.gather(self._kernels.logits(x, self.matrix), self._shares)


class RowParallelLinear:
    """A deep layer whose fixed parts are owned by the ranks, so its input needs no gather."""

    def __init__(self, loader: Loader, name: str, out: int, width: int, bias: bool) -> None:
        assert isinstance(loader.kernels, SumsInParts)
        self._kernels, self._ranks = loader.kernels, loader.ranks
        self._part_length = loader.kernels.part_length(width)
        share = -(-width // self._part_length) // loader.ranks.size * self._part_length
        self.input_shares = [min(share, width - start) for start in range(0, width, share)]
        weight = loader.weights.get(f"{name}.weight", out, width)
        self.matrix = loader.kernels.pack(weight[:, loader.ranks.own(self.input_shares)])
        loader.num_bytes += self.matrix.data.nbytes
        self._bias = None
        if bias:
            self._bias = loader.hold(loader.weights.get(f"{name}.bias", out), torch.float32)

    @staticmethod
    def is_cheaper(loader: Loader, out: int, width: int) -> bool:
        """Whether the ranks can own equal numbers of parts, and would then send fewer bytes."""
        kernels, size = loader.kernels, loader.ranks.size
        # With int8, a row's scale needs the whole row.
        if size == 1 or loader.quantize or not isinstance(kernels, SumsInParts):
            return False
        parts = -(-width // kernels.part_length(width))
        return parts % size == 0 and 4 * out * parts // size < width * kernels.dtype.itemsize

    def __call__(self, x: Tensor) -> Tensor:
        kernels, ranks = self._kernels, self._ranks
        parts = kernels.partial_sums(x, self.matrix, self._part_length)
        if len(x) <= _FEW_ROWS:
            return kernels.add_parts(ranks.gather_rows(parts), self._bias)
        own_rows = kernels.add_parts(ranks.scatter_parts(parts), self._bias)
        return ranks.gather_rows(own_rows)[: len(x)]


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str, width: int) -> None:
        self._kernels, self._ranks, self._eps = loader.kernels, loader.ranks, config.rms_norm_eps
        dim = config.head_dim
        heads, kv_heads = loader.ranks.split_heads(config)
        # On this rank:
        self.num_heads, self.num_kv_heads = heads[loader.ranks.rank], kv_heads.stop - kv_heads.start
        self._shares = [count * dim for count in heads]
        q = config.num_heads * dim, loader.ranks.own(self._shares)
        kv = config.num_kv_heads * dim, slice(kv_heads.start * dim, kv_heads.stop * dim)
        parts = {f"{prefix}.q_proj": q, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        self.qkv = loader.matrix(parts, width, config.qkv_bias)
        self.output = Linear(
            loader, f"{prefix}.o_proj", config.hidden_size, q[0], config.output_bias
        )
        self.qk_norm = None
        if config.qk_norm:
            self.qk_norm = torch.stack([loader.norm(f"{prefix}.{x}_norm", dim) for x in "qk"])

    def store(
        self, x: Tensor, cache: KVCache, layer: int, cos_sin: Tensor, slots: Tensor
    ) -> Tensor:
        """Write the rows' keys and values, and return their queries."""
        qkv = self._kernels.linear(x, self.qkv)
        return self._kernels.rotate_and_store(
            qkv, cos_sin, self.qk_norm, self._eps, cache, layer, slots
        )

    def __call__(self, x: Tensor, cache: KVCache, layer: int, at: Placement) -> Tensor:
        q = self.store(x, cache, layer, at.cos_sin, at.slots)
        attended = self._kernels.attention(q, cache, layer, at.attention)
        return self.output(self._ranks.gather(attended, self._shares))


class Mlp:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        self._kernels, self._ranks = loader.kernels, loader.ranks
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.down: Linear | RowParallelLinear
        if RowParallelLinear.is_cheaper(loader, hidden, inner):
            self.down = RowParallelLinear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shares = self.down.input_shares
        else:
            self.down = Linear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shares = loader.ranks.split(inner)
        part = inner, loader.ranks.own(self._shares)
        parts = {f"{prefix}.gate_proj": part, f"{prefix}.up_proj": part}
        self.gate_up = loader.matrix(parts, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gated = self._kernels.linear_silu_mul(x, self.gate_up)
        if isinstance(self.down, Linear):
            gated = self._ranks.gather(gated, self._shares)
        return self.down(gated)
