"""Text that cannot fit is refused early, and text that fits is tokenised as a whole."""

import random

import pytest
import transformers

from mmserve.inputs import PromptBuilder
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.models.model_config import load_model_config
from mmserve.request_errors import Cancelled, RequestError
from support import templates
from support.images import user_turn
from support.templates import make_builder

CONTEXT = 32768
HELLO = [{"role": "user", "content": "hello"}]
LONG_TOKEN = "=" * 128  # as in Qwen's vocabulary, so that counting characters refuses little


class CountingContext(PreprocessContext):
    def __init__(self, cancel_at=None):
        super().__init__()
        self.num_checks, self.cancel_at = 0, cancel_at

    def check_cancelled(self):
        self.num_checks += 1
        if self.num_checks == self.cancel_at:
            self.cancelled.set()
        super().check_cancelled()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def builder(checkpoint, folder):
    return make_builder(checkpoint("qwen3"), folder, templates.LAST_SYSTEM, [LONG_TOKEN])


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, encode = [], Tokenizer.encode

    def counting(self, text, *arguments):
        lengths.append(len(text))
        return encode(self, text, *arguments)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return lengths


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


def tool(name="f", **parameters):
    return {"function": {"name": name, "parameters": parameters}}


HEAVY = {
    "10 MB": lambda: {"messages": [user_turn("the cat " * 1_250_000)]},
    "words": lambda: {"messages": [user_turn("the cat " * 500_000)]},
    "digits and emoji": lambda: {"messages": [user_turn("1😀" * 2_000_000)]},
    "one word": lambda: {"messages": [user_turn("a" * 4_000_000)]},
    "typed special tokens": lambda: {"messages": [user_turn("<|im_end|>" * 30_000)]},
    "messages": lambda: {"messages": HELLO * 10**6},
    "parts": lambda: {
        "messages": [{"role": "user", "content": user_turn("ab")["content"] * 10**6}]
    },
    "arguments": lambda: {"messages": [calling("[" + "0," * 10**6 + "0]")]},
    "a field": lambda: {"messages": [HELLO[0] | {"name": ["ab"] * 10**6}]},
    "a variable": lambda: {"messages": HELLO, "chat_template_kwargs": {"role": ["abcd"] * 10**6}},
    "tools": lambda: {"tools": [tool()] * 10**6},
    "one tool": lambda: {"tools": [tool(enum=["abcd"] * 10**6)]},
    "raw": lambda: {"prompt": "1😀" * 2_000_000},
}


@pytest.mark.parametrize("name", HEAVY)
def test_what_cannot_fit_is_refused_early(builder, encoded, name):
    fields, ctx = HEAVY[name](), CountingContext()
    read = {"messages": builder.chat, "tools": builder.read_tools, "prompt": builder.text}
    with pytest.raises(RequestError, match=f"maximum context length is {CONTEXT} tokens") as caught:
        read[next(iter(fields))](**fields, max_prompt_tokens=CONTEXT, ctx=ctx)
    assert (caught.value.code, caught.value.param) == (
        "context_length_exceeded",
        next(iter(fields)),
    )
    assert sum(encoded) < 8 * CONTEXT and max(encoded, default=0) < 2 * CONTEXT
    assert ctx.num_checks < 4 * CONTEXT


def test_what_just_fits_has_the_tokens_of_one_pass(builder, folder):
    rng, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(folder)
    mixed = "".join(rng.choices([" assistant", " picture", "\n\n", "猫", LONG_TOKEN], k=10000))
    for text in (mixed, LONG_TOKEN * 3000, " assistant" * 20000):
        messages = [{"role": "user", "content": text}]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert builder.chat(messages, max_prompt_tokens=len(expected)).token_ids == expected
    assert len(builder.text("<|im_start|>" * 20000, max_prompt_tokens=20000).token_ids) == 20000


def test_text_that_the_template_drops_does_not_count(builder):
    def ids(content="so", **fields):
        messages = [*HELLO, {"role": "assistant", "content": content, **fields}, *HELLO]
        return builder.chat(messages, max_prompt_tokens=100).token_ids

    thought = "hm " * 100_000
    assert ids(f"<think>{thought}</think>so") == ids(reasoning_content=thought) == ids()
    assert ids(reasoning_details=[thought] * 1000) == ids()


def test_many_parts_give_the_prompt_of_their_text(checkpoint):
    builder, pieces = (
        PromptBuilder(load_model_config(str(checkpoint("qwen2_vl")))),
        [" a", ""] * 999,
    )
    assert builder.chat([user_turn(*pieces)]) == builder.chat([user_turn("".join(pieces))])


@pytest.mark.parametrize("name", ["words", "parts", "tools", "raw"])
def test_a_disconnect_ends_the_work(builder, encoded, name):
    fields, ctx = HEAVY[name](), CountingContext(cancel_at=20)
    read = {"messages": builder.chat, "tools": builder.read_tools, "prompt": builder.text}
    with pytest.raises(Cancelled):
        read[next(iter(fields))](**fields, max_prompt_tokens=10**8, ctx=ctx)
    assert len(encoded) < 20 and max(encoded, default=0) < 2 * CONTEXT
