"""Images as people send them, through the server."""

import base64
import contextlib
import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.images import encoded, photo, user_turn
from support.server import CHAT, error_of, image_part, url_part, wait_for

SAMPLES = Path(__file__).parents[3] / "shared" / "image-samples"
CAT = photo("cat", (84, 56))
PNG = encoded(CAT)


def test_files_that_show_the_same_give_the_same_answer(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    ink = CAT.convert("L").point(lambda value: 255 * (value > 128))
    on_glass = Image.merge("LA", (Image.new("L", CAT.size), ink))
    grey = CAT.convert("L")
    frames = {"save_all": True, "append_images": [ink]}
    twins = [
        (encoded(CAT.transpose(Image.Transpose.ROTATE_90), exif=exif), CAT),
        (encoded(on_glass), ink.point(lambda value: 255 - value)),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(grey, "GIF", **frames), grey),
        *((encoded(CAT, format, lossless=True), CAT) for format in ("WEBP", "TIFF", "BMP")),
    ]
    for file, twin in twins:
        assert server.answer(url_part(file)) == server.answer(url_part(encoded(twin)))
    assert server.answer(url_part(PNG)) != server.answer(url_part(encoded(grey)))


def test_every_way_to_name_an_image_gives_the_same_answer(server, image_host, media_folder):
    (media_folder / "cat.png").write_bytes(PNG)
    text = base64.b64encode(PNG).decode()
    urls = [f"data:{kind};base64,{text}" for kind in ("image", "image/jpg", "text/plain;a=b")]
    urls += ["data:image/png;base64," + base64.encodebytes(PNG).decode().rstrip("=\n")]
    urls += [image_host.url + "/cat", image_host.url.upper() + "/hops?2"]
    urls += [(media_folder / "cat.png").as_uri()]
    expected = server.answer(url_part(PNG))
    for url in urls:
        assert server.answer(url_part(url)) == expected
        assert server.answer({"type": "image_url", "image_url": url}) == expected


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the image samples")
@pytest.mark.parametrize("folder", ["avif", "exif", "heif", "jpeg", "png", "webp-tiff-bmp"])
def test_sample_files(server, folder):
    def ask(file):
        return server.ask(url_part(file.read_bytes(), detail="low"), max_tokens=1)

    files = [file for file in (SAMPLES / folder).iterdir() if file.stem != "LICENSE"]
    assert len(files) >= 8
    with ThreadPoolExecutor(4) as pool:
        for file, response in zip(files, pool.map(ask, files), strict=True):
            if folder == "heif" and not importlib.util.find_spec("pillow_heif"):
                assert "pillow-heif" in error_of(response, 400)["message"]
            elif file.name == "32x32x8_dnl.jpg":  # libjpeg cannot take the height after the scan
                error_of(response, 400)
            else:
                assert response.status_code == 200, (file, response.text)


@pytest.mark.parametrize(
    ("cause", "file"),
    [
        ("SVG", b"<svg/>"),
        ("PDF", b"%PDF-1.7"),
        ("HTML", b"<html>Not found</html>"),
        ("cut short", PNG[: len(PNG) // 2]),
        ("empty", b""),
        ("aspect ratio", encoded(Image.new("1", (10000, 1)))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_image_is_named_before_the_stream(server, cause, file):
    error = error_of(server.ask("look", url_part(file), stream=True), 400)
    assert error["param"] == "messages[0].content[1]"
    assert cause in error["message"]


@pytest.mark.parametrize("size", [(1, 1), (26, 28), (8000, 6000)])
def test_extreme_sizes_are_answered(server, size):
    assert server.ask(url_part(encoded(Image.new("L", size)), detail="low")).status_code == 200


def test_typed_special_tokens_stay_text(server):
    plain, _ = server.answer(url_part(PNG), "x")
    for typed in ("<image>", "<|image_pad|>", "<|im_end|>"):
        assert server.answer(url_part(PNG), typed)[0] == plain - 1 + len(typed)


def test_many_images_count_and_keep_their_order(server):
    red, blue = image_part(56, 56, "red"), image_part(56, 56, "blue")
    assert server.answer(red, "and", blue) != server.answer(blue, "and", red)
    one, _ = server.answer(red)
    assert server.answer(*[red, blue] * 8)[0] == one + 15 * (4 + 2)

    def conversation(result):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        messages = [user_turn(red), {"role": "assistant", "content": None, "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "1", "content": [result]}, user_turn(red)]
        return server.answer(messages=messages)

    assert conversation(red) == conversation(red) != conversation(blue)


def test_detail_and_max_pixels_only_ever_lower_the_tokens(server, image_host):
    image_host.image = encoded(Image.new("RGB", (1400, 1400)))
    url = image_host.url + "/cat"

    def count(part, **fields):
        body = {"messages": [user_turn(part)]} | fields
        return server.http.post("/tokenize", json=body).json()["count"]

    full = count(url_part(url))
    assert count(url_part(url, detail="low")) < full
    assert count(url_part(url) | {"max_pixels": 56 * 56}) == count(image_part(56, 56))
    assert count(url_part(url), mm_processor_kwargs={"max_pixels": 10**9}) == full


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/missing", "404"), ("/page", "HTML"), ("/half", "cut short"), ("/hops?99", "redirects")],
)
def test_bad_url_is_named_and_never_logged(server, image_host, path, cause):
    error = error_of(server.ask("look", url_part(image_host.url + path), stream=True), 400)
    assert error["param"] == "messages[0].content[1]"
    assert cause in error["message"]
    assert image_host.url.removeprefix("http://") not in server.log


def test_nothing_is_fetched_for_a_malformed_conversation(server, image_host):
    response = server.ask(url_part(image_host.url + "/cat"), {"type": "input_audio"})
    assert error_of(response, 400)["param"] == "messages[0].content[1]"
    assert not image_host.hits


def test_a_url_whose_content_changes_is_read_anew(server, image_host):
    for colour in ("red", "blue"):
        image_host.image = encoded(Image.new("RGB", (56, 56), colour))
        fetched = server.answer(url_part(image_host.url + "/cat"))
        assert fetched == server.answer(image_part(56, 56, colour), cache_salt=colour)


def test_stalled_urls_are_fetched_together_and_hold_up_nobody(server, image_host):
    parts = [url_part(f"{image_host.url}/stall?{number}") for number in range(8)]
    body = {"messages": [user_turn(*parts)], "max_tokens": 1}
    with contextlib.closing(server.send_without_waiting(CHAT, body)) as patient:
        with contextlib.closing(server.send_without_waiting(CHAT, body)):
            wait_for(lambda: len(image_host.hits) == 16, "every fetch to begin")
            assert server.ask(url_part(image_host.url + "/cat")).status_code == 200
        server.wait_for_metric("num_requests_open", 1)
        image_host.release.set()
        assert json.load(patient.getresponse())["usage"]["completion_tokens"] == 1


def test_the_pixel_budget_is_released_however_a_request_ends(server):
    # Each kind of request is sent often enough to fill its size class, if it leaked.
    parts = [image_part(896, 896)] * 2  # over 4 MiB, once resized
    count = 4 * (os.cpu_count() or 1)
    for _ in range(count):
        error_of(server.ask(*parts, max_tokens=4000), 400)
    body = {"messages": [user_turn(*parts)]}
    with server.engine_paused():
        for _ in range(count):
            with contextlib.closing(server.send_without_waiting(CHAT, body)):
                server.wait_for_metric("num_requests_open", 1)
            server.wait_for_metric("num_requests_open", 0)
    for _ in range(count):
        assert server.ask(*parts).status_code == 200
