import json

import pytest

from mmserve.config import ConfigError
from mmserve.training.data_file import read_examples

ASK = {"messages": [{"role": "user", "content": "café\u2028?"}]}
LINE = json.dumps(ASK, ensure_ascii=False)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
    return read_examples(tmp_path / "data.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n  "])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    first, second = read(tmp_path, newline.join([LINE, LINE, ""]), encoding)
    assert first.messages == second.messages == ASK["messages"]
    assert first.group == second.group
    assert first.name != second.name and first.params.seed != second.params.seed


def test_batch_files_and_given_answers(tmp_path):
    messages = [*ASK["messages"], {"role": "assistant", "content": "not the model's own"}]
    body = {"model": "any", "messages": messages, "max_tokens": 7.0, "logit_bias": {"3": 1}, "n": 4}
    (example,) = read(tmp_path, json.dumps({"custom_id": "1", "body": body}))
    assert example.messages == ASK["messages"]
    assert (example.params.max_tokens, example.params.logit_bias, example.params.n) == (
        7,
        {3: 1},
        1,
    )


def test_pictures_are_found_beside_the_file_and_grouped(tmp_path):
    (tmp_path / "a.png").touch()
    parts = [{"type": "image", "image": "a.png"}, {"type": "image_url", "image_url": "a.png"}]
    lines = [json.dumps({"messages": [{"role": "user", "content": [part]}]}) for part in parts]
    first, second = read(tmp_path, "\n".join(lines))
    assert first.messages[0]["content"][0]["image"] == str(tmp_path / "a.png")
    assert (first.messages, first.group) == (second.messages, second.group)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON object"),
        ("[]", '"messages"'),
        ('{"messages": []}', "no message"),
        ('{"messages": ["hello"]}', "not a chat request"),
        (json.dumps(ASK | {"temperature": -1}), "temperature"),
        ('{"messages": [{"content": [{"type": "image", "image": "b.png"}]}]}', "no picture at"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ConfigError, match=f"data.jsonl:3.*{cause}"):
        read(tmp_path, f"{LINE}\n\n{line}")


def test_unreadable_files(tmp_path):
    with pytest.raises(ConfigError, match=":1 is not UTF-8"):
        read(tmp_path, '{"a": "café"}', "latin-1")
    with pytest.raises(ConfigError, match="no requests"):
        read(tmp_path, "\n")
    with pytest.raises(ConfigError, match="cannot read"):
        read_examples(tmp_path / "absent.jsonl")
