"""The page of plots, in headless Chromium."""

import datetime
from pathlib import Path

import pytest

from mmserve.api.bench.options import Load
from mmserve.api.bench.results import read_runs, to_json
from mmserve.api.bench.sweeps import labels
from support.browser import PHONE, chromium, needs_chromium

pytestmark = needs_chromium

STORED = Path(__file__).with_name("results_v1.json")

# The numbers that are split over lines, off the screen, too small to read, or over another.
CUT_NUMBERS = r"""() => {
    const cut = [], boxes = [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let text; (text = texts.nextNode()); ) {
        if (text.parentElement.closest("g")) continue; // dots may lie on one another
        for (const match of text.data.matchAll(/\d([\d,.]*\d)?/g)) {
            const range = new Range();
            range.setStart(text, match.index);
            range.setEnd(text, match.index + match[0].length);
            const [a, ...rest] = range.getClientRects();
            if (!a) continue;
            const overlaps = boxes.some((b) =>
                a.left < b.right - 1 && b.left < a.right - 1 &&
                a.top < b.bottom - 1 && b.top < a.bottom - 1);
            const isOutside = a.left < 0 || a.right > document.documentElement.clientWidth;
            if (rest.length || isOutside || a.height < 12 || overlaps) cut.push(match[0]);
            boxes.push(a);
        }
    }
    return [cut, boxes.length];
}"""


def sweep(loads, day=1, slowness=1, **fields):
    """Runs whose throughput and latency grow with their load."""
    first, runs = read_runs(STORED)[0], []
    for load in loads:
        run = first.model_copy(deep=True, update={"load": load} | fields)
        size = load.max_concurrency
        run.started = datetime.datetime(2026, 1, day, tzinfo=datetime.UTC)
        run.figures.tokens_per_second = 700.0 * size
        for spread in (run.figures.ttft, run.figures.end_to_end):
            spread.p50, spread.p90, spread.p99 = (slowness * size * x for x in (1.1, 2.2, 3.3))
        for request in run.requests:
            request.first_token *= slowness * size
        runs.append(run)
    return runs


def at_a_time(*limits):
    return [Load(max_concurrency=limit) for limit in limits]


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def show(page, bench, tmp_path):
    """Saves each list of runs under its name, and opens the page of them all."""

    def show(**files):
        for name, runs in files.items():
            (tmp_path / f"{name}.json").write_text(to_json(runs))
        bench(*(tmp_path / f"{name}.json" for name in files), "--html", tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())

    return show


def lines(page, title):
    """Each one's colour and x positions, by its label in the plot's legend."""
    section = page.locator("section", has=page.get_by_role("heading", name=title))
    drawn = section.locator("polyline").evaluate_all(
        "all => all.map(l => [getComputedStyle(l).stroke, [...l.points].map(p => p.x)])"
    )
    keys = section.locator(".stroke").evaluate_all(
        "all => all.map(key => getComputedStyle(key).borderTopColor)"
    )
    names = [name.strip() for name in section.get_by_role("listitem").all_inner_texts()]
    assert keys == [colour for colour, _ in drawn]
    assert len(set(keys)) == len(set(names)) == len(drawn)
    return {name: xs for name, (_, xs) in zip(names, drawn, strict=True)}


def test_each_run_of_a_sweep_has_its_own_label_and_line(page, show):
    limits = [5, 1, 12, *range(2, 5), *range(6, 12)]
    show(today=sweep(at_a_time(*limits)))
    assert list(lines(page, "First tokens")) == [f"tiny, {limit} at a time" for limit in limits]
    (xs,) = lines(page, "Latency against").values()
    assert xs == sorted(xs) and len(xs) == page.locator("circle").count() == 12


@pytest.mark.parametrize("later", [(1, 4), (2, 8)])
def test_two_files_from_one_server_are_two_lines(page, show, later):
    show(before=sweep(at_a_time(1, 4)), after=sweep(at_a_time(*later), day=2))
    assert list(lines(page, "Latency against")) == ["tiny, before.json", "tiny, after.json"]
    assert len(lines(page, "First tokens")) == 4


def test_a_sweep_of_rates_and_concurrency_has_a_line_for_each_rate(page, show):
    show(today=sweep([Load(rate, limit) for rate in (2, None) for limit in (1, 4)]))
    assert list(lines(page, "Latency against")) == ["tiny, 2 a second", "tiny, all at once"]


def test_sweeps_in_one_file_are_told_apart():
    loads = at_a_time(1, 4)
    assert labels(sweep(loads) + sweep(loads, name="peer"))[1:3] == ["tiny", "peer"]
    assert labels(sweep(loads) + sweep(loads, model="big"))[1:3] == ["tiny, tiny", "tiny, big"]
    assert labels(sweep(loads) + sweep(loads, day=2))[2] == "tiny, 2026-01-02 00:00:00 UTC"
    assert labels(sweep(loads) * 2) == ["tiny #1", "tiny #1", "tiny #2", "tiny #2"]


def test_no_number_is_cut_at_any_width(page, show):
    name, loads = "gpu-host.example.internal:8000/" + "proxy" * 12, at_a_time(1, 16, 64)
    show(a=sweep(loads, slowness=9, name=name), b=sweep(loads, name="127.0.0.1:8000"))
    for width in (320, PHONE["width"], 768, 1000, 1440):
        page.set_viewport_size(PHONE | {"width": width})
        cut, count = page.evaluate(CUT_NUMBERS)
        assert (cut, count > 200) == ([], True), width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
