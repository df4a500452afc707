"""Messages to a typed conversation, and back."""

from pathlib import Path

import pytest

from mmserve.inputs.conversation import MediaPart, Message, TextPart, ToolCall
from mmserve.inputs.messages import MessageParser, to_openai
from mmserve.request_errors import RequestError
from support.images import user_turn
from support.templates import make_builder, prompt_text

IMAGE = {"type": "image_url", "image_url": {"url": "data:,a", "detail": "low"}, "max_pixels": 9}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
CHAT = [
    user_turn("look", IMAGE),
    {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "42", "tool_call_id": "1", "mood": "calm"},
]


def test_a_conversation_survives_the_round_trip():
    conversation = MessageParser().parse(CHAT)
    image = MediaPart("image", "data:,a", "messages[0].content[1]", "low", {"max_pixels": 9})
    call = ToolCall("f", {"a": "é"}, {"id": "1", "type": "function"})
    assert conversation.messages == (
        Message("user", (TextPart("look"), image)),
        Message("assistant", "", "hm", (call,)),
        Message("tool", "42", extra={"tool_call_id": "1", "mood": "calm"}),
    )
    assert to_openai(conversation, lambda part: [part.source]) == CHAT


def test_a_part_is_named_by_its_place_in_the_request():
    parts = [{"type": "thinking", "thinking": "hm"}, IMAGE]
    (part,) = MessageParser().parse([{"role": "assistant", "content": parts}]).media
    assert part.param == "messages[0].content[1]"


@pytest.mark.parametrize(
    ("part", "dialects"),
    [
        ({"type": "image", "image": "a.png"}, {"openai", "qwen", "dataset"}),
        ({"image_url": "a.png"}, {"qwen", "dataset"}),
        ({"type": "image", "image": Path("a.png")}, {"qwen"}),
        ({"type": "image", "image": {"path": "a.png"}}, {"dataset"}),
    ],
)
@pytest.mark.parametrize("dialect", ["openai", "qwen", "dataset"])
def test_each_dialect_takes_only_its_own_forms(part, dialects, dialect):
    if dialect in dialects:
        assert MessageParser(dialect).parse([user_turn(part)]).media[0].source == "a.png"
    else:
        with pytest.raises(RequestError):
            MessageParser(dialect).parse([user_turn(part)])


def test_a_template_gets_the_same_fields_from_a_data_file_and_from_a_request(checkpoint, tmp_path):
    template = "{{ messages[0].content }} {{ messages[0].mood }} {{ messages[0] | length }}"
    builder = make_builder(checkpoint("qwen2"), tmp_path, template)
    messages = [{"role": "user", "content": "hi", "mood": "calm", "unread": 1}]
    for given in (messages, MessageParser("dataset").parse(messages)):
        assert prompt_text(builder, builder.chat(given)) == "hi calm 3"
