import hashlib
import json
from pathlib import Path

import pytest

from mmserve.config import ConfigError
from mmserve.inputs.conversation import Conversation, Message, TextPart, as_parts
from mmserve.training.data_file import read_examples

ASK = {"messages": [{"role": "user", "content": "café\u2028?"}]}
PARSED = Conversation((Message("user", "café\u2028?"),))
LINE = json.dumps(ASK, ensure_ascii=False)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
    return read_examples(tmp_path / "data.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n  "])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    first, second = read(tmp_path, newline.join([LINE, LINE, ""]), encoding)
    assert first.conversation == second.conversation == PARSED
    assert first.group == second.group
    assert first.name != second.name and first.params.seed != second.params.seed


def test_batch_files_and_given_answers(tmp_path):
    messages = [*ASK["messages"], {"role": "assistant", "content": "not the model's own"}]
    body = {"model": "any", "messages": messages, "max_tokens": 7.0, "logit_bias": {"3": 1}, "n": 4}
    (example,) = read(tmp_path, json.dumps({"custom_id": "1", "body": body}))
    assert example.conversation == PARSED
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
    assert first.conversation.media[0].source == str(tmp_path / "a.png")
    assert (first.conversation, first.group) == (second.conversation, second.group)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON object"),
        ("[]", '"messages"'),
        ('{"messages": []}', "no message"),
        ('{"messages": ["hello"]}', "not a chat request"),
        (json.dumps(ASK | {"temperature": -1}), "temperature"),
        ('{"messages": [{"role": "user", "content": [{"image": "b.png"}]}]}', "no picture at"),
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


def line_of(*messages, **fields):
    turns = [{"role": role, "content": content} for role, content in messages]
    return json.dumps({"messages": turns} | fields if turns else fields)


def outline(example):
    """Each message as a list of its texts and its pictures' names."""

    def items(content):
        parts = as_parts(content)
        return [p.text if isinstance(p, TextPart) else Path(p.source).name for p in parts]

    return [(message.role, *items(message.content)) for message in example.conversation.messages]


@pytest.fixture
def folder(tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    return tmp_path


A_OR_B = [("user", "a.png", " or ", "b.png", "?")]
OR, MARK = {"type": "text", "text": " or "}, {"type": "text", "text": "?"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (line_of(("user", "<image> or <image>?"), images=["a.png", "b.png"]), A_OR_B),
        (
            line_of(
                (
                    "user",
                    [{"type": "image", "text": None}, OR, {"type": "text", "text": "<image>?"}],
                ),
                images=[{"path": "a.png", "bytes": None}, {"url": "b.png"}],
            ),
            A_OR_B,
        ),
        (line_of(("user", [{"image": "a.png"}, OR, {"image_url": "b.png"}, MARK])), A_OR_B),
        (
            line_of(
                ("user", "<image>Who?"),
                ("assistant", "Me"),
                ("user", "And<image>"),
                ("assistant", "Like this: <image>"),
                images=["b.png", "a.png", "unused.png"],
            ),
            [("user", "b.png", "Who?"), ("assistant", "Me"), ("user", "And", "a.png")],
        ),
        (
            line_of(
                conversations=[{"from": "human", "value": "<image>\nHi"}, {"from": "gpt"}],
                image="a.png",
                system="Be brief",
            ),
            [("system", "Be brief"), ("user", "a.png", "\nHi")],
        ),
        (line_of(("user", "Hi"), images=["a.png", "b.png"]), [("user", "a.png", "b.png", "Hi")]),
        (line_of(("user", [{"image": "a.png"}]), image="a.png"), [("user", "a.png")]),
        (line_of(("user", "Hi"), images=[], videos=[]), [("user", "Hi")]),
        (line_of(("user", "Is <image> a tag?"), images=None), [("user", "Is <image> a tag?")]),
        (
            line_of(("user", "Hi"), ("assistant", "He"), continue_final_message=True),
            [("user", "Hi"), ("assistant", "He")],
        ),
    ],
)
def test_layouts_of_messages_and_pictures(folder, line, expected):
    assert outline(*read(folder, line)) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (line_of(("User", "Hi")), r"messages\[0\].role must be one of .*user.* not 'User'"),
        (line_of(("user", "Hi"), ("Assistant", "Ho")), r"messages\[1\].role .* 'Assistant'"),
        (line_of(conversations=[{"from": "Human", "value": "Hi"}]), "role .* 'Human'"),
        (line_of(messages=[{"role": "user", "text": "Hi"}]), 'no "content"'),
        (line_of(messages=[ASK["messages"][0] | {"images": ["a.png"]}]), "pictures beside"),
        (line_of(("user", "<image><image>"), images=["a.png"]), "2 of <image>.* has 1"),
        (line_of(("user", "<image>"), images=["a.png", "b.png"]), "1 of <image>.* has 2"),
        (line_of(("user", "<image>"), images=[]), "1 of <image>.* has 0"),
        (line_of(("user", "<image>"), images=["c.png"]), "no picture at .*c.png"),
        (line_of(("user", "<image>"), images=["QUJD" * 2000]), "no picture at .{,310}$"),
        (line_of(("user", "<image>"), images=[3]), "a path or a URL"),
        (line_of(("user", "Hi"), images=["a.png"], image="b.png"), "keep one"),
        (line_of(("user", "<video>"), videos=["a.mp4"]), "videos is not supported"),
        (line_of(("user", "Hi"), extra_body={"guided_json": {}}), "guided_json is not supported"),
        (line_of(("user", "Hi"), tools="[{"), "tools is text that is not JSON"),
        (line_of(("user", "Hi"), ignore_eos="false"), "ignore_eos must be true or false"),
        (LINE + ",", "no comma after it"),
        ('{"messages": ' + "[" * 5000, "not a chat request"),
    ],
    ids=lambda value: value[:40],
)
def test_what_would_be_lost_is_refused(folder, line, cause):
    with pytest.raises(ConfigError, match=f"data.jsonl:2.*{cause}"):
        read(folder, f"{LINE}\n{line}")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_named(tmp_path, indent):
    with pytest.raises(ConfigError, match=r"data.jsonl:2 starts a JSON array.*JSON Lines"):
        read(tmp_path, "\n" + json.dumps([ASK, ASK], indent=indent), "utf-8-sig")


def test_fields_are_kept_or_named_once(tmp_path, caplog):
    kept = {"response_format": {"type": "json_object"}, "tool_choice": "none", "stop": "."}
    line = ASK | kept | {"extra_body": {"top_k": 3}, "tools": '[{"name": "look"}]', "best_of": 1}
    lines = [json.dumps(line | other) for other in ({"id": 1}, {"id": 2, "body": "a column"})]
    example, _ = read(tmp_path, "\n".join(lines))
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert example.request_fields == kept | {"top_k": 3, "tools": tools}
    assert example.params.response_format == kept["response_format"]
    assert caplog.messages == [f"{tmp_path / 'data.jsonl'}: ignoring the fields 'id', 'body'"]


def test_the_held_out_split_follows_the_line_as_written(folder):
    """A resumed run must hold out the same lines, so a group's hash must never change."""
    asked = [{"role": "system", "content": "Be brief"}, {"role": "developer", "content": "Hi"}]
    lines = line_of(("developer", "Hi"), ("assistant", {"label": 3}), system="Be brief")
    lines += "\n" + line_of(("user", "<image><image>"), images=["b.png", "a.png"])
    keys = json.dumps(asked, sort_keys=True), "b.png"
    expected = [hashlib.sha256(key.encode()).hexdigest()[:32] for key in keys]
    assert [example.group for example in read(folder, lines)] == expected


def test_recorded_answers_are_reused_unless_they_lacked_a_field(folder):
    def first_name(line):
        content = "1" + json.dumps(json.loads(line), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    with_picture = line_of(("user", "<image>"), images=["a.png"])
    assert read(folder, LINE)[0].name == first_name(LINE)
    assert read(folder, with_picture)[0].name != first_name(with_picture)
