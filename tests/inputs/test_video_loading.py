"""Videos on their way into a prompt: options, lists of frames, the cache and the limits."""

import base64
import functools
import math
from contextlib import closing

import pytest
from PIL import Image
from transformers import AutoProcessor

from mmserve import ConfigError, RequestError, SamplingParams
from mmserve.engine.validation import make_request
from mmserve.inputs import PromptBuilder
from mmserve.inputs.budget import Budget, SizeClass
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.local_media import load_media
from mmserve.models.model_config import load_model_config
from mmserve.request import EngineInfo
from mmserve.vision.decode_pool import DecodePool
from support.harness import Harness
from support.images import data_url, encoded, summary, user_turn
from support.media import lossless_video, media_url, pan, video_part
from support.templates import make_builder, published_templates

FRAMES = pan(8)
VIDEO = lossless_video(FRAMES, fps=2)


@pytest.fixture(scope="module")
def builder(checkpoint):
    """Builders share one pool, since each process takes a while to start."""
    pool = DecodePool(60)

    @functools.cache
    def build(family="qwen2_5_vl", **settings):
        prompts = PromptBuilder(load_model_config(str(checkpoint(family))), **settings)
        if prompts._media:
            prompts._media._jobs._pool = pool
        return prompts

    yield build
    pool.close()


def prompt(prompts, *parts, **options):
    return summary(prompts.chat([user_turn(*parts)], **options))


def listed(frames, **options):
    return {"type": "video", "video": frames, **options}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_list_of_frames_is_the_video_that_has_them(builder, family):
    expected = prompt(builder(family), video_part(VIDEO, fps=2))
    joined = ",".join(base64.b64encode(encoded(frame)).decode() for frame in FRAMES)
    parts = [
        listed(FRAMES, sample_fps=2),
        {"type": "video_url", "video_url": {"url": [*map(data_url, FRAMES)], "fps": 2}},
        {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{joined}", "fps": 2}},
    ]
    assert all(prompt(builder(family), part) == expected for part in parts)
    assert prompt(builder(family), listed(FRAMES, fps=0.5)) != expected


def test_a_list_may_say_where_its_frames_came_from(builder):
    prompts, indices = builder("qwen3_vl"), [0, 2, 5, 7]
    expected, frames = (
        prompt(prompts, video_part(VIDEO, num_frames=4)),
        [FRAMES[i] for i in indices],
    )
    for origin in (
        {"fps": 2, "frames_indices": indices},
        {"total_num_frames": 8, "duration": 4},
        {"fps": 2, "frames_indices": indices, "total_num_frames": 8, "do_sample_frames": False},
    ):
        assert prompt(prompts, listed(frames), media_io_kwargs={"video": origin}) == expected
    assert prompt(prompts, listed(FRAMES, num_frames=4)) == expected
    assert prompt(prompts, listed(frames, fps=2, duration=4)) == expected
    # A count leaves the list's own rate as it is.
    at_30 = {"video": {"fps": 30, "frames_indices": list(range(0, 120, 15))}}
    assert prompt(prompts, listed(FRAMES, num_frames=4), media_io_kwargs=at_30) == expected


def test_each_peers_way_to_set_the_rate(builder, checkpoint):
    prompts, plain = builder(), video_part(VIDEO)
    expected = prompt(prompts, video_part(VIDEO, fps=1))
    assert len(expected[1]) == 2 and len(prompt(prompts, plain)[1]) == 4
    for options in (
        {"mm_processor_kwargs": {"fps": 1}},
        {"mm_processor_kwargs": {"videos_kwargs": {"num_frames": 4}}},
        {"media_io_kwargs": {"video": {"num_frames": 4}}, "mm_processor_kwargs": {"fps": 9}},
        {"video_config": {"max_frames": 4}},
    ):
        assert prompt(prompts, plain, **options) == expected, options
    assert prompt(prompts, video_part(VIDEO, fps=1), video_config={"num_frames": 2}) == expected
    server = PromptBuilder(prompts._config, mm_processor_kwargs={"num_frames": 2})
    assert len(prompt(server, listed(FRAMES))[1]) == 1
    assert len(prompt(server, listed(FRAMES, fps=2))[1]) == 4


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_single_frame_is_a_video(builder, family):
    assert len(prompt(builder(family), video_part(lossless_video(FRAMES[:1])))[1]) == 1


def test_a_template_that_knows_only_images_gives_the_same_prompt(builder, tmp_path):
    for family in "qwen2_5_vl", "qwen3_vl":
        template = (builder(family)._config.path / "chat_template.jinja").read_text()
        (tmp_path / "t.jinja").write_text(template.replace("video_pad", "image_pad"))
        images_only = builder(family, chat_template=str(tmp_path / "t.jinja"))
        parts = listed(FRAMES), FRAMES[0], "and", listed(FRAMES[:2])
        assert prompt(images_only, *parts) == prompt(builder(family), *parts)


VIDEO_TEMPLATES = {
    name: text for name, text in published_templates().items() if "video_pad" in text
}


@pytest.mark.parametrize("name", VIDEO_TEMPLATES)
def test_published_templates_place_videos_as_in_transformers(checkpoint, tmp_path, name):
    family = "qwen2_5_vl" if name.startswith("Qwen2") else "qwen3_vl"
    prompts = make_builder(checkpoint(family), tmp_path, VIDEO_TEMPLATES[name])
    processor = AutoProcessor.from_pretrained(tmp_path)
    messages = [user_turn(listed(FRAMES[:4]), "and", FRAMES[0], listed(FRAMES[:4]))]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, add_vision_id=True)
    metadata = {"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}
    videos = {"videos": [FRAMES[:4]] * 2, "video_metadata": [metadata] * 2}
    inputs = processor(text=[text], images=[FRAMES[0]], do_sample_frames=False, **videos)
    ours = prompts.chat(messages, chat_template_kwargs={"add_vision_id": True})
    assert ours.token_ids == list(inputs["input_ids"][0])


def test_a_videos_placeholder_in_a_message_is_text(builder):
    part = listed(FRAMES[:2])
    token_ids, spans, _ = prompt(builder(), "<|video_pad|>", part)
    assert token_ids.count(builder()._config.vision.video_token_id) == spans[0][1]
    with pytest.raises(RequestError, match="a token that stands for a video"):
        prompt(builder(allowed_special_tokens="<|video_pad|>"), "<|video_pad|>", part)


def test_a_file_on_disk_is_read_in_place_and_noticed_when_it_changes(builder, tmp_path):
    prompts, file = builder(), tmp_path / "a video.mp4"

    def from_disk():
        conversation = load_media(prompts.parse([user_turn({"video": file})], "qwen"))
        assert conversation.media[0].source == file
        return summary(prompts.chat(conversation))

    for data in VIDEO, lossless_video(FRAMES[::-1], fps=2):
        file.write_bytes(data)
        assert from_disk() == prompt(prompts, video_part(data))


def test_a_second_question_decodes_and_encodes_nothing(builder, checkpoint, monkeypatch):
    jobs, encoded_spans, run = [], [], DecodePool.run
    monkeypatch.setattr(DecodePool, "run", lambda *a, **k: jobs.append(a[1]) or run(*a, **k))
    harness = Harness(checkpoint("qwen2_5_vl"))
    harness.prompts = builder()
    encode = harness.model.tower.encode
    spy = lambda *spans: encoded_spans.extend(spans) or encode(*spans)  # noqa: E731
    monkeypatch.setattr(harness.model.tower, "encode", spy)
    harness.prompts.clear_caches()
    # The question comes first, so the prefix cache is of no use.
    for question in "what moves", "a story about this":
        harness.answer(harness.request(user_turn(question, video_part(VIDEO)), max_tokens=1))
        assert (jobs, len(encoded_spans)) == (["video_file.probe", "video_file.decode"], 4)
    salted = prompt(harness.prompts, video_part(VIDEO), cache_salt="mine")
    assert len(jobs) == 4 and salted != prompt(harness.prompts, video_part(VIDEO))


def test_equal_frames_at_another_rate_are_no_hit_in_the_prefix_cache(checkpoint):
    warm, cold = (Harness(checkpoint("qwen2_5_vl")) for _ in range(2))
    slow, fast = (user_turn(listed(FRAMES, fps=fps), "what moves") for fps in (0.5, 2))
    assert warm.request(slow).prompt.token_ids == warm.request(fast).prompt.token_ids
    assert warm.answer(warm.request(slow)) != (expected := cold.answer(cold.request(fast)))
    assert warm.answer(warm.request(fast)) == expected


def test_positions_past_the_context_are_refused(builder):
    """Two pairs of frames are 250 seconds apart, at four positions a second."""
    prompts, info = builder(), EngineInfo("cpu", "cpu", "float32", "float32", "none", 1200, 1200)
    sparse = prompts.chat([user_turn(listed(FRAMES[:4], fps=0.008))])
    assert len(sparse.token_ids) < 100
    request = make_request(sparse, SamplingParams(), prompts._config, info)
    assert sparse.positions.max() + 1 + request.max_tokens == 1200
    with pytest.raises(RequestError, match="positions that a video's length takes"):
        make_request(sparse, SamplingParams(max_tokens=500), prompts._config, info)


def test_without_sampling_every_frame_is_kept_up_to_max_frames(builder):
    part = video_part(lossless_video(FRAMES, fps=30), do_sample_frames=False)
    assert len(prompt(builder(), part)[1]) == 4
    assert len(prompt(builder(), part, video_config={"max_frames": 6})[1]) == 3


def test_counting_tokens_keeps_no_pixels_and_spoils_no_cache(builder):
    prompts, messages = builder(), [user_turn(video_part(VIDEO, max_frames=6))]
    counted = prompts.chat(messages, ctx=PreprocessContext(needs_pixels=False))
    assert not any(span.pixels.size for span in counted.images)
    real = prompts.chat(messages)
    assert summary(real) == summary(counted) and all(span.pixels.size for span in real.images)


def test_a_video_leaves_the_budget_of_images_alone(builder):
    budget = Budget(SizeClass(math.inf, capacity=1))
    with closing(budget.reserve(1)):
        ctx = PreprocessContext(pixel_budget=budget)
        assert prompt(builder(), video_part(VIDEO), cache_salt="new", ctx=ctx)
        ctx.release_pixels()


def test_a_list_of_frames_has_the_decoders_time_limit(builder):
    with pytest.raises(RequestError, match="decode_timeout"):
        prompt(builder(decode_timeout=0.001), listed(FRAMES * 100))


def test_a_bad_default_stops_the_start(builder):
    with pytest.raises(ConfigError, match="total_pixels must be"):
        PromptBuilder(builder()._config, mm_processor_kwargs={"total_pixels": -5})


def test_a_null_video_key_does_not_make_a_part_a_video(builder):
    parts = {"image": FRAMES[0], "video_url": None}, {"text": "hi", "video": None}
    assert [part.modality for part in builder().parse([user_turn(*parts)], "qwen").media] == [
        "image"
    ]


def test_a_video_that_cannot_fit_is_refused_before_it_is_decoded(builder, monkeypatch):
    monkeypatch.setattr(type(builder()._media._jobs), "load", lambda *_: pytest.fail("decoded"))
    with pytest.raises(RequestError, match=r"maximum context length.*num_frames"):
        prompt(builder(), video_part(VIDEO, max_frames=7), max_prompt_tokens=35)


@pytest.mark.parametrize(
    ("setting", "most", "parts"),
    [
        ("max_video_bytes", len(VIDEO), [video_part(VIDEO)]),
        ("max_video_seconds", 4, [video_part(VIDEO)]),
        ("max_video_pixels", 96 * 64, [video_part(VIDEO)]),
        ("max_videos", 2, [video_part(VIDEO)] * 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_exact_and_named(builder, setting, most, parts):
    assert prompt(builder(**{setting: most}), *parts)
    with pytest.raises(RequestError, match=rf"\({setting}\)"):
        prompt(builder(**{setting: most - 1}), *parts)


@pytest.mark.parametrize(
    ("cause", "part", "options"),
    [
        ("damaged or cut short", video_part(VIDEO[: len(VIDEO) // 2]), {}),
        ("not an MP4", video_part(encoded(FRAMES[0])), {}),
        ("not valid base64", {"type": "video_url", "video_url": media_url(VIDEO) + "!"}, {}),
        ("needs a data URL", {"type": "video_url", "video_url": {}}, {}),
        ("1 to 4,096 frames", listed([]), {}),
        ("frame 2 of 2.*damaged", listed([FRAMES[0], b"?"]), {}),
        ("aspect ratio", listed([Image.new("RGB", (1000, 2))]), {}),
        ("fps must be", video_part(VIDEO, fps=-2), {}),
        ("max_pixels must be", video_part(VIDEO, max_pixels=0), {}),
        ("no option 'video_end'", video_part(VIDEO, video_end=2), {}),
        ("no option 'max_frame'", video_part(VIDEO, max_frame=2), {}),
        ("surrogate", {"type": "video_url", "video_url": "data:video/mp4,\ud800"}, {}),
        ("1 entries for 8", listed(FRAMES), {"video_config": {"frames_indices": [0]}}),
        ("for a list of frames", video_part(VIDEO), {"video_config": {"duration": 3}}),
        ("belongs in a video_url", {"type": "image", "image": VIDEO}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_named(builder, cause, part, options):
    with pytest.raises(RequestError, match=cause) as caught:
        prompt(builder(), "see", part, **options)
    assert caught.value.param == "messages[0].content[1]"


@pytest.mark.parametrize(("family", "cause"), [("idefics3", "no video"), ("qwen2", "only text")])
def test_a_model_without_video_says_so(builder, family, cause):
    with pytest.raises(RequestError, match=f"this model takes {cause}"):
        prompt(builder(family), video_part(VIDEO))
