"""vLLM's and SGLang's command lines, checked by the options that they give."""

import json
import logging
import re
import shlex
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import pytest

from mmserve.api.cli import build_parser, main, read_options
from mmserve.api.options import ServerOptions
from mmserve.api.peer_flags import rules
from mmserve.api.peer_flags.parser import report_notes
from mmserve.api.peer_flags.table import ENGINE_FLAGS, HTTP_FLAGS
from mmserve.config import ConfigError, EngineOptions

TABLE = [*ENGINE_FLAGS, *HTTP_FLAGS]
PARSER = build_parser()
DEFAULTS = asdict(EngineOptions("M")) | asdict(ServerOptions())
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}


def parse(line, command="serve"):
    return PARSER.parse_args([command, *(shlex.split(line) if isinstance(line, str) else line)])


def changes(line, command="serve"):
    """Every option that differs from those of `mmserve serve M`."""
    args = parse(line, command)
    options = asdict(read_options(EngineOptions, args)) | asdict(read_options(ServerOptions, args))
    return {name: value for name, value in options.items() if value != DEFAULTS[name]}


@pytest.fixture
def logged(caplog):
    def start(line):
        args = parse(line)
        caplog.clear()
        with caplog.at_level(logging.INFO, "mmserve"):
            report_notes(args.notes, read_options(EngineOptions, args))
        return caplog.messages

    return start


@pytest.fixture
def refusal(capsys):
    def refuse(line, command="serve"):
        with pytest.raises(SystemExit) as caught:
            parse(line, command)
        assert caught.value.code == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refuse


@pytest.mark.parametrize(
    ("line", "expected", "without_effect"),
    [
        (
            "--model M --max-prefill-tokens 16384 --trust-remote-code --tp 1 --dp 1 "
            "--mem-fraction-static 0.5 --draft-model-path D --num-speculative-steps 4 "
            "--eagle-topk 2 --num-draft-tokens 8 --speculative-algorithm EAGLE "
            "--disable-radix-cache",
            {"max_num_batched_tokens": 16384, "gpu_memory_utilization": 0.5, "draft": "D"}
            | {"draft_steps": 4, "draft_topk": 2, "draft_tokens": 8}
            | {"enable_prefix_caching": False},
            ["--trust-remote-code", "--speculative-algorithm EAGLE"],
        ),
        (
            "--model M --cuda-graph-max-bs 4 --context-length 8192 --dtype bfloat16 "
            "--mem-frac=0.8 --speculative-algo EAGLE3 --speculative-draft D "
            "--speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            {"max_model_len": 8192, "dtype": "bfloat16", "gpu_memory_utilization": 0.8}
            | {"draft": "D", "draft_steps": 3, "draft_topk": 1, "draft_tokens": 4},
            ["--cuda-graph-max-bs", "--speculative-algorithm EAGLE3"],
        ),
        ("--model-path M --port=8000 --chat-template=qwen2-vl", {"chat_template": "qwen2-vl"}, []),
        (
            "M --tensor-parallel-size 1 --gpu-memory-utilization 0.9 --max-model-len 20000 "
            "--trust-remote-code --served-model-name NAME",
            {"max_model_len": 20000, "served_model_name": "NAME"},
            ["--trust-remote-code"],
        ),
        (
            "M -tp 2 --dtype half --max-model-len 32k --enable-auto-tool-choice "
            "--tool-call-parser hermes --reasoning-parser qwen3 "
            """--limit-mm-per-prompt '{"image": 4}' --allowed-origins '["*"]' """
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
            {"tensor_parallel_size": 2, "dtype": "float16", "max_model_len": 32000}
            | {"max_images": 4, "allowed_origins": ("*",)}
            | {"draft": "ngram", "draft_steps": 3, "draft_topk": 1},
            ["--enable-auto-tool-choice", "--tool-call-parser hermes", "--reasoning-parser qwen3"],
        ),
    ],
    ids=["old sglang", "abbreviated sglang", "sglang", "vllm", "vllm with json"],
)
def test_a_launch_line(line, expected, without_effect, checkpoint, logged):
    assert changes(line) == expected
    folder = str(checkpoint("qwen2_vl"))
    lines = logged([folder if word == "M" else word for word in shlex.split(line)])
    assert [each.partition(" has no effect: ")[0] for each in lines] == without_effect


# A value for each option that the table sets, as it is typed and as it should be read.
SAMPLES = {
    "model": ("M", "M"),
    "model_aliases": ('["b"]', ("b",)),
    "draft": ("org/head", "org/head"),
    "otlp_traces_endpoint": ("127.0.0.1:4317", "127.0.0.1:4317"),
    "gpu_memory_utilization": ("0.25", 0.25),
    "max_total_tokens": ("64", 64),
    "override_generation_config": ('{"top_k": 5}', {"top_k": 5}),
    "mm_processor_kwargs": ('{"fps": 1}', {"videos_kwargs": {"fps": 1}}),
    "lora_modules": ('["a=/x"]', {"a": "/x"}),
}


def leaves(rule, text=None):
    """Yields each rule that `rule` can end in, with a value that leads there."""
    if isinstance(rule, rules.ByValue):
        for values, inner in rule.rules.items():
            for value in values.split():
                yield from leaves(inner, value)
        if not isinstance(rule.otherwise, rules.Ours):
            yield from leaves(rule.otherwise)
    elif isinstance(rule, rules.ByKey):
        for names, inner in rule.rules.items():
            for name in names.split():
                yield from ((leaf, json.dumps({name: value})) for leaf, value in leaves(inner))
    elif isinstance(rule, rules.Maps):
        yield rule, SAMPLES.get(rule.option, ("3", 3))[0]
    elif isinstance(rule, rules.AfterFirst):
        yield rule.rest, '["a", "b"]'
    else:
        yield rule, text or "7"


def table_lines():
    for flag in TABLE:
        for name in flag.names.split():
            for leaf, text in leaves(flag.rule):
                values = json.loads(text) if flag.nargs == "+" and text[0] == "[" else [text]
                yield name, leaf, ["M", name, *(values if flag.nargs else [])]


def test_each_entry_does_what_its_kind_says(logged, refusal):
    seen = set()
    for name, leaf, line in table_lines():
        seen.add(type(leaf))
        if isinstance(leaf, rules.Refused):
            message = refusal(line)
            assert message.endswith(f"is not supported: {leaf.instead}"), line
            assert name.replace("-q", "--quantization", name == "-q") in message
        elif isinstance(leaf, rules.Checked):
            assert (changes(line), len(parse(line).notes)) == ({}, 1), line
        elif isinstance(leaf, rules.Accepted):
            (message,) = logged(line)
            assert message.startswith(name) and message.endswith(leaf.reason), line
            assert changes(line) == {}, line
        else:
            if isinstance(leaf, rules.Maps):
                expected = {leaf.option: SAMPLES.get(leaf.option, ("3", 3))[1], **leaf.also}
                expected |= {"served_model_name": "a"} if name == "--served-model-name" else {}
            else:
                expected = (
                    leaf.values if isinstance(leaf, rules.Sets) else {"quantization": line[2]}
                )
            expected = {key: value for key, value in expected.items() if value != DEFAULTS[key]}
            assert (changes(line), logged(line)) == (expected, []), line
    assert seen == {
        rules.Refused,
        rules.Checked,
        rules.Accepted,
        rules.Maps,
        rules.Sets,
        rules.Ours,
    }


def test_turning_a_switch_off_changes_nothing(logged):
    switches = [n for flag in TABLE if flag.nargs == 0 for n in flag.names.split() if n[1] == "-"]
    for name in switches:
        line = ["M", name, f"--no-{name[2:]}"]
        assert (changes(line), len(logged(line))) == ({}, 1), name


def test_the_table_is_only_in_a_help_of_its_own(capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match=r"^0$"):
            parse(["--dtype", "half", flag])
        return set(capsys.readouterr().out.replace(",", " ").split())

    names = [name for flag in TABLE for name in flag.names.split()]
    assert len(names) == len(set(names))
    assert set(names) <= shown("--help-peers")
    ours = {"--" + name.replace("_", "-") for name in DEFAULTS} - {"--model"}
    assert shown("--help") & set(names) <= ours


def test_the_docs_examples_hold(refusal):
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")

    def rows(title):
        section = page.partition(f"### {title}\n")[2].partition("###")[0]
        found = re.findall(r"^\| `(.+?)` \| (?:`(.+?)`)?", section, re.MULTILINE)
        assert found
        return found

    for theirs, ours in rows("Mapped"):
        assert changes(f"M {theirs}") == changes(f"M {ours}") != {}, theirs
    for theirs, _ in rows("Accepted"):
        assert (changes(f"M {theirs}"), len(parse(f"M {theirs}").notes)) == ({}, 1), theirs
    for theirs, _ in rows("Refused"):
        assert "is not supported" in refusal(f"M {theirs}")


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_version(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*command, "--version"])
    assert capsys.readouterr().out == f"mmserve {version('mmserve')}\n"


MEANINGS = {
    "M --max-model-len 32K --max-num-batched-tokens 2.5k": {
        "max_model_len": 32768,
        "max_num_batched_tokens": 2500,
    },
    "M --max-model-len -1": {},
    "M --dtype float --max_num_seqs=3 --max_running_requests 3": {
        "dtype": "float32",
        "max_num_seqs": 3,
    },
    "M --tensor-par 2 --served-model a": {"tensor_parallel_size": 2, "served_model_name": "a"},
    "M -dp 2 -O3 -cc.mode=3": {"replicas": 2},
    "M --served-model-name a b c": {"served_model_name": "a", "model_aliases": ("b", "c")},
    "M --limit-mm-per-prompt.image 4 --limit_mm_per_prompt.video=0": {
        "max_images": 4,
        "max_videos": 0,
    },
    "M --limit-mm-per-prompt image=0,video=2": {"max_images": 0, "max_videos": 2},
    "M --mm-processor-kwargs.max_pixels 1M --media-io-kwargs.video.num_frames -1": {
        "mm_processor_kwargs": {"max_pixels": 2**20, "videos_kwargs": {"num_frames": -1}}
    },
    "M --chunked-prefill-size 4096 --max-prefill-tokens 16384": {"max_num_batched_tokens": 4096},
    "M --override-generation-config.top_k 5 --generation-config vllm": {
        "override_generation_config": NEUTRAL | {"top_k": 5}
    },
    """M --lora-paths /a b=/b '{"lora_name": "c", "lora_path": "/c", "pinned": true}'""": {
        "enable_lora": True,
        "lora_modules": {"/a": "/a", "b": "/b", "c": "/c"},
    },
    "M --allowed-origins 'https://a.test, http://b.test:81' --disable-uvicorn-access-log": {
        "allowed_origins": ("https://a.test", "http://b.test:81"),
        "access_log": False,
    },
    "M --revision v2 --download-dir /hub": {"revision": "v2", "download_dir": "/hub"},
    # These worked before the table did, and keep their meaning.
    "--served-model-name a M": {"served_model_name": "a"},
    "--api-key k M --port 1": {"api_key": "k", "port": 1},
    "--api-key=-k --served-model-name '-a b' -- M": {"api_key": "-k", "served_model_name": "-a b"},
    "M --tp 2 --tensor-parallel-size 4": {"tensor_parallel_size": 4},
    "M --draft ngram --attention flashinfer": {"draft": "ngram", "attention": "flashinfer"},
    "M --enforce-eager --no-enforce-eager --dtype float16 --dtype float32": {"dtype": "float32"},
    "M --served-model-name=a_b.c=d": {"served_model_name": "a_b.c=d"},
}


def test_spellings_and_values():
    assert {line: changes(line) for line in MEANINGS} == MEANINGS


ERRORS = {
    "M --context-length 100 --max-model-len 200": "--context-length and --max-model-len disagree",
    "M -tp 2 --tp-size 4": "-tp and --tp-size disagree",
    "M --model N": "--model and MODEL disagree",
    "M --dp 1 --replicas 2": "disagree",
    "M --disable-radix-cache --enable-prefix-caching": "disagree",
    "M --speculative-algorithm NGRAM --speculative-draft D": "disagree",
    "M --language-model-only --limit-mm-per-prompt.image 2": "disagree",
    "M --max-model-length 8": "--max-model-length. Did you mean --max-model-len?",
    "M --trust-remote-codes": "Did you mean --trust-remote-code?",
    "M --max-num 8": "--max-num is ambiguous: it could be --max-num-batched-tokens,",
    "M N": "unrecognized arguments: N",
    "--tp 2": "required: MODEL",
    "M --context-length": "argument --context-length: needs a value",
    "M --context-length 1.5K": "argument --context-length: expected a size",
    "M --trust-remote-code=false": "takes no value",
    "M --served-model-name.a b": "takes no JSON object",
    "M --speculative-config '{'": "argument --speculative-config: not valid JSON",
    "M --speculative-config.revision v2": "the keys here are method, model,",
    # Each of these would change answers.
    "M --kv-cache-dtype fp8": "no fp8 KV cache",
    "M --quantization bitsandbytes": "is not supported",
    "M --seed 42": "send `seed` with each request",
    "M --generation-config ./folder": "--override-generation-config",
    "M --hf-overrides.rope_scaling.factor 4": "edit config.json",
    "M --tool-call-parser mistral": "is not supported",
    "M --reasoning-parser openai_gptoss": "is not supported",
    "M --logprobs-mode processed_logprobs": "is not supported",
    "M --speculative-accept-threshold-acc 0.5": "is not supported",
    "M --media-io-kwargs.image.rgba_background_color [0,0,0]": "is not supported",
}


def test_errors_name_their_cause(refusal):
    for line, expected in ERRORS.items():
        assert expected in refusal(line), line


def test_an_error_does_not_repeat_a_secret(refusal):
    for flags in ("--hf-token SECRET", "--api-key a SECRET", "--api-keys=SECRET"):
        assert "SECRET" not in refusal(f"M {flags}")


def test_vllms_key_variable_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.delenv("MMSERVE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "k")
    monkeypatch.setattr("mmserve.api.launch.serve", lambda *_: None)
    args = parse("M")
    args.run(args)
    assert "VLLM_API_KEY is not read" in caplog.text


def test_run_batch_and_plan_take_the_table(refusal):
    flags = "--model M -tp 2 --max-model-len 1K"
    expected = {"tensor_parallel_size": 2, "max_model_len": 1024}
    assert changes(f"--gpu-memory 24 {flags} --enable-metrics", "plan") == expected
    line = f"-iin.jsonl -o=out {flags}"
    assert changes(line, "run-batch") == expected | {"max_cached_tokens": 4096}
    assert parse(line, "run-batch").input_file == Path("in.jsonl")
    for flag in ("--enable-metrics", "--ssl-certfile=x", "--allowed-origins=*", "--no-access-log"):
        assert "unrecognized arguments" in refusal(f"{line} {flag}", "run-batch")


@pytest.mark.parametrize(
    ("family", "flags", "problem"),
    [
        ("qwen3_5", "--tool-call-parser qwen3_coder --reasoning-parser qwen3", None),
        ("llama", "--tool-call-parser llama3_json", None),
        ("llama", "--quantization fp8", "not quantised"),
        ("awq", "-q awq_marlin", None),
        ("awq", "--quantization gptq", "is in awq"),
        ("llama", "--tokenizer {}/ --tokenizer-revision main", None),
        ("llama", "--tokenizer org/other", "own tokenizer"),
        ("llama", "--tokenizer-revision v2", "use --revision"),
        ("llama", "--speculative-algorithm EAGLE --draft ngram", "needs a head"),
    ],
)
def test_the_checkpoint_decides(family, flags, problem, checkpoint, tmp_path, logged):
    if family == "awq":
        folder = shutil.copytree(checkpoint("llama"), tmp_path / "awq")
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
        (folder / "config.json").write_text(json.dumps(settings))
    else:
        folder = checkpoint(family)
    line = [str(folder), *flags.format(folder).split()]
    if problem:
        with pytest.raises(ConfigError, match=f"^{line[1]}.*{problem}"):
            logged(line)
    else:
        assert len(logged(line)) == len(line) // 2


def test_another_formats_parser_is_named_and_does_not_stop_the_start(checkpoint, logged):
    (line,) = logged([str(checkpoint("qwen3_5")), "--tool-call-parser", "hermes"])
    assert "another parser, qwen3_coder" in line


CONFIG = """\
# Both servers' spellings.
model: M
served-model-name: [1.10, café]
revision: 0123456
context_length: 8k
tp: 2
trust-remote-code: true
disable-radix-cache: true
disable-cuda-graph: false
fetch-images: false
allowed-origins: ["*"]
chat-template:
enable-lora: yes
lora-modules:
  - a=/a
  - {name: b, path: /b}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
limit-mm-per-prompt: '{"image": 4}'
"""
FROM_CONFIG = {
    "served_model_name": "1.10",
    "model_aliases": ("café",),
    "revision": "0123456",
    "max_model_len": 8000,
    "tensor_parallel_size": 2,
    "enable_prefix_caching": False,
    "fetch_images": False,
    "allowed_origins": ("*",),
    "enable_lora": True,
    "lora_modules": {"a": "/a", "b": "/b"},
    "draft": "ngram",
    "draft_steps": 3,
    "draft_topk": 1,
    "max_images": 4,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file(encoding, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    assert changes(f"--config {file}") == FROM_CONFIG


def test_the_command_line_wins_over_the_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding="utf-8")
    line = "N -tp 4 --max-model-len 9 --no-disable-radix-cache --served-model-name c"
    expected = FROM_CONFIG | {"model": "N", "tensor_parallel_size": 4, "max_model_len": 9}
    expected |= {"served_model_name": "c", "lora_modules": {"a": "/other"}}
    del expected["enable_prefix_caching"], expected["model_aliases"]
    assert changes(f"{line} --config={file} --lora-modules a=/other") == expected


def test_a_dotted_key_replaces_only_that_key_of_the_files_object(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("limit-mm-per-prompt: {image: 4, video: 0}")
    line = f"M --config {file} --limit-mm-per-prompt"
    assert changes(f"{line}.image 2") == {"max_images": 2, "max_videos": 0}
    assert changes(f"""{line} '{{"image": 2}}'""") == {"max_images": 2}


def test_a_second_api_key_is_not_taken_for_the_model(refusal):
    for line in "--served-model-name a M --api-key K SECRET", "--api-key K SECRET M":
        assert "put MODEL before" in (error := refusal(line)) and "SECRET" not in error


def test_a_text_may_start_like_a_flag():
    args = parse("M -i in -o out --prompt '--describe=this picture'", "run-batch")
    assert args.prompt == "--describe=this picture"


def test_a_bad_config_file_is_named(tmp_path, refusal):
    file = tmp_path / "serve.yaml"
    assert f"in {file}: cannot read the file" in refusal(f"M --config {file}")
    for text, expected in {
        b"port: 1\napi-key: 'SECRET": "not valid YAML on line 2",
        b"served-model-name: caf\xe9": "UTF-8",
        b"--port 8000": "expected lines such as",
        b"max-modle-len: 8": "Did you mean --max-model-len?",
        b"enforce-eager: maybe": "must be true or false",
        b"api-key:": "api-key is empty",
        b"ssl-certfile:": "ssl-certfile is empty",
        b"api-key: *SECRET": "quotes round a value",
        b"api-key: !SECRET": "quotes round a value",
        b"mm-processor-kwargs: {2020-01-01: 1}": "a key needs quotes",
        b"draft: no": "needs a value",
        b"seed: 42": "--seed 42 is not supported",
        b"config: other.yaml": "belongs on the command line",
    }.items():
        file.write_bytes(text)
        message = refusal(f"M --config {file}")
        assert f"in {file}: " in message and expected in message and "SECRET" not in message
    file.write_text("tp-size: 2\ntensor-parallel-size: 4")
    assert "disagree" in refusal(f"M --config {file}")
