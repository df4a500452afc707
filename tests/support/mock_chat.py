"""A chat server on loopback that answers to a script, for testing the benchmark's client."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def chunk(finish_reason=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def usage(completion_tokens, **more):
    counts = {"prompt_tokens": 10, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": counts | more})


def words(*texts):
    """A whole stream, with one token in each chunk."""
    chunks = b"".join(chunk(content=text) for text in texts)
    return chunks + chunk("length") + usage(len(texts)) + b"data: [DONE]\n\n"


class MockChat(ThreadingHTTPServer):
    """`reply(number)` gives the status and the body for the request of that number, from 0."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = "mock"
        self.reply = lambda number: (200, words("a", "b"))
        self.bodies, self.keys = [], []
        self.lock = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = {"data": [{"id": self.server.model}]}
        self.answer(200 if self.path == "/v1/models" else 404, json.dumps(listing).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.bodies.append(body)
            self.server.keys.append(self.headers["authorization"])
        self.answer(*self.server.reply(number))

    def answer(self, status, body):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")  # read only with a status of 3xx
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def mock_chat():
    with MockChat() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
