"""Has the installed release write one of each of its stored files."""

import contextlib
import json
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import mmserve
from release.probe_files import TRAIN_COMMAND, accepted_draft_tokens, run_bench
from support.checkpoints import make_checkpoint
from support.server import MMSERVE, wait_for

_SAVE_INTERVAL_SECONDS = 60
# A training checkpoint of the tests' usual model would take a megabyte.
_MODEL_SIZES = {"hidden_size": 32, "intermediate_size": 32}
_MODEL_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_PROMPTS = ("the cat", "a red dog", "tell me a story", "hello world", "what is this", "one two")


def record_bench(server, out):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_requests()
        run_bench(server, out / "bench.json")


def record_check(out):
    command = [MMSERVE, "check", "--device", "cpu", "--json", out / "check.json"]
    subprocess.run(command, check=True)


def record_replicas(out):
    """Users write this file themselves, so the release's example stands for it."""
    shutil.copy(Path(mmserve.__file__).parents[1] / "examples" / "replicas.toml", out)


def record_training(folder):
    """Leaves a model, its data, a run that was interrupted, and the head from finishing that."""
    make_checkpoint("qwen2", folder / "model", **_MODEL_SIZES)
    with contextlib.chdir(folder):
        _write_requests()
        _train_and_interrupt()
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(folder, Path(temporary, "copy"))
        subprocess.run([MMSERVE, *TRAIN_COMMAND], cwd=copy, check=True)
        shutil.copytree(copy / "interrupted", folder / "head", ignore=lambda *_: ["work"])
    count = accepted_draft_tokens(folder, folder / "head")
    (folder / "drafts.json").write_text(json.dumps({"accepted_draft_tokens": count}) + "\n")


def _write_requests():
    settings = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    requests = ({"messages": [{"role": "user", "content": p}], **settings} for p in _PROMPTS)
    Path("requests.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))


def _train_and_interrupt():
    """Training saves once a minute. This run is shorter, so it is paused until a save is due."""
    with subprocess.Popen([MMSERVE, *TRAIN_COMMAND], stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while not log.endswith("Training:"):  # The progress bar does not end its line.
            if not (character := process.stderr.read(1)):
                raise RuntimeError(f"the training did not start:\n{log}")
            log += character
        time.sleep(0.3)
        process.send_signal(signal.SIGSTOP)
        time.sleep(_SAVE_INTERVAL_SECONDS + 1)
        process.send_signal(signal.SIGCONT)
        wait_for(Path("interrupted/work/checkpoint.pt").exists, "a training checkpoint")
        process.send_signal(signal.SIGINT)
        process.communicate()
    if Path("interrupted/model.safetensors").exists():
        raise RuntimeError("the training ended before it could be interrupted: raise --epochs")
