"""Revisions, the download folder and refusals, from mocks of the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.commands import StageWeights
from mmserve.loading.adapter_files import read_adapter
from mmserve.models.model_config import check_same_model, load_model_config, model_config_for
from mmserve.spec.head_files import find_head
from support.adapters import write_adapter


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


class Repository(Refuser):
    """Serves the folders in `revisions`, each under its name and its commit."""

    def do_GET(self):
        commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in self.server.revisions}
        parts = self.path.partition("?")[0].split("/")
        name = next((n for n, commit in commits.items() if n in parts or commit in parts), "main")
        files = {file.name: file.read_bytes() for file in self.server.revisions[name].iterdir()}
        ids = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if "resolve" in parts:
            body = files[parts[-1]]
        elif "tree" in parts:
            entries = [{"path": path, "size": len(files[path]), "oid": ids[path]} for path in files]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": "x/y", "sha": commits[name], "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commits[name])
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "default"),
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


@pytest.fixture
def pinned(hub, checkpoint, tmp_path):
    """Options for the revision v2, which is a Llama where main is a Qwen3."""
    hub.RequestHandlerClass = Repository
    hub.revisions = {"main": checkpoint("qwen3"), "v2": checkpoint("llama")}
    yield EngineOptions("some/model", revision="v2", download_dir=tmp_path / "chosen")
    assert not list((tmp_path / "default").glob("models--*"))


def test_the_revision_and_the_folder_reach_every_file(pinned, checkpoint):
    config = model_config_for(pinned)
    assert config.family == "llama" and config.path.is_relative_to(pinned.download_dir)
    for name in ("tokenizer.json", "model.safetensors"):
        assert (config.path / name).read_bytes() == (checkpoint("llama") / name).read_bytes()
    assert check_same_model(config, pinned.model, "v2", pinned.download_dir) == config.path
    assert load_model_config(pinned.model, download_dir=pinned.download_dir).family == "qwen3"


def test_an_adapter_goes_to_the_download_folder(hub, pinned, checkpoint, tmp_path):
    hub.revisions["main"] = tmp_path / "adapter"
    write_adapter(checkpoint("llama"), tmp_path / "adapter", target_modules=["q_proj"])
    config = load_model_config(str(checkpoint("llama")))
    assert read_adapter("some/adapter", config, 16, pinned.download_dir).modules
    assert (tmp_path / "chosen/models--some--adapter").is_dir()


def test_a_head_goes_to_the_download_folder(pinned):
    assert find_head("some/head", pinned.download_dir).is_relative_to(pinned.download_dir)


def test_another_machine_fetches_the_commit_that_was_staged(pinned, checkpoint, tmp_path):
    elsewhere = tmp_path / "elsewhere" / hashlib.sha1(b"v2").hexdigest()
    folder = StageWeights(pinned.model, elsewhere, pinned.download_dir).local_folder()
    name = "model.safetensors"
    assert (folder / name).read_bytes() == (checkpoint("llama") / name).read_bytes()


def test_a_folder_has_no_revision(checkpoint, caplog):
    model_config_for(EngineOptions(checkpoint("llama"), revision="v2"))
    assert "the revision 'v2' is not used" in caplog.text


@pytest.mark.parametrize("overrides", [{"max_new_tokens": 9}, {"top_p": 2}, {"top_k": None}])
def test_a_default_that_cannot_be_applied_is_refused_before_any_download(overrides):
    with pytest.raises(ConfigError, match=f"override_generation_config.*{next(iter(overrides))}"):
        model_config_for(EngineOptions("/no/such/model", override_generation_config=overrides))
