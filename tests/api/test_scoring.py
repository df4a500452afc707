"""`echo`, `prompt_logprobs` and `return_token_ids` over HTTP."""

import pytest

from support.images import user_turn
from support.server import CHAT, error_of, image_part, stream_events

COMPLETIONS = "/v1/completions"
SAMPLED = {"seed": 5, "temperature": 1, "max_tokens": 20, "ignore_eos": True}
SAMPLED |= {"return_token_ids": True, "skip_special_tokens": False}


def complete(server, **body):
    response = server.http.post(COMPLETIONS, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_echo_scores_a_completion_with_the_bits_that_generated_it(server):
    (made,) = complete(server, prompt="a story", logprobs=3, **SAMPLED)["choices"]
    ids = made["prompt_token_ids"] + made["token_ids"]
    answer = complete(server, prompt=ids, echo=True, logprobs=3, max_tokens=0)
    (scored,) = answer["choices"]
    for name in "token_logprobs", "top_logprobs":
        assert scored["logprobs"][name][0] is None
        assert scored["logprobs"][name][-20:] == made["logprobs"][name]
    assert {len(column) for column in scored["logprobs"].values()} == {len(ids)}
    assert (scored["text"], scored["finish_reason"]) == ("a story" + made["text"], "length")
    assert answer["usage"]["completion_tokens"] == 0


def test_a_chat_with_an_image_is_scored_with_the_bits_that_generated_it(server):
    body = {"messages": [user_turn(image_part(84, 56), "what is it")]}
    made = server.http.post(
        CHAT, json=body | SAMPLED | {"logprobs": True, "top_logprobs": 2}
    ).json()
    (choice,) = made["choices"]
    body |= {"continue_token_ids": choice["token_ids"], "prompt_logprobs": 2, "max_tokens": 0}
    scored = server.http.post(CHAT, json=body | {"return_token_ids": True}).json()
    ids, entries = scored["prompt_token_ids"], scored["prompt_logprobs"]
    assert ids == made["prompt_token_ids"] + choice["token_ids"]
    assert len(entries) == len(ids) and entries[0] is None
    generated = choice["logprobs"]["content"]
    for token_id, entry, token in zip(ids[-20:], entries[-20:], generated, strict=True):
        assert entry[str(token_id)]["logprob"] == token["logprob"]
        by_rank = sorted(entry.values(), key=lambda one: one["rank"])
        assert [one["rank"] for one in by_rank[:2]] == [1, 2]
        assert [(one["decoded_token"], one["logprob"]) for one in by_rank[:2]] == [
            (one["token"], one["logprob"]) for one in token["top_logprobs"]
        ]
    assert scored["choices"][0]["message"]["content"] == ""

    stream = server.http.post(
        CHAT, json=body | {"stream": True, "n": 2, "max_tokens": 3, "seed": 0}
    )
    first, *rest = stream_events(stream.text)
    assert first["prompt_logprobs"] == entries
    assert rest and not any("prompt_logprobs" in chunk for chunk in rest)


def test_each_choice_of_each_prompt_echoes_its_own_whole_and_streamed(server):
    prompts = ["é😀 one", "a"]
    body = SAMPLED | {"prompt": prompts, "n": 2, "echo": True, "logprobs": 1, "prompt_logprobs": 3}
    whole = complete(server, **body)["choices"]
    stream = server.http.post(COMPLETIONS, json=body | {"stream": True})
    chunks = [event["choices"][0] for event in stream_events(stream.text)]
    for index, choice in enumerate(whole):
        prompt, logprobs = prompts[index // 2], choice["logprobs"]
        length = len(choice["prompt_token_ids"])
        assert choice["text"].startswith(prompt) and len(choice["prompt_logprobs"]) == length
        assert logprobs["text_offset"] == sorted(logprobs["text_offset"])
        assert (logprobs["text_offset"][0], logprobs["text_offset"][length]) == (0, len(prompt))
        assert all(len(top) <= 2 for top in logprobs["top_logprobs"][1:])
        assert all(len(entry) >= 3 for entry in choice["prompt_logprobs"][1:])

        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert own[0]["prompt_logprobs"] == choice["prompt_logprobs"]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert [i for chunk in own for i in chunk["token_ids"]] == choice["token_ids"]
        for name, column in logprobs.items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == column


def test_echo_alone_gives_the_prompt_and_no_scores(server):
    (choice,) = complete(server, prompt="a story", echo=True, max_tokens=0)["choices"]
    assert choice == {"index": 0, "text": "a story", "finish_reason": "length", "logprobs": None}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": -1, "echo": True, "logprobs": 1}, "prompt_logprobs"),
        ({"logprobs": 21, "echo": True}, "logprobs"),
    ],
)
def test_a_bad_request_to_score_is_named(server, fields, param):
    response = server.http.post(COMPLETIONS, json={"prompt": "hi"} | fields)
    assert error_of(response, 400)["param"] == param
