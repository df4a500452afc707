"""`kv_cache_dtype` sets the KV cache's type, and leaves the matmul to `dtype`."""

import pytest
import torch

from mmserve.api.cli import main
from mmserve.config import ConfigError, EngineOptions
from mmserve.runner.loading import kernels_for
from support.harness import Harness
from support.kernel_checks import assert_same_bits


def cpu_kernels(**options):
    return kernels_for(EngineOptions("", device="cpu", **options))


@pytest.mark.parametrize(
    ("options", "default"),
    [
        ({}, torch.float32),
        ({"dtype": "float32"}, torch.float32),
        ({"dtype": "bfloat16"}, torch.bfloat16),
        ({"dtype": "float16"}, torch.float16),
        ({"quantization": "int8"}, torch.float16),
    ],
)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_it_changes_the_cache_and_not_the_matmul(options, default, name):
    usual, changed = cpu_kernels(**options), cpu_kernels(**options, kv_cache_dtype=name)
    assert usual.new_cache(1, 1, 1, 16).keys.dtype == default
    assert changed.new_cache(1, 1, 1, 16).keys.dtype == getattr(torch, name)
    torch.manual_seed(0)
    x, weight = torch.randn(3, 70), torch.randn(20, 70)
    assert_same_bits(changed.linear(x, changed.pack(weight)), usual.linear(x, usual.pack(weight)))


def test_the_engine_uses_and_reports_it(checkpoint):
    def run(**options):
        harness = Harness(checkpoint("qwen3"), **options)
        return harness.engine.info, harness.answer(harness.request([5, 6, 7], max_tokens=4))

    info, answer = run(dtype="float32", kv_cache_dtype="bfloat16")
    assert (info.dtype, info.products) == ("bfloat16", "float32")
    assert answer not in (run(dtype="float32")[1], run(dtype="bfloat16")[1])


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_fp8_is_refused_by_name(name):
    with pytest.raises(SystemExit, match=f"no fp8 KV cache.*bfloat16, float16: '{name}'"):
        main(["check", "--kv-cache-dtype", name])


def test_an_unknown_type_is_refused():
    with pytest.raises(ConfigError, match=r"^kv_cache_dtype must be one of auto, float32"):
        EngineOptions("", kv_cache_dtype="int8")


def test_triton_and_the_plan_refuse_a_type_other_than_the_activations(checkpoint):
    pytest.importorskip("triton")
    with pytest.raises(ConfigError, match="activations' type, which is float32"):
        cpu_kernels(kernels="triton", kv_cache_dtype="float16")
    plan = ["plan", str(checkpoint("qwen3")), "--gpu-memory", "24", "--kv-cache-dtype", "float16"]
    with pytest.raises(SystemExit, match="activations' type, which is bfloat16"):
        main(plan)
    main([*plan, "--dtype", "float16", "--max-num-seqs", "1", "--draft", "none"])
