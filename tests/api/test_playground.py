"""The playground, in headless Chromium against a real server."""

import base64
import json
import math
import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, chromium, needs_chromium
from support.media import encoded_video, media_url, pdf_bytes, pdf_part
from support.mock_chat import event
from support.server import image_part, running_server, stream_events, wait_for

pytestmark = needs_chromium

CHAT = "**/v1/chat/completions"
KEY = "playground-key"
MARKUP = '<img src="x"><b>bold</b>'
RED, BLUE = image_part(56, 56, "red"), image_part(84, 56, "blue")

# Returns false if the page took the event over. If not, a browser would open a dropped file.
DELIVER_FILE = """(target, [kind, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, {type}));
    const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
    return target.dispatchEvent(new (kind == "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""

# From here on the test writes each answer itself, through `stream`, at its own pace.
HOLD_ANSWERS = """() => {
    window.numSent = 0;
    window.fetch = async (path, {signal}) => {
        numSent++;
        signal.onabort = () => stream.error(signal.reason);
        const body = new ReadableStream({start: (controller) => (window.stream = controller)});
        return new Response(body.pipeThrough(new TextEncoderStream()));
    };
}"""
TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
SAVED = "sessionStorage.getItem('mmserve-playground /')"
COUNT_SAVED_FILES = """() => new Promise((done) => {
    indexedDB.open("mmserve-playground").onsuccess = ({target: {result: database}}) => {
        const count = database.transaction("urls").objectStore("urls").count();
        count.onsuccess = () => done(count.result);
    };
})"""

# As the release that wrote version 1 stored a picture.
SAVE_PICTURE_OF_VERSION_1 = """([id, url]) => new Promise((done) => {
    indexedDB.open("mmserve-playground", 1).onsuccess = ({target: {result: database}}) => {
        const transaction = database.transaction(["urls", "lastUses"], "readwrite");
        transaction.objectStore("urls").put(url, id);
        transaction.objectStore("lastUses").put(Date.now(), id);
        transaction.oncomplete = () => done();
    };
})"""
DROP_FILES_OF_SIZES = """(sizes) => {
    const dataTransfer = new DataTransfer();
    for (const [name, size] of Object.entries(sizes)) {
        const file = new File(["x"], name, {type: name.endsWith("avi") ? "video/x-msvideo" : ""});
        dataTransfer.items.add(Object.defineProperty(file, "size", {value: size}));
    }
    document.dispatchEvent(new DragEvent("drop", {dataTransfer, cancelable: true}));
}"""


def png_bytes(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def user(text, *pictures):
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}


def api_text(server, messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 12} | fields
    response = server.http.post("/v1/chat/completions", json=body).raise_for_status()
    return response.json()["choices"][0]["message"]["content"]


class Playground:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message", exact=True)
        self.error = page.get_by_role("alert")
        self.warning = page.get_by_role("status")
        self.attachments = page.get_by_label("Attached files").get_by_role("img")
        self.cards = page.get_by_label("Attached files").get_by_role("figure")
        self.answers = page.get_by_label("Answer", exact=True)
        self.content = self.answers.last.locator(".content")
        self.figures = self.answers.last.get_by_role("listitem")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, label, value):
        self.page.get_by_label(label).fill(str(value))

    def pick(self, name, data):
        with self.page.expect_file_chooser() as chooser:
            self.button("Add files").press("Enter")
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})

    def deliver(self, kind, name, data, mime_type="image/png"):
        assert not self.message.evaluate(DELIVER_FILE, [kind, name, mime_type, list(data)])

    def add_to_requests(self, **fields):
        """Steers the real model with fields that the page has no control for."""
        self.page.route(
            CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields)
        )

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def write(self, text):
        """Adds to an answer that is held by HOLD_ANSWERS."""
        chunk = {"choices": [{"delta": {"content": text}}], "usage": {"completion_tokens": 1}}
        self.page.evaluate("data => stream.enqueue(data)", f"data: {json.dumps(chunk)}\n\n")
        expect(self.content).to_contain_text(text)
        self.page.evaluate(TWO_FRAMES)

    def wait_for_saved_files(self, count):
        wait_for(lambda: self.page.evaluate(COUNT_SAVED_FILES) == count, "saved files")

    def ask(self, text):
        """Returns the text of the finished answer."""
        count = self.answers.count()
        self.send(text)
        expect(self.answers.nth(count)).to_have_attribute("aria-busy", "false")
        return self.content.text_content()


@pytest.fixture(scope="module")
def shared_server(checkpoint):
    """Stands in for the usual one here, to put the page behind a key."""
    flags = ("--max-total-tokens", 16384, "--device", "cpu")
    with running_server(checkpoint("qwen2_vl"), *flags, env={"MMSERVE_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """In every test the page asks no other origin, throws nothing and keeps to its policy."""
    with browser.new_context() as context:
        page = context.new_page()
        urls, exceptions, console = [], [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: exceptions.append(error))
        page.on("console", lambda message: console.append(message.text))
        yield page
    # The last two are the browser's own PDF viewer.
    allowed = (f"{server.url}/", f"blob:{server.url}/", "chrome://", "chrome-extension://")
    assert all(url.startswith(allowed) and "?" not in url for url in urls), urls
    assert not exceptions
    assert not [line for line in console if "Content Security Policy" in line]


@pytest.fixture
def ui(page, server):
    page.goto(server.url)
    ui = Playground(page)
    expect(ui.error).to_have_text("This server needs an API key.")
    ui.set("API key", KEY)
    ui.set("Temperature", 0)
    ui.set("Max tokens", 12)
    expect(page.get_by_role("banner")).to_contain_text(server.model)
    return ui


def test_a_chat_equals_the_apis_answers_and_new_chat_forgets_it(ui, server):
    ui.set("Temperature", 0.9)
    ui.set("Seed", 7)
    messages = []
    for text in ("tell me a story", "and one about a cat"):
        messages.append(user(text))
        expected = api_text(server, messages, temperature=0.9, seed=7)
        assert ui.ask(text) == expected
        messages.append({"role": "assistant", "content": expected})

    ui.button("New chat").click()
    expect(ui.answers).to_have_count(0)
    assert ui.ask("tell me a story") == messages[1]["content"]


def test_dropped_pasted_and_picked_files_are_sent_in_order_or_refused_by_name(ui, server):
    green = image_part(56, 84, "green")
    ui.deliver("drop", "dropped.png", png_bytes(RED))
    ui.deliver("paste", "unwanted.png", png_bytes(RED))
    ui.deliver("paste", "pasted.png", png_bytes(BLUE))
    ui.pick("picked.png", png_bytes(green))
    expect(ui.attachments).to_have_count(4)
    expect(ui.attachments.nth(2)).to_have_js_property("naturalWidth", 84)
    ui.button("Remove unwanted.png").click()

    with ui.page.expect_request(CHAT) as sent:
        answer = ui.ask("describe")
    messages = [user("describe", RED, BLUE, green)]
    assert sent.value.post_data_json["messages"] == messages
    assert answer == api_text(server, messages)
    expect(ui.attachments).to_have_count(0)
    expect(ui.page.get_by_label("Your message").get_by_role("img")).to_have_count(3)

    sizes = {"long.mp4": 96 * 2**20, "old.avi": 1, "fits.mp4": 96 * 2**20 - 1, "blank.pdf": 0}
    ui.page.evaluate(DROP_FILES_OF_SIZES, sizes)
    expect(ui.error).to_have_text(
        "long.mp4 is too large: it has 96 MiB, and must be under 96 MiB. "
        "old.avi is not a picture, a video (MP4, MOV, WebM, MKV) or a PDF. "
        "blank.pdf is empty."
    )
    expect(ui.cards).to_have_text([re.compile("fits.mp4")])


def test_videos_and_a_pdf_are_shown_sent_and_kept(page, server):
    page.add_init_script("Object.defineProperty(navigator, 'pdfViewerEnabled', {value: false})")
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "mock"}]}))
    page.goto(server.url)
    ui = Playground(page)
    video, pdf = encoded_video(container="matroska", codec="libvpx-vp9"), pdf_bytes()

    param = "messages[0].content[0]"
    refusal = {"error": {"message": f"{param}: pages must be numbers", "param": param}}
    page.route(CHAT, lambda route: route.fulfill(status=400, json=refusal))
    ui.deliver("drop", "document.pdf", pdf, "application/pdf")
    ui.set("Pages of document.pdf", "last")
    ui.send("describe")
    expect(ui.error).to_have_text("The server answered 400: document.pdf: pages must be numbers")
    expect(page.locator("#attachments [aria-invalid] input")).to_have_value("last")
    ui.set("Pages of document.pdf", " 2 , 1-1")
    expect(ui.error).to_be_empty()

    ui.deliver("drop", "cat.MKV", video, "")
    ui.deliver("paste", f"{MARKUP}.mov", b"an unknown codec", "application/octet-stream")
    ui.wait_for_saved_files(3)
    page.reload()
    chunk = {"choices": [{"delta": {"content": "A cat"}}], "usage": {"completion_tokens": 1}}
    page.route(CHAT, lambda route: route.fulfill(body=event(chunk) + b"data: [DONE]\n\n"))
    expect(ui.cards).to_have_count(3)
    with page.expect_request(CHAT) as sent:
        ui.message.press("Enter")
    urls = [
        media_url(video).replace("mp4", "x-matroska", 1),
        media_url(b"an unknown codec").replace("mp4", "quicktime", 1),
    ]
    videos = [{"type": "video_url", "video_url": {"url": url}} for url in urls]
    question = user("describe", pdf_part(pdf, pages="2,1-1"), *videos)
    assert sent.value.post_data_json["messages"] == [question]

    cards = page.get_by_label("Your message").get_by_role("figure")
    expect(cards).to_have_text(
        [
            "No preview in this browserdocument.pdfPDF, 1 KiBPages: 2,1-1",
            f"cat.MKVVideo, {math.ceil(len(video) / 1024)} KiB",
            f"No preview in this browser{MARKUP}.movVideo, 1 KiB",
        ]
    )
    expect(cards.locator("video[controls]")).to_have_js_property("videoWidth", 96)


def test_markup_stays_text(ui, force):
    ui.deliver("drop", MARKUP, b"words", "text/plain")
    expect(ui.error).to_have_text(
        f"{MARKUP} is not a picture, a video (MP4, MOV, WebM, MKV) or a PDF."
    )

    ui.message.focus()
    ui.deliver("drop", f"{MARKUP}.pdf", f"<!doctype html>{MARKUP}".encode(), "text/html")
    expect(ui.cards).to_contain_text(f"{MARKUP}.pdf")
    if ui.page.evaluate("navigator.pdfViewerEnabled"):
        frame = ui.cards.locator("iframe")
        expect(frame).to_have_js_property("contentDocument.contentType", "application/pdf")
        # The viewer does this when it reports the damage.
        frame.evaluate("frame => frame.contentWindow.focus()")
        expect(ui.message).to_be_focused()
    ui.button(f"Remove {MARKUP}.pdf").click()

    ui.add_to_requests(logit_bias=force("<tool_call>"))
    assert ui.ask(MARKUP) == "<tool_call>" * 12
    expect(ui.page.get_by_label("Your message")).to_have_text(MARKUP)

    ui.add_to_requests(model=MARKUP)
    ui.send("hello")
    expect(ui.error).to_contain_text(f"404: The model `{MARKUP}` does not exist")


def test_drafted_tokens_are_marked_and_counted(ui, force):
    ui.add_to_requests(logit_bias=force("Ġcat"))
    ui.set("Max tokens", 40)
    with ui.page.expect_response(CHAT) as response:
        assert ui.ask("hello") == " cat" * 40
    *chunks, last = stream_events(response.value.text())
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["tokens"]]
    shown = ui.content.evaluate(
        "node => [...node.childNodes].map(n => ({text: n.textContent, drafted: !!n.className}))"
    )
    assert shown == tokens

    marks = ui.content.locator(".drafted")
    usage = last["usage"]
    accepted = usage["completion_tokens_details"]["accepted_prediction_tokens"]
    drafted = accepted + usage["completion_tokens_details"]["rejected_prediction_tokens"]
    assert 0 < marks.count() == accepted < 40
    figures = ui.figures.all_text_contents()
    assert re.fullmatch(r"[\d.]+ m?s to first token", figures[0])
    assert re.fullmatch(r"[\d.]+ tokens/s", figures[1])
    tokens_a_step = float(figures[2].removesuffix(" tokens/step"))
    assert tokens_a_step == pytest.approx(40 / usage["completion_tokens_wo_jump_forward"], abs=0.01)
    assert figures[3:] == [
        "40 tokens",
        f"{accepted} of {drafted} drafted tokens accepted",
        "Cut off at the token limit",
    ]

    expect(marks.first).to_have_css("text-decoration-line", "underline")
    ui.page.get_by_label("Mark drafted tokens").uncheck()
    expect(marks.first).to_have_css("text-decoration-line", "none")


def test_reasoning_is_shown_apart_with_its_marks_and_is_not_sent_back(ui):
    # The tiny model does not reason, so this stream is written out. Drafted tokens end in "*".
    steps = [
        ({"content": ""}, ["<think>"]),
        ({"reasoning_content": "a 🐈*"}, ["a", " 🐈*", "</th"]),
        ({"content": "cat* a"}, ["ink>", "\n\n", "cat*", " a"]),
    ]
    body = ""
    for count, (delta, texts) in enumerate(steps, 1):
        tokens = [{"text": text, "drafted": text.endswith("*")} for text in texts]
        chunk = {"choices": [{"delta": delta, "tokens": tokens}]}
        body += f"data: {json.dumps(chunk | {'usage': {'completion_tokens': count}})}\n\n"
    ui.page.route(CHAT, lambda route: route.fulfill(body=body + "data: [DONE]\n\n"))

    assert ui.ask("hello") == "cat* a"
    assert ui.answers.locator(".reasoning .text").text_content() == "a 🐈*"
    assert ui.answers.locator(".drafted").all_text_contents() == [" 🐈*", "cat*"]
    with ui.page.expect_request(CHAT) as sent:
        ui.ask("go on")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "cat* a"}


def test_an_answer_keeps_to_the_schema(ui):
    schema = {"type": "object", "properties": {"pet": {"enum": [MARKUP]}}, "required": ["pet"]}
    ui.set("JSON schema", json.dumps(schema | {"additionalProperties": False}))
    ui.set("Max tokens", 200)
    assert json.loads(ui.ask("hello")) == {"pet": MARKUP}

    ui.set("JSON schema", '{"type": "float"}')
    ui.send("again")
    expect(ui.error).to_contain_text(re.compile("400: .*float"))
    expect(ui.message).to_have_value("again")
    field = ui.page.get_by_label("JSON schema")
    expect(field).to_have_attribute("aria-invalid", "true")
    ui.message.fill("another message does not mend it")
    expect(ui.error).to_contain_text("float")
    field.fill('{"type": "number"}')
    expect(ui.error).to_be_empty()
    expect(field).not_to_have_attribute("aria-invalid", "true")


def test_a_wrong_key_is_asked_for_again(ui, server):
    key = ui.page.get_by_label("API key")
    key.fill("wrong")
    key.press("Enter")  # would submit a plain form, and put its fields in the URL
    expect(ui.error).to_have_text("The server refused this API key.")
    with ui.page.expect_response(CHAT):
        ui.send("hello")
    expect(key).to_have_attribute("aria-invalid", "true")
    ui.page.keyboard.type(" there")
    expect(ui.message).to_have_value("hello there")
    expect(key).to_have_value("wrong")

    key.fill(KEY)
    assert ui.ask("hello") == api_text(server, [user("hello")])
    assert ui.page.url == f"{server.url}/"


def test_stop_frees_the_engine_and_keeps_the_partial_answer(ui, server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    ui.add_to_requests(ignore_eos=True)
    ui.set("Max tokens", 4000)
    ui.set("Temperature", 100)  # no draft is accepted, so the answer takes thousands of steps
    # Playwright forwards the request only while the test is inside one of its calls.
    with server.engine_paused(), ui.page.expect_response(CHAT):
        ui.send("hello")
    server.wait_for_metric("num_requests_running", 1)
    with server.engine_paused():
        expect(ui.figures.first).to_be_visible()
        ui.button("Stop").click()
        expect(ui.figures.last).to_have_text("Stopped")
    server.wait_for_metric("request_success_total", aborted + 1, finished_reason="abort")
    server.wait_until_idle()

    partial = {"role": "assistant", "content": ui.content.text_content()}
    ui.set("Max tokens", 2)
    with ui.page.expect_request(CHAT) as sent:
        ui.ask("go on")
    assert sent.value.post_data_json["messages"] == [user("hello"), partial, user("go on")]


def test_escape_before_the_first_token_hands_the_draft_back(ui, server):
    with server.engine_paused():
        ui.send("hello")
        expect(ui.answers).to_have_count(1)
        ui.message.fill("typed meanwhile")
        ui.message.press("Escape")
        expect(ui.message).to_have_value("hello\ntyped meanwhile")
    expect(ui.answers).to_have_count(0)
    expect(ui.error).to_have_count(1)
    expect(ui.error).to_be_empty()


def test_a_refused_request_keeps_the_draft_and_stays_out_of_the_history(ui, server):
    history = [user("hello"), {"role": "assistant", "content": ui.ask("hello")}]
    for name in ("first", "second", "broken", "fourth"):
        ui.deliver("drop", f"{name}.png", b"not a picture" if name == "broken" else png_bytes(RED))
    ui.send("describe")
    expect(ui.error).to_contain_text("The server answered 400: broken.png")
    expect(ui.message).to_have_value("describe")
    expect(ui.attachments).to_have_count(4)
    expect(ui.answers).to_have_count(1)
    expect(ui.page.locator("#attachments [aria-invalid] img")).to_have_attribute(
        "alt", "broken.png"
    )

    ui.button("Remove first.png").click()
    expect(ui.error).to_contain_text("broken.png")
    ui.button("Remove broken.png").click()
    expect(ui.error).to_be_empty()
    assert ui.ask("describe") == api_text(server, [*history, user("describe", RED, RED)])


def test_a_broken_connection_or_stream_keeps_the_draft(ui):
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "remove one, or press New chat": lambda route: route.fulfill(status=413, body="Too large"),
        "502": lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
        "closed before the answer ended": lambda route: route.fulfill(body='data: {"cho'),
        "the engine died": lambda route: route.fulfill(
            body='data: {"error": {"message": "the engine died"}}\n\ndata: [DONE]\n\n'
        ),
    }
    for reason, fail in failures.items():
        ui.page.route(CHAT, fail)
        ui.send("hello")
        expect(ui.error).to_contain_text(reason)
        expect(ui.message).to_have_value("hello")


def test_a_narrow_screen_fits_and_unfolds_a_bad_setting(ui):
    ui.set("JSON schema", "{")
    ui.page.set_viewport_size({"width": 320, "height": 640})
    schema = ui.page.get_by_label("JSON schema")
    expect(schema).to_be_hidden()
    ui.send("w" * 200)
    expect(ui.error).to_contain_text("JSON schema: This is not valid JSON")
    expect(schema).to_be_focused()

    schema.clear()
    ui.ask("w" * 200)
    for node in (ui.page.locator("html"), ui.page.get_by_role("log")):
        assert node.evaluate("node => node.scrollWidth") <= 320
    expect(ui.button("Send")).to_be_in_viewport(ratio=1)


def test_a_double_click_is_one_action(ui):
    ui.page.set_viewport_size(PHONE)
    ui.page.evaluate(HOLD_ANSWERS)

    def click_twice(name):
        """A double click, then a click too late to count as a part of it."""
        box = ui.button(name).bounding_box()
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        ui.page.mouse.dblclick(*middle, delay=30)
        ui.page.mouse.click(*middle)

    ui.message.fill("hello")
    click_twice("Send")
    ui.write("Once upon")
    expect(ui.answers).to_have_attribute("aria-busy", "true")

    ui.page.keyboard.type("half a mess")
    click_twice("Stop")
    expect(ui.figures.last).to_have_text("Stopped")
    expect(ui.message).to_have_value("half a mess")
    expect(ui.message).to_be_focused()
    assert ui.page.evaluate("numSent") == 1

    for name in ("a.png", "b.png"):
        ui.deliver("drop", name, png_bytes(RED))
    expect(ui.attachments).to_have_count(2)
    ui.button("Remove a.png").dblclick(delay=30)
    expect(ui.attachments).to_have_attribute("alt", "b.png")


def test_the_view_follows_the_answer_until_the_reader_scrolls_up(ui):
    def below():
        ui.page.evaluate(TWO_FRAMES)
        log = ui.page.get_by_role("log")
        return log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight")

    ui.page.evaluate(HOLD_ANSWERS)
    ui.send("hello")
    ui.write("a\n" * 60)
    ui.deliver("drop", "a.png", png_bytes(RED))
    expect(ui.attachments).to_have_count(1)
    assert below() < 2
    ui.write("b\n" * 5)
    assert below() < 2
    ui.message.fill("line\n" * 6)
    assert below() < 2
    ui.button("Remove a.png").click()
    ui.page.set_viewport_size(PHONE)
    ui.write("c\n" * 5)
    assert below() < 2

    ui.page.get_by_role("log").evaluate("log => log.scrollBy(0, -300)")
    ui.page.evaluate(TWO_FRAMES)
    ui.write("d\n" * 5)
    assert below() > 300


def test_an_answer_that_breaks_off_is_kept_and_marked(ui):
    endings = {
        "stream.error(new TypeError())": "The connection closed",
        "stream.close()": "The connection closed",
        """stream.enqueue('data: {"error": {"message": "stopping"}}\\n\\n')""": "stopping",
    }
    ui.page.evaluate(HOLD_ANSWERS)
    for ending, reason in endings.items():
        ui.send("hello")
        ui.write("Once upon")
        ui.page.evaluate(ending)
        expect(ui.figures.last).to_have_text("Interrupted before the end")
        expect(ui.error).to_contain_text(reason)
        expect(ui.message).to_be_empty()
    expect(ui.answers.locator(".content")).to_have_text(["Once upon"] * 3)


def test_reload_and_back_keep_the_chat_the_draft_and_the_settings(ui, server, force):
    ui.add_to_requests(logit_bias=force("Ġcat"))
    ui.set("Seed", 7)
    ui.page.get_by_label("Keep the key").check()
    ui.deliver("drop", "red.png", png_bytes(RED))
    answer = {"role": "assistant", "content": ui.ask(MARKUP)}
    shown = ui.page.get_by_role("log").inner_html()
    ui.deliver("drop", "blue.png", png_bytes(BLUE))
    ui.wait_for_saved_files(2)
    ui.message.fill("and this")

    def leave_and_come_back():
        ui.page.goto(f"{server.url}/health")
        ui.page.go_back()

    for visit in (ui.page.reload, leave_and_come_back):
        visit()
        expect(ui.answers).to_have_count(1)
        assert ui.page.get_by_role("log").inner_html() == shown
        expect(ui.message).to_have_value("and this")
        expect(ui.warning).to_be_empty()

    with ui.page.expect_request(CHAT) as sent:
        ui.ask("and this")
    body = sent.value.post_data_json
    assert body["messages"] == [user(MARKUP, RED), answer, user("and this", BLUE)]
    assert (body["seed"], body["temperature"], body["max_tokens"]) == (7, 0, 12)

    ui.button("New chat").click()
    ui.wait_for_saved_files(0)
    assert "cat" not in ui.page.evaluate(SAVED)


def test_a_reload_in_mid_answer_keeps_the_text_so_far_and_not_the_key(ui, server):
    with server.engine_paused():
        ui.send("hello")
        expect(ui.answers).to_have_count(1)
        ui.page.reload()
        expect(ui.message).to_have_value("hello")
    assert KEY not in ui.page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    expect(ui.error).to_have_text("This server needs an API key.")

    ui.page.evaluate(HOLD_ANSWERS)
    ui.send("hello")
    ui.write("Once upon")
    ui.page.reload()
    expect(ui.content).to_have_text("Once upon")
    expect(ui.figures.last).to_have_text("Interrupted before the end")


def open_with_saved_chat(page, server, text):
    page.goto(f"{server.url}/health")
    page.evaluate("text => sessionStorage.setItem('mmserve-playground /', text)", text)
    page.goto(server.url)
    return Playground(page)


def test_a_chat_of_version_1_opens_whole_or_names_a_missing_picture(page, server):
    saved = Path(__file__).with_name("playground_chat_v1.json").read_text()
    ui = open_with_saved_chat(page, server, saved)
    expect(ui.warning).to_have_text("Not restored, and no longer sent to the model: cat.png.")
    expect(page.get_by_label("Your message")).to_have_text("What is this?")
    expect(ui.answers.locator(".reasoning .text")).to_have_text("Whiskers.")
    expect(ui.content).to_have_text("A cat")
    expect(ui.content.locator(".drafted")).to_have_text("cat")
    expect(ui.figures).to_have_text(["2 tokens", "Cut off at the token limit"])
    expect(ui.message).to_have_value("And its name?")
    expect(page.get_by_label("Temperature")).to_have_value("0.5")

    page.evaluate(SAVE_PICTURE_OF_VERSION_1, ["1-2-3-4", RED["image_url"]["url"]])
    open_with_saved_chat(page, server, saved)
    expect(page.get_by_alt_text("cat.png")).to_have_js_property("naturalWidth", 56)
    page.reload()
    expect(ui.message).to_have_value("And its name?")
    assert json.loads(page.evaluate(SAVED))["version"] == 2
    expect(ui.warning).to_be_empty()
    with page.expect_request(CHAT) as sent:
        ui.message.press("Enter")
    history = [user("What is this?", RED), {"role": "assistant", "content": "A cat"}]
    assert sent.value.post_data_json["messages"] == [*history, user("And its name?")]


def test_a_chat_that_cannot_be_read_is_not_written_over(page, server):
    for saved in ('{"version": 3, "chats": []}', '{"version": 1, "tur'):
        ui = open_with_saved_chat(page, server, saved)
        expect(ui.warning).to_contain_text("The saved chat cannot be restored")
        ui.message.fill("hello")
        page.reload()
        expect(ui.warning).to_contain_text("until you press New chat")
        assert page.evaluate(SAVED) == saved

    ui.button("New chat").click()
    expect(ui.warning).to_be_empty()
    assert json.loads(page.evaluate(SAVED))["turns"] == []


def test_a_full_store_is_named_until_there_is_room(ui, server, tmp_path):
    ui.page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) {
            try { sessionStorage.setItem(`filler ${size}`, "x".repeat(size)); } catch {}
        }
    }""")
    ui.ask("hello " * 20)
    expect(ui.warning).to_contain_text("This chat cannot be saved")
    ui.page.evaluate("sessionStorage.clear()")
    ui.message.fill("more")
    expect(ui.warning).to_be_empty()
    assert "hello" in ui.page.evaluate(SAVED)

    quota = {"origin": server.url, "quotaSize": 2**19}
    ui.page.context.new_cdp_session(ui.page).send("Storage.overrideQuotaForOrigin", quota)
    ui.deliver("drop", "red.png", png_bytes(RED))
    ui.wait_for_saved_files(1)
    (tmp_path / "long.mp4").write_bytes(random.Random(0).randbytes(2**20))
    ui.page.locator("#picker").set_input_files(tmp_path / "long.mp4")
    expect(ui.warning).to_have_text(
        "long.mp4 cannot be saved, so a reload loses it. The browser has no room for it."
    )
    ui.page.reload()
    expect(ui.warning).to_have_text("Not restored, and no longer sent to the model: long.mp4.")
    expect(ui.attachments).to_have_attribute("alt", "red.png")
    expect(ui.answers).to_have_count(1)


def test_the_chat_works_where_a_store_is_blocked(page, server):
    blocked = "{get() { throw new DOMException('Access is denied.', 'SecurityError'); }}"
    ui, expected = Playground(page), api_text(server, [user("hello", RED)])
    for store, lost in (("indexedDB", "red.png"), ("sessionStorage", "This chat")):
        page.add_init_script(f"Object.defineProperty(window, '{store}', {blocked})")
        page.goto(server.url)
        for label, value in (("API key", KEY), ("Temperature", 0), ("Max tokens", 12)):
            ui.set(label, value)
        ui.deliver("drop", "red.png", png_bytes(RED))
        assert ui.ask("hello") == expected
        expect(ui.warning).to_contain_text(f"{lost} cannot be saved")
