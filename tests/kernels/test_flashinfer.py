"""The FlashInfer back end. Without a GPU, a plain implementation stands in for its kernels."""

import logging
import os
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.pool import TREE, Pool, Query, ancestry, reference_attention, span, tree_query
from mmserve.check.report import Report
from mmserve.check.scale import SCALES
from mmserve.config import ConfigError, DecoderConfig, EngineOptions, RopeConfig
from mmserve.kernels import load_kernels
from mmserve.kernels.flashinfer.memory import WRAPPER_BYTES
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model
from support import plain_flashinfer
from support.kernel_checks import assert_close, normal

pytest.importorskip("triton")

# The installed package's own wrappers check every call; only their CUDA is replaced.
INTERPRETED = ["interpreted-plain", "interpreted-installed"]


@pytest.fixture(params=INTERPRETED if os.environ.get("TRITON_INTERPRET") == "1" else ["cuda"])
def kernels(request, monkeypatch):
    from mmserve.kernels.flashinfer.backend import FlashInferKernels

    torch.manual_seed(0)
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        pytest.importorskip("flashinfer")
        return FlashInferKernels(torch.device("cuda"), torch.bfloat16)
    if request.param == "interpreted-plain":
        monkeypatch.setitem(sys.modules, "flashinfer", plain_flashinfer.LIBRARY)
    else:
        plain_flashinfer.replace_cuda(pytest.importorskip("flashinfer"), monkeypatch)
    monkeypatch.setattr("mmserve.kernels.flashinfer.backend.WORKSPACE_BYTES", 1024)
    return FlashInferKernels(torch.device("cpu"), torch.float16)


def plain(pool, sequence, start, stop):
    qkv = normal(pool.kernels, stop, pool.width)
    q = pool.store(sequence, range(stop), qkv)
    return span(sequence, q, start, stop), reference_attention(pool, *pool.split(qkv))[start:]


def tree(pool, sequence, start, places):
    prefix, nodes = (normal(pool.kernels, rows, pool.width) for rows in (start, len(TREE)))
    pool.store(sequence, range(start), prefix)
    paths = [torch.cat([prefix, nodes[ancestry(TREE, node)]]) for node in range(len(TREE))]
    expected = [reference_attention(pool, *pool.split(path))[-1:] for path in paths]
    return tree_query(pool, sequence, start, nodes, places), torch.cat(expected)


def assert_step(pool, *cases):
    queries, expected = zip(*cases, strict=True)
    assert_close(torch.cat(pool.attend(*queries)), torch.cat(expected))


def replay(pool, batch, *cases):
    pool.kernels.plan_attention(batch, pool.cache, pool.heads, replayed=True)
    q = torch.cat([query.q for query, _ in cases])
    return pool.kernels.attention(q, pool.cache, 1, batch)


def test_prefill_decode_trees_and_replays_pass_mmserve_check(kernels, monkeypatch):
    monkeypatch.setattr(type(kernels).__base__, "attention", None)  # so Triton cannot stand in
    monkeypatch.setitem(SCALES, "cpu", replace(SCALES["cpu"], rows=70, keys=160))
    report = Report()
    rope = RopeConfig((0.5,) * 32, (0,) * 32)
    config = DecoderConfig(1, 1, 1, 1, 4, 2, 64, 1e-6, rope=rope, max_positions=1)
    check_attention_kernels(
        report, kernels, SimpleNamespace(decoder=config, vision=None), same_bits=False
    )
    assert [check.status for check in report.checks] == ["passed"] * 5 + ["skipped"], report.checks


def test_lengths_at_the_edges_of_pages(kernels):
    pool = Pool(kernels, 2, 1, 64, sequences=4)
    assert_step(pool, *(plain(pool, i, n - 1, n) for i, n in enumerate([1, 16, 17, 32])))


def test_heads_of_256(kernels):
    pool = Pool(kernels, 6, 1, 256, sequences=2)
    assert_step(pool, plain(pool, 0, 2, 5), plain(pool, 1, 16, 17))


def test_a_tree_may_skip_slots_that_were_never_written(kernels):
    pool = Pool(kernels, 2, 1, 64, sequences=2)
    fresh = kernels.new_cache(2, pool.page_table.numel(), 1, 64)
    assert not fresh.keys.any() and not fresh.values.any()
    pool.cache = fresh
    scattered = torch.randperm(40)[: len(TREE)].tolist()
    assert_step(pool, tree(pool, 1, 14, scattered), tree(pool, 0, 3, range(len(TREE))))


def test_only_trees_are_given_a_mask(kernels):
    from mmserve.kernels.flashinfer.layout import HostBatch

    pool = Pool(kernels, 2, 1, 64, sequences=3)
    rows = torch.zeros(3, 1)
    chain = Query(1, rows, [6, 7, 8], 5, [[5], [5, 6], [5, 6, 7]])
    swapped = Query(1, rows, [6, 7, 8], 5, [[5], [5, 7], [5, 7, 6]])
    fork = Query(2, rows, [6, 7, 7], 5, [[5], [5, 6], [5, 7]])
    batch = pool.batch([Query(0, rows, [9, 10, 11]), chain, swapped, fork])
    assert HostBatch(batch).needs_mask.tolist() == [False, False, True, True]


@pytest.mark.parametrize("rows", [1, 3])
def test_padding_that_sees_nothing_spares_the_other_rows(kernels, rows):
    pool = Pool(kernels, 2, 1, 64, sequences=2)
    real = plain(pool, 0, 20, 20 + rows)
    padding = Query(1, real[0].q, [0] * rows), None
    batch = pool.batch([real[0], padding[0], padding[0]])
    assert_close(replay(pool, batch, real, padding, padding)[:rows], real[1])


def test_each_graph_keeps_one_wrapper_for_as_long_as_its_batch_lives(kernels):
    # Every sequence fills its table row, which is the most that the buffers must hold.
    pool = Pool(kernels, 2, 1, 64, sequences=2, length=32)
    steps = [[plain(pool, 0, 29, 32)] * 4, [plain(pool, 1, 29, 32)] * 4]
    batches = [pool.batch([query for query, _ in cases]) for cases in steps]
    wrappers = []
    for turn in (0, 1, 0, 1):
        expected = torch.cat([rows for _, rows in steps[turn]])
        assert_close(replay(pool, batches[turn], *steps[turn]), expected)
        wrappers.append(weakref.ref(kernels._parts[0][0]))
    assert wrappers[0]() is wrappers[2]() is not wrappers[1]() is wrappers[3]()
    del batches[0]
    assert wrappers[0]() is None and wrappers[1]()


def test_a_graphs_wrapper_takes_no_more_than_the_plan_counts(kernels):
    pool = Pool(kernels, 2, 1, 64, length=32)
    for step in (plain(pool, 0, 29, 32), plain(pool, 0, 31, 32)):
        replay(pool, batch := pool.batch([step[0]]), step)
        held = vars(kernels._graph_wrappers[id(batch)]).items()
        tensors = [value for name, value in held if torch.is_tensor(value) and "pin" not in name]
        own = [tensor for tensor in tensors if tensor is not kernels._workspace]
        assert sum(tensor.nbytes for tensor in own) <= WRAPPER_BYTES


def test_a_draft_head_stays_on_triton(kernels):
    pool = Pool(kernels, 2, 1, 64, sequences=2)
    assert_step(pool, plain(pool, 1, 0, 9))
    qkv = normal(kernels, 10, pool.width)
    q = pool.store(0, range(1, 10), qkv[1:])
    (attended,) = pool.attend(Query(0, q, list(range(2, 11))), first_key=1)
    assert_close(attended, reference_attention(pool, *pool.split(qkv), first_key=1)[1:])


def test_an_odd_head_size_is_refused_at_the_start(kernels):
    with pytest.raises(ConfigError, match="not 80"):
        kernels.new_cache(1, 1, 1, 80)


def test_the_option_reaches_the_kernels(checkpoint):
    name = str(checkpoint("llama"))
    options = EngineOptions(name, device="cpu", attention="flashinfer")
    with pytest.raises(ConfigError, match="flashinfer needs a GPU"):
        load_model(load_model_config(name), options)


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    with pytest.raises(ConfigError, match="bfloat16 or float16"):
        load_kernels(dtype="float32", attention="flashinfer")
    with pytest.raises(ConfigError, match=r"mmserve\[flashinfer\]"):
        load_kernels(dtype="float16", attention="flashinfer")


def test_the_log_says_what_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mmserve.kernels.flashinfer.backend.FlashInferKernels", lambda *_: None)
    load_kernels(dtype="float16", attention="flashinfer")
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and "gives up the same-answer promise" in message
