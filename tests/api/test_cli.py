import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import mmserve.api
from mmserve.api.batch.options import BatchOptions
from mmserve.api.cli import build_parser, read_options
from mmserve.api.options import ServerOptions
from mmserve.config import ConfigError, EngineOptions


def parse(*flags):
    return build_parser().parse_args(["serve", "org/model", *flags])


def test_defaults_are_the_dataclasses():
    args = parse()
    assert read_options(ServerOptions, args) == ServerOptions(host="127.0.0.1", port=8000)
    assert read_options(EngineOptions, args) == EngineOptions("org/model")


def test_each_kind_of_flag():
    args = parse(
        "--dtype=float32",
        "--served-model-name=tiny",
        "--max-model-len=512",
        "--gpu-memory-utilization=0.5",
        '--mm-processor-kwargs={"max_pixels": 3136}',
        "--no-enable-prefix-caching",
    )
    assert read_options(EngineOptions, args) == EngineOptions(
        "org/model",
        dtype="float32",
        served_model_name="tiny",
        max_model_len=512,
        gpu_memory_utilization=0.5,
        mm_processor_kwargs={"max_pixels": 3136},
        enable_prefix_caching=False,
    )


@pytest.mark.parametrize(
    ("flag", "value"), [("--port", "http"), ("--dtype", "int4"), ("--mm-processor-kwargs", "{")]
)
def test_bad_flag_is_named(flag, value, capsys):
    with pytest.raises(SystemExit):
        parse(flag, value)
    assert f"argument {flag}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    [
        "--port=65536",
        "--port=-1",
        "--api-key=",
        "--max-body-bytes=0",
        "--fetch-timeout=nan",
        "--allowed-media-networks=intranet",
        "--allowed-local-media-path=/no/such/folder",
    ],
)
def test_bad_server_option_is_named(flag):
    with pytest.raises(ConfigError, match=flag[2:].partition("=")[0].replace("-", "_")):
        read_options(ServerOptions, parse(flag))


def test_the_benchmark_imports_no_torch():
    code = "import sys; sys.modules.update(torch=None, transformers=None, tokenizers=None)"
    code += "; import mmserve.api.bench.command"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_every_module_logs_under_mmserve():
    """Under `python -m api`, a logger named after its module would miss the INFO level."""
    files = Path(mmserve.api.__file__).parent.rglob("*.py")
    names = {name for file in files for name in re.findall(r"getLogger\((.*?)\)", file.read_text())}
    assert names == {'"mmserve"', '"ray.serve"'}


def test_help_lists_every_option_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mmserve.api", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    for option in (*fields(EngineOptions)[1:], *fields(ServerOptions)):
        assert "--" + option.name.replace("_", "-") in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "mmserve.config" in imported
    assert not imported & {"torch", "transformers", "fastapi"}


def test_run_batch_takes_vllms_flags_and_no_flags_for_http(capsys):
    command = ["run-batch", "org/model", "--input-file", "in", "--output-file", "out"]
    args = build_parser().parse_args([*command, "--max-num-seqs=8", "--fetch-timeout=3"])
    assert read_options(BatchOptions, args) == BatchOptions(Path("in"), Path("out"))
    expected = EngineOptions("org/model", max_num_seqs=8, max_cached_tokens=4096)
    assert read_options(EngineOptions, args) == expected
    assert read_options(ServerOptions, args) == ServerOptions(fetch_timeout=3)
    with pytest.raises(SystemExit):
        build_parser().parse_args([*command, "--port=8000"])
    assert "unrecognized arguments: --port" in capsys.readouterr().err
