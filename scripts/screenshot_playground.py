"""Holds a short chat in a running server's playground and writes docs/playground.png.

Needs the dev extra, and Chromium on PATH.
"""

import argparse
import io
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image
from playwright.sync_api import Page, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
PHOTO = ROOT / "datasets/photos/coffee.png"
OUTPUT = ROOT / "docs/playground.png"
QUESTION = "Describe this picture in detail."
WIDTH, HEIGHT = 1120, 640
MAX_BYTES = 300_000
ANSWER_TIMEOUT_MS = 300_000


def loopback_url(url: str) -> str:
    if urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"):
        raise argparse.ArgumentTypeError("give a loopback URL, such as http://127.0.0.1:8000")
    return url


def chat(page: Page) -> None:
    page.get_by_label("Temperature").fill("0")
    page.locator("#picker").set_input_files(PHOTO)
    page.get_by_label("Message", exact=True).fill(QUESTION)
    page.keyboard.press("Enter")
    page.locator(".answer[aria-busy=false], #error:not(:empty)").wait_for(timeout=ANSWER_TIMEOUT_MS)
    if error := page.locator("#error").text_content():
        raise SystemExit(error)


def grow_to_fit(page: Page) -> None:
    """Makes the window tall enough to show the statistics under the answer."""
    hidden = page.locator("#scroller").evaluate("node => node.scrollHeight - node.clientHeight")
    page.set_viewport_size({"width": WIDTH, "height": HEIGHT + hidden})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", type=loopback_url, help="where the server listens")
    url = parser.parse_args().url
    if not (chromium := shutil.which("chromium")):
        raise SystemExit("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.goto(url)
        chat(page)
        grow_to_fit(page)
        screenshot = Image.open(io.BytesIO(page.screenshot()))
    png = io.BytesIO()
    screenshot.convert("RGB").save(png, "PNG", optimize=True)
    if png.tell() > MAX_BYTES:
        raise SystemExit(f"the screenshot has {png.tell():,} bytes; the limit is {MAX_BYTES:,}")
    OUTPUT.write_bytes(png.getvalue())
    print(f"Wrote {OUTPUT} ({png.tell():,} bytes)")


if __name__ == "__main__":
    main()
