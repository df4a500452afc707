"""The whole engine gives transformers' prompt ids, greedy tokens and logprobs."""

import functools

import pytest

from support.checkpoints import FAMILIES, VISION_FAMILIES
from support.harness import ONE_TILE, SMOLVLM, Harness
from support.images import photo, user_turn
from support.reference import TOLERANCES, Reference, assert_matches

reference_for = functools.lru_cache(maxsize=1)(Reference)


def conversation(family):
    if family not in VISION_FAMILIES:
        return [user_turn("tell me a story about a red cat and a blue dog " * 6)]
    return [
        user_turn(photo("cat", (200, 90)), "and this", photo("rocket", (70, 150)), "describe it"),
        {"role": "assistant", "content": "a cat"},
        user_turn(photo("coffee", (131, 97)), "tell me a story about this one"),
    ]


@pytest.mark.parametrize(
    ("published_layout", "dtype"), [(False, "float32"), (True, "float32"), (True, "auto")]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_small_checkpoints(checkpoint, family, published_layout, dtype):
    harness = Harness(checkpoint(family, published_layout), dtype=dtype, max_num_batched_tokens=50)
    reference = reference_for(checkpoint(family))
    answer = assert_matches(harness, reference, conversation(family), 20, TOLERANCES[dtype])
    assert len(set(answer.ids)) > 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_cache_stays_close(checkpoint, dtype):
    folder = checkpoint("qwen3")
    harness = Harness(folder, dtype=dtype)
    assert harness.engine.runner.cache.keys.itemsize == 2
    assert_matches(harness, reference_for(folder), conversation("qwen3"), 8, tolerance=0.1)


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("name", "processor", "subject"),
    [
        ("cat", ONE_TILE, "cat"),
        ("coffee", ONE_TILE, "cup"),
        ("astronaut", ONE_TILE, "woman"),
        ("rocket", {"size": {"longest_edge": 1024}}, "rocket"),  # four tiles and an overview
    ],
)
def test_smolvlm_on_photographs(name, processor, subject):
    messages = [user_turn(photo(name), "Describe this image in detail.")]
    for dtype, tolerance in TOLERANCES.items():
        harness, reference = Harness(SMOLVLM, dtype=dtype), reference_for(SMOLVLM)
        assert (
            subject in assert_matches(harness, reference, messages, 32, tolerance, **processor).text
        )


@pytest.mark.real_weights
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_smollm2_stops_where_transformers_does(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages, reference = [user_turn("What is the capital of France?")], reference_for(name)
    answer = assert_matches(Harness(name, dtype=dtype), reference, messages, 40, TOLERANCES[dtype])
    assert answer.reason == "stop"
    assert answer.text == reference.tokenizer.decode(answer.ids, skip_special_tokens=True)
    assert "Paris" in answer.text
