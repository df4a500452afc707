"""Adapters' factors in slots, and the two small kernels that layers with adapters need."""

import pytest
import torch

from mmserve.check import reference
from mmserve.kernels.interface import (
    AttentionBatch,
    AttentionMetadata,
    CacheGroups,
    LayerShape,
    RecordsLayers,
)
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    float64,
    int32,
    normal,
)
from support.random_quantized import random_factors

IN_FEATURES, PARTS = 70, (40, 9, 32)
RANKS = [(16, 16, 16), (3, 0, 20), (0, 1, 0)]  # of each adapter's parts


def random_adapter(ranks, in_features=IN_FEATURES, part_sizes=PARTS):
    return [
        random_factors(rank, in_features, size, scale=(0.7, -1.1, 0.3)[part]) if rank else None
        for part, (rank, size) in enumerate(zip(ranks, part_sizes, strict=True))
    ]


def filled(kernels, adapters, max_rank=20, in_features=IN_FEATURES, part_sizes=PARTS):
    """One slot for each adapter. That of a None is never set."""
    lora = kernels.new_lora(len(adapters), max_rank, in_features, part_sizes)
    for slot, adapter in enumerate(adapters):
        if adapter is not None:
            kernels.set_lora(lora, slot, adapter)
    return lora


def inputs(kernels, rows):
    return normal(kernels, rows, sum(PARTS)), normal(kernels, rows, IN_FEATURES)


def with_adapter(kernels, out, x, lora, slot):
    return kernels.add_lora(out.clone(), x, lora, int32(kernels, [slot] * len(x)))


@pytest.mark.parametrize(
    ("in_features", "part_sizes", "ranks"),
    [(IN_FEATURES, PARTS, RANKS), (5, (1100,), [(2,)] * 3), (264, (8, 8), [(72, 33)] * 3)],
)
def test_add_lora_matches_float64(kernels, in_features, part_sizes, ranks):
    adapters = [random_adapter(each, in_features, part_sizes) for each in ranks]
    lora = filled(kernels, adapters, max(map(max, ranks)), in_features, part_sizes)
    slots = [1, -1, 0, 2, 1, *[0] * 8]
    out, x = normal(kernels, 13, sum(part_sizes)), normal(kernels, 13, in_features)
    expected = reference.add_lora(out, x, adapters, part_sizes, torch.tensor(slots))
    assert kernels.add_lora(out, x, lora, int32(kernels, slots)) is out
    assert_close(out, expected)


def test_factors_are_narrowed_only_under_a_16_bit_dtype(kernels):
    factors = random_factors(4, 32, 16)
    factors = factors._replace(a=torch.randn(4, 32) / 6, b=torch.randn(16, 4) / 4)
    lora = filled(kernels, [[factors]], 4, 32, [16])
    in_float32 = kernels.cache_dtype == torch.float32
    assert lora.a.element_size() == lora.b.element_size() == (4 if in_float32 else 2)
    a, b = factors.a.to(lora.a.dtype).double(), factors.b.to(lora.b.dtype).double()
    out, x = normal(kernels, 3, 16), normal(kernels, 3, 32)
    expected = float64(out) + factors.scale * float64(x) @ a.T @ b.T
    assert_close(with_adapter(kernels, out, x, lora, 0), expected)


def test_rows_and_parts_without_an_adapter_keep_their_bits(kernels):
    lora = filled(kernels, [random_adapter(RANKS[1]), None])
    out, x = inputs(kernels, 4)
    out[:, ::2], x[:] = -0.0, torch.nan  # adding a product with zeros would show in both
    result = kernels.add_lora(out.clone(), x, lora, int32(kernels, [-1, 0, 1, -1]))
    assert result[1, :40].isnan().all() and result[1, 49:].isnan().all()
    assert_same_bits(result[[0, 2, 3]], out[[0, 2, 3]])
    assert_same_bits(result[1, 40:49], out[1, 40:49])
    assert_same_bits(with_adapter(kernels, out, x, lora, -1), out)
    assert with_adapter(kernels, out[:0], x[:0], lora, 0).shape == (0, sum(PARTS))


def test_rows_are_independent(kernels):
    lora = filled(kernels, [random_adapter(ranks) for ranks in RANKS])
    # Enough rows share a slot to make several blocks.
    slots = int32(
        kernels, [0, 2, -1, 1, 1, 0, 2] * 2 + [1] * (100 if kernels.name == "cpu" else 20)
    )
    assert_rows_are_independent(
        kernels,
        lambda out, x, slots: kernels.add_lora(out, x, lora, slots),
        *inputs(kernels, len(slots)),
        slots,
    )


def test_bits_do_not_follow_the_slot_or_the_largest_rank(kernels):
    adapter, other, (out, x) = (
        random_adapter(RANKS[1]),
        random_adapter(RANKS[0]),
        inputs(kernels, 3),
    )
    expected = with_adapter(kernels, out, x, filled(kernels, [adapter]), 0)
    for max_rank in (32, 128):
        lora = filled(kernels, [other, None, adapter], max_rank)
        assert_same_bits(with_adapter(kernels, out, x, lora, 2), expected)


def test_a_slot_keeps_nothing_of_its_last_adapter(kernels):
    adapter, (out, x) = random_adapter(RANKS[1]), inputs(kernels, 3)
    last = random_adapter((20, 20, 20))
    lora = filled(kernels, [[f._replace(a=f.a * torch.nan, b=f.b * torch.nan) for f in last]])
    kernels.set_lora(lora, 0, adapter)
    expected = with_adapter(kernels, out, x, filled(kernels, [adapter]), 0)
    assert_same_bits(with_adapter(kernels, out, x, lora, 0), expected)


def test_an_output_column_does_not_follow_its_shard_or_the_other_parts(kernels):
    adapter, (out, x) = random_adapter(RANKS[1]), inputs(kernels, 3)
    whole = with_adapter(kernels, out, x, filled(kernels, [adapter]), 0)
    shard = filled(kernels, [[adapter[2]._replace(b=adapter[2].b[-13:])]], part_sizes=[13])
    assert_same_bits(with_adapter(kernels, out[:, -13:].contiguous(), x, shard, 0), whole[:, -13:])


def test_add_and_concat(kernels):
    parts = [normal(kernels, 5, width) for width in (48, 1, 37)]
    assert_same_bits(kernels.concat(parts), torch.cat(parts, dim=1))
    x, addend = normal(kernels, 2, 5, 37)
    total = x + addend
    assert kernels.add(x, addend) is x
    assert_same_bits(x, total)


def test_the_cpu_refuses_factors_that_do_not_fit(kernels):
    if kernels.name != "cpu":
        pytest.skip("only the CPU's slots hold parts back to back")
    lora = filled(kernels, [None], max_rank=8)
    with pytest.raises(ValueError, match="rank 16 for slots of rank 8"):
        kernels.set_lora(lora, 0, random_adapter(RANKS[0]))
    with pytest.raises(ValueError, match="for a layer from 70 features to 9"):
        kernels.set_lora(lora, 0, random_adapter(RANKS[2], in_features=71))


def test_a_tape_sees_each_replays_slots_and_a_later_adapter(kernels):
    if not isinstance(kernels, RecordsLayers):
        pytest.skip("this back end has no tape")
    halves = [kernels.pack(torch.randn(size, 32) / 6) for size in (24, 8)]
    lora = filled(kernels, [None, None], 8, 32, (24, 8))

    def layer(residual, x, caches, metadata):
        out = kernels.concat([kernels.linear(x, half) for half in halves])
        return kernels.add(kernels.add_lora(out, x, lora, metadata.adapter_slots), residual)

    tape = kernels.record_layers([layer], LayerShape(32, 1, 16, 16, None))
    caches, unused = CacheGroups(kernels.new_cache(1, 1, 1, 16)), int32(kernels, [])
    for slots in ([0, -1, 1], [1, 0, 0, -1, 1]):
        kernels.set_lora(lora, slots[0], random_adapter((8, 3), 32, (24, 8)))
        residual, x = normal(kernels, 2, len(slots), 32)
        batch, cos_sin = AttentionBatch(*[unused] * 6, 1), normal(kernels, len(slots), 16)
        metadata = AttentionMetadata(cos_sin, unused, batch, adapter_slots=int32(kernels, slots))
        arguments = residual, x, caches, metadata
        assert_same_bits(kernels.run_layers(tape, range(1), *arguments), layer(*arguments))
