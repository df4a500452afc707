"""The servers that tests share, and a web host for images. All are on loopback."""

import contextlib
import functools
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from tokenizers import Tokenizer

from support.images import encoded, photo
from support.server import DEADLINE_SECONDS, running_server


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="session")
def shared_server(checkpoint, media_folder):
    flags = ("--served-model-name", "org/tiny", "--max-total-tokens", 16384, "--device", "cpu")
    flags += ("--chat-template", "qwen2-vl", "--max-unread-chunks", 500, "--client-timeout", 600)
    flags += ("--allowed-media-networks", "127.0.0.1", "--fetch-timeout", DEADLINE_SECONDS)
    flags += ("--allowed-local-media-path", media_folder)
    with running_server(checkpoint("qwen2_vl"), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    with shared_server.left_healthy():
        yield shared_server


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return Tokenizer.from_file(str(checkpoint("qwen2_vl") / "tokenizer.json"))


@pytest.fixture
def force(tokenizer):
    """force("a") is a logit_bias under which the model writes only that token."""
    return lambda *tokens: {str(tokenizer.token_to_id(token)): 100 for token in tokens}


class ImageHost(ThreadingHTTPServer):
    """Serves `image`, well or badly by the path, and lists the paths asked for in `hits`."""

    num_zeros = 2**25

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ImageHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.image = encoded(photo("cat", (84, 56)))
        self.hits = []
        self.release = threading.Event()  # ends /stall and /drip

    @classmethod
    @functools.cache
    def zipped_zeros(cls):
        return gzip.compress(bytes(cls.num_zeros))


class ImageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        host.hits.append(self.path)
        path, _, argument = self.path.partition("?")
        with contextlib.suppress(ConnectionError):
            if path == "/stall":
                host.release.wait()
                self.reply(200, host.image)
            elif path == "/drip":
                self.reply(200, b"")
                while not host.release.wait(0.02):
                    self.wfile.write(b"x")
            elif path == "/endless":
                self.reply(200, b"")
                while not host.release.is_set():
                    self.wfile.write(bytes(2**16))
            elif path == "/zeros.gz":
                self.reply(200, host.zipped_zeros(), {"Content-Encoding": "gzip"})
            elif path == "/half":
                self.reply(200, host.image[:100], {"Content-Length": len(host.image)})
            elif path == "/to":
                self.reply(302, b"", {"Location": unquote(argument)})
            elif path == "/hops" and int(argument):
                self.reply(302, b"", {"Location": f"/hops?{int(argument) - 1}"})
            elif path == "/header":
                self.reply(200, host.image, {"Content-Security-Policy": "a" * int(argument)})
            elif path in ("/cat", "/hops") or path.startswith("/cat/"):
                self.reply(200, host.image, {"Content-Type": "text/plain"})
            else:
                self.reply(404 if path == "/missing" else 200, b"<html>Sorry</html>")

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def image_host():
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.release.set()
        host.shutdown()
