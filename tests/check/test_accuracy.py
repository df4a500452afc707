"""The comparison with transformers: faults that change every answer alike must fail it."""

from dataclasses import replace

import pytest
import torch
import transformers

from mmserve.check import accuracy, sections
from mmserve.check.command import run_check
from mmserve.check.report import Mismatch, Report
from mmserve.check.rounding import add_rounding
from mmserve.check.seeded_checkpoint import FAMILIES
from mmserve.check.transformers_model import load_transformers_model
from mmserve.config import EngineOptions
from mmserve.kernels.cpu import CpuKernels
from mmserve.layers.decoder import Decoder
from mmserve.loading import transformers_config
from mmserve.models.model_config import load_model_config
from mmserve.models.qwen3_vl import Qwen3VLText
from mmserve.runner import prefill
from support.families import HIDDEN_SIZE


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeded")

    def run(family, **options):
        options = EngineOptions("", device="cpu", **options)
        return accuracy.compare_seeded_model(Report(), family, root / family, options)

    return run


def wrap(monkeypatch, owner, name, wrapper):
    """`wrapper` takes the sound function, then its arguments."""
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **named: wrapper(sound, *a, **named))


def last_deepstack_level_dropped(monkeypatch):
    def forward(sound, self, embeddings, cache, at, deepstack=(), aux_hidden_layers=()):
        return sound(self, embeddings, cache, at, deepstack[:-1], aux_hidden_layers)

    wrap(monkeypatch, Decoder, "forward", forward)


def height_and_width_swapped(monkeypatch):
    wrap(monkeypatch, accuracy, "mrope_positions", lambda sound, *a: sound(*a)[[0, 2, 1]])


def mrope_not_interleaved(monkeypatch):
    def config(sound, *arguments, **named):
        return sound(*arguments, **named | {"interleaved": False})

    wrap(monkeypatch, transformers_config, "rope_config", config)


def no_qk_norm(monkeypatch):
    def config(sound, *arguments):
        return replace(sound(*arguments), qk_norm=False)

    wrap(monkeypatch, Qwen3VLText, "decoder_config", config)
    monkeypatch.setattr(Qwen3VLText, "unused_tensors", ("*.[qk]_norm.*",))  # or it would not load


def tower_does_not_rotate(monkeypatch):
    def attend(sound, self, qkv, rotation, *windows):
        return sound(self, qkv, None, *windows)

    wrap(monkeypatch, CpuKernels, "varlen_attention", attend)


def tower_ignores_windows(monkeypatch):
    def attend(sound, self, qkv, rotation, starts, longest):
        return sound(self, qkv, rotation, starts[[0, -1]], len(qkv))

    wrap(monkeypatch, CpuKernels, "varlen_attention", attend)


def tower_gives_nan(monkeypatch):
    wrap(monkeypatch, CpuKernels, "varlen_attention", lambda sound, *a: sound(*a) * torch.nan)


def state_is_lost_between_chunks(monkeypatch):
    def slots(sound, prefill):
        return sound(replace(prefill, start=0, snapshots=()))

    wrap(monkeypatch, prefill, "prefill_slots", slots)


def experts_are_off_by_one(monkeypatch):
    def pack(sound, self, weight, quantize):
        return sound(self, weight.roll(1, 0), quantize)

    wrap(monkeypatch, CpuKernels, "pack_experts", pack)


# bfloat16 is a GPU's default, and int8 has the widest limit.
@pytest.mark.parametrize(
    ("family", "fault", "options"),
    [
        ("qwen3_vl", last_deepstack_level_dropped, {"quantization": "int8"}),
        ("qwen3_vl", mrope_not_interleaved, {"dtype": "bfloat16"}),
        ("qwen3_vl", no_qk_norm, {"quantization": "int8"}),
        ("qwen2_vl", height_and_width_swapped, {"dtype": "bfloat16"}),
        ("qwen2_vl", tower_does_not_rotate, {"quantization": "int8"}),
        ("qwen2_5_vl", tower_ignores_windows, {"quantization": "int8"}),
        ("qwen3_5_moe", state_is_lost_between_chunks, {"dtype": "bfloat16"}),
        ("qwen3_5_moe", experts_are_off_by_one, {"quantization": "int8"}),
        ("qwen2_vl", tower_gives_nan, {"dtype": "float32"}),
    ],
)
def test_a_planted_fault_fails(compare, monkeypatch, family, fault, options):
    fault(monkeypatch)
    with pytest.raises(Mismatch, match="not numbers" if fault is tower_gives_nan else "RMS error"):
        compare(family, **options)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_vl", "bfloat16"), ("qwen2_vl", "float32")])
def test_sound_code_passes_in_other_dtypes(compare, family, dtype):
    assert "2 images" in compare(family, dtype=dtype)


def test_a_family_that_transformers_lacks_is_skipped(monkeypatch):
    mapping = type(transformers.CONFIG_MAPPING)
    wrap(
        monkeypatch, mapping, "__contains__", lambda sound, m, x: x != "qwen3_5_moe" and sound(m, x)
    )
    monkeypatch.setattr(sections, "FAMILIES", {"qwen3_5_moe": "Qwen3.5-MoE"})
    report = run_check(EngineOptions("", device="cpu"), None, "transformers")
    assert "Qwen3.5" not in report.setup["other_models"]
    assert {(check.status, check.detail) for check in report.checks} == {
        ("skipped", "the installed transformers has no qwen3_5_moe: upgrade it")
    }


def test_the_rounded_reference_has_the_same_experts(checkpoint):
    """Otherwise their difference would widen the limit."""
    model = load_transformers_model(load_model_config(str(checkpoint("qwen3_vl_moe"))))
    block = model.model.language_model.layers[0].mlp
    x = torch.randn(1, 9, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    expected = block(x)
    add_rounding(model, CpuKernels(torch.float32), torch.bfloat16, int8=False)
    assert 1e-3 < (block(x) - expected).norm() / expected.norm() < 2e-2


def test_float32_is_held_closer_than_16_bits(compare, damage):
    damage("logits", lambda result, *_: result * 1.002)
    assert compare("qwen2_vl", dtype="bfloat16")
    with pytest.raises(Mismatch):
        compare("qwen2_vl", dtype="float32")


def named_model_line(monkeypatch, folder, **options):
    """The seeded models must follow it."""
    monkeypatch.setattr(sections, "compare_seeded_model", lambda _, family, *__: family)
    options = EngineOptions(str(folder), device="cpu", **options)
    named, *seeded = run_check(options, None, "transformers").checks
    assert [check.detail for check in seeded] == list(FAMILIES)
    return named


@pytest.mark.parametrize(("family", "images"), [("idefics3", 2), ("qwen3", 0)])
def test_a_named_model_is_compared_on_its_own_weights(checkpoint, monkeypatch, family, images):
    check = named_model_line(monkeypatch, checkpoint(family))
    assert check.status == "passed", check
    assert check.detail.endswith(f"{images} images")


def test_a_fault_fails_a_named_model(checkpoint, monkeypatch, damage):
    damage("logits", lambda result, *_: result * 1.05)
    check = named_model_line(monkeypatch, checkpoint("qwen3"))
    assert check.status == "failed" and "RMS error" in check.detail


@pytest.mark.parametrize(("load_format", "reason"), [("auto", "host memory"), ("dummy", "dummy")])
def test_a_named_model_that_cannot_be_compared_is_skipped(
    checkpoint, monkeypatch, load_format, reason
):
    monkeypatch.setattr(accuracy, "free_host_memory", lambda: 2**10)
    check = named_model_line(monkeypatch, checkpoint("qwen3"), load_format=load_format)
    assert check.status == "skipped" and reason in check.detail
