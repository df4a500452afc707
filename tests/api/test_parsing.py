"""Heavy bodies and unknown options, parsed in this process."""

import json
import random
import tracemalloc

import pytest

from mmserve.api.errors import ApiError, as_api_error
from mmserve.api.parsing import MAX_KEYS, ValueCounter, parse_body
from mmserve.api.protocols.chat import ChatBody
from mmserve.api.protocols.completions import CompletionBody
from mmserve.api.schemas import DetokenizeBody
from mmserve.inputs.context import PreprocessContext
from mmserve.request_errors import Cancelled, RequestError
from mmserve.sampling_params import SamplingParams

VALID = {"messages": [{"role": "user", "content": "hi"}], "prompt": "hi", "tokens": [1]}
MANY = 20_000


def parse(schema=ChatBody, ctx=None, **fields):
    return parse_body(json.dumps(VALID | fields).encode, schema, ctx or PreprocessContext())


def refusal(schema=ChatBody, **fields):
    with pytest.raises((RequestError, ApiError)) as caught:
        parse(schema, **fields)
    return as_api_error(caught.value)


@pytest.mark.parametrize(
    ("schema", "name", "value"),
    [
        (ChatBody, "messages", [1] * MANY),
        (ChatBody, "stop", [1] * MANY),
        (ChatBody, "tools", [1] * MANY),
        (ChatBody, "stop_token_ids", [True] * MANY),
        (ChatBody, "logit_bias", dict.fromkeys(map(str, range(MANY)), "")),
        (CompletionBody, "prompt", [1] * MANY + [""]),
        (DetokenizeBody, "tokens", [""] * MANY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_stops_at_the_first_error(schema, name, value):
    with pytest.raises(RequestError) as caught:
        parse(schema, **{name: value})
    assert caught.value.param.startswith(name)
    assert caught.value.__context__.error_count() == 1


def test_messages_are_not_copied():
    text = json.dumps({"messages": VALID["messages"] * MANY}).encode()
    peaks = []
    for load in (
        lambda: json.loads(text),
        lambda: parse_body(lambda: text, ChatBody, PreprocessContext()),
    ):
        tracemalloc.start()
        load()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_hang_up_ends_the_parsing():
    ctx = PreprocessContext()
    ctx.cancel()
    with pytest.raises(Cancelled):
        parse_body(lambda: b'{"messages": [{}, and never as far as this', ChatBody, ctx)


def count_values(value):
    items = list(value.values()) if isinstance(value, dict) else value
    return max(len(items), 1) + sum(map(count_values, items)) if isinstance(items, list) else 0


def test_only_commas_and_brackets_outside_strings_count():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(',[{"\\\\aé\n', k=rng.randrange(6)))

    for _ in range(500):
        value = {text(): [text(), {text(): text()}, [], 1] for _ in range(3)}
        raw, counter = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode(), ValueCounter()
        cuts = sorted(rng.choices(range(len(raw)), k=rng.randrange(len(raw))))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            counter.feed(raw[start:end])
        assert counter.count == count_values(value), raw


def test_the_keys_of_one_object_are_bounded():
    counter, half = ValueCounter(), b'"a:":1,' * (MAX_KEYS // 2)
    for piece in (b"[{", half, half[:-1], b"},{" + half, half):
        counter.feed(piece)
    with pytest.raises(RequestError, match="over 1,048,576 keys"):
        counter.feed(b'"b":1}]')


def test_utf_16_hides_no_values():
    counter = ValueCounter()
    counter.feed(json.dumps(["\u2200", *[1] * 99], ensure_ascii=False).encode("utf-16"))
    assert counter.count == 100


def test_half_an_emoji_in_a_message_is_left_for_the_prompt_builder():
    messages = [{"role": "user", "content": "cut \ud83d"}]
    assert parse(messages=messages).messages == messages
    assert refusal(stop="cut \ud83d").param == "stop"


@pytest.mark.parametrize(
    ("name", "asks", "asks_nothing"),
    [
        ("lora_path", "adapter", ""),
        ("stop_regex", "a+", []),
        ("image_data", ["cat.png"], []),
        ("multi_modal_data", {"image": "cat.png"}, {}),
        ("thinking_token_budget", 0, -1),
        ("include_reasoning", False, True),
        ("no_stop_trim", True, False),
        ("custom_logit_processor", "code", None),
        ("vllm_xargs", {"a": 1}, {}),
    ],
)
@pytest.mark.parametrize("schema", [ChatBody, CompletionBody])
def test_other_servers_options_are_refused_by_name(schema, name, asks, asks_nothing):
    error = refusal(schema, **{name: asks})
    assert (error.status, error.param, error.code) == (400, name, "unsupported_parameter")
    assert parse(schema, **{name: asks_nothing}) == parse(schema)


@pytest.mark.parametrize("schema", [ChatBody, CompletionBody])
def test_max_new_tokens_is_a_limit(schema):
    assert parse(schema, max_new_tokens=99).sampling_params().max_tokens == 99
    assert parse(schema, max_new_tokens=99, max_tokens=5).sampling_params().max_tokens == 5
    assert refusal(schema, max_new_tokens=0).param == "max_new_tokens"


def test_repetition_penalty_is_passed_on_only_when_set():
    assert parse().sampling_params() == SamplingParams()
    assert parse(repetition_penalty=1).sampling_params() == SamplingParams(repetition_penalty=1)
