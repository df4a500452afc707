"""The Python API, with the engine in its own process."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from PIL import Image

from mmserve import LLM, EngineError, RequestError, SamplingParams
from mmserve.config import ConfigError, EngineOptions
from mmserve.engine import wire
from support.harness import Harness
from support.images import PHOTOS, data_url, photo, user_turn

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=True, top_logprobs=2)
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(qwen):
    with LLM(qwen, max_total_tokens=4096, mm_processor_kwargs={"max_pixels": 112 * 112}) as llm:
        yield llm


def test_qwen_style_messages_give_the_engines_answer(llm, qwen):
    part = {"type": "image", "image": str(PHOTOS / "cat.png")}
    (result,) = llm.chat([user_turn(part, "what is this")], GREEDY)
    harness = Harness(qwen)
    message = user_turn(photo("cat"), "what is this")
    request = harness.request(message, {"max_pixels": 112 * 112}, max_tokens=12)
    expected = harness.answer(request)
    assert result.prompt_token_ids == list(request.prompt.token_ids)
    assert (result.outputs[0].text, result.outputs[0].tokens) == (expected.text, expected.tokens)


def test_an_answer_about_a_picture_is_scored_in_vllms_shape(llm):
    messages = [user_turn(photo("cat"), "what is this")]
    (answered,) = llm.chat(messages, replace(GREEDY, temperature=3, seed=0))
    answer, params = answered.outputs[0], SamplingParams(max_tokens=0, prompt_logprobs=2, seed=0)
    (scored,) = llm.chat(messages, params, continue_token_ids=answer.token_ids)
    assert scored.prompt_token_ids == answered.prompt_token_ids + answer.token_ids
    assert answered.prompt_logprobs is None and scored.prompt_logprobs[0] is None
    entries = scored.prompt_logprobs[len(answered.prompt_token_ids) :]
    for token, entry in zip(answer.tokens, entries, strict=True):
        logprobs = {token_id: item.logprob for token_id, item in entry.items()}
        assert logprobs == {token.id: token.logprob, **dict(token.top_logprobs)}
        assert [entry[token_id].rank for token_id, _ in token.top_logprobs] == [1, 2]
        assert entry[token.id].decoded_token == token.data.decode(errors="replace")
    assert (scored.outputs[0].text, scored.outputs[0].finish_reason) == ("", "length")

    assert llm.generate([5], params)[0].prompt_logprobs == [None]
    with pytest.raises(RequestError, match=r"prompt_logprobs takes at most 20 \(max_top_logprobs"):
        llm.generate([5], replace(params, prompt_logprobs=21))
    stopped = llm.generate([5], replace(GREEDY, logit_bias={7: 100}, stop_token_ids=[7], seed=0))
    assert stopped[0].outputs[0].stop_reason == 7


def test_batches_keep_their_order_and_their_own_params(llm):
    params = [SamplingParams(max_tokens=n, n=n, ignore_eos=True) for n in (3, 1, 2)]
    results = llm.generate(["a", "the cat", "a dog"], params)
    assert [[len(c.token_ids) for c in r.outputs] for r in results] == [[3, 3, 3], [1], [2, 2]]
    assert llm.generate([5, 6], GREEDY)[0].prompt_token_ids == [5, 6]
    with pytest.raises(RequestError, match="3 sampling params"):
        llm.generate("a", params)


def test_a_damaged_picture_is_named_with_its_conversation(llm, tmp_path):
    file = tmp_path / "cut.png"
    file.write_bytes((PHOTOS / "cat.png").read_bytes()[:-5000])
    good = [user_turn("hello")]
    with Image.open(file) as opened:
        parts = [{"type": "image", "image": source} for source in (file, str(file), opened)]
        parts += [{"type": "image_url", "image_url": {"url": file.as_uri()}}]
        for part in parts:
            with pytest.raises(RequestError, match="damaged or cut short") as caught:
                llm.chat([good, good, [user_turn("what is", part)], good], GREEDY)
            assert str(caught.value).startswith("conversation 3 of 4 (index 2): ")
            assert str(file) in str(caught.value)
            assert caught.value.param == "messages[0].content[1]"

    part = {"type": "image", "image": data_url(photo("cat"))[:2000]}
    with pytest.raises(RequestError, match=r"^messages\[0\]\.content\[0\]: "):
        llm.chat([user_turn(part)], GREEDY)


@pytest.mark.parametrize(
    ("method", "bad", "cause"),
    [
        ("chat", [{"role": "User", "content": "hello"}], "role"),
        ("chat", [user_turn({"type": "image", "image": "/absent/cat.png"})], "/absent/cat.png"),
        ("chat", "hello", "must be a list"),
        ("generate", [], "empty"),
        ("generate", [10**9], "token id"),
        ("generate", None, "string or a list of token ids"),
        ("generate", b"hello", "string or a list of token ids"),
        ("generate", {"prompt": "hello"}, "string or a list of token ids"),
    ],
)
def test_a_bad_prompt_in_a_batch_is_named(llm, method, bad, cause):
    good = [user_turn("hello")] if method == "chat" else "hello"
    with pytest.raises(RequestError, match=rf"^\w+ 2 of 2 \(index 1\): .*{cause}"):
        getattr(llm, method)((good, bad), GREEDY)


def test_an_error_in_a_batch_keeps_its_param_and_code(llm):
    picture = {"type": "image", "image": photo("cat")}
    too_long = [user_turn(picture, "a " * 5000)]
    with pytest.raises(RequestError) as caught:
        llm.chat([[user_turn("hello")], too_long], GREEDY)
    assert (caught.value.param, caught.value.code) == ("messages", "context_length_exceeded")


def test_arguments_of_the_wrong_type_are_refused(llm):
    with pytest.raises(RequestError, match="a prompt must be"):
        llm.generate({"prompt": "hello"}, GREEDY)
    with pytest.raises(RequestError, match="messages must be a list"):
        llm.chat(user_turn("hello"), GREEDY)
    with pytest.raises(RequestError, match=r"prompt 2 of 2.*must be SamplingParams"):
        llm.generate(["a", "b"], [GREEDY, {"max_tokens": 1}])


def test_options_given_as_paths_reach_the_other_ranks():
    names = {"model": "/m", "draft": "/head", "chat_template": "t.jinja", "served_model_name": "m"}
    options = EngineOptions(**{name: Path(value) for name, value in names.items()})
    assert wire.decode(wire.encode(options)) == EngineOptions(**names)


def test_a_stream_joins_to_the_whole_answer(llm):
    messages = [user_turn("hello")]
    streamed = "".join(delta.text for delta in llm.stream_chat(messages, GREEDY))
    assert streamed == llm.chat(messages, GREEDY)[0].outputs[0].text


def test_closing_a_stream_ends_its_request(llm):
    stream = llm.stream_chat([user_turn("hello")], ENDLESS)
    next(stream)
    stream.close()
    llm.flush_cache()  # the engine takes messages in order, so the abort is done after this
    assert llm._frontend.engine.stats.num_running == 0


def test_a_dead_engine_is_an_error_and_not_a_hang(qwen):
    with LLM(qwen, load_format="dummy") as llm:
        stream = llm.stream_chat([user_turn("hello")], ENDLESS)
        next(stream)
        os.kill(llm._frontend.engine.pid, signal.SIGKILL)
        with pytest.raises(EngineError, match="died"):
            list(stream)
        with pytest.raises(EngineError):
            llm.generate("a")


def test_a_back_end_that_cannot_run_is_refused_and_leaves_no_process(qwen, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="triton kernels need a GPU"):
        LLM(qwen, kernels="triton")
    assert psutil.Process().children() == before


def test_the_engine_needs_no_web_or_grammar_packages():
    absent = ["fastapi", "pydantic", "xgrammar", "qwen_vl_utils", "transformers", "torchvision"]
    absent += ["cachetools"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import mmserve.engine.process"
    subprocess.run([sys.executable, "-P", "-c", code + ", mmserve.engine.llm"], check=True)


def test_none_where_a_value_is_needed_never_reaches_the_engine(llm):
    with pytest.raises(RequestError, match="repetition_penalty"):
        SamplingParams(repetition_penalty=None)
    with pytest.raises(RequestError, match="cache_salt"):
        llm.generate("a", GREEDY, cache_salt=None)
