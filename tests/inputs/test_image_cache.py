"""A picture that comes again is not decoded again, and nothing else is taken for it."""

import numpy as np
import pytest

from mmserve.inputs import PromptBuilder
from mmserve.inputs.image_cache import ImageCache
from mmserve.models.model_config import load_model_config
from mmserve.request import MediaSpan
from mmserve.request_errors import RequestError
from mmserve.vision.decode import EncodedImage
from mmserve.vision.preprocess import PreparedImage
from support.images import data_url, encoded, photo, summary, user_turn

CAT = photo("cat", (420, 330))


@pytest.fixture
def config(checkpoint):
    return load_model_config(str(checkpoint("qwen2_vl")))


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], EncodedImage.decode
    monkeypatch.setattr(EncodedImage, "decode", lambda *a: calls.append(a) or decode(*a))
    return calls


def turn(source, **fields):
    return [user_turn({"type": "image", "image": source, **fields})]


@pytest.mark.parametrize("source", [data_url(CAT), encoded(CAT)], ids=["url", "bytes"])
def test_a_picture_is_decoded_once_until_a_flush(config, decoded, source):
    prompts = PromptBuilder(config)
    first, second = (summary(prompts.chat(turn(source))) for _ in range(2))
    assert first == second and len(decoded) == 1
    later = prompts.chat([user_turn("hello there"), *turn(source)])
    assert later.images[0].offset > first[1][0][0] and len(decoded) == 1
    prompts.clear_caches()
    assert summary(prompts.chat(turn(source))) == first and len(decoded) == 2


def test_a_salt_parts_both_image_caches(config, decoded):
    prompts, url = PromptBuilder(config), data_url(CAT)
    spans = [prompts.chat(turn(url), cache_salt=s).images[0] for s in ("", "a", "b", "a", "")]
    assert len(decoded) == len({span.digest for span in spans}) == 3
    assert all(np.array_equal(span.pixels, spans[0].pixels) for span in spans)
    assert prompts.chat(turn(CAT), cache_salt="a").images[0].digest == spans[1].digest


def test_other_options_give_what_a_cold_cache_gives(config):
    prompts, url, seen = PromptBuilder(config), data_url(CAT), []
    for fields, options in [
        ({}, None),
        ({"detail": "low"}, None),
        ({"max_pixels": 56 * 56}, None),
        ({}, {"max_pixels": 112 * 112}),
    ]:
        warm, cold = (
            summary(one.chat(turn(url, **fields), mm_processor_kwargs=options))
            for one in (prompts, PromptBuilder(config))
        )
        assert warm == cold and warm not in seen
        seen.append(warm)


def test_a_pillow_image_may_change_between_requests(config):
    prompts, image = PromptBuilder(config), CAT.copy()
    before = summary(prompts.chat(turn(image)))
    image.paste("red", (0, 0, 50, 50))
    assert summary(prompts.chat(turn(image))) != before


def test_a_data_url_sent_as_bytes_is_still_refused(config):
    prompts, url = PromptBuilder(config), data_url(CAT)
    prompts.chat(turn(url))
    with pytest.raises(RequestError, match="not in a supported image format"):
        prompts.chat(turn(url.encode()))


def test_the_longest_unused_leaves_first_and_a_giant_is_not_kept():
    cache, made = ImageCache(max_bytes=250_000), []

    def get(name, size=100_000):
        if not (image := cache.get(name)):
            made.append(name)
            image = PreparedImage(name, [MediaSpan(0, 1, b"", np.zeros(size, np.uint8), (1, 1, 1))])
            cache.put(name, image)
        return image

    assert [get(name).markup for name in "abacab"] == list("abacab")
    assert made == list("abcb")
    get("z", 300_000), get("z", 300_000), get("a")
    assert made == list("abcbzz")
    for number in range(256):
        get(str(number), 1)
    get("255", 1), get("a")
    assert made[-2:] == ["255", "a"] and made.count("255") == 1
