"""On real weights, the whole engine gives transformers' prompt ids, greedy tokens and logprobs."""

import functools

import pytest

from support.harness import ONE_TILE, SMOLVLM, Harness
from support.images import photo, user_turn
from support.reference import TOLERANCES, Reference, assert_matches

reference_for = functools.lru_cache(maxsize=1)(Reference)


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
