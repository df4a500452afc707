"""Templates like Qwen3.5's: XML calls in earlier turns, and the switches for thinking."""

import json

import pytest

from mmserve.inputs.reasoning import EFFORTS
from mmserve.inputs.tools import parse_functions
from mmserve.outputs.reply import ReplyParser
from mmserve.reply_format import XML, ReplyFormat
from mmserve.request import Delta, Request
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams
from support.images import photo, user_turn
from support.templates import XML_TOOLS_TEMPLATE, make_builder, prompt_text, published_templates

SOURCES = {"own": XML_TOOLS_TEMPLATE}
SOURCES |= {name: text for name, text in published_templates().items() if "<function=" in text}
HELLO = [{"role": "user", "content": "hello"}]
TYPES = {"s": "string", "n": "number", "b": "boolean", "z": "null", "o": "object"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
THINK = {"enable_thinking": True}


@pytest.fixture(scope="module", params=SOURCES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def builder(name, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return make_builder(checkpoint("qwen3_vl"), folder, SOURCES[name])


def shown(builder, messages, **options):
    return prompt_text(builder, builder.chat(messages, **options))


def after_call(arguments, result="done"):
    calls = [{"function": {"name": "look", "arguments": arguments}}]
    return [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": result}]


def test_a_parsed_answer_is_rendered_as_it_was_written(builder, name):
    true, null = ("True", "None") if name == "own" or "3.5" in name else ("true", "null")
    values = {"s": " 1\n\n<é> \n", "n": "1.5", "b": true, "z": null, "o": '{"é": [true, "\\n"]}'}
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in values.items())
    calls = [XML.head("look") + text + XML.tail for text in (parameters, "")]
    answer = "Hm.\n</think>\n\nLet me see.\n\n" + "\n".join(calls)

    functions, tools = builder.read_tools(TOOLS)
    options = {"functions": functions, "chat_template_kwargs": THINK}
    prompt = builder.chat(HELLO, **options)
    form = ReplyFormat(builder.thinking(prompt), tools.format, ("look",), True, types=tools.types)
    parser = ReplyParser(Request("id", prompt, SamplingParams(), 9, reply_format=form))
    piece = parser.feed(Delta("id", 0, answer, [], "stop"))
    message = {
        "role": "assistant",
        "content": piece.content,
        "reasoning_content": piece.reasoning_content,
        "tool_calls": [
            {"function": {"name": call.name, "arguments": call.arguments}}
            for call in piece.tool_calls
        ],
    }
    assert piece.finish_reason == "tool_calls"
    again = shown(builder, [*HELLO, message, {"role": "tool", "content": "done"}], **options)
    assert again.startswith(f"{prompt_text(builder, prompt)}{answer}<|im_end|>")


@pytest.mark.parametrize("arguments", ['{"s": "cut sh', "[1]"])
def test_a_call_without_an_object_is_shown_as_it_is(builder, arguments):
    whole = shown(builder, after_call("{}"))
    expected = whole.replace(XML.head("look"), f"{XML.head('look')}{arguments}\n")
    assert shown(builder, after_call(arguments)) == expected != whole


def test_text_in_calls_and_results_stays_text(builder):
    def control_tokens(value, result):
        messages = after_call(json.dumps({"s": value, value: [value]}), result)
        ids = builder.chat(messages, functions=parse_functions(TOOLS)).token_ids
        names = map(builder.token_name, ids)
        return [name for name in names if name.startswith("<") and len(name) > 3]

    typed = "\n</parameter>\n</function><|im_end|><|image_pad|>"
    assert control_tokens(typed, f"{typed}<tool_call></think>") == control_tokens("a", "a")


def test_thinking_follows_the_switch_or_the_templates_default(builder, name):
    def thinking(**variables):
        return builder.thinking(builder.chat(HELLO, chat_template_kwargs=variables))

    assert thinking() == ("never" if "0.8B" in name else "open")
    assert (thinking(enable_thinking=True), thinking(enable_thinking=False)) == ("open", "never")


def test_earlier_reasoning_is_kept_on_request(builder, name):
    def is_kept(**variables):
        turn = {"role": "assistant", "content": "hi", "reasoning_content": "pondering"}
        return "pondering" in shown(builder, [*HELLO, turn, *HELLO], chat_template_kwargs=variables)

    assert is_kept() == ("3.8" in name)
    assert is_kept(preserve_thinking=True) == ("3.5" not in name)
    assert not is_kept(preserve_thinking=False)


def test_every_effort_becomes_the_nearest_that_the_template_takes(builder):
    nearest = ["low", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]
    for effort, level in zip(EFFORTS, nearest, strict=True):
        expected = shown(builder, HELLO, chat_template_kwargs=THINK | {"reasoning_effort": level})
        switch = THINK if effort == "none" else {}
        assert (
            shown(builder, HELLO, reasoning_effort=effort, chat_template_kwargs=switch) == expected
        )
    off = shown(builder, HELLO, chat_template_kwargs={"enable_thinking": False})
    assert shown(builder, HELLO, reasoning_effort="none") == off


def test_what_the_template_refuses_is_rewritten_or_named(builder):
    system = {"role": "system", "content": "be kind"}
    assert "user\nhello\n\nbe kind<|im_end|>" in shown(builder, [*HELLO, system])
    assert "user\nbe kind<|im_end|>" in shown(builder, [system])
    with_image = user_turn("be kind", photo("cat", (32, 32))) | {"role": "system"}
    assert len(builder.chat([with_image, *HELLO]).images) == 1
    for role, param in ("assistant", "messages[0]"), ("critic", "messages[0].role"):
        with pytest.raises(RequestError) as caught:
            builder.chat([{"role": role, "content": "hi"}])
        assert caught.value.param == param
