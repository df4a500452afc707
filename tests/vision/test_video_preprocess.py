"""Frames are chosen and sized as transformers' video processors do it."""

import functools
import random

import pytest
import torch
from transformers import AutoVideoProcessor
from transformers.video_utils import VideoMetadata

from mmserve import RequestError
from mmserve.models.model_config import load_model_config
from mmserve.models.registry import vision_family
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo

RULES = ("qwen2_vl", "qwen3_vl", "smolvlm")
RATES = (1, 7, 12.5, 24000 / 1001, 25, 30000 / 1001, 30, 60)


@pytest.fixture(scope="module")
def preprocessors(checkpoint):
    @functools.cache
    def load(family):
        config = load_model_config(str(checkpoint(family)))
        images = vision_family(config).load_preprocessor(config, {})
        ours = vision_family(config).load_video_preprocessor(config, images)
        return ours, AutoVideoProcessor.from_pretrained(config.path)

    return load


def options(**given):
    return VideoOptions().overridden(given)


@pytest.mark.parametrize("family", RULES)
def test_frames_are_those_that_transformers_samples(preprocessors, family):
    (ours, theirs), rng = preprocessors(family), random.Random(family)
    defaults = {"fps": 1, "num_frames": 64} if family == "smolvlm" else {"fps": 2}
    for _ in range(400):
        count, fps = round(2 ** rng.uniform(2, 15)), rng.choice(RATES)
        given = rng.choice([{}, {}, {"fps": rng.choice([0.25, 1, 3])}, {"num_frames": 4}])
        if "num_frames" in given:  # For SmolVLM2's processor, it is only an upper limit.
            count = max(count, round(4 * fps))
        metadata = VideoMetadata(count, fps, duration=count / fps)
        is_alone = "num_frames" in given and family != "smolvlm"
        expected = theirs.sample_frames(metadata, **given if is_alone else defaults | given)
        indices = ours.sample(VideoInfo((64, 64), count, fps), options(**given))
        # torch.arange sometimes rounds its way to one more index, which is past the last frame.
        assert indices == [index for index in expected.tolist() if index < count], (metadata, given)


@pytest.mark.parametrize("family", RULES[:2])
def test_frames_have_the_size_that_transformers_gives(preprocessors, monkeypatch, family):
    (ours, theirs), rng = preprocessors(family), random.Random(family)
    monkeypatch.setattr(type(theirs).__base__, "resize", lambda _, image, size, resample: size)
    side = theirs.patch_size * theirs.merge_size
    for _ in range(400):
        width, height = (rng.choice([rng.randint(20, 2000), 720, 1080, 1280]) for _ in range(2))
        count = rng.randint(2, 200)
        frames = torch.empty(1, count, 3, height, width, device="meta")
        expected = theirs.resize(frames, theirs.size, None, factor=side, temporal_factor=2)
        plan = ours.plan(VideoInfo((width, height), count, 2), range(count), options(), False)
        assert (plan.resize.width, plan.resize.height) == (expected.width, expected.height)


@pytest.mark.parametrize("family", RULES)
@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"num_frames": 6}, 6),
        ({"nframes": 50}, 30),
        ({"fps": 4}, 12),
        ({"fps": [4.0], "num_frames": -1, "backend": "opencv"}, 12),
        ({"fps": 4, "num_frames": 8}, 8),
        ({"fps": 4, "max_frames": 2}, 2),
        ({"num_frames": 20, "max_frames": 10}, 10),
        ({"min_frames": 16}, 16),
        ({"num_frames": 1}, 1),
    ],
)
def test_options_set_the_count(preprocessors, family, given, count):
    indices = preprocessors(family)[0].sample(VideoInfo((64, 64), 30, 10), options(**given))
    assert len(indices) == count and indices == sorted(set(indices)) and indices[-1] < 30


@pytest.mark.parametrize("family", RULES[:2])
def test_options_bound_the_size(preprocessors, family):
    def pixels(count=4, low=False, **given):
        info = VideoInfo((1920, 1080), count, 2)
        step = preprocessors(family)[0].plan(info, range(count), options(**given), low).resize
        return step.width * step.height

    assert 30_000 < pixels(max_pixels=50_000) <= 50_000 < pixels()
    assert 30_000 < pixels(total_pixels=100_000) <= 50_000
    assert pixels(low=True) <= 128 * 32**2 < pixels()
    assert pixels(resized_width=448, resized_height=224) == 448 * 224
    # The memory plan counts on no span being larger than an image's.
    assert pixels(2, size={"longest_edge": 10**9}, max_pixels=10**9) <= 1024 * 32**2


def test_a_later_rate_replaces_an_earlier_count():
    assert options(num_frames=8, max_frames=9).overridden({"fps": 1}) == options(
        fps=1, max_frames=9
    )


@pytest.mark.parametrize(
    "given",
    [
        {"fps": 0},
        {"fps": "2"},
        {"fps": True},
        {"fps": [1, 2]},
        {"fps": float("nan")},
        {"num_frames": 2.5},
        {"min_frames": 3, "max_frames": 2},
        {"frames_indices": [2, 1]},
        {"frames_indices": "0"},
        {"do_sample_frames": "no"},
        {"video_start": 3},
    ],
    ids=str,
)
def test_bad_options_are_named(given):
    with pytest.raises(RequestError, match=next(iter(given))):
        options(**given)
