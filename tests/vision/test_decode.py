import base64
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from mmserve.request_errors import RequestError
from mmserve.vision.decode import FORMATS, decode_image
from support.images import encoded, photo, png_that_claims

PART = "messages[0].content[1]"
SAMPLES = Path(__file__).parents[3] / "shared" / "image-samples"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the image samples")

CAT = photo("cat", (47, 32))
PNG = encoded(CAT)
BASE64 = base64.b64encode(PNG).decode()


def pixels(source):
    image = decode_image(source.read_bytes() if isinstance(source, Path) else source, PART)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def distance(first, second):
    first, second = pixels(first), pixels(second)
    assert first.shape == second.shape
    return np.abs(first - second).mean()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, format):
    upright = np.asarray(CAT)
    stored = upright.transpose(1, 0, 2) if orientation > 4 else upright
    stored = stored[::-1] if orientation in (3, 4, 6, 7) else stored
    stored = stored[:, ::-1] if orientation in (2, 3, 7, 8) else stored
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert distance(encoded(Image.fromarray(stored), format, exif=exif, lossless=True), CAT) == 0


def test_broken_exif_is_ignored():
    assert distance(encoded(CAT, exif=b"Exif\0\0not a TIFF header"), CAT) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_transparency_lands_on_white(mode):
    is_ink = np.eye(8, dtype=np.uint8)
    if mode == "P":
        image = Image.fromarray(is_ink)
        image.putpalette([0] * 6)
        data = encoded(image, transparency=0)
    elif mode == "I;16":
        data = encoded(Image.fromarray((1 - is_ink).astype(np.uint16) * 9), transparency=9)
    else:
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(is_ink * 255))
        data = encoded(image)
    assert distance(data, Image.fromarray(255 - is_ink * 255)) == 0


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_is_scaled(format, dtype, white):
    grey = CAT.convert("L")
    deep = Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype))
    assert distance(encoded(deep, format), grey) == 0


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "GIF", "TIFF", "BMP"])
def test_formats(format):
    assert distance(encoded(CAT, format, quality=95 if format != "TIFF" else None), CAT) < 4


def test_cmyk_jpeg():
    assert distance(encoded(CAT.convert("CMYK"), "JPEG", quality=95), CAT) < 4


def test_an_animation_gives_its_first_frame():
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert distance(encoded(red, "GIF", save_all=True, append_images=[blue]), red) == 0


def test_data_urls_are_read_leniently():
    padded = next(data for extra in range(3) if len(data := PNG + b"\0" * extra) % 3)
    urls = [
        f"data:image/png;base64,{BASE64}",
        f"data:image;base64,{BASE64}",
        f"data:image/jpg;base64,{BASE64}",
        f"data:;base64,{BASE64}",
        f" DATA:image/png;charset=utf-8;BASE64, {BASE64}\n",
        "data:image/png;base64," + base64.encodebytes(PNG).decode(),
        "data:image/png;base64," + base64.b64encode(padded).decode().rstrip("="),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png," + quote(PNG),
    ]
    assert [distance(url, CAT) for url in urls] == [0] * len(urls)


def test_a_long_data_url_may_be_cut_anywhere():
    image = photo("cat", (200, 150))
    text = base64.encodebytes(encoded(image)).decode()
    for spaces in range(4):
        assert distance("data:;base64," + " " * spaces + quote(text, safe=""), image) == 0


def png_with_metadata(size, copies=1):
    """Turned by its XMP, which is compressed, as is its colour profile."""
    chunks = PngImagePlugin.PngInfo()
    for _ in range(copies):
        chunks.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="3"'.ljust(size), zip=True)
    return encoded(CAT.rotate(180), pnginfo=chunks, icc_profile=bytes(2 * 2**20))


def test_large_png_metadata_is_read_within_a_bound():
    assert distance(png_with_metadata(2 * 2**20), CAT) == 0
    for file in (png_with_metadata(2**24 + 1), png_with_metadata(2**23, copies=8)):
        with pytest.raises(RequestError, match="unpack to over 16,777,216 bytes"):
            pixels(file)


BAD_IMAGES = {
    "empty": "data:image/png;base64,",
    "cut short": PNG[: len(PNG) // 2],
    "SVG": b'<?xml version="1.0"?><svg xmlns="http://www.w3.org/2000/svg"/>',
    "PDF": b"%PDF-1.7\n",
    "HTML": b"<!DOCTYPE html><html><svg/>Not found</html>",
    "supported image format": encoded(CAT, "EPS"),
    "not valid base64": "data:image/png;base64,????",
    "must be a data URL": BASE64,
    "not fetched": "http://127.0.0.1/cat.png",
    "are not fetched": "file:///cat.png",
    "9000x9000": png_that_claims(9000, 9000),
    "over 80,000,000 pixels": png_that_claims(60000, 60000),
    "a side may have 1,048,576": png_that_claims(1, 2**20 + 1),
    "0x0": Image.new("RGB", (0, 0)),
}


@pytest.mark.parametrize("cause", BAD_IMAGES)
def test_errors_name_the_part_and_the_cause(cause):
    with pytest.raises(RequestError, match=cause) as caught:
        decode_image(BAD_IMAGES[cause], PART)
    assert caught.value.param == PART
    assert str(caught.value).startswith(PART)


@needs_samples
@pytest.mark.parametrize("folder", ["png", "jpeg", "webp-tiff-bmp", "heif"])
def test_samples_decode(folder):
    files = [file for file in (SAMPLES / folder).iterdir() if file.stem != "LICENSE"]
    assert len(files) > 20
    for file in files:
        if folder == "heif" and "HEIF" not in FORMATS:
            with pytest.raises(RequestError, match="pillow-heif"):
                pixels(file)
        elif file.name != "32x32x8_dnl.jpg":  # libjpeg cannot take the height after the scan
            assert pixels(file).size


@needs_samples
def test_samples_look_like_their_twins():
    for orientation in range(2, 9):
        turned = SAMPLES / f"exif/Landscape_{orientation}.jpg"
        assert distance(turned, SAMPLES / "exif/Landscape_1.jpg") < 5
    for file in (SAMPLES / "avif").glob("kimono.*.avif"):
        assert "crop" in file.name or distance(file, SAMPLES / "avif/kimono.avif") < 5
    for name in ("video-001", "video-001-gray"):
        stem = SAMPLES / "webp-tiff-bmp" / name
        assert distance(Path(f"{stem}-16bit.tiff"), Path(f"{stem}.tiff")) < 1
    for name in ("tbbn0g04", "tbbn2c16", "tbbn3p08", "tbrn2c08", "tbwn0g16"):
        assert pixels(SAMPLES / f"png/{name}.png")[0, 0].tolist() == [255, 255, 255], name
