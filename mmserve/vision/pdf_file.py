"""Reads a client's PDF with PDFium. It runs only in a DecodePool's process."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import IO

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from mmserve.request_errors import RequestError

_HEAD_BYTES, _TAIL_BYTES = 1024, 2**20  # Other programs may add bytes before and after a PDF.
_OBJECT = re.compile(rb"[0-9] [0-9] obj")
_WHITE = 255, 255, 255, 255


def probe(
    file: IO[bytes], ranges: Sequence[tuple[int, int | None]], max_pages: int
) -> Iterator[tuple[int, tuple[float, float]]]:
    """The index and upright size of each page in `ranges`, which count from 1 and are inclusive."""
    document = _open(file)
    total = len(document)
    if (highest := max(last or first for first, last in ranges)) > total:
        raise RequestError(f"pages asks for page {highest}, but the PDF has {total}")
    selections = [range(first - 1, last or total) for first, last in ranges]
    if (count := sum(map(len, selections))) > max_pages:
        raise RequestError(
            f"a PDF may give {max_pages} pages (max_pdf_pages), not {count}; choose some with "
            f'pages, such as "1-{max_pages}"'
        )
    for selection in selections:
        for index in selection:
            yield index, document.get_page_size(index)


def render(file: IO[bytes], pages: Sequence[tuple[int, tuple[int, int]]]) -> Iterator[Image.Image]:
    """Draws each page, with its annotations and form fields, at a width and height in pixels."""
    document = _open(file)
    document.init_forms()
    for index, size in pages:
        page = document[index]
        # PdfPage.render takes one scale for both sides, and a model rounds each side by itself.
        bitmap = pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect(_WHITE, 0, 0, *size)
        target = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*target)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *target)
        yield bitmap.to_pil().convert("RGB")
        page.close()


def _open(file: IO[bytes]) -> pdfium.PdfDocument:
    file.seek(0)
    if b"%PDF" not in file.read(_HEAD_BYTES):
        raise RequestError(
            "the file is not a PDF; send an image as image_url, and a video as video_url"
        )
    # PDFium would repair a file that is cut short, and draw what is missing as blank pages.
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    _, end, rest = file.read().rpartition(b"%%EOF")
    if not end or _OBJECT.search(rest):
        raise RequestError("the file is damaged or cut short (its end is missing)")
    try:
        return pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise RequestError("the PDF is locked; send a copy without its password") from error
        if error.err_code == raw.FPDF_ERR_SUCCESS:
            raise RequestError("the PDF has no pages") from error
        raise
