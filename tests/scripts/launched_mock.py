"""A server for compare.py to start: HOST PORT FOLDER. It notes its start in FOLDER/starts.

It fails each request after the first FAIL_AFTER, and has a child that would outlive it."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from support.mock_chat import words


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "mock"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        bodies.append(body)
        if len(bodies) > float(os.environ.get("FAIL_AFTER", "inf")):
            return self.answer(500, b"broken")
        return self.answer(200, words(*"a" * body["max_completion_tokens"]))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)


host, port, folder = sys.argv[1:]
bodies = []
child = subprocess.Popen(["sleep", "600"])
with Path(folder, "starts").open("a") as file:
    start = {"label": os.environ["LABEL"], "host": host, "pids": [os.getpid(), child.pid]}
    print(json.dumps(start), file=file)
ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
