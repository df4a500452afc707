import functools

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoProcessor

from mmserve.config import ConfigError
from mmserve.inputs import PromptBuilder
from mmserve.models.model_config import load_model_config
from mmserve.request_errors import RequestError
from mmserve.vision import decode, resize
from mmserve.vision.patches import cut_patches
from support.checkpoints import VISION_FAMILIES
from support.images import data_url, encoded, photo, user_turn

TOKEN_AREA = 28 * 28
CAT = photo("cat")


@pytest.fixture(scope="module")
def spans(checkpoint):
    config = functools.cache(lambda family: load_model_config(str(checkpoint(family))))

    def build(family, image, server=None, **options):
        builder = PromptBuilder(config(family), mm_processor_kwargs=server)
        return builder.chat([user_turn(image)], mm_processor_kwargs=options).images

    return build


def count(spans):
    return sum(span.num_tokens for span in spans)


def test_digest_follows_content_and_shape(spans):
    def digest(image, **options):
        return spans("qwen2_vl", image, **options)[0].digest

    # A flat colour has the same bytes in either shape.
    assert digest(Image.new("RGB", (56, 112))) != digest(Image.new("RGB", (112, 56)))
    image = photo("cat", (112, 56))
    touched = image.copy()
    touched.putpixel((111, 55), (1, 2, 3))
    assert digest(image) == digest(image.copy()) != digest(touched)
    assert digest(image) != digest(image, max_pixels=4 * TOKEN_AREA)
    first, second = image.quantize(4), image.quantize(4)
    second.putpalette(range(12))
    assert digest(first) != digest(second)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_low_detail_gives_fewer_tokens(spans, family):
    def tokens(detail):
        url = {"url": data_url(photo("coffee")), "detail": detail}
        return count(spans(family, {"type": "image_url", "image_url": url}))

    assert tokens("low") < tokens("high") == tokens("auto")


@pytest.mark.parametrize("size", [(1, 1), (45, 30), (451, 300), (3, 500), (6000, 30)])
def test_low_detail_holds_under_a_high_min_pixels(spans, size):
    part = {"type": "image", "image": Image.new("RGB", size), "detail": "low"}
    assert 64 < count(spans("qwen2_vl", part, {"min_pixels": 256 * TOKEN_AREA})) <= 128


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_give_the_bits_of_one_call(checkpoint, spans, monkeypatch, orientation):
    image = CAT.copy()
    image.putalpha(photo("coffee", CAT.size).convert("L"))
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    processor = AutoImageProcessor.from_pretrained(checkpoint("qwen2_vl"))
    expected = processor(images=[flat], do_rescale=False, do_normalize=False)["pixel_values"]

    for module in (decode, resize):
        monkeypatch.setattr(module, "STRIP_PIXELS", 5000)
    file = encoded(image, exif=image.getexif(), compress_level=0)
    (span,) = spans("qwen2_vl", file)
    assert np.array_equal(span.pixels, np.asarray(expected).reshape(-1, 3, 2, 14 * 14)[:, :, 0])
    assert decode.decode_image(file, "part").tobytes() == flat.tobytes()


@pytest.mark.parametrize("size", [(451, 300), (30, 45), (1500, 1100)])
def test_one_tile_has_the_processors_bits(checkpoint, spans, size):
    image, folder = photo("cat", size), str(checkpoint("idefics3"))
    processor = AutoProcessor.from_pretrained(folder).image_processor
    options = {"do_rescale": False, "do_normalize": False, "do_image_splitting": False}
    tile = np.asarray(processor(images=[[image]], **options)["pixel_values"][0][0])
    vision = load_model_config(folder).vision
    (span,) = spans("idefics3", image, do_image_splitting=False)
    assert np.array_equal(span.pixels, cut_patches(tile, vision.patch_size, vision.merge_size))


@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 10**8},
        {"size": {"longest_edge": 10**8}},
        {"min_pixels": 10**8},
        {"min_pixels": 50 * TOKEN_AREA},
        {"resized_height": 5000, "resized_width": 9000},
    ],
)
@pytest.mark.parametrize("size", [(451, 300), (45, 30)])
def test_qwen_requests_stay_under_the_cap(spans, options, size):
    image, server = photo("cat", size), {"max_pixels": 50 * TOKEN_AREA}
    assert count(spans("qwen2_vl", image, server, **options)) <= 50
    assert count(spans("qwen2_vl", {"type": "image", "image": image} | options, server)) <= 50


def test_an_image_s_own_options_win(spans):
    part = {"type": "image", "image": CAT, "max_pixels": 24 * TOKEN_AREA}
    expected = count(spans("qwen2_vl", CAT, max_pixels=24 * TOKEN_AREA))
    assert count(spans("qwen2_vl", part, max_pixels=6 * TOKEN_AREA)) == expected > 6


def test_a_count_may_be_a_whole_float(spans):
    whole, real = (spans("qwen2_vl", CAT, max_pixels=kind(6 * TOKEN_AREA)) for kind in (int, float))
    assert count(whole) == count(real) <= 6


def test_an_exact_size_resizes_once(spans):
    part = {"type": "image", "image": CAT, "resized_height": 120, "resized_width": 60}
    (span,), (once,) = spans("qwen2_vl", part), spans("qwen2_vl", CAT.resize((56, 112)))
    assert span.grid == (1, 8, 4)
    assert np.array_equal(span.pixels, once.pixels)


def test_tile_requests_stay_under_the_cap(spans):
    assert len(spans("idefics3", CAT)) == 7
    assert len(spans("idefics3", CAT, size={"longest_edge": 4096})) == 7
    assert len(spans("idefics3", CAT, size={"longest_edge": 128})) == 5
    assert len(spans("idefics3", CAT, {"size": {"longest_edge": 256}})) == 13
    assert len(spans("idefics3", CAT, {"do_image_splitting": False}, do_image_splitting=True)) == 1


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
@pytest.mark.parametrize("size", [(1, 1), (26, 28), (3, 3), (3, 500), (8000, 6000)])
def test_extreme_sizes(spans, family, size):
    assert 0 < count(spans(family, Image.new("RGB", size))) <= 1024


def test_extreme_aspect_ratio(spans):
    line = Image.new("RGB", (10000, 1))
    assert len(spans("idefics3", line)) == 4
    with pytest.raises(RequestError, match=r"ratio.*10000x1") as caught:
        spans("qwen2_vl", line)
    assert caught.value.param == "messages[0].content[0]"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_vl", {"patch_size": 2}),
        ("qwen2_vl", {"max_pixels": "many"}),
        ("qwen2_vl", {"max_pixels": True}),
        ("qwen2_vl", {"max_pixels": 0}),
        ("qwen2_vl", {"max_pixels": 8000.5}),
        ("qwen2_vl", {"min_pixels": 9000, "max_pixels": 8000}),
        ("qwen2_vl", {"size": 512}),
        ("qwen2_vl", {"resized_height": 56}),
        ("idefics3", {"max_image_size": {"longest_edge": 8}}),
        ("idefics3", {"do_image_splitting": "no"}),
        ("idefics3", {"size": {"height": 64}}),
        ("llama", {"max_pixels": 8000}),
    ],
)
def test_bad_options(spans, family, options):
    with pytest.raises(RequestError) as caught:
        spans(family, "no image is needed", **options)
    assert caught.value.param == "mm_processor_kwargs"
    with pytest.raises(ConfigError, match="mm_processor_kwargs"):
        spans(family, "no image is needed", options)
