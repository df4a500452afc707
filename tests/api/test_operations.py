"""What an operator watches: the model list, the metrics, load and hang-ups."""

import contextlib
import os
import select
import time

import pytest

from mmserve.cores import usable_cores
from mmserve.kernels.native import choose_instruction_set
from support.checkpoints import CONTEXT
from support.server import image_part, stream_events, wait_for

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True, "n": 4}


def test_health_and_models(server, checkpoint):
    assert server.http.get("/health").status_code == 200
    (model,) = server.openai.models.list()
    assert (model.id, model.root) == ("org/tiny", str(checkpoint("qwen2_vl")))
    assert model.max_model_len == CONTEXT
    assert server.openai.models.retrieve("org/tiny") == model


def test_connections_outlast_the_minute_that_clients_reuse_them_for(server):
    assert int(server.wait_for_log(r"idle connection is kept for (\d+) s")[1]) > 60


def test_the_log_names_the_kernel_build_and_the_threads(server):
    build, threads = server.wait_for_log(r"cpu kernels \((\w+) build, (\d+) threads?\)").groups()
    assert build == choose_instruction_set()
    assert 1 <= int(threads) <= int(os.environ.get("OMP_NUM_THREADS") or usable_cores())


def test_a_regex_puts_no_warning_in_the_log(server):
    assert server.ask("hi", structured_outputs={"regex": "[[a]b[c&&d]"}).status_code == 200
    assert "FutureWarning" not in server.log


def test_metrics_count_a_request(server):
    body = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True}
    # With no token repeated, no n-gram draft is accepted, so each token takes one step.
    body |= {"temperature": 0, "repetition_penalty": 100}
    server.http.post("/v1/completions", json=body)
    increases = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "spec_decode_num_accepted_tokens_total": 0,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "request_prompt_tokens_sum": 40,
        "request_generation_tokens_sum": 5,
    }
    before = {name: server.metric(name) for name in increases}
    finished = server.metric("request_success_total", finished_reason="length")
    server.http.post("/v1/completions", json=body)
    assert {name: server.metric(name) - before[name] for name in increases} == increases
    assert server.metric("request_success_total", finished_reason="length") == finished + 1
    assert server.metric("info", device="cpu", kernels="cpu", dtype="float32") == 1
    assert {sample.labels["model_name"] for sample in server.samples()} == {"org/tiny"}


def test_100_streams_that_allow_2048_tokens_run_at_once(server, force):
    preemptions = server.metric("num_preemptions_total")
    body = {"messages": HELLO, "stream": True, "max_tokens": 2048}
    body |= {"logit_bias": force("a"), "stop": "a" * 100}

    def all_are_running():
        # The engine runs only between polls, so that a slow poll cannot miss the peak.
        with server.engine_paused():
            time.sleep(0.05)
            running = server.metric("num_requests_running")
            assert server.metric("request_success_total", finished_reason="stop") == finished
            return running == 100

    finished = server.metric("request_success_total", finished_reason="stop")
    with contextlib.ExitStack() as streams:
        with server.engine_paused():
            responses = [
                streams.enter_context(server.http.stream("POST", CHAT, json=body))
                for _ in range(100)
            ]
        wait_for(all_are_running, "100 running requests")
        for response in responses:
            events = stream_events(response.read().decode())
            assert events[-1]["choices"][0]["finish_reason"] == "stop"
    assert server.metric("num_preemptions_total") == preemptions
    server.wait_for_log(r"Running: \d+, waiting: \d+, .* generation: [\d.]+ tokens/s")


@pytest.mark.parametrize("stream", [True, False])
def test_hang_up_while_decoding_aborts(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with contextlib.closing(server.send_without_waiting(CHAT, ENDLESS | {"stream": stream})):
        server.wait_for_metric("num_requests_running", 4)
        assert server.metric("kv_cache_usage_perc") > 0
    server.wait_until_idle()
    server.wait_for_metric("request_success_total", aborted + 4, finished_reason="abort")


def test_hang_up_while_queued_aborts_every_prompt(server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    # 384 choices, of which at most 256 can run.
    body = {"prompt": ["a", "b", "c"], "n": 128, "max_tokens": 4000, "ignore_eos": True}
    with contextlib.closing(server.send_without_waiting("/v1/completions", body)):
        wait_for(lambda: server.metric("num_requests_waiting") >= 128, "a queue")
    server.wait_for_metric("request_success_total", aborted + 384, finished_reason="abort")


def test_big_images_hold_up_no_text_and_a_hang_up_drops_them(server):
    photos = [image_part(4000, 3000, (shade, 0, 0)) for shade in range(4)] * 4
    body = {"messages": [{"role": "user", "content": photos}], "stream": True}
    body |= {"mm_processor_kwargs": {"max_pixels": 56 * 56}}
    held = {"structured_outputs": {"regex": "a+"}}
    assert set(server.answer("compile it", **held)[1][0]["message"]["content"]) == {"a"}
    before = server.metric("prompt_tokens_total")

    with contextlib.ExitStack() as uploads:
        sockets = []
        for number in range(8):  # enough to take every grammar thread, if images were decoded there
            connection = server.send_without_waiting(CHAT, body | held | {f"upload_{number}": 1})
            uploads.callback(connection.close)
            sockets.append(connection.sock)
        # An unknown field's log line shows that its request has reached the images.
        for number in range(8):
            server.wait_for_log(f"upload_{number}")
        assert server.http.get("/health").status_code == 200
        texts = [server.ask("hello", **fields).json() for fields in ({}, held)]
        answered, _, _ = select.select(sockets, [], [], 0)
        assert not answered

    # This takes its turn after the uploads, so by its end they would have reached the engine.
    last = server.http.post(CHAT, json=body | {"stream": False, "max_tokens": 1}).json()
    served = sum(answer["usage"]["prompt_tokens"] for answer in (*texts, last))
    assert server.metric("prompt_tokens_total") == before + served


def test_usage_tokens_and_metrics_agree_on_speculation(server, force):
    def counters():
        kinds = ("drafts", "draft_tokens", "accepted_tokens")
        return [server.metric(f"spec_decode_num_{kind}_total") for kind in kinds]

    before = counters()
    body = {"messages": HELLO, "max_tokens": 40, "n": 2, "logit_bias": force("a"), "stream": True}
    body |= {"stream_options": {"include_usage": True, "include_tokens": True}}
    *events, last = stream_events(server.http.post(CHAT, json=body).text)
    drafts, drafted, accepted = (new - old for new, old in zip(counters(), before, strict=True))

    tokens = [token for event in events for token in event["choices"][0]["tokens"]]
    assert [token["text"] for token in tokens] == ["a"] * 80
    assert 0 < sum(token["drafted"] for token in tokens) == accepted
    assert last["usage"]["completion_tokens_details"] == {
        "accepted_prediction_tokens": accepted,
        "rejected_prediction_tokens": drafted - accepted,
    }
    assert last["usage"]["completion_tokens_wo_jump_forward"] == len(events) == 80 - accepted
    assert 0 < drafts < len(events)
