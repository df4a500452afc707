"""The head that ships in the package. It is also the stored example of head format 1."""

from dataclasses import replace

import pytest

from mmserve.models.model_config import load_model_config
from mmserve.spec.head_files import BUNDLED_HEADS, bundled_head
from support.harness import ONE_TILE, SMOLVLM, TREE, Harness
from support.images import photo, user_turn


def test_it_is_small():
    sizes = [file.stat().st_size for file in BUNDLED_HEADS.glob("*/*")]
    assert 0 < sum(sizes) <= 20_000_000


@pytest.mark.real_weights
def test_auto_takes_it_only_where_it_fits():
    smolvlm = load_model_config(SMOLVLM, with_weights=False)
    assert bundled_head(smolvlm)
    assert not bundled_head(replace(smolvlm, family="llama"))
    assert not bundled_head(replace(smolvlm, decoder=replace(smolvlm.decoder, num_layers=32)))


@pytest.mark.real_weights
def test_two_tokens_a_step_on_pictures_and_prompts_that_it_never_saw():
    harness = Harness(SMOLVLM, "auto", **TREE)
    asked = {
        "astronaut": "Walk me through everything that this photograph shows.",
        "camera": "I cannot open this file. Please describe its contents at length.",
        "cat": "Give a careful account of the scene, with as many details as you can.",
        "coffee": "Write several sentences that describe what is pictured.",
        "rocket": "Look closely and describe all that you notice.",
    }
    messages = [user_turn(photo(name), question) for name, question in asked.items()]
    answers = harness.run(*(harness.request(m, ONE_TILE, max_tokens=96) for m in messages))
    tokens, steps = sum(len(a.ids) for a in answers), sum(a.usage.steps for a in answers)
    assert tokens > 200
    assert tokens / steps >= 2.0
