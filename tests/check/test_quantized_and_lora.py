"""`mmserve check` on quantised weights and adapters: each planted fault fails its own lines."""

from dataclasses import replace

import pytest
import torch

from mmserve.check import accuracy, sections
from mmserve.check.command import run_check
from mmserve.check.expert_kernels import check_expert_kernels
from mmserve.check.lora_kernels import check_lora_kernels
from mmserve.check.lora_speed import time_lora
from mmserve.check.matmul_speed import time_quantized_matmul
from mmserve.check.quantized_kernels import check_quantized_kernels
from mmserve.check.quantized_layers import COMMON_SCHEMES, QuantizedMatrix
from mmserve.check.report import Mismatch, Report
from mmserve.check.results import OURS
from mmserve.check.same_answer import check_same_answer
from mmserve.check.scale import SCALES
from mmserve.check.shapes import weight_traffic, weights_in_a_step
from mmserve.check.workload import Subject
from mmserve.config import EngineOptions, MoeConfig
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.quantized import QuantizedWeight
from mmserve.loading.adapter_slots import AdapterSlots
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model
from support.quantized_checkpoints import quantize_checkpoint

MATRICES = [QuantizedMatrix(scheme, 24, 300) for scheme in COMMON_SCHEMES]
INT4, INT8, FP8 = "int4 g128 f16 zp", "int8 channel bf16", "fp8 g128 f32"
LORA = ["add_lora qkv, 384 x 256", "add_lora down, 256 x 512"]
REPLAY = "add_lora: new slots in a replayed graph"


@pytest.fixture
def damage_weights(monkeypatch):
    """damage_weights(operation, fault): the back end packs fault(weight) for a quantised weight."""

    def plant(operation, fault):
        sound = getattr(CpuKernels, operation)

        def pack(self, weight, *rest, **named):
            weight = fault(weight) if isinstance(weight, QuantizedWeight) else weight
            return sound(self, weight, *rest, **named)

        monkeypatch.setattr(CpuKernels, operation, pack)

    return plant


def failures(report):
    assert not any("Error" in check.detail for check in report.checks), report.checks
    return [check.name for check in report.checks if check.status == "failed"]


def check_kernels(config, dtype=torch.float32):
    report, kernels = Report(), CpuKernels(dtype)
    check_quantized_kernels(report, kernels, MATRICES)
    check_expert_kernels(report, kernels, MoeConfig(4, 2, 32), 160, schemes=COMMON_SCHEMES)
    check_lora_kernels(report, kernels, config.decoder)
    return report


def with_experts(*names):
    lines = "experts_silu_mul, 64 x 160", "experts_sum, 160 x 32"
    return [f"{line}, {name}" for line in lines for name in names]


def subnormals_are_flushed(weight):
    is_subnormal = (weight.codes & 0x78 == 0) & (weight.scheme.code_type == "fp8")
    return replace(weight, codes=weight.codes.masked_fill(is_subnormal, 0))


def the_short_group_has_its_neighbours_scale(weight):
    if weight.shape[-1] != 300 or not weight.scheme.group_size:
        return weight
    return replace(weight, scales=weight.scales[:, [0, 1, 1]])


def zero_points_are_off_by_one(weight):
    if weight.zero_points is None:
        return weight
    return replace(weight, zero_points=weight.zero_points ^ 1)


def last_bit_follows_the_batch(result, *_):
    return result.nextafter(result + 1) if 2 < len(result) <= 64 else result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sound_kernels_pass(small, dtype):
    assert [check.status for check in check_kernels(small, dtype).checks] == ["passed"] * 20


@pytest.mark.parametrize(
    ("operation", "fault", "lines"),
    [
        (
            "pack",
            the_short_group_has_its_neighbours_scale,
            [f"matmul 24 x 300, {x}" for x in (INT4, FP8)],
        ),
        (
            "pack",
            zero_points_are_off_by_one,
            [f"every code, {INT4}", f"matmul 24 x 300, {INT4}", *with_experts(INT4)],
        ),
        (
            "pack_experts",
            lambda weight: weight.map(lambda x: x.roll(1, 0)),
            with_experts(INT4, INT8, FP8),
        ),
    ],
)
def test_wrongly_packed_weights_fail_their_lines(small, damage_weights, operation, fault, lines):
    damage_weights(operation, fault)
    assert failures(check_kernels(small)) == lines


def test_lost_subnormals_fail_though_no_sum_shows_them(damage_weights):
    damage_weights("pack", subnormals_are_flushed)
    report = Report()
    check_quantized_kernels(report, CpuKernels(torch.bfloat16, in_int16=True), MATRICES)
    assert failures(report) == [f"every code, {FP8}"]


@pytest.mark.parametrize("operation", ["logits", "add_linear", "linear_silu_mul"])
def test_a_last_bit_fails_the_quantized_matmuls(damage, operation):
    damage(operation, lambda y, *_: y.nextafter(y + 1) if len(y) in (33, 130) else y)
    report = Report()
    check_quantized_kernels(report, CpuKernels(torch.float32), MATRICES)
    assert failures(report) == [f"matmul {matrix}" for matrix in MATRICES]


@pytest.mark.parametrize(
    ("operation", "fault", "lines"),
    [
        ("add_lora", lambda out, *_: out * 1.01, [*LORA, REPLAY]),
        ("add_lora", last_bit_follows_the_batch, LORA),
        ("add_lora", lambda out, _, x, *__: out + 0 * x.sum(), [REPLAY]),
        ("add_lora", lambda y, _, x, lora, s: y * (1 + 2**-22 * (lora.max_rank == 8)), LORA),
        ("add", lambda total, *_: total.nextafter(total + 1), ["add"]),
        ("concat", lambda joined, _: joined.roll(1, 1), ["concat"]),
    ],
    ids=["wrong", "last bit", "NaN spreads", "follows max_rank", "add", "concat"],
)
def test_a_fault_with_adapters_fails_its_lines(small, damage, operation, fault, lines):
    damage(operation, fault)
    report = Report()
    check_lora_kernels(report, CpuKernels(torch.float32), small.decoder)
    assert failures(report) == lines


def test_a_wrong_result_gets_no_time(small, damage):
    for operation in ("linear", "add_lora"):
        damage(operation, lambda result, *_: result * 1.05)
    report, kernels = Report(), CpuKernels(torch.float32)
    time_quantized_matmul(report, kernels, small.decoder, MATRICES[:1])
    time_lora(report, kernels, small.decoder)
    ours = [timing for timing in report.timings if timing.implementation == OURS]
    assert len(ours) == len(failures(report)) == 12
    assert all(timing.seconds is None and "(limit" in timing.note for timing in ours)


@pytest.mark.parametrize("is_ignored", [False, True], ids=["a stale slot", "ignored"])
def test_an_engine_that_misuses_adapters_fails(checkpoint, monkeypatch, is_ignored):
    def fill_once(slots, slot, adapter):
        if not is_ignored and slot not in filled:
            fill(slots, slot, adapter)
        filled.add(slot)

    fill, filled, report = AdapterSlots.fill, set(), Report()
    monkeypatch.setattr(AdapterSlots, "fill", fill_once)
    monkeypatch.setattr("mmserve.check.same_answer._DRAFTERS", {"batched": {}})
    config, flags = load_model_config(str(checkpoint("qwen3"))), {"enforce_eager": True}
    options = EngineOptions(str(config.path), device="cpu", enable_lora=True, max_loras=2, **flags)
    check_same_answer(report, Subject(load_model(config, options), options))
    line = "an adapter changes only its own answers" if is_ignored else "batched, plain loop"
    assert f"engine: {line}" in failures(report)


def test_a_named_model_is_checked_in_its_own_schemes(checkpoint, monkeypatch, tmp_path):
    folder = quantize_checkpoint(checkpoint("qwen2_vl"), tmp_path / "model", "fp8-tensor")
    for name in ("check_row_kernels", "check_attention_kernels", "check_lora_kernels"):
        monkeypatch.setattr(sections, name, lambda *_: None)
    monkeypatch.setitem(SCALES, "cpu", replace(SCALES["cpu"], rows=3))
    report = run_check(EngineOptions(str(folder), device="cpu"), None, "kernels")
    _, codes, *matmuls = (check.name for check in report.checks)
    assert (report.result, codes) == ("passed", "every code, fp8 channel f32")
    assert len(matmuls) > 3 and all(name.endswith("fp8 channel f32") for name in matmuls)


@pytest.mark.parametrize(
    ("family", "stored"),
    [
        ("qwen2_vl", "fp8-block"),
        ("qwen3", None),
        ("qwen3_vl_moe", None),
        ("qwen3_vl_moe", "fp8-tensor"),
    ],
)
def test_transformers_gets_the_dequantized_weights(
    checkpoint, damage_weights, tmp_path, family, stored
):
    """Qwen3's head is tied. The experts are stored transposed, or in FP8 one by one."""
    folder = checkpoint(family) if stored else checkpoint(family, published_layout=True)
    folder = quantize_checkpoint(folder, tmp_path / "model", stored) if stored else folder
    flags = {"dtype": "float32", "quantization": "none" if stored else "int4"}
    options = EngineOptions(str(folder), device="cpu", **flags)
    arguments = Report(), load_model_config(str(folder)), options
    assert "(limit 5.0e-04)" in accuracy.compare_named_model(*arguments)
    operation = "pack_experts" if "moe" in family else "pack"
    damage_weights(operation, lambda weight: replace(weight, scales=weight.scales * 1.01))
    with pytest.raises(Mismatch, match="RMS error"):
        accuracy.compare_named_model(*arguments)


def test_the_floor_counts_the_bytes_that_each_matrix_has(checkpoint):
    config = load_model_config(str(checkpoint("qwen3_moe")))

    def bytes_a_weight(batch_size, **flags):
        options = EngineOptions(str(config.path), device="cpu", dtype="float32", **flags)
        decoder = load_model(config, options).holdings["decoder"]
        traffic = weight_traffic(decoder, config.decoder.moe, batch_size)
        return traffic / weights_in_a_step(config.decoder, batch_size)

    # The checkpoint is in bfloat16, and the kernels pad these small matrices.
    assert 2 <= bytes_a_weight(1) < 2.1 and 2 <= bytes_a_weight(256) < 2.1
    assert 0.5 < bytes_a_weight(1, quantization="int4") < 1.2
