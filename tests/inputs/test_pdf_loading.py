"""A PDF becomes one image for each page."""

import io

import numpy as np
import pypdfium2
import pytest

from mmserve import RequestError
from mmserve.inputs import PromptBuilder
from mmserve.inputs.local_media import load_media
from mmserve.models.model_config import load_model_config
from mmserve.vision import pdf_file
from mmserve.vision.decode_pool import DecodePool
from support.images import encoded, photo, summary, user_turn
from support.media import media_url, pdf_bytes, pdf_part

PAGES = [[f"Page {name}", "Some text"] for name in ("one", "two", "three", "four")]
PDF = pdf_bytes(PAGES)
SMALL = {"max_pixels": 200 * 280}
# The standard security handler, with keys that the empty password does not fit.
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"


@pytest.fixture(scope="module")
def prompts(checkpoint):
    config = load_model_config(str(checkpoint("qwen2_vl")))
    builder = PromptBuilder(config, None, SMALL, max_pdf_pages=4, max_images=5)
    yield builder
    builder.close()


def digests(prompts, *parts):
    return [span.digest for span in prompts.chat([user_turn(*parts)]).images]


def test_each_page_is_an_image_drawn_at_the_models_size(prompts):
    prompt = prompts.chat([user_turn("read", pdf_part(PDF), "this")])
    assert [span.grid for span in prompt.images] == [(1, 20, 14)] * 4
    pages = pdf_file.render(io.BytesIO(PDF), [(index, (196, 280)) for index in range(4)])
    assert summary(prompt) == summary(prompts.chat([user_turn("read", *pages, "this")]))
    assert len({span.digest for span in prompt.images}) == 4


def test_a_page_looks_as_pypdfium2_draws_it():
    """With colours, an annotation, and a form field that has no stored appearance."""
    scan = encoded(photo("coffee", (120, 80)), "PDF")
    field = "<< /Subtype /Widget /FT /Tx /T (a) /V (Filled) /DA (/F 20 Tf) /Rect [9 9 190 50] >>"
    square = "<< /Subtype /Square /IC [1 0 0] /Rect [9 60 90 90] >>"
    form = pdf_bytes([["Form"]], (200, 200), annotations=[field, square])
    plain = pdf_bytes([["Form"]], (200, 200))
    drawn = []
    for data, size in (scan, (120, 80)), (form, (200, 200)), (plain, (200, 200)):
        document = pypdfium2.PdfDocument(data)
        document.init_forms()
        (page,) = pdf_file.render(io.BytesIO(data), [(0, size)])
        drawn.append(np.asarray(page))
        assert np.array_equal(drawn[-1], document[0].render().to_pil().convert("RGB"))
    differs = (drawn[1] != drawn[2]).any(axis=2)
    assert differs[150:].any() and differs[110:140].any()


def test_a_page_is_sized_once(prompts):
    exact = {"min_pixels": 40_000, "max_pixels": 40_000}
    image = {"type": "image", "image": photo("cat", (1189, 1682)), **exact}
    page, alike = prompts.chat([user_turn(pdf_part(PDF, pages=1, **exact), image)]).images
    assert page.grid == alike.grid


def test_a_turned_page_is_upright(prompts):
    turned = pdf_bytes(PAGES[:1], rotate=90)
    assert digests(prompts, pdf_part(turned)) == digests(prompts, pdf_part(PDF, pages=1))


def test_the_size_of_the_paper_does_not_change_the_tokens(prompts):
    def grid(size):
        return prompts.chat([user_turn(pdf_part(pdf_bytes(PAGES[:1], size)))]).images[0].grid

    assert grid((100, 141)) == grid((9000, 12700)) == (1, 20, 14)


@pytest.mark.parametrize(
    ("pages", "expected"), [("2-3", [1, 2]), (" 4, 1 - 2 ", [3, 0, 1]), ("3-", [2, 3]), (2, [1])]
)
def test_a_range_chooses_pages(prompts, pages, expected):
    whole = digests(prompts, pdf_part(PDF))
    assert digests(prompts, pdf_part(PDF, pages=pages)) == [whole[index] for index in expected]


def test_every_way_to_send_it_gives_the_same_pages(prompts, tmp_path):
    expected = digests(prompts, pdf_part(PDF))
    bare = media_url(PDF, "pdf").partition(",")[2]
    assert digests(prompts, {"type": "file", "file": {"file_data": bare}}) == expected
    assert (
        digests(prompts, pdf_part(b"Mail header\r\n" + PDF + b"var obj" + bytes(10**5))) == expected
    )
    (tmp_path / "a.pdf").write_bytes(PDF)
    part = {"type": "file", "file": {"file_data": tmp_path / "a.pdf"}}
    from_disk = prompts.chat(load_media(prompts.parse([user_turn(part)], "qwen")))
    assert [span.digest for span in from_disk.images] == expected


def test_a_second_question_draws_nothing(prompts, monkeypatch):
    expected, jobs, run = digests(prompts, pdf_part(PDF)), [], DecodePool.run
    monkeypatch.setattr(DecodePool, "run", lambda *a, **k: jobs.append(a[1]) or run(*a, **k))
    assert digests(prompts, "again", pdf_part(PDF)) == expected and not jobs


def test_a_long_pdf_needs_a_range(prompts):
    long = pdf_bytes(PAGES * 2)
    with pytest.raises(RequestError, match=r"4 pages \(max_pdf_pages\), not 8; choose"):
        digests(prompts, pdf_part(long))
    assert digests(prompts, pdf_part(long, pages="5-")) == digests(prompts, pdf_part(PDF))
    with pytest.raises(RequestError, match=r"\(max_images\), not 6, counting each page"):
        digests(prompts, pdf_part(PDF), pdf_part(PDF, pages="1-2"))


@pytest.mark.parametrize(
    ("cause", "part"),
    [
        ("locked", pdf_part(pdf_bytes(trailer=f"{LOCK} /ID [<00> <00>]"))),
        ("cut short", pdf_part(PDF[: len(PDF) * 3 // 4])),
        ("cut short", pdf_part(PDF + b"9 0 obj\n<< /An update")),
        ("damaged", pdf_part(b"%PDF-1.4\n" + bytes(99) + b"%%EOF")),
        ("damaged", pdf_part(PDF.replace(b"6 0 obj", b"? ? ???"))),
        ("not a PDF", pdf_part(encoded(photo("cat", (9, 9))))),
        ("not a PDF", pdf_part(b"")),
        ("aspect ratio", pdf_part(pdf_bytes(size=(3, 9000)))),
        ("page 5, but the PDF has 4", pdf_part(PDF, pages="2-5")),
        *(("pages must be", pdf_part(PDF, pages=bad)) for bad in ("0", "3-2", "", "a", [1], True)),
        ("no option 'page'", pdf_part(PDF, page=1)),
        ("no pages", pdf_part(pdf_bytes([]))),
        ("file_id", {"type": "file", "file": {"file_id": "file-1"}}),
        ("file.file_data", {"type": "file", "file": "a.pdf"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pdf_is_named(prompts, cause, part):
    with pytest.raises(RequestError, match=cause) as caught:
        digests(prompts, "read", part)
    assert caught.value.param == "messages[0].content[1]"
