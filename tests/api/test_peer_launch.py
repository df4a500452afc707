"""A real server, started by one of vLLM's launch lines on a checkpoint that brings its own code."""

import json
import shutil

import pytest

from mmserve.config import ConfigError
from mmserve.inputs.tokenizer import Tokenizer
from support.checkpoints import make_checkpoint
from support.server import error_of, image_part, running_server

LINE = (
    "--tensor-parallel-size 1 --gpu-memory-utilization 0.9 --max-model-len 20000 "
    "--trust-remote-code --served-model-name NAME ALIAS"
)
CONFIG = """\
max-total-tokens: 1K
fetch-images: false
limit-mm-per-prompt: {image: 0}
tool-call-parser: hermes
override-generation-config: {temperature: 0}
default-chat-template-kwargs: {enable_thinking: false, word: cat}
"""
AUTO_MAPS = {
    "config.json": {"AutoConfig": "own.Own", "AutoModelForImageTextToText": "own.Own"},
    "tokenizer_config.json": {"AutoTokenizer": ["own.Own", "own.Own"]},
    "processor_config.json": {"AutoProcessor": "own.Own", "AutoImageProcessor": "own.Own"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_code")
    make_checkpoint("qwen2_vl", folder, max_position_embeddings=20000)
    (folder / "own.py").write_text(f"open({str(folder / 'mark')!r}, 'w').close()\n")
    for name, auto_map in AUTO_MAPS.items():
        settings = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(settings | {"auto_map": auto_map}))
    template = folder / "chat_template.jinja"
    template.write_text("{{ word }} {{ enable_thinking }}." + template.read_text())
    (folder / "serve.yaml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with running_server(folder, *LINE.split(), "--config", folder / "serve.yaml") as server:
        yield server


def test_the_settings_reach_the_server(server):
    card = server.openai.models.list().data[0]
    assert (card.id, card.max_model_len) == ("NAME", 20000)
    assert "at most 0 images" in error_of(server.ask(image_part(56, 56)), 400)["message"]


def test_an_alias_is_listed_and_answers_as_the_first_name(server):
    assert [card.id for card in server.openai.models.list().data] == ["NAME", "ALIAS"]
    assert server.openai.models.retrieve("ALIAS").id == "ALIAS"
    assert server.ask("hello", model="ALIAS").json()["model"] == "NAME"


def test_video_urls_do_not_count_as_images(server):
    video = {"type": "video_url", "video_url": {"url": f"{server.url}/video.mp4"}}
    assert "data URL" in error_of(server.ask(video), 400)["message"]  # Fetching is off.
    assert "--max-videos" in error_of(server.ask(*[video] * 17), 400)["message"]


def test_nobody_is_asked_whether_to_run_a_tokenizers_code(folder, monkeypatch, tmp_path):
    """transformers asks on the terminal, if it has no class of its own for the tokenizer."""
    settings = {"tokenizer_class": "Own", "auto_map": AUTO_MAPS["tokenizer_config.json"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(folder / "tokenizer.json", tmp_path)
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    with pytest.raises(ConfigError, match="custom code"):
        Tokenizer(tmp_path)
    assert not questions


def test_no_code_from_the_checkpoint_runs(server, folder, monkeypatch, tmp_path):
    assert server.ask("hello", model="NAME").status_code == 200
    assert server.log.count("--trust-remote-code has no effect") == 1
    assert not (folder / "mark").exists()

    # The same checkpoint does leave the mark for a loader that trusts it.
    from transformers import AutoConfig, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    with pytest.raises(AttributeError, match="Own"):
        AutoConfig.from_pretrained(folder, trust_remote_code=True)
    assert (folder / "mark").exists()


def test_the_default_temperature_is_overridden(server):
    def text(**fields):
        return server.ask("hello", max_tokens=8, **fields).json()["choices"][0]["message"]

    assert text(temperature=None, seed=1) == text(temperature=0) != text(temperature=1, seed=1)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, "cat False."),
        ({"chat_template_kwargs": {"word": "dog"}}, "dog False."),
        ({"reasoning_effort": "high"}, "cat True."),
    ],
)
def test_a_request_wins_over_the_templates_defaults(server, fields, start):
    body = {"messages": [{"role": "user", "content": "hello"}], **fields}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.startswith(start)
    assert server.ask("hello", **fields).json()["usage"]["prompt_tokens"] == len(tokens)
