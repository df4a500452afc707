"""`--quantization int8` in the whole engine. test_same_answer.py puts it under load."""

from mmserve.kernels.cpu import instruction_sets
from support.harness import Harness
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
