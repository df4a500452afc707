"""The tuner, on small shapes and with a made-up clock."""

import json
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")
from mmserve.kernels.quantized import Scheme
from mmserve.kernels.triton import backend, recurrence, workloads
from mmserve.kernels.triton.attention import AttentionShape
from mmserve.kernels.triton.experts import ExpertsShape
from mmserve.kernels.triton.matmul import MatmulShape
from mmserve.kernels.triton.tiles import (
    AttentionTiles,
    ExpertTiles,
    MatmulTiles,
    RecurrenceTiles,
    Tile,
    WindowTiles,
)
from mmserve.kernels.triton.tuner import Tuner
from mmserve.kernels.triton.tuning_cache import TuningCache
from mmserve.kernels.triton.windows import WindowShape

REFERENCE, NARROW, WIDE = Tile(32, 64), Tile(16, 64), Tile(32, 128)
SHAPE = MatmulShape(64, 256, False, "linear", 256)


@pytest.fixture
def kernels(triton_kernels, monkeypatch):
    small = {"QUERY_LENGTHS": (2, 24), "SEQUENCES": 2, "CONTEXT": 70, "WINDOW_LENGTHS": (70,)}
    small |= {"PATCHES": 70, "RECURRENCE_LENGTHS": (2,), "EXPERT_ROWS": (8,)}
    for name, value in small.items():
        monkeypatch.setattr(workloads, name, value)
    matmul = MatmulTiles(REFERENCE, (NARROW, WIDE))
    triton_kernels.tiles = replace(triton_kernels.tiles, matmul=matmul)
    return triton_kernels


def tune(kernels, folder, seconds, shape=SHAPE, card="a card", **options):
    """`seconds(tile, size)` stands in for the clock. Gives the report, and the tile by size."""

    def timer(launch):
        ((size, tile),) = kernels.choices.tuned[shape]
        return seconds(tile, size)

    kernels.choices.tuned.clear()
    tuner = Tuner(kernels, TuningCache(folder, card, kernels.dtype), timer, **options)
    return tuner.tune([(shape, 32)]), dict(kernels.choices.tuned[shape])


def narrow_then_wide(tile, size):
    return 1 if tile == (NARROW if size == 16 else WIDE) else 2


def no_timing(tile, size):
    raise AssertionError("timed again")


def plant(monkeypatch, tiles, change):
    """These tiles now give `change(multiply, x, matrix)`."""
    matmul = backend.matmul

    def planted(x, matrix, shape, tile, *others):
        def multiply(x, matrix):
            return matmul(x, matrix, shape, tile, *others)

        return change(multiply, x, matrix) if tile in tiles else multiply(x, matrix)

    monkeypatch.setattr(backend, "matmul", planted)


def flip_one_bit(multiply, x, matrix):
    out = multiply(x, matrix)
    out.view(torch.uint8)[-1, 0] ^= len(x) == 32
    return out


def sum_in_another_order(multiply, x, matrix):
    return multiply(x.roll(64, 1), replace(matrix, data=matrix.data.roll(64, 1)))


def test_the_fastest_tile_of_each_size_is_chosen_and_used(kernels, tmp_path):
    report, tiles = tune(kernels, tmp_path, narrow_then_wide)
    assert (report.tuned, report.rejected, tiles) == (1, [], {16: NARROW, 32: WIDE})
    picked = [kernels.choices.pick(SHAPE, rows, REFERENCE) for rows in (1, 16, 17, 9000)]
    assert picked == [NARROW, NARROW, WIDE, WIDE]


@pytest.mark.parametrize("change", [flip_one_bit, sum_in_another_order])
def test_a_faster_candidate_with_other_bits_is_rejected(kernels, tmp_path, monkeypatch, change):
    plant(monkeypatch, [WIDE], change)
    report, tiles = tune(kernels, tmp_path, narrow_then_wide)
    assert (report.rejected, tiles) == ([(SHAPE, WIDE)], {16: NARROW, 32: REFERENCE})


@pytest.mark.parametrize(
    "scheme", [Scheme("int4", 64, torch.float16, True), Scheme("fp8", 0, torch.float32)], ids=str
)
def test_quantized_weights_are_tuned_and_cached_by_scheme(kernels, tmp_path, monkeypatch, scheme):
    def sum_in_parts(x, matrix, shape, tile, *others):
        return matmul(
            x, matrix, shape._replace(part_length=128) if tile == WIDE else shape, tile, *others
        )

    tiles = MatmulTiles(REFERENCE, weight_only=(NARROW, WIDE))
    kernels.tiles, matmul = replace(kernels.tiles, matmul=tiles), backend.matmul
    monkeypatch.setattr(backend, "matmul", sum_in_parts)
    shape = SHAPE._replace(scheme=scheme)
    report, chosen = tune(kernels, tmp_path, narrow_then_wide, shape)
    assert (report.rejected, chosen) == ([(shape, WIDE)], {16: NARROW, 32: REFERENCE})
    assert tune(kernels, tmp_path, no_timing, shape)[1] == chosen
    assert tune(kernels, tmp_path, narrow_then_wide)[0].tuned


def test_if_bits_follow_the_tile_one_tile_serves_every_size(kernels, tmp_path, monkeypatch):
    plant(monkeypatch, [NARROW, WIDE], sum_in_another_order)
    assert tune(kernels, tmp_path, narrow_then_wide)[1] == {16: REFERENCE, 32: REFERENCE}


def test_a_candidate_that_cannot_run_is_passed_over(kernels, tmp_path, monkeypatch, caplog):
    plant(monkeypatch, [NARROW], lambda *_: 1 / 0)
    assert tune(kernels, tmp_path, narrow_then_wide)[1] == {16: REFERENCE, 32: WIDE}
    assert "cannot run here" in caplog.text


def test_choices_are_cached_by_card_versions_and_shape(kernels, tmp_path, monkeypatch):
    _, tiles = tune(kernels, tmp_path, narrow_then_wide)
    report, cached = tune(kernels, tmp_path, no_timing)
    assert (report.cached, report.tuned, cached) == (1, 0, tiles)
    (file,) = tmp_path.iterdir()
    assert json.loads(file.read_text())["format_version"] == 1

    assert tune(kernels, tmp_path, narrow_then_wide, card="another")[0].tuned
    assert tune(kernels, tmp_path, narrow_then_wide, SHAPE._replace(out_features=48))[0].tuned
    monkeypatch.setattr("triton.__version__", "0.0")
    assert tune(kernels, tmp_path, narrow_then_wide)[0].tuned


def test_a_cached_choice_is_not_trusted_with_the_bits(kernels, tmp_path, monkeypatch):
    tune(kernels, tmp_path, narrow_then_wide)
    plant(monkeypatch, [WIDE], flip_one_bit)
    assert tune(kernels, tmp_path, narrow_then_wide)[1] == {16: NARROW, 32: REFERENCE}


def test_a_damaged_or_unwritable_cache_costs_only_time(kernels, tmp_path, caplog):
    _, tiles = tune(kernels, tmp_path, narrow_then_wide)
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text()[:50])
    assert tune(kernels, tmp_path, narrow_then_wide)[1] == tiles
    assert tune(kernels, file / "no folder", narrow_then_wide)[1] == tiles
    assert "cannot read" in caplog.text and "MMSERVE_CACHE_DIR" in caplog.text


def test_past_its_time_the_reference_serves_and_nothing_is_cached(kernels, tmp_path):
    report, tiles = tune(kernels, tmp_path, no_timing, time_limit=0)
    assert (report.unfinished, tiles, list(tmp_path.iterdir())) == (1, {}, [])
    assert kernels.choices.pick(SHAPE, 16, REFERENCE) == REFERENCE


@pytest.mark.parametrize(
    "shape", [AttentionShape(2, 1, 16, True), AttentionShape(2, 1, 16, False), WindowShape(1, 16)]
)
def test_attention_tiles_may_differ_in_rows_but_not_in_keys(kernels, tmp_path, shape):
    """Another number of keys in a tile really is another order of sums."""
    if kernels.device.type == "cuda":
        pytest.skip("which tiles share their bits is the card's own matter")
    trees = getattr(shape, "has_trees", True)
    same, other = Tile(32, 32, trees=trees), Tile(64, 64, trees=trees)
    attention = AttentionTiles(Tile(64, 32), Tile(64, 2), (same, other), programs=1)
    window = WindowTiles(Tile(64, 32), (same, other))
    kernels.tiles = replace(kernels.tiles, attention=attention, window=window)
    report, tiles = tune(kernels, tmp_path, lambda tile, _: {other: 1, same: 2}.get(tile, 3), shape)
    assert (report.rejected, set(tiles.values())) == ([(shape, other)], {same})


def test_heads_of_256_are_tuned_among_their_own_tiles(kernels, tmp_path):
    wide = Tile(32, 64), Tile(16, 64)
    attention = AttentionTiles(Tile(64, 64), Tile(64, 2), (Tile(128, 64),), programs=1, wide=wide)
    kernels.tiles, timed = replace(kernels.tiles, attention=attention), set()
    tune(kernels, tmp_path, lambda tile, _: timed.add(tile) or 1, AttentionShape(1, 1, 256, True))
    assert wide[0] in timed <= set(wide)


def test_a_recurrence_that_sums_in_another_order_is_rejected(kernels, tmp_path, monkeypatch):
    reference, same, other = Tile(4, 32, warps=1), Tile(2, 16, warps=1), Tile(8, 32, warps=1)
    tiles = RecurrenceTiles(reference, (same, other), sequences=1)
    kernels.tiles, recur = replace(kernels.tiles, recurrence=tiles), backend.recur

    def planted(tokens, states, layer, sequences, tile, *others):
        monkeypatch.setattr(recurrence, "CHUNK_KEYS", 16 if tile == other else 32)
        recur(tokens, states, layer, sequences, tile, *others)

    monkeypatch.setattr(backend, "recur", planted)
    shape, seconds = recurrence.RecurrenceShape(1, 1, 32, 32), {other: 1, same: 2}
    report, chosen = tune(kernels, tmp_path, lambda tile, _: seconds.get(tile, 3), shape)
    assert (report.rejected, chosen) == ([(shape, other)], {2: same})
    assert tune(kernels, tmp_path, no_timing, shape)[1] == chosen


@pytest.mark.parametrize("output", ["gated", "logits"])
def test_experts_that_sum_in_another_order_are_rejected(kernels, tmp_path, monkeypatch, output):
    tiles = ExpertTiles(REFERENCE, (NARROW, WIDE))
    kernels.tiles, matmul = replace(kernels.tiles, experts=tiles), backend.experts_matmul

    def planted(x, routing, experts, shape, tile, tiles):
        if tile == WIDE:
            matrix = replace(experts.matrix, data=experts.matrix.data.roll(64, 1))
            x, experts = x.roll(64, 1), replace(experts, matrix=matrix)
        return matmul(x, routing, experts, shape, tile, tiles)

    monkeypatch.setattr(backend, "experts_matmul", planted)
    shape, seconds = ExpertsShape(3, 2, 32, 256, False, output), {WIDE: 1, NARROW: 2}
    report, chosen = tune(kernels, tmp_path, lambda tile, _: seconds.get(tile, 3), shape)
    assert (report.rejected, chosen) == ([(shape, WIDE)], {8: NARROW})
