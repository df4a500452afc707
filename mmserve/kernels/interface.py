"""The operations that every back end provides.

A row is one token or one image patch. Every operation is batch-invariant: the bits of an output row
depend only on that row's inputs, and not on the other rows, its place among them or the number of
threads. Tensors are contiguous and on `device`. Activations are [rows, width] in `dtype`, and sums
are accumulated in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from mmserve.config import DeltaNetConfig
from mmserve.kernels.quantized import Scheme, Weight

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
# An entry of `Penalties.token_states` is the sum of these two flags, where they apply, and of
# ONE_USE for each time that the token occurs in the output.
IN_PROMPT, IS_STOP, ONE_USE = 1, 2, 4
# The columns of `state_slots`, which say what a recurrent layer does at each row. -1 is nothing.
READ = 0  # the slot that a sequence starts from, or else zeros. Only its first row's counts.
WRITE = 1  # a slot that gets the state after this row
SNAPSHOT = 2  # another such slot
DRAFT = 3  # the row of `StateCache.drafts` that keeps this row's inputs for a replay
STATE_COLUMNS = 4


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that packed them."""

    data: Tensor
    bias: Tensor | None  # float32
    out_features: int
    in_features: int
    scales: Tensor | None = None  # if the weights are integers or fp8
    zero_points: Tensor | None = None
    scheme: Scheme | None = None  # if it was packed from a QuantizedWeight

    @property
    def tensors(self) -> list[Tensor]:
        """All that it holds. Copying another matrix's into these replaces its weights."""
        held = self.data, self.bias, self.scales, self.zero_points
        return [tensor for tensor in held if tensor is not None]


@dataclass(frozen=True)
class Experts:
    """Equally shaped linear layers without biases, in the layout of the back end."""

    matrix: Matrix  # all of their weights
    num_experts: int
    out_features: int  # of one expert


@dataclass(frozen=True)
class LoraSlots:
    """Room for several adapters' factors of one matrix, in the layout of the back end.

    The matrix may fuse several layers, its parts, which each have factors of their own.
    """

    a: Tensor
    b: Tensor
    ranks: Tensor  # int32 [slots, parts]; 0 where an adapter leaves a part alone
    scales: Tensor  # float32 [slots, parts]
    max_rank: int
    in_features: int
    part_sizes: tuple[int, ...]  # each part's output features, in order

    def check_fit(self, parts: Sequence["LoraFactors | None"]) -> None:
        for factors, size in zip(parts, self.part_sizes, strict=True):
            if factors is None:
                continue
            rank, a, b = len(factors.a), tuple(factors.a.shape), tuple(factors.b.shape)
            if rank > self.max_rank:
                problem = f"rank {rank} for slots of rank {self.max_rank}"
            elif (a, b) != ((rank, self.in_features), (size, rank)):
                problem = f"{a} and {b} for a layer from {self.in_features} features to {size}"
            else:
                continue
            raise ValueError(f"LoRA factors do not fit a layer: {problem}")


class LoraFactors(NamedTuple):
    a: Tensor  # float32 [rank, in], on the host
    b: Tensor  # float32 [out, rank]
    scale: float


@dataclass(frozen=True)
class Routing:
    """Each row's experts, the best first. A back end may add its own grouping by expert."""

    experts: Tensor  # int32 [rows, k]
    weights: Tensor  # float32 [rows, k]


@dataclass(frozen=True)
class DeltaNetWeights:
    """What a Gated DeltaNet layer holds beside its projections. All float32."""

    conv: Tensor  # [conv_size, conv_width], the oldest token's first
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class StateCache:
    """The states of all recurrent layers. A slot holds a running sequence's, or a snapshot."""

    recurrent: Tensor  # float32 [slots, layers, value heads, key_dim * value_dim], in any order
    conv: Tensor  # float32 [slots, layers, conv_size - 1, conv_width]: the last inputs, in order
    drafts: Tensor  # [layers, rows, any]: the inputs of a step's draft rows
    config: DeltaNetConfig  # with this rank's heads


@dataclass(frozen=True)
class KVCache:
    """Pages of PAGE_SIZE slots, as [layers, pages, ...]. The back end lays out each page.

    Slot s is entry s % PAGE_SIZE of page s // PAGE_SIZE. Unwritten slots may hold NaN.
    """

    keys: Tensor
    values: Tensor
    num_kv_heads: int
    head_dim: int


class CacheGroups(NamedTuple):
    """What a decoder remembers of earlier tokens. Each layer belongs to one of the groups."""

    kv: KVCache
    states: StateCache | None = None


@dataclass(frozen=True, eq=False)
class AttentionBatch:
    """Which keys each row attends to, in prefill, decode and draft trees alike. All int32.

    Row t of sequence s attends to the positions p in [first_key, lengths[t]), in that order.
    Below tree_starts[s], position p is stored at index p of the sequence; from there on, at index
    paths[t, p - tree_starts[s]]. Index i lies in page page_table[req_indexes[s], i // PAGE_SIZE].
    A tree node therefore gets the same bits as it would in plain decoding.

    A sequence may have no rows. Rows after the last sequence's are padding, with any results.
    """

    query_starts: Tensor  # [sequences + 1]: sequence s owns rows query_starts[s : s + 2]
    req_indexes: Tensor  # [sequences]: each one's row in `page_table`
    page_table: Tensor  # [any, pages]
    lengths: Tensor  # [rows]: the row's position + 1
    tree_starts: Tensor  # [sequences]: without a tree, no less than any of its rows' lengths
    paths: Tensor  # [rows, depth]: a node's ancestors' indexes, then its own; depth 0 if no trees
    max_query_len: int  # an upper bound on the rows of one sequence
    first_key: int = 0  # 1 for draft heads, which have no entry for the first token


@dataclass(frozen=True)
class AttentionMetadata:
    """What every layer needs to know about the batch of one forward pass."""

    cos_sin: Tensor  # float32 [rows, rotary_dim]: the rotary embedding of each row's position
    slots: Tensor  # int32 [rows]: where each row's key and value are stored (vLLM's slot_mapping)
    attention: AttentionBatch
    state_slots: Tensor | None = None  # int32 [rows, STATE_COLUMNS], if there are recurrent layers
    adapter_slots: Tensor | None = None  # int32 [rows], if adapters are enabled; -1 is none


# A decoder layer takes (residual, x, caches, metadata), and returns the next layer's x.
Layer = Callable[[Tensor, Tensor, CacheGroups, AttentionMetadata], Tensor]


class LayerShape(NamedTuple):
    """The sizes of a layer's inputs that are the same in every forward pass."""

    hidden_size: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    delta_net: DeltaNetConfig | None


@dataclass(frozen=True)
class Noise:
    """Seeds each row's Gumbel noise, a pure function of (rng_key, output_index, token id).

    With 64-bit wrap-around: key = splitmix64's finaliser of
    rng_key + output_index * 0x9E3779B97F4A7C15.
    With 32-bit wrap-around: h = fmix32(fmix32(token id ^ key's low half) + key's high half),
    where fmix32 is MurmurHash3's finaliser. The noise is -log(-log(((h >> 9) + 0.5) * 2**-23)).
    """

    temperatures: Tensor  # float32 [rows]; 0 is greedy, with no noise
    rng_keys: Tensor  # int64 [rows]: from the seed and the choice's index
    output_indexes: Tensor  # int32 [rows]: the index of the output token


@dataclass(frozen=True)
class Filters:
    """Applied in this order to logits / temperature. Tied tokens are all kept or all dropped."""

    top_k: Tensor  # int32 [rows]; 0 keeps all
    top_p: Tensor  # float32 [rows]: keeps the best until they have this much of top_k's mass
    min_p: Tensor  # float32 [rows]: keeps those with min_p times the best probability or more


@dataclass(frozen=True)
class Penalties:
    """How each row's logits are edited, in this order. Each operation rounds once.

    A token's count is how often it occurs in the output and in the row's drafts. If it has a count
    or is in the prompt, a positive logit is divided by `repetition`, and any other is multiplied by
    it. Then count * frequency + (presence if count) is subtracted, and its bias is added.
    """

    token_states: Tensor  # int32 [any, vocabulary]
    biases: Tensor  # float32, like `token_states`
    state_indexes: Tensor  # int64 [rows]: each row's index into `token_states` and `biases`
    repetition: Tensor  # float32 [rows]
    frequency: Tensor
    presence: Tensor
    bans_stops: Tensor  # int32 [rows]: if not 0, stop tokens get -inf
    drafts: Tensor  # int64 [rows, any]: the drafts on the path to the row's node, then negatives


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations
    cache_dtype: torch.dtype  # of the KV cache
    matmul_dtype: torch.dtype  # of the operands in a linear layer that is not quantised

    def pack(self, weight: Weight, bias: Tensor | None = None, quantize: bool = False) -> Matrix:
        """Lay out an [out, in] weight of any size, given in float32, bfloat16 or float16.

        With a 16-bit `--dtype`, weights are held in 16 bits. With `quantize` they are int8, and
        each input row is quantised with its own scales. An output column's bits depend only on its
        own weights, so sharding by columns changes nothing.

        A QuantizedWeight stays packed, and is unpacked in registers. `quantize` does not apply to
        it, and its inputs are rounded no further than `matmul_dtype`.
        """

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ weight.T + bias."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """As `linear`, but the result stays in float32."""

    def linear_silu_mul(self, x: Tensor, matrix: Matrix) -> Tensor:
        """The bits of silu_mul(linear(x, matrix)), without writing the wider result."""

    def linear_activate(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        """The bits of activate(linear(x, matrix), activation)."""

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """Add linear(x, matrix) to `residual` in place, and return that."""

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        """Add in place, and return x. With `linear`, this gives the bits of `add_linear`."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts' columns, side by side."""

    def new_lora(
        self, slots: int, max_rank: int, in_features: int, part_sizes: Sequence[int]
    ) -> LoraSlots:
        """Allocate empty slots. They hold 16 bits, unless `--dtype` is float32."""

    def set_lora(self, lora: LoraSlots, slot: int, parts: Sequence[LoraFactors | None]) -> None:
        """Fill a slot in place, after the work that is queued, so that tapes and graphs see it."""

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        """Add scale * (b @ (a @ x)) to each part of `out` in place, and return `out`.

        `slots` is int32 [rows]. A row whose slot is -1, or a part of rank 0, keeps its bits. The
        sum is over the adapter's own rank, so an output's bits depend only on its row of x, on a,
        and on its row of b: not on the slot, `max_rank`, the other parts or the other outputs.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The weights of every norm are float32."""

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add x to `residual` in place, and return its `rms_norm`."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(left half) * right half."""

    def sigmoid_mul(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        """x * sigmoid(gate) + addend, in place in x. `gate` is like x, or one column wide."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Apply a vision tower's activation in place, and return x."""

    def new_cache(self, layers: int, pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        """Allocate uninitialised pages."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        cache: KVCache,
        layer: int,
        slots: Tensor,
    ) -> Tensor:
        """Norm and rotate q and k, store k and v, and return q as [rows, heads * head_dim].

        `cos_sin` is float32 [rows, rotary_dim], cosines then sines. Element i pairs with
        i + rotary_dim / 2, and those from rotary_dim on do not rotate.
        `qk_norm` is [2, head_dim], the per-head RMS weights of q and k.
        `slots` is int32 [rows]; a negative slot stores nothing.
        """

    def plan_attention(
        self, batch: AttentionBatch, cache: KVCache, num_heads: int, replayed: bool
    ) -> None:
        """Prepare for a forward pass of the target model. It runs outside any CUDA graph.

        If the pass is `replayed` from a graph, the same `batch` object returns with new contents.
        A draft head's batches are never planned.
        """

    def attention(self, q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch) -> Tensor:
        """Grouped-query attention, scaled by head_dim ** -0.5; shaped like q."""

    def move_slots(self, cache: KVCache, sources: Tensor, targets: Tensor) -> None:
        """Copy int32 [sequences, moves] slots in every layer. A slot may move onto itself.

        Each sequence's sources are all read before any of its targets is written. Two sequences
        may name the same slot only if it moves onto itself.
        """

    def new_states(
        self, config: DeltaNetConfig, layers: int, slots: int, draft_rows: int
    ) -> StateCache:
        """Allocate uninitialised states. Raise ConfigError for sizes that the kernels lack."""

    def delta_net(
        self,
        x: Tensor,
        weights: DeltaNetWeights,
        states: StateCache,
        layer: int,
        batch: AttentionBatch,
        state_slots: Tensor,
    ) -> Tensor:
        """Gated DeltaNet between its projections: [rows, input_width] to [rows, output_width].

        x holds all heads' q, then k, v, z, b and a. For each token, in float32:

            q, k, v = silu(causal convolution of q, k, v)
            q, k = q / sqrt(sum(q * q) + 1e-6) / sqrt(key_dim), k / sqrt(sum(k * k) + 1e-6)
            S = exp(-exp(a_log) * softplus(a + dt_bias)) * S
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            out = rms_norm(q @ S) * silu(z)

        A sequence's first row follows the state in its READ slot. Any other row follows the row
        that `batch` gives for the position before it, so a tree's node follows its parent, which
        is an earlier row. Prefill, decoding and verification all use this one recurrence, and a
        stored state is not rounded, so a token's bits do not depend on where a batch ends.

        A sequence may WRITE the slot that it READs, at its last row. No other written slot is
        read or written twice in a call. A sequence with a tree (`batch.paths`) writes none.
        """

    def replay_delta_net(
        self, weights: DeltaNetWeights, states: StateCache, layer: int, state_slots: Tensor
    ) -> None:
        """Advance states over accepted drafts, to the bits that `delta_net` would have stored.

        `state_slots` is int32 [sequences, path length, STATE_COLUMNS]. Here DRAFT names the kept
        inputs to read, and a sequence's path ends before the first -1 in that column.
        """

    def pack_experts(self, weight: Weight, quantize: bool = False) -> Experts:
        """As `pack`, for [experts, out, in] weights, which need not be contiguous."""

    def route(self, logits: Tensor, k: int, normalize: bool) -> Routing:
        """The k best of float32 [rows, experts] logits, with their softmax probabilities.

        Ties go to the lowest expert. With `normalize`, the softmax is over those k alone. Even a
        row of NaN gets k different experts.
        """

    def experts_silu_mul(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """[rows, k * out / 2]: the bits of `linear_silu_mul` with each of the row's experts."""

    def experts_sum(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """[rows, k * in] to [rows, out]: the weighted sum of each part's `logits` in its expert.

        The k terms are added in the routing's order, in float32. The time of both expert kernels
        follows the experts that are in use, and not the number that exist.
        """

    def apply_penalties(self, logits: Tensor, penalties: Penalties) -> Tensor:
        """Edit float32 logits in place, and return them."""

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> Tensor:
        """In place, give -inf to each token whose bit is 0 in its row's mask. Returns `logits`.

        bitmask[i] is for logits[rows[i]] (int64). Token t is bit t % 32 of int32 word t // 32.
        """

    def sample(self, logits: Tensor, noise: Noise, filters: Filters) -> Tensor:
        """int64 [rows]: the argmax of `perturb` over the tokens that the filters keep.

        Logits are float32 and may be -inf. Ties go to the lowest id. The result is a valid id
        even for a row of NaN.
        """

    def perturb(self, logits: Tensor, noise: Noise, token_ids: Tensor) -> Tensor:
        """logits / temperature + noise, where column j is token token_ids[j] (int32).

        Greedy rows come back as they are.
        """

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """float32 [rows]."""

    def top_k(self, logits: Tensor, k: int) -> Tensor:
        """int64 [rows, k]: the best columns, best first, ties to the lowest. k is small."""

    def varlen_attention(
        self, qkv: Tensor, rotation: Tensor | None, starts: Tensor, longest: int
    ) -> Tensor:
        """A vision tower's attention, from [patches, 3, heads, head_dim] to [patches, width].

        Window w holds the patches from starts[w] to starts[w + 1] (int32), at most `longest` of
        them, which all attend to each other. q and k are overwritten.
        `rotation` is float32 [2, patches, head_dim / 2], cosines and sines.
        """


@runtime_checkable
class SumsInParts(Protocol):
    """A back end that splits a large K into fixed parts, which row-parallel ranks can then own."""

    def part_length(self, in_features: int) -> int:
        """Input features in each part, for a layer that is not quantised. The last may be short."""

    def partial_sums(self, x: Tensor, matrix: Matrix, part_length: int) -> Tensor:
        """float32 [parts, rows, out], with no bias. The inputs are some of a layer's parts."""

    def add_parts(self, parts: Tensor, bias: Tensor | None) -> Tensor:
        """The bits of `linear`, from the `partial_sums` of all the layer's parts."""


@runtime_checkable
class AttendsInParts(Protocol):
    """A back end that can slice a large image's attention, which would otherwise stall a step."""

    def varlen_attention_part(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        starts: Tensor,
        out: Tensor,
        part: int,
        parts: int,
    ) -> None:
        """Called for each part in order, this leaves the bits of `varlen_attention` in `out`."""


@runtime_checkable
class RecordsLayers(Protocol):
    """A back end without CUDA graphs, which avoids Python's overhead by replaying a tape."""

    def record_layers(self, layers: Sequence[Layer], shape: LayerShape) -> Any:
        """Return a tape of the layers' kernel calls. Raise ConfigError if they do anything else."""

    def run_layers(
        self,
        tape: Any,
        layers: range,
        residual: Tensor,
        x: Tensor,
        caches: CacheGroups,
        metadata: AttentionMetadata,
    ) -> Tensor:
        """Give the same bits as calling each of these layers in turn."""
