"""The heads that ship in the package. They are also the stored examples of head format 1."""

import textwrap
from dataclasses import replace

import pytest
from PIL import Image, ImageDraw, ImageFont

from mmserve.models.model_config import load_model_config
from mmserve.spec.head_files import BUNDLED_HEADS, bundled_head
from support.harness import DOCLING, ONE_TILE, SMOLVLM, TREE, Harness
from support.images import photo, user_turn


def test_each_is_small():
    heads = BUNDLED_HEADS.iterdir()
    sizes = [sum(file.stat().st_size for file in head.iterdir()) for head in heads]
    assert 0 < min(sizes) <= max(sizes) <= 20_000_000


@pytest.mark.real_weights
def test_auto_takes_one_only_where_it_fits():
    smolvlm = load_model_config(SMOLVLM, with_weights=False)
    assert bundled_head(smolvlm).name == "smolvlm-256m"
    docling = load_model_config(DOCLING, with_weights=False)
    assert bundled_head(docling).name == "granite-docling-258m"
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


@pytest.mark.real_weights
def test_doclings_head_drafts_a_page_that_it_never_saw_and_changes_no_bit():
    paragraph = (
        "The results of the first year are shown in the table below. In most of the cases, the "
        "number of visitors was larger than we had expected, and there is no reason to believe "
        "that this will change in the near future."
    )
    page = Image.new("RGB", (1024, 512), "white")
    font = ImageFont.load_default(22)
    ImageDraw.Draw(page).text((30, 60), textwrap.fill(paragraph, 80), "black", font)
    message = user_turn(page, "Convert this page to docling.")
    three_tiles = {"size": {"longest_edge": 1024}}
    plain, drafted = (
        harness.answer(harness.request(message, three_tiles, max_tokens=70, logprobs=True))
        for harness in (Harness(DOCLING), Harness(DOCLING, "auto", **TREE))
    )
    assert paragraph in plain.text
    assert drafted.tokens == plain.tokens
    assert len(drafted.ids) / drafted.usage.steps >= 1.5
