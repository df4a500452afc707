"""Writes the pages that Granite-Docling's head was trained and tested on. Needs Debian 12."""

import argparse
import gzip
import json
import random
from itertools import chain, islice, zip_longest
from pathlib import Path

import debian
import pypdfium2

# Manuals, and papers on statistics, biology, medicine and economics. No package is in both lists.
TRAINING_PACKAGES = """
    debian-edu-doc-en debian-policy debian-reference-en developers-reference glpk-doc gnuplot-doc
    gretl-doc gri-pdf-doc ledger mrbayes-doc octave-doc r-bioc-edger r-bioc-limma r-cran-aer
    r-cran-epi r-cran-lme4 r-cran-metafor r-cran-psych r-cran-psychtools r-cran-sandwich
    r-cran-spatstat r-cran-strucchange r-cran-surveillance r-cran-survey r-cran-survival r-cran-vcd
    r-cran-vegan r-cran-zoo r-doc-pdf
"""
TEST_PACKAGES = "debian-faq hmmer-doc r-cran-amelia r-cran-coin r-cran-forecast r-cran-pscl"
PROMPT = "Convert this page to docling."
LONGER_SIDE = 2048  # pixels, as the server draws a PDF's page for this model


def english_pages(folder: Path, rng: random.Random) -> list[pypdfium2.PdfPage]:
    """In random order. Counting a common word leaves out indexes, covers and translations."""
    files = [*folder.rglob("*.pdf"), *folder.rglob("*.pdf.gz")]
    contents = {
        (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()): None
        for file in sorted(files)
        if not file.is_symlink()
    }
    pages = [page for content in contents for page in pypdfium2.PdfDocument(content)]
    pages = [page for page in pages if page.get_textpage().get_text_range().count(" the ") >= 10]
    return rng.sample(pages, len(pages))


def write_requests(packages: list[str], count: int, file: Path, max_tokens: int) -> None:
    """The packages take turns, so that no long manual crowds out the rest."""
    rng, folder = random.Random(0), file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    with debian.unpacked(packages) as root, file.open("w") as out:
        turns = zip_longest(*(english_pages(root / package, rng) for package in packages))
        pages = (page for page in chain.from_iterable(turns) if page is not None)
        for number, page in enumerate(islice(pages, count)):
            name = f"{folder.name}/{number:04}.png"
            page.render(scale=LONGER_SIDE / max(page.get_size())).to_pil().save(file.parent / name)
            parts = [{"type": "image", "image": name}, {"type": "text", "text": PROMPT}]
            request = {"messages": [{"role": "user", "content": parts}], "temperature": 0}
            print(json.dumps(request | {"max_tokens": max_tokens}), file=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    write_requests(TRAINING_PACKAGES.split(), 480, out / "training.jsonl", max_tokens=1024)
    write_requests(TEST_PACKAGES.split(), 12, out / "test.jsonl", max_tokens=2048)


if __name__ == "__main__":
    main()
