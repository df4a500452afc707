"""The GPU's lines of `mmserve check`, on meta tensors and with made-up readings of memory."""

from types import SimpleNamespace

import pytest
import torch

from mmserve.check.memory import check_memory
from mmserve.check.report import Report
from mmserve.check.tuning import keep_reference_tiles, tune_for_model, tune_launched
from mmserve.check.workload import Subject
from mmserve.config import GIB, EngineOptions
from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.loading.dummy_weights import MetaWeights
from mmserve.runner.loading import build_model
from support.launches import triton, watch_specialisations
from support.pretend_gpu import META, MadeUpValues, PretendGpu, pretend_gpu, wide_config


@pytest.fixture
def subject(checkpoint, monkeypatch, tmp_path):
    from mmserve.kernels.triton.backend import TritonKernels

    config, kernels = wide_config(checkpoint("qwen3_vl")), TritonKernels(META, torch.bfloat16)
    options = EngineOptions(str(config.path), max_num_seqs=3, enforce_eager=True, draft_tokens=2)
    pretend_gpu(monkeypatch, tmp_path, PretendGpu(23 * GIB, 18 * GIB))
    watch_specialisations(monkeypatch)
    with MadeUpValues():
        yield Subject(build_model(config, options, SINGLE_RANK, kernels, MetaWeights()), options)


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        (None, "peak 20.00 GiB (plan 20.70) with up to 2 decoding requests"),
        ("peak", "peak 21.00 GiB (plan 20.70)"),
        ("out of memory", "ran out of memory"),
        ("compiles", "compiled after start-up: a_kernel"),
    ],
)
def test_the_ramp_fails_for_each_fault(subject, monkeypatch, fault, detail):
    limits, encode = [], subject.model.tower.encode
    readings = {
        "reset_peak_memory_stats": lambda: None,
        "mem_get_info": lambda: (3 * GIB, 23 * GIB),
        "memory_reserved": lambda: 19 * GIB,
        "max_memory_reserved": lambda: (20 if fault == "peak" else 19) * GIB,
        "set_per_process_memory_fraction": limits.append,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)

    def faulty(*images):
        if limits and fault == "out of memory":
            raise torch.OutOfMemoryError
        if limits and fault == "compiles":
            triton.knobs.runtime.jit_post_compile_hook(key="", fn=SimpleNamespace(name="a_kernel"))
        return encode(*images)

    monkeypatch.setattr(subject.model.tower, "encode", faulty)
    monkeypatch.setattr("mmserve.check.memory._ANSWER_TOKENS", 8)
    keep_reference_tiles(subject.model.kernels)
    report = Report()
    report.check("memory", check_memory, report, subject, False)
    (line,) = report.checks
    assert detail in line.detail and line.status == ("failed" if fault else "passed")
    assert limits == [pytest.approx((20.7 - 1 - 1 / 16) / 23, abs=1e-3), 1]


def test_the_checks_run_on_tuned_tiles(subject):
    kernels = subject.model.kernels
    assert "0 unfinished" in tune_for_model(kernels, subject.model.config, subject.options)
    known = set(kernels.choices.tuned)
    kernels.linear(torch.empty(1, 64, device=META), kernels.pack(torch.empty(48, 64)))
    tune_launched(kernels, 100)
    (new,) = set(kernels.choices.tuned) - known
    assert len(known) > 8 and [size for size, _ in kernels.choices.tuned[new]] == [16, 32, 64, 128]
