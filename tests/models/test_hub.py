"""What the hub's refusals look like, from a mock of it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from mmserve.config import ConfigError
from mmserve.models.model_config import load_model_config
from mmserve.spec.head_files import find_head


class Refuser(BaseHTTPRequestHandler):
    """As the hub does for a gated model, it may list the files that it then refuses."""

    def do_GET(self):
        status, code, reason, lists_files = self.server.refusal
        body = None
        if lists_files and self.path.startswith("/api/"):
            status, body = 200, {"id": "some/model", "sha": "a" * 40}
            body["siblings"] = [{"rfilename": "config.json"}]
            if "/tree/" in self.path:
                body = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        self.send_response(status)
        if body is None:
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", reason)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body or {"error": reason}).encode())

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("load", [load_model_config, find_head])
@pytest.mark.parametrize(
    ("status", "code", "reason", "lists_files"),
    [
        (401, "GatedRepo", "This model is for those who signed its terms.", True),
        (403, "GatedRepo", "Your request is yet to be reviewed.", True),
        (403, "Forbidden", "This token may not read gated models.", True),
        (401, "RepoNotFound", "Nobody is logged in.", False),
        (404, "RepoNotFound", "There is no such model.", False),
    ],
)
def test_a_refusal_gives_the_hubs_reason_and_names_the_token(
    hub, load, status, code, reason, lists_files
):
    hub.refusal = status, code, reason, lists_files
    with pytest.raises(ConfigError, match="HF_TOKEN") as caught:
        load("some/model")
    assert reason in str(caught.value)


def test_an_outage_is_not_blamed_on_the_token(hub):
    hub.refusal = 500, "Internal", "The hub is being repaired.", False
    with pytest.raises(ConfigError, match="being repaired") as caught:
        load_model_config("some/model")
    assert "HF_TOKEN" not in str(caught.value)
