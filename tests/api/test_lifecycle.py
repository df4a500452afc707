"""How the server starts and ends. Each test here pays for a process of its own."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.images import user_turn
from support.server import (
    CHAT,
    DEADLINE_SECONDS,
    error_of,
    running_server,
    server_process,
    stream_events,
    url_part,
    wait_for,
    wait_until_gone,
)

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True, "n": 4}
SMALL_POOL = ("--max-total-tokens", 4096)


def failed_start(model, *flags):
    with server_process(model, *flags) as (process, log_path):
        assert process.wait() == 1
        log = log_path.read_text()
    assert "Traceback" not in log
    return log.splitlines()[-1]


def lose_the_engine(server, how):
    whole = server.send_without_waiting(CHAT, ENDLESS)
    stream = server.openai.chat.completions.create(
        model=server.model, stream=True, n=4, messages=HELLO, extra_body={"ignore_eos": True}
    )
    server.wait_for_metric("num_requests_running", 8)
    os.kill(server.engine_pid, getattr(signal, how))

    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "engine_error"
    response = whole.getresponse()
    assert response.status == 500
    assert json.load(response)["error"]["code"] == "engine_error"
    assert server.process.wait() == 1
    assert server.log.splitlines()[-1] == "mmserve: error: the engine's process died"
    assert "status=200 error=500 model=" in server.log and "status=500 model=" in server.log
    assert ("silent for 4 s" in server.log) == (how == "SIGSTOP")


def test_a_dead_or_frozen_engine_fails_every_request_and_the_server(checkpoint, tmp_path):
    # Python imports this file as it starts. The first step takes longer than a freeze may.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if 'mmserve.engine.process' in sys.orig_argv:\n"
        "    from mmserve.engine.core import Engine\n"
        "    step, delays = Engine.step, [6]\n"
        "    Engine.step = lambda self: time.sleep(delays.pop() if delays else 0) or step(self)\n"
    )
    arguments = checkpoint("llama"), *SMALL_POOL, "--rank-timeout"
    with (
        ThreadPoolExecutor() as pool,
        running_server(*arguments, 4, env={"PYTHONPATH": str(tmp_path)}) as frozen,
    ):
        # The second server runs while the first waits for its step and its time-out.
        freeze = pool.submit(lose_the_engine, frozen, "SIGSTOP")
        with running_server(*arguments, 3600) as killed:
            lose_the_engine(killed, "SIGKILL")
        freeze.result()


def test_sigterm_to_every_process_lets_open_requests_finish(checkpoint, image_host):
    flags = ("--drain-timeout", DEADLINE_SECONDS, "--allowed-media-networks", "127.0.0.1")
    with running_server(checkpoint("qwen2_vl"), *SMALL_POOL, *flags) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        body = ENDLESS | {"max_tokens": 20}
        with server.engine_paused():
            stream = server.send_without_waiting(CHAT, body | {"stream": True})
            messages = [user_turn(url_part(image_host.url + "/stall"))]
            preparing = server.send_without_waiting(CHAT, body | {"messages": messages})
            server.wait_for_metric("num_requests_open", 2)
            for process in (server.process, *children):
                process.terminate()
            wait_for(lambda: server.http.get("/health").status_code == 503, "the drain")
            server.process.terminate()
            assert "shutting down" in error_of(server.ask("too late"), 503)["message"]

        events = stream_events(stream.getresponse().read().decode())
        assert [event["choices"][0]["finish_reason"] for event in events].count("length") == 4
        image_host.release.set()
        assert json.load(preparing.getresponse())["usage"]["completion_tokens"] == 80
        assert server.process.wait() == 0
        assert "Traceback" not in server.log
        wait_until_gone(children)


@pytest.mark.parametrize(
    ("send", "stop_signal", "drain_timeout"),
    [(os.kill, signal.SIGTERM, 0.2), (os.killpg, signal.SIGINT, 1000)],
    ids=["drain-runs-out", "ctrl-c"],
)
def test_signal_ends_open_requests_and_every_process(checkpoint, send, stop_signal, drain_timeout):
    flags = (*SMALL_POOL, "--drain-timeout", drain_timeout)
    with running_server(checkpoint("llama"), *flags) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        stream = server.http.stream("POST", CHAT, json=ENDLESS | {"stream": True})
        with server.engine_paused(), stream as response:
            send(server.process.pid, stop_signal)
            events = stream_events(response.read().decode())
        assert "shutting down" in events[-1]["error"]["message"]
        assert server.process.wait() == 0
        assert "Traceback" not in server.log
        wait_until_gone(children)


def test_sigterm_while_loading_leaves_no_process(checkpoint):
    with server_process(checkpoint("qwen2_vl"), *SMALL_POOL) as (process, log_path):
        children = wait_for(psutil.Process(process.pid).children, "the engine's process")
        process.terminate()
        assert process.wait() == 0
        assert "Ready" not in log_path.read_text()
        assert "Traceback" not in log_path.read_text()
        wait_until_gone(children)


def test_unsupported_model_is_refused_with_the_list(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    line = failed_start(tmp_path)
    assert line.startswith("mmserve: error:")
    assert "gpt2" in line
    assert "qwen2_vl" in line


def test_busy_port_is_refused_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        line = failed_start(tmp_path / "missing", "--port", port)
    assert f"cannot listen on 127.0.0.1:{port}" in line


def test_bad_option_is_refused(tmp_path):
    assert "max_num_seqs" in failed_start(tmp_path, "--max-num-seqs", 0)
