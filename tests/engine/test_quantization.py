"""Rounding at load. test_same_answer.py and test_quantized_formats.py put it under load."""

import re

import pytest
import torch

from mmserve.kernels.cpu import instruction_sets
from mmserve.kernels.quantized import Scheme
from mmserve.loading.rounding import INT4, INT8, round_weight
from support.harness import Harness, schemes_of
from support.images import photo, user_turn


def test_int8_moves_the_tower_and_the_decoder_a_little(qwen):
    exact = Harness(qwen, dtype="float32")
    int8 = Harness(qwen, dtype="float32", quantization="int8")
    text = exact.request(user_turn("tell me a story"), max_tokens=1)
    p, q = (harness.answer(text).tokens[0].logprob for harness in (exact, int8))
    assert 1e-4 < abs(p - q) < 0.2

    (span,) = exact.request(user_turn(photo("cat", (90, 60)))).prompt.images
    p, q = (harness.model.tower.encode(span) for harness in (exact, int8))
    assert 1e-3 < (p - q).norm() / p.norm() < 0.05


def test_int8_takes_a_16_bit_cache_unless_told_otherwise(qwen):
    assert Harness(qwen, quantization="int8").engine.info.dtype == "float16"
    assert Harness(qwen, quantization="int8", dtype="float32").engine.info.dtype == "float32"


def test_the_default_keeps_a_float32_cache_and_rounds_only_in_products(qwen):
    rounded = "int16" if "avx2" in instruction_sets() else "float32"
    choices = [{}, {"dtype": "float32"}, {"dtype": "float16"}, {"quantization": "int8"}]
    infos = [Harness(qwen, **options).engine.info for options in choices]
    assert [(info.dtype, info.products) for info in infos] == [
        ("float32", rounded),
        ("float32", "float32"),
        ("float16", rounded),
        ("float16", "int8"),
    ]


def test_int4_rounds_the_decoder_and_leaves_8_bits_where_4_would_harm_most(checkpoint):
    folder = checkpoint("qwen3_5_moe", published_layout=True)
    int4 = Harness(folder, dtype="float32", quantization="int4", draft="auto")
    kinds = {name: scheme.code_type for name, scheme in schemes_of(int4.model).items()}
    in_8_bits = re.compile("lm_head|^mtp|v_proj|in_proj_b")
    assert kinds == {name: "int8" if in_8_bits.search(name) else "int4" for name in kinds}
    assert {"lm_head", "mtp.fc", "layers.0.mlp.experts.down_proj"} <= kinds.keys()
    assert not any(re.search(r"visual|mlp\.gate$|expert_gate", name) for name in kinds)


@pytest.mark.parametrize("scheme", [INT4, INT8, Scheme("int4", 32, torch.bfloat16)])
def test_a_rounded_weight_is_within_about_half_a_step(scheme):
    torch.manual_seed(0)
    weight = torch.randn(3, 700, 200) * torch.logspace(-4, 2, 700)[:, None]
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, weight[0, 1].abs(), -3
    rounded = round_weight(weight, scheme)
    steps = rounded.scales.float().repeat_interleave(scheme.group_size or 200, 2)[..., :200]
    assert ((rounded.dequantized() - weight).abs() <= 0.52 * steps).all()
    # A step is no larger than the codes need to span the largest values of both signs.
    levels = 7 if scheme.code_type == "int4" else 127
    assert (steps.amax(2) <= 1.01 * weight.abs().amax(2) / levels + 1e-7).all()
