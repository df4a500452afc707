"""Continuing the final message, replayed reasoning, and reasoning_effort."""

import functools

import pytest
import transformers

from mmserve.request_errors import RequestError
from support import templates
from support.images import photo, user_turn
from support.templates import make_builder, prompt_text, published_templates

HELLO = [{"role": "user", "content": "hello"}]
THINKERS = {"switch": templates.THINKING, "always": templates.LAST_SYSTEM}
THINKERS["xml"] = templates.XML_TOOLS_TEMPLATE
THINKERS |= {name: text for name, text in published_templates().items() if "<think>" in text}


@pytest.fixture(scope="module")
def builder(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda source: make_builder(checkpoint("qwen3"), tmp_path_factory.mktemp("model"), source)
    )


def continued(builder, content, **fields):
    final = {"role": "assistant", "content": content, **fields}
    prompt = builder.chat([*HELLO, final], continue_final_message=True)
    return prompt_text(builder, prompt), builder.thinking(prompt)


@pytest.mark.parametrize("source", [templates.THINKING, templates.CALL_OR_TEXT], ids=range(2))
@pytest.mark.parametrize("role", ["assistant", "user"])
@pytest.mark.parametrize("text", ["It is", "It is ", " hello\n", ""])
def test_a_continued_message_matches_transformers(builder, checkpoint, source, role, text):
    messages = [*HELLO, {"role": role, "content": text}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    expected = tokenizer.apply_chat_template(
        messages, chat_template=source, continue_final_message=True
    )["input_ids"]
    for switch in (None, False):
        options = {"continue_final_message": True, "add_generation_prompt": switch}
        assert builder(source).chat(messages, **options).token_ids == expected


def test_a_continued_message_keeps_its_last_image(checkpoint, tmp_path):
    source = (checkpoint("qwen2_vl") / "chat_template.jinja").read_text()
    builder = make_builder(checkpoint("qwen2_vl"), tmp_path, source)
    prompt = builder.chat([user_turn("see", photo("cat", (56, 56)))], continue_final_message=True)
    assert prompt_text(builder, prompt).endswith("<|image_pad|><|vision_end|>")


@pytest.mark.parametrize(
    ("text", "thinking"),
    [("\n", "optional"), ("It is", "never"), ("<think>" + " a" * 30, "open"),
     ("<think>a</think>" + " a" * 30, "never")],
)  # fmt: skip
def test_continued_token_ids_may_open_or_close_a_thought(builder, text, thinking):
    builder = builder(templates.THINKING)
    token_ids = builder.text(text, add_special_tokens=False).token_ids
    prompt = builder.chat(HELLO, continue_token_ids=token_ids)
    assert prompt.token_ids == builder.chat(HELLO).token_ids + token_ids
    assert builder.thinking(prompt) == thinking


@pytest.mark.parametrize(
    ("token_ids", "cause"),
    [("12", "a list"), ([1, -1], r"\[1\] must be an id"), ([10**6], "an id"), ([True], "an id"),
     ([1] * 100, "is 99 tokens")],
)  # fmt: skip
def test_bad_token_ids_cannot_be_continued(builder, token_ids, cause):
    with pytest.raises(RequestError, match=cause) as error:
        builder(templates.THINKING).chat(HELLO, continue_token_ids=token_ids, max_prompt_tokens=99)
    assert error.value.param == "continue_token_ids"


def test_what_cannot_be_continued(builder):
    chat = functools.partial(builder(templates.THINKING).chat, continue_final_message=True)
    with pytest.raises(RequestError, match="continue_final_message and add_generation_prompt"):
        chat(HELLO, add_generation_prompt=True)
    with pytest.raises(RequestError, match=r"messages\[1\], which ends with a tool call"):
        chat([*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}])


@pytest.mark.parametrize("name", THINKERS)
def test_a_continued_thought(builder, name):
    builder, thought = builder(THINKERS[name]), "Let me see. " * 20
    text, thinking = continued(builder, f"<think>\n{thought}")
    assert text.endswith(f"<think>\n{thought}") and text.count("think>") == 1
    assert thinking == "open"
    for text, thinking in (
        continued(builder, f"<think>\n{thought}\n</think>\n\nIt is"),
        continued(builder, "It is", reasoning_content=thought),
    ):
        assert text.endswith("\n</think>\n\nIt is") and thought.strip() in text
        assert thinking == "never"
    assert continued(builder, "It is")[1] == "never"


def test_a_thinking_part_is_reasoning(builder):
    builder, part = builder(templates.THINKING), {"type": "thinking", "thinking": "hm"}
    expected = continued(builder, "so", reasoning_content="hm")
    assert expected[0].endswith("<think>\nhm\n</think>\n\nso")
    content = [part | {"signature": "x"}, {"type": "text", "text": "so"}]
    assert continued(builder, content) == expected
    assert continued(builder, content, reasoning_content="hm") == expected
    assert continued(builder, "so", reasoning="hm") == expected
    assert "<think>\nah\nhm\n<" in continued(builder, content, reasoning_content="ah")[0]
    assert builder.chat([user_turn(part)]) == builder.chat([user_turn("hm")])


@pytest.mark.parametrize("name", THINKERS)
def test_no_effort_turns_thinking_off(builder, name):
    builder = builder(THINKERS[name])
    prompt = builder.chat(HELLO, reasoning_effort="none")
    assert prompt_text(builder, prompt).endswith("<think>\n\n</think>\n\n")
    assert prompt_text(builder, prompt).count("</think>") == 1
    assert builder.thinking(prompt) == "never"
    assert builder.thinking(builder.chat(HELLO, reasoning_effort="low")) != "never"


def test_no_effort_where_the_model_opens_its_own_thought(builder):
    builder = builder("{{ messages[0].content.split('</think>')[-1] }}:")
    prompt = builder.chat(HELLO, reasoning_effort="none")
    assert prompt_text(builder, prompt) == "hello:<think>\n\n</think>\n\n"


def test_effort_reaches_the_template(builder):
    plain, builder = builder(templates.CALL_OR_TEXT), builder(templates.THINKING)
    assert prompt_text(builder, builder.chat(HELLO, reasoning_effort="high")).startswith("high")
    switched_on = {"enable_thinking": True}
    prompt = builder.chat(HELLO, reasoning_effort="none", chat_template_kwargs=switched_on)
    assert builder.thinking(prompt) == "optional"
    assert prompt_text(builder, builder.chat(HELLO, reasoning_effort="max")).startswith("xhigh")
    with pytest.raises(RequestError, match="refused reasoning_effort: too much"):
        builder.chat(HELLO, chat_template_kwargs={"reasoning_effort": "max"})
    assert plain.chat(HELLO, reasoning_effort="none") == plain.chat(HELLO)
