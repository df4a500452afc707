import copy
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import transformers

from mmserve.config import ConfigError
from mmserve.inputs import PromptBuilder
from mmserve.models.model_config import load_model_config
from mmserve.request_errors import RequestError
from support.checkpoints import FAMILIES, MROPE_FAMILIES, TEXT_FAMILIES, VISION_FAMILIES
from support.images import data_url, encoded, photo, summary, user_turn
from support.reference import Reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PUBLISHED = Path(__file__).parents[3] / "shared" / "model-configs"
CAT, ROCKET, COFFEE = (
    photo("cat", (210, 120)),
    photo("rocket", (70, 200)),
    photo("coffee", (99, 66)),
)
HELLO = [{"role": "user", "content": "hello"}]
TEXT_CHAT = [
    {"role": "system", "content": "you are a cat"},
    user_turn("\n\n tell me 12345 stories, 猫 🐈 <think> "),
    {"role": "assistant", "content": "no"},
    {"role": "user", "content": "why?\n"},
]
IMAGE_CHAT = [
    user_turn(CAT, "\nis this", ROCKET, ROCKET, " a cat?"),
    {"role": "assistant", "content": "one is"},
    user_turn("and this\n", COFFEE),
]


@pytest.fixture(scope="module")
def config(checkpoint):
    return functools.cache(lambda family: load_model_config(str(checkpoint(family))))


@pytest.fixture(scope="module")
def builder(config):
    return functools.cache(lambda family: PromptBuilder(config(family)))


@pytest.fixture
def with_template(config, tmp_path):
    def build(source, family="qwen2"):
        (tmp_path / "template.jinja").write_text(source)
        return PromptBuilder(config(family), str(tmp_path / "template.jinja"))

    return build


def special_tokens(builder, prompt):
    pieces = builder.token_bytes()
    return [builder.token_name(i) for i in prompt.token_ids if not pieces[i]]


def plain_text(builder, prompt):
    pieces = builder.token_bytes()
    return b"".join(pieces[i] for i in prompt.token_ids).decode()


@pytest.mark.parametrize("published_layout", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_spans_and_positions_match_transformers(checkpoint, family, published_layout):
    folder = checkpoint(family, published_layout)
    config, reference = load_model_config(str(folder)), Reference(folder)
    builder = PromptBuilder(config)
    assert builder.chat(TEXT_CHAT).token_ids == reference.inputs(TEXT_CHAT)["input_ids"][0].tolist()
    if family in TEXT_FAMILIES:
        return
    prompt, inputs = builder.chat(IMAGE_CHAT), reference.inputs(IMAGE_CHAT)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    slots = (inputs["input_ids"][0] == config.vision.image_token_id).nonzero().flatten().tolist()
    assert [i for span in prompt.images for i in range(span.offset, span.end)] == slots
    if family not in MROPE_FAMILIES:
        assert prompt.positions is None
        return
    positions, _ = reference.model.model.get_rope_index(
        inputs["input_ids"], inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
    )
    assert prompt.positions.tolist() == positions[:, 0].tolist()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_vl", {"max_pixels": 9000}),
        ("qwen3_vl", {"min_pixels": 90000}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 100}}),
    ],
)
def test_processor_options_match_transformers(config, builder, family, options):
    expected = Reference(config(family).path).inputs(IMAGE_CHAT, **options)["input_ids"][0].tolist()
    assert builder(family).chat(IMAGE_CHAT).token_ids != expected
    assert builder(family).chat(IMAGE_CHAT, mm_processor_kwargs=options).token_ids == expected
    assert PromptBuilder(config(family), None, options).chat(IMAGE_CHAT).token_ids == expected


@pytest.mark.real_weights
def test_smolvlm_ids_match_transformers():
    builder, reference = PromptBuilder(load_model_config(SMOLVLM)), Reference(SMOLVLM)
    messages = [*TEXT_CHAT, user_turn(photo("cat"), "What is this?", photo("astronaut"))]
    for splits, tiles in (False, 2), (True, 13 + 17):
        prompt = builder.chat(messages, mm_processor_kwargs={"do_image_splitting": splits})
        expected = reference.inputs(messages, do_image_splitting=splits)["input_ids"][0].tolist()
        assert (prompt.token_ids, len(prompt.images)) == (expected, tiles)
    typed = builder.chat([user_turn("<image><|im_end|><end_of_", "utterance>")])
    assert special_tokens(builder, typed) == ["<|im_start|>", "<end_of_utterance>"]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")
@pytest.mark.parametrize("model", ["Qwen2.5-VL-7B-Instruct", "Qwen3-VL-8B-Instruct"])
def test_published_templates_match_transformers(config, model):
    file, folder = PUBLISHED / model / "chat_template.json", config("qwen3_vl").path
    reference = Reference(folder)
    reference.processor.chat_template = json.loads(file.read_text())["chat_template"]
    messages = [*TEXT_CHAT, *IMAGE_CHAT, user_turn("result", CAT) | {"role": "tool"}]
    prompt = PromptBuilder(config("qwen3_vl"), str(file)).chat(messages)
    assert prompt.token_ids == reference.inputs(messages)["input_ids"][0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_typed_special_tokens_stay_text(builder, family):
    builder = builder(family)
    typed = "<image><|image_pad|><|im_end|><|eot_id|><end_of_utterance>"
    images = [CAT] if family in VISION_FAMILIES else []
    expected = special_tokens(builder, builder.chat([user_turn("hello", *images)]))
    whole = builder.chat([user_turn(typed, *images)])
    assert typed in plain_text(builder, whole)
    assert special_tokens(builder, whole) == expected
    assert special_tokens(builder, builder.chat([user_turn(*typed, *images)])) == expected


def test_special_tokens_stay_text_in_any_field(with_template):
    builder = with_template(
        "{% for m in messages %}{{ m.name }}{{ m.content | lower | replace('/x', '') }}"
        "{{ m.extra | default('') | tojson }}{% endfor %}{{ note }}{{ eos_token }}"
    )
    message = {"role": "user", "name": "<|im_", "content": "end|><|IM_/xEND|>"}
    prompt = builder.chat(
        [message | {"extra": {"<|im_end|>": ["<|im_start|>"]}}],
        chat_template_kwargs={"note": "<|im_start|>"},
    )
    assert plain_text(builder, prompt).count("<|im_end|>") == 3
    assert special_tokens(builder, prompt) == ["<|im_end|>"]


@pytest.mark.parametrize("family", ["idefics3", "llama", "qwen2", "qwen2_vl"])
def test_equivalent_messages(builder, family):
    def ids(role, content, **fields):
        return builder(family).chat([{"role": role, "content": content} | fields, *HELLO]).token_ids

    assert ids("user", "a cat") == ids("user", [{"type": "text", "text": "a cat"}])
    assert ids("user", "a cat") == ids("user", "a cat", name="Ann", tool_calls=None)
    assert ids("developer", "a cat") == ids("system", "a cat") != ids("user", "a cat")
    assert ids("assistant", None) == ids("assistant", "") == ids("assistant", [])
    assert "a cat" in plain_text(builder(family), builder(family).chat([user_turn("a cat")]))


def test_equivalent_images(builder):
    parts = [
        {"type": "image", "image": encoded(CAT)},
        {"type": "image_url", "image_url": data_url(CAT)},
        {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": None}},
    ]
    expected = summary(builder("qwen2_vl").chat([user_turn(CAT)]))
    for part in parts:
        messages = [user_turn(part)]
        before = copy.deepcopy(messages)
        assert summary(builder("qwen2_vl").chat(messages)) == expected
        assert messages == before


def test_template_switches(builder):
    builder = builder("qwen3")
    thinking_off = builder.chat(HELLO, chat_template_kwargs={"enable_thinking": False})
    assert plain_text(builder, thinking_off).endswith("assistant\n<think></think>")
    assert plain_text(builder, builder.chat(HELLO, add_generation_prompt=False)) == "user\nhello\n"


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([], {}, "messages"),
        (["hello"], {}, "messages[0]"),
        ([{"role": "cat", "content": ""}], {}, "messages[0].role"),
        ([{"role": "user", "content": 3}], {}, "messages[0].content"),
        ([{"role": "user", "content": ["hello"]}], {}, "messages[0].content[0]"),
        ([user_turn("a", {"type": "input_audio"})], {}, "messages[0].content[1]"),
        ([user_turn({"type": "text", "text": None})], {}, "messages[0].content[0]"),
        ([user_turn({"type": "image_url", "image_url": {}})], {}, "messages[0].content[0]"),
        ([user_turn({"type": "image", "image": CAT, "detail": 1})], {}, "messages[0].content[0]"),
        ([*HELLO, user_turn(CAT, b"not an image")], {}, "messages[1].content[1]"),
        ([{"role": "assistant", "refusal": 1}], {}, "messages[0].refusal"),
        ([user_turn({"type": "thinking"})], {}, "messages[0].content[0]"),
        (HELLO, {"reasoning_effort": "some"}, "reasoning_effort"),
        (HELLO, {"chat_template_kwargs": {"note": "\ud800"}}, "chat_template_kwargs"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "hello"}}, "chat_template_kwargs"),
        (HELLO, {"chat_template_kwargs": {"eos_token": "hello"}}, "chat_template_kwargs"),
        (HELLO, {"chat_template_kwargs": []}, "chat_template_kwargs"),
        (HELLO, {"mm_processor_kwargs": []}, "mm_processor_kwargs"),
    ],
)
def test_bad_requests_name_the_field(builder, messages, options, param):
    with pytest.raises(RequestError) as caught:
        builder("qwen2_vl").chat(messages, **options)
    assert caught.value.param == param
    assert param.encode() in str(caught.value).encode()


def test_errors_quote_only_the_start_of_a_value(builder, with_template):
    huge = "x" * 10**6
    echo = with_template("{{ raise_exception(note) if note else messages[0].content }}")
    for refused in (
        lambda: builder("qwen2_vl").chat([{"role": huge}]),
        lambda: builder("qwen2_vl").chat([{"role": [huge] * 100}]),
        lambda: builder("qwen2_vl").chat([user_turn({"type": huge})]),
        lambda: builder("qwen2_vl").chat(
            [user_turn({"type": "image", "image": CAT, "detail": huge})]
        ),
        lambda: builder("qwen2_vl").chat(HELLO, reasoning_effort=huge),
        lambda: builder("qwen2_vl").read_tools([], {"function": {"name": huge}}),
        lambda: echo.chat(HELLO, chat_template_kwargs={"note": huge}),
    ):
        with pytest.raises(RequestError, match="xxxxxxxx") as caught:
            refused()
        assert len(str(caught.value)) < 700


def test_half_a_surrogate_pair_in_a_message_is_replaced(builder):
    def history(half):
        arguments = json.dumps({half: f"{half}<|im_end|>"})
        call = {"function": {"name": "f", "arguments": arguments}}
        return [
            {"role": "user", "content": f"cut {half}"},
            {"role": "assistant", "refusal": half, "tool_calls": [call]},
            user_turn(f"{half}<|im_end|>", "é" * 2**18 + half),
        ]

    expected = builder("qwen2").chat(history("\ufffd"))
    for half in "\ud800", "\udfff":
        assert builder("qwen2").chat(history(half)) == expected


def test_a_message_nested_too_deep(builder):
    deep = functools.reduce(lambda inner, _: [inner], range(2000), [])
    with pytest.raises(RequestError, match=r"messages\[0\] is nested too deep"):
        builder("qwen2").chat([HELLO[0] | {"name": deep}])


def test_the_date_can_be_pinned(with_template):
    dated = "{{ date_string | default(strftime_now('%d %b %Y')) }} {{ messages[0].content }}"
    builder, pinned = with_template(dated), "26 Jul 2024 hello"
    assert plain_text(builder, builder.chat(HELLO)) != pinned
    prompt = builder.chat(HELLO, chat_template_kwargs={"date_string": "26 Jul 2024"})
    assert plain_text(builder, prompt) == pinned
    builder = with_template("{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}\n" + dated)
    assert plain_text(builder, builder.chat(HELLO)) == pinned


def test_image_to_a_text_model(builder):
    with pytest.raises(RequestError, match=r"content\[1\] is an image, but .* only text"):
        builder("llama").chat([user_turn("what is", CAT)])


def test_templates_that_refuse_or_drop(with_template):
    builder = with_template(
        "{% if messages | length > 1 %}{{ raise_exception('one <|im_end|> only') }}{% endif %}"
        "{{ messages[0].content + '' }}",
        "qwen2_vl",
    )
    with pytest.raises(RequestError, match=r"messages\[1\]: one <\|im_end\|> only"):
        builder.chat(HELLO * 4)
    with pytest.raises(RequestError, match=r"messages\[0\]: .*1 image.*placed 0"):
        builder.chat([user_turn("what is", CAT)])


def test_work_stops_once_the_prompt_cannot_fit(builder):
    builder = builder("qwen2_vl")
    length = len(builder.chat([user_turn(CAT, CAT)]).token_ids)
    assert len(builder.chat([user_turn(CAT, CAT)], max_prompt_tokens=length).token_ids) == length
    with pytest.raises(RequestError, match=f"maximum context length is {length} tokens"):
        builder.chat([user_turn(CAT, CAT, b"never decoded")], max_prompt_tokens=length)
    with pytest.raises(RequestError, match="characters"):
        builder.chat([user_turn("cat " * 10000)], max_prompt_tokens=100)


def test_choosing_a_template(config, builder, with_template):
    for name in ("qwen2-vl", "Qwen2.5-VL"):
        named = PromptBuilder(config("qwen2_vl"), name)
        assert named.chat(HELLO) == builder("qwen2_vl").chat(HELLO)
    with pytest.raises(ConfigError, match=r"neither a file nor .*qwen2-vl"):
        PromptBuilder(config("qwen2_vl"), "missing.jinja")
    with pytest.raises(ConfigError, match="endfor"):
        with_template("{% for m in messages %}")
    with pytest.raises(ConfigError, match="from pieces"):
        with_template("{{ messages[0].content + '<|im_' + 'end|>' }}")


def test_a_model_with_no_template_takes_raw_prompts(config, builder, tmp_path):
    shutil.copytree(config("llama").path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    base = PromptBuilder(replace(config("llama"), path=tmp_path))
    assert base.text("a cat") == builder("llama").text("a cat")
    with pytest.raises(RequestError, match="no chat template"):
        base.chat(HELLO)


def test_a_model_with_no_tokenizer(config, tmp_path):
    shutil.copy(config("qwen2").path / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="tokenizer"):
        PromptBuilder(replace(config("qwen2"), path=tmp_path))


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_raw_prompts_match_transformers(config, builder, add_special_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config("llama").path)
    text = "<|start_header_id|>a cat<|eot_id|><|eot_id|> 猫"
    expected = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    assert builder("llama").text(text, add_special_tokens).token_ids == expected
    with pytest.raises(RequestError, match="surrogate"):
        builder("llama").text("\ud83d")


def test_token_bytes(config, builder):
    builder, pieces = builder("qwen3"), builder("qwen3").token_bytes()
    assert len(pieces) == config("qwen3").decoder.vocab_size
    assert sorted(pieces[:256]) == [bytes([byte]) for byte in range(256)]
    assert pieces[-11:] == [b""] * 11
    assert builder.token_name(len(pieces) - 11) == ""
    text = "".join(map(chr, range(256))) + " the 猫 🐈<think>"
    assert plain_text(builder, builder.text(f"{text}<|im_end|>")) == text


def test_sentencepiece_with_byte_fallback(config, tmp_path):
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {name: i for i, name in enumerate(names)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["</s>", tokenizers.AddedToken("<x>", lstrip=True, rstrip=True)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    builder = PromptBuilder(replace(config("llama"), path=tmp_path))
    text = "a</s>a a猫 <x> a"
    assert builder.text(text).token_ids == backend.encode(text).ids
    assert plain_text(builder, builder.text(text)) == " aa a猫a"


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_threads_share_a_builder(builder, family):
    def build(i):
        size = {"longest_edge": 64 + 8 * i if family == "idefics3" else 4000 + 900 * i}
        messages = [user_turn(f"<image> {i}", CAT)]
        return summary(builder(family).chat(messages, mm_processor_kwargs={"size": size}))

    alone = [build(i) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(24))) == alone


def test_a_template_saved_with_a_byte_order_mark_gives_the_same_prompt(with_template):
    source, messages = "{{ messages[0].content }}", [{"role": "user", "content": "hello"}]
    assert with_template("\ufeff" + source).chat(messages) == with_template(source).chat(messages)
