"""Each message's text reaches the prompt, or the request is refused with the message's name."""

import itertools
import json
import random
import re

import pytest
import transformers

from mmserve.inputs.tools import parse_functions
from mmserve.loading.folder import find_folder, read_chat_template
from mmserve.request_errors import RequestError
from support import templates
from support.images import photo, user_turn
from support.templates import make_builder, prompt_text, published_templates

ROLES = ["system", "developer", "user", "user", "assistant", "assistant", "tool", "function"]
ROLES += ["ipython"]
DOT = photo("cat", (32, 32))
TOOLS = parse_functions([{"function": {"name": "look", "description": "finds things"}}])
OWN = ["LAST_SYSTEM", "CALL_OR_TEXT", "ALTERNATING", "FIRST_PART", "THINKING", "XML_TOOLS_TEMPLATE"]
PUBLISHED = published_templates()
DOWNLOADED = [
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM-500M-Instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-docling-258M",
]


@pytest.fixture
def build(checkpoint, tmp_path):
    return lambda source: make_builder(
        checkpoint("idefics3" if "<image>" in source else "qwen3_vl"), tmp_path, source
    )


def turns(*roles):
    return [{"role": role, "content": f"{role[0]}{i}"} for i, role in enumerate(roles)]


def random_conversation(rng, with_images):
    """The messages, and the texts that the prompt must hold."""
    words = []

    def word():
        words.append(f"w{len(words)}q")
        return words[-1]

    def part():
        if with_images and rng.random() < 0.1:
            return {"type": "image", "image": DOT}
        kind = rng.choice(["text", "text", "refusal"])
        return {"type": kind, kind: word() if rng.random() < 0.9 else ""}

    def call():
        return {"id": "0", "function": {"name": word(), "arguments": json.dumps({"a": word()})}}

    def message():
        content = rng.choice([word, word, lambda: [part() for _ in range(rng.randint(1, 3))], str])
        message = {"role": rng.choice(ROLES), "content": content()}
        if message["role"] == "assistant" and rng.random() < 0.2:
            message["refusal"] = word()
        if rng.random() < (0.4 if message["role"] == "assistant" else 0.03):
            message["tool_calls"] = [call() for _ in range(rng.randint(1, 2))]
        return message

    return [message() for _ in range(rng.randint(1, 6))], words


def check_every_text_arrives(builder, source):
    """Returns the conversations that were refused."""
    rng, refused = random.Random(0), []
    for _ in range(120):
        messages, words = random_conversation(rng, with_images="image" in source)
        functions = TOOLS if rng.random() < 0.3 else None
        continued = rng.random() < 0.2 and "tool_calls" not in messages[-1]
        try:
            prompt = builder.chat(messages, functions=functions, continue_final_message=continued)
        except RequestError as error:
            assert int(re.fullmatch(r"messages\[(\d+)\]", error.param)[1]) < len(messages)
            assert error.param in str(error)
            refused.append(messages)
            continue
        text = prompt_text(builder, prompt)
        assert [word for word in words if word not in text] == [], messages
        assert ("finds things" in text) == bool(functions), messages
        assert bool(prompt.images) == ("'image'" in str(messages))
    return refused


def check_whole_conversations_are_unchanged(builder, source, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    num_whole = 0
    for roles in itertools.product(["system", "user", "assistant", "tool"], repeat=3):
        messages = turns(*roles)
        try:
            expected = tokenizer.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            continue
        if all(message["content"] in expected for message in messages):
            assert prompt_text(builder, builder.chat(messages)) == expected
            num_whole += 1
    assert num_whole


@pytest.mark.parametrize(
    "name",
    [
        *OWN,
        *(PUBLISHED or [pytest.param("", marks=pytest.mark.skip("needs the published configs"))]),
        *(pytest.param(name, marks=pytest.mark.real_weights) for name in DOWNLOADED),
    ],
)
def test_any_order_of_roles_and_parts(build, tmp_path, name):
    if name in DOWNLOADED:
        source = read_chat_template(find_folder(name))
    else:
        source = PUBLISHED.get(name) or getattr(templates, name)
    builder = build(source)
    refused = check_every_text_arrives(builder, source)
    if name != "ALTERNATING":
        # Only an image in the wrong turn, or having nothing to answer, is beyond a rewrite.
        for messages in refused:
            has_question = any(m["role"] == "user" and m["content"] for m in messages)
            assert "'image'" in str(messages) or not has_question, messages
    check_whole_conversations_are_unchanged(builder, source, tmp_path)


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (templates.LAST_SYSTEM, turns("system", "developer", "user"), "s0\n\nd1<|User|>u2"),
        (
            templates.LAST_SYSTEM,
            turns("system", "user", "assistant", "system", "user"),
            "s0<|User|>u1<|Bot|>a2<|im_end|><|User|>s3\n\nu4",
        ),
        (templates.LAST_SYSTEM, turns("user", "function"), "<|User|>u0<|Output|>f1"),
        (
            templates.ALTERNATING,
            turns("system", "user", "assistant", "tool"),
            "[user]s0\n\nu1\n[assistant]a2\n[user]<tool_response>\nt3\n</tool_response>\n",
        ),
        (templates.FIRST_PART, [user_turn("a", "b")], "[user]\na\nb"),
    ],
    ids=["leading system", "later system", "function", "alternating", "parts"],
)
def test_how_messages_are_rewritten(build, source, messages, expected):
    builder = build(source)
    assert prompt_text(builder, builder.chat(messages, add_generation_prompt=False)) == expected


def test_a_refusal_is_the_assistants_text(build):
    builder = build(templates.THINKING)

    def ids(**fields):
        return builder.chat([*turns("user"), {"role": "assistant", **fields}]).token_ids

    assert ids(content=None, refusal="no") == ids(content="no") == ids(content="no", refusal="no")
    assert ids(content="well", refusal="no") == ids(content="well\nno")


@pytest.mark.parametrize(
    ("source", "messages", "param"),
    [
        (templates.ALTERNATING, turns("user", "assistant", "user", "user", "user"), "messages[3]"),
        ("{{ messages[-1].content + '' }}", turns("user", "assistant", "user"), "messages[0]"),
        (
            "{% for m in messages %}{{ raise_exception('no') if m.content == 'a1' else m.content }}"
            "{% endfor %}",
            turns("user", "assistant", "user"),
            "messages[1]",
        ),
    ],
    ids=["raises for a role", "drops", "raises for a text"],
)
def test_what_cannot_be_shown_is_named(build, source, messages, param):
    with pytest.raises(RequestError, match=re.escape(param)) as caught:
        build(source).chat(messages)
    assert caught.value.param == param
