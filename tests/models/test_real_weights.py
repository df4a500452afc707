"""Published models read a page as transformers does, and keep their bits however they are run."""

import functools
import re

import pytest
from PIL import Image, ImageDraw, ImageFont

from mmserve import LLM, SamplingParams
from support.harness import CHAIN, DOCLING, ONE_TILE, Harness
from support.images import photo, user_turn
from support.media import encoded_video, pdf_bytes, pdf_part
from support.reference import TOLERANCES, Reference, assert_matches
from support.server import running_server

pytestmark = pytest.mark.real_weights

LINE = "The quick brown fox jumps"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROMPTS = {SMOLVLM2: "Transcribe the text.", DOCLING: "Convert this page to docling."}

reference_for = functools.lru_cache(maxsize=1)(Reference)


@pytest.fixture(scope="module", params=PROMPTS)
def model(request):
    return request.param


def page():
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((40, 60), LINE, "black", ImageFont.load_default(30))
    return image


def test_smolvlm2_watches_a_video_as_transformers_does():
    frames = [photo(name, (320, 240)) for name in ("cat", "rocket") for _ in range(10)]
    video = {"type": "video", "video": encoded_video(frames)}
    reference, harness = reference_for(SMOLVLM2), Harness(SMOLVLM2, dtype="float32")
    answer = assert_matches(harness, reference, [user_turn(video, "What animal is shown?")], 12)
    assert "cat" in answer.text.lower()
    # The video's first word then shares a token with the text before it.
    after_text = [user_turn("Look: ", video, "\nWhat is it?")]
    expected = reference.inputs(after_text)["input_ids"][0].tolist()
    assert harness.prompts.chat(after_text).token_ids == expected


def test_it_reads_a_page_as_transformers_does(model):
    reference, messages = reference_for(model), [user_turn(page(), PROMPTS[model])]
    for dtype, tolerance in TOLERANCES.items():
        harness = Harness(model, dtype=dtype)
        assert LINE in assert_matches(harness, reference, messages, 32, tolerance, **ONE_TILE).text
    tiled = harness.prompts.chat(messages)
    assert len(tiled.images) == 17
    assert tiled.token_ids == reference.inputs(messages)["input_ids"][0].tolist()


def test_a_crowd_drafts_and_two_ranks_change_no_bit(model):
    chats = [[user_turn(page(), PROMPTS[model])], [user_turn("one two " * 12)]]
    sampling = {"max_tokens": 16, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
    sampling |= {"temperature": 0.6, "seed": 3}
    alone = Harness(model)
    requests = [alone.request(chat, ONE_TILE, **sampling) for chat in chats]
    # With only two tokens to choose from, many drafts are accepted.
    narrowed = sampling | {"logit_bias": {500: 100, 501: 100}}
    requests.append(alone.request(chats[1], **narrowed))
    expected = [alone.answer(request).tokens for request in requests]

    options = {"draft": "ngram", **CHAIN, "max_total_tokens": 160, "max_num_batched_tokens": 23}
    with LLM(model, tp=2, mm_processor_kwargs=ONE_TILE, **options) as llm:
        params = [SamplingParams(**p) for p in (sampling, sampling, narrowed)]
        outputs = [result.outputs[0] for result in llm.chat([*chats, chats[1]], params)]
    assert [output.tokens for output in outputs] == expected
    assert outputs[2].usage.accepted_draft_tokens


def test_docling_turns_a_pdf_into_tagged_text_through_the_sdk():
    pages = [
        ["Annual Report", "Sales rose by ten percent in the spring."],
        ["Second Chapter", "The factory moved to a larger site."],
    ]
    messages = [user_turn(pdf_part(pdf_bytes(pages)), PROMPTS[DOCLING])]
    with running_server(DOCLING, "--max-total-tokens", 2048) as server:
        answer = server.openai.chat.completions.create(
            model=DOCLING,
            messages=messages,
            max_tokens=200,
            temperature=0,
            extra_body={"skip_special_tokens": False},
        )
    text = answer.choices[0].message.content
    assert text.startswith("<doctag>") and text.endswith("</doctag>")
    read = [re.findall(r"<loc_\d+>([^<]+)</", page) for page in text.split("<page_break>")]
    assert read == pages
