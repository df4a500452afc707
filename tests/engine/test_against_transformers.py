"""On real weights, the engine gives transformers' prompt ids, features, tokens and logprobs."""

import functools

import pytest
import torch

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
    harnesses = {dtype: Harness(SMOLVLM, dtype=dtype) for dtype in TOLERANCES}
    reference, seen = reference_for(SMOLVLM), []
    with reference.model.model.connector.register_forward_hook(lambda *call: seen.append(call[-1])):
        for dtype, harness in harnesses.items():
            tolerance = TOLERANCES[dtype]
            answer = assert_matches(harness, reference, messages, 32, tolerance, **processor)
            assert subject in answer.text

    # Both towers have just run, so their features are compared here.
    exact, expected = harnesses["float32"], seen[0].flatten(0, 1)
    tiles = exact.request(messages, processor).prompt.images
    features = torch.cat([exact.engine.runner.image_embeddings[tile.digest] for tile in tiles])
    assert (features - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.real_weights
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_smollm2_stops_where_transformers_does(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages, reference = [user_turn("What is the capital of France?")], reference_for(name)
    answer = assert_matches(Harness(name, dtype=dtype), reference, messages, 40, TOLERANCES[dtype])
    assert answer.reason == "stop"
    assert answer.text == reference.tokenizer.decode(answer.ids, skip_special_tokens=True)
    assert "Paris" in answer.text
