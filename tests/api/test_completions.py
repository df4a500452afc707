import openai
import pytest

from support.checkpoints import CONTEXT
from support.images import user_turn
from support.server import error_of, image_part

# The SDK marks the whole completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(server, prompt="hello world", **fields):
    fields = {"temperature": 0, "ignore_eos": True} | fields
    return server.openai.completions.create(model=server.model, prompt=prompt, extra_body=fields)


def test_answer_has_openais_shape_and_default_limit(server, force):
    answer = complete(server, logit_bias=force("a"))
    assert answer.id.startswith("cmpl-")
    assert answer.object == "text_completion"
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == ("a" * 16, "length", None)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}),
    ],
)
@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"max_tokens": 20}, 20),
        ({"max_completion_tokens": 21, "max_tokens": None}, 21),
        ({"max_tokens": 3, "max_completion_tokens": 5}, 3),
        ({"max_tokens": 5, "max_completion_tokens": 2}, 2),
    ],
)
def test_both_names_of_the_limit_hold(server, path, body, limits, count):
    answer = server.http.post(path, json=body | limits | {"ignore_eos": True}).json()
    assert answer["usage"]["completion_tokens"] == count


def test_every_form_of_prompt(server, tokenizer):
    texts = ["hello world", "a red cat"]
    ids = [tokenizer.encode(text).ids for text in texts]
    sampling = {"n": 2, "seed": 3, "temperature": 1}
    alone = [complete(server, text, **sampling) for text in texts]
    assert complete(server, ids[0], **sampling).choices == alone[0].choices
    for prompts in (texts, ids):
        batch = complete(server, prompts, **sampling)
        assert [choice.index for choice in batch.choices] == [0, 1, 2, 3]
        assert [c.text for c in batch.choices] == [c.text for one in alone for c in one.choices]
        assert batch.usage.prompt_tokens == len(ids[0]) + len(ids[1])
        assert batch.usage.completion_tokens == 4 * 16


def test_legacy_logprobs(server, force):
    answer = complete(server, max_tokens=3, logprobs=0, logit_bias=force("Ġcat"))
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == [" cat"] * 3
    assert logprobs.text_offset == [0, 4, 8]
    assert logprobs.top_logprobs == [{" cat": value} for value in logprobs.token_logprobs]

    greedy = complete(server, max_tokens=1, logprobs=3).choices[0].logprobs
    assert len(greedy.top_logprobs[0]) == 3
    assert max(greedy.top_logprobs[0].values()) == greedy.token_logprobs[0]


def test_streamed_equals_whole(server):
    fields = {"model": server.model, "prompt": ["hello", "a dog"], "seed": 5, "logprobs": 2}
    whole = server.openai.completions.create(**fields)
    pieces = [chunk.choices[0] for chunk in server.openai.completions.create(**fields, stream=True)]
    assert len(whole.choices) == 2
    for choice in whole.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
        for name, values in choice.logprobs:
            assert [value for piece in own for value in getattr(piece.logprobs, name)] == values


def test_context_edge(server):
    prompt = [5] * (CONTEXT - 6)
    for limit in (5, 6):
        assert complete(server, prompt, max_tokens=limit).usage.completion_tokens == limit
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(server, prompt, max_tokens=7, stream=True)
    assert refusal.value.param == "max_tokens"
    assert str(CONTEXT) in refusal.value.message
    assert str(CONTEXT + 1) in refusal.value.message


def test_tokenize_and_detokenize_a_prompt(server, tokenizer):
    text = "hello wörld<|im_end|>"
    body = {"model": server.model, "prompt": text, "add_special_tokens": False}
    ids = tokenizer.encode(text).ids
    answer = server.http.post("/tokenize", json=body).json()
    assert answer == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids}
    answer = server.http.post("/detokenize", json={"model": server.model, "tokens": ids}).json()
    assert answer == {"prompt": text}
    assert (
        error_of(server.http.post("/detokenize", json={"tokens": [-1]}), 400)["param"] == "tokens"
    )
    assert "either" in error_of(server.http.post("/tokenize", json={}), 400)["message"]


def test_tokenize_counts_what_chat_would(server, tokenizer):
    body = {"messages": [user_turn("look", image_part(140, 84))]}
    body |= {"tools": [{"type": "function", "function": {"name": "zoom"}}]}
    answer = server.http.post("/tokenize", json=body).json()
    assert answer["tokens"].count(tokenizer.token_to_id("<|image_pad|>")) == 5 * 3
    assert "zoom" in tokenizer.decode(answer["tokens"])
    assert answer["count"] == server.ask(**body).json()["usage"]["prompt_tokens"]
