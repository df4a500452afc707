import copy
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmserve.inputs import PromptBuilder, local_media
from mmserve.inputs.messages import MessageParser
from mmserve.models.model_config import load_model_config
from mmserve.request_errors import RequestError
from support.images import data_url, encoded, photo, summary, user_turn

CAT = photo("cat", (200, 130))


def loaded(messages):
    return local_media.load_media(MessageParser("qwen").parse(messages))


def three_pages():
    file = io.BytesIO()
    CAT.save(file, "TIFF", save_all=True, append_images=[CAT.rotate(90), CAT.rotate(180)])
    return file.getvalue()


@pytest.fixture(scope="module")
def builder(checkpoint):
    return PromptBuilder(load_model_config(str(checkpoint("qwen2_5_vl"))))


@pytest.fixture
def image_host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response({"/moved": 302, "/absent": 404}.get(self.path, 200))
            self.send_header("Location", "/cat")
            self.end_headers()
            if self.path == "/cat":
                self.wfile.write(encoded(CAT))
            elif self.path == "/pages":
                self.wfile.write(three_pages())
            elif self.path == "/stall":
                finished.wait(60)
            while self.path == "/drip" and not finished.wait(0.02):
                self.wfile.write(b".")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that gives up breaks the pipe
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


def test_every_source_gives_the_same_prompt(builder, image_host, tmp_path):
    file = tmp_path / "a cat.png"
    CAT.save(file)
    sources = [CAT, file, str(file), f"file://{file}", file.as_uri(), data_url(CAT)]
    sources += [f"{image_host}/cat", f"{image_host}/moved"]
    parts = [{"type": "image", "image": source} for source in sources]
    parts += [{"image": str(file)}, {"type": "image_url", "image_url": {"url": str(file)}}]
    system = {"role": "system", "content": "you are a cat"}
    expected = summary(builder.chat([system, user_turn(CAT, "what is this")]))
    for part in parts:
        messages = [system, user_turn(part, {"text": "what is this"})]
        before = copy.deepcopy(messages)
        assert summary(builder.chat(loaded(messages))) == expected
        assert messages == before


@pytest.mark.parametrize(
    "options",
    [{"max_pixels": 9000}, {"min_pixels": 90000}, {"resized_height": 280, "resized_width": 420}],
)
def test_size_options_reach_the_one_resize(builder, options):
    messages = loaded([user_turn({"type": "image", "image": CAT} | options)])
    expected = builder.chat([user_turn(CAT)], mm_processor_kwargs=options)
    assert summary(builder.chat(messages)) == summary(expected)
    assert summary(expected) != summary(builder.chat([user_turn(CAT)]))


def test_a_tiff_reaches_the_prompt_builder_with_all_its_pages(image_host, tmp_path):
    file = tmp_path / "scan.tiff"
    file.write_bytes(three_pages())
    for source in (file, file.as_uri(), f"{image_host}/pages"):
        (part,) = loaded([user_turn({"type": "image", "image": source})]).media
        assert part.source == three_pages()


def test_detail_is_kept(builder):
    url = {"url": data_url(photo("coffee")), "detail": "low"}
    messages = [user_turn({"type": "image_url", "image_url": url})]
    assert summary(builder.chat(loaded(messages))) == summary(builder.chat(messages))


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/absent", "404"), ("/stall", "timed out"), ("/drip", "took over"), ("/cat", "1,000 bytes")],
)
def test_failed_downloads(image_host, monkeypatch, path, cause):
    monkeypatch.setattr(local_media, "MAX_BYTES", 1000)
    if path in ("/stall", "/drip"):
        monkeypatch.setattr(local_media, "TIMEOUT_SECONDS", 1.0)
    with pytest.raises(RequestError, match=cause) as caught:
        loaded([user_turn("what is", {"type": "image", "image": image_host + path})])
    assert caught.value.param == "messages[0].content[1]"


def test_missing_file_and_video(tmp_path):
    with pytest.raises(RequestError, match=r"content\[0\].*No such file"):
        loaded([user_turn({"type": "image", "image": tmp_path / "absent.png"})])
    with pytest.raises(RequestError, match=r"content\[0\]: cannot load the video.*No such file"):
        loaded([user_turn({"type": "video", "video": tmp_path / "absent.mp4"})])


@pytest.mark.parametrize("messages", [None, [None], [user_turn({"type": "image"})]])
def test_malformed_messages_are_refused(builder, messages):
    with pytest.raises(RequestError):
        builder.chat(loaded(messages))
