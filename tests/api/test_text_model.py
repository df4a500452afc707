"""A text-only reasoning model, served with the default server options."""

import json
import shutil

import pytest

from support.images import user_turn
from support.server import CHAT, error_of, image_part, running_server, stream_events, url_part

TEMPLATE = """\
{% for turn in messages %}<|im_start|>{{ turn.role }} {{ turn.content }}<|im_end|>{% endfor %}
<|im_start|>assistant <think>{% if enable_thinking is false %}</think>{% endif %}"""


@pytest.fixture(scope="module")
def thinker(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": True, "top_k": 1}))
    with running_server(folder, "--max-total-tokens", 4096) as server, server.left_healthy():
        yield server


def test_reasoning_is_split_off_when_the_template_opens_it(thinker, force):
    body = {"messages": [user_turn("hi")], "max_tokens": 30, "n": 4, "seed": 0, "top_k": 2}
    body |= {"temperature": 100, "logit_bias": force("a", "</think>")}
    unsplit = body | {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in thinker.http.post(CHAT, json=unsplit).json()["choices"]:
        assert "reasoning_content" not in choice["message"]

    whole = thinker.http.post(CHAT, json=body).json()["choices"]
    body |= {"stream": True, "stream_options": {"include_tokens": True}}
    chunks = [e["choices"][0] for e in stream_events(thinker.http.post(CHAT, json=body).text)]
    assert any(choice["message"].get("reasoning_content") for choice in whole)
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        raw = "".join(token["text"] for chunk in own for token in chunk["tokens"])
        parts = raw.split("</think>", 1)
        for field, text in zip(("reasoning_content", "content"), parts, strict=True):
            assert choice["message"].get(field, "") == text
            assert "".join(chunk["delta"].get(field, "") for chunk in own) == text


def test_where_reasoning_goes_with_no_effort_or_in_a_continued_turn(thinker, force):
    def message(*turns, **fields):
        body = {"messages": [user_turn("hi"), *turns], "max_tokens": 3, "logit_bias": force("a")}
        answer = thinker.http.post(CHAT, json=body | fields).json()["choices"][0]["message"]
        return answer.get("reasoning_content"), answer["content"] or ""

    assert message(reasoning_effort="high") == ("aaa", "")
    assert message(reasoning_effort="none") == (None, "aaa")
    for text, expected in ("<think>" + "hm " * 20, ("aaa", "")), ("It is", (None, "aaa")):
        final = {"role": "assistant", "content": text}
        assert message(final, continue_final_message=True) == expected


def test_reasoning_is_an_item_of_a_response_and_a_block_of_a_message(thinker, force):
    sampling = {"seed": 2, "top_k": 2, "temperature": 100, "logit_bias": force("a", "</think>")}
    fields = {"model": thinker.model, "extra_body": sampling}
    hi = [{"role": "user", "content": "hi"}]
    chat = thinker.openai.chat.completions.create(**fields, messages=hi, max_tokens=30)
    expected = chat.choices[0].message.reasoning_content, chat.choices[0].message.content
    assert all(expected)

    def respond(effort):
        reasoning = {"effort": effort}
        create = thinker.openai.responses.create
        return create(**fields, input=hi, max_output_tokens=30, reasoning=reasoning)

    def message(**thinking):
        create = thinker.anthropic.messages.create
        return create(**fields, messages=hi, max_tokens=30, thinking=thinking)

    response = respond("high")
    assert (response.output[0].content[0].text, response.output_text) == expected
    assert response.usage.output_tokens_details.reasoning_tokens == len(expected[0]) + 1
    thought, text = message(type="enabled", budget_tokens=1024).content
    assert (thought.thinking, text.text) == expected
    assert [item.type for item in respond("none").output] == ["message"]
    assert [block.type for block in message(type="disabled").content] == ["text"]


def test_the_models_sampling_applies_only_when_the_request_sets_none(thinker):
    def num_different(temperature):
        answer = thinker.ask("hi", n=4, seed=0, max_tokens=20, temperature=temperature).json()
        return len({str(choice["message"]) for choice in answer["choices"]})

    assert num_different(None) == 1
    assert num_different(0.8) == 4


def test_an_image_is_refused(thinker):
    assert "only text" in error_of(thinker.ask(image_part(56, 56)), 400)["message"]


def test_loopback_and_local_files_are_refused_by_default(thinker, image_host, tmp_path):
    (tmp_path / "cat").write_bytes(image_host.image)
    for url, flag in [
        (image_host.url + "/cat", "--allowed-media-networks"),
        ((tmp_path / "cat").as_uri(), "--allowed-local-media-path"),
    ]:
        assert flag in error_of(thinker.ask(url_part(url)), 400)["message"]
    assert not image_host.hits
