"""`mmserve plan`, and what a server makes of the same plan."""

import json
from pathlib import Path

import pytest
import torch

from mmserve.api.cli import main
from mmserve.config import GIB, ConfigError, EngineOptions
from mmserve.engine.plan_command import make_plan
from mmserve.runner.runner import Runner
from support.launches import watch_specialisations
from support.pretend_gpu import MadeUpValues, MetaEngine, wide_config

PUBLISHED = Path(__file__).parents[3] / "shared" / "model-configs"


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published configs")
@pytest.mark.parametrize(
    ("model", "gib", "least"),
    [
        ("Qwen2.5-VL-7B-Instruct", 23, 32_768),
        ("Qwen2.5-VL-7B-Instruct", 39, 200_000),
        ("Qwen2.5-VL-7B-Instruct", 79, 850_000),
        ("Qwen3-VL-8B-Instruct", 23, 8_192),
        ("Qwen3-VL-8B-Instruct", 39, 80_000),
        ("Qwen3-VL-8B-Instruct", 79, 330_000),
    ],
)
def test_the_published_models_fit_at_default_flags(tmp_path, capsys, model, gib, least):
    file = tmp_path / "plan.json"
    main(["plan", str(PUBLISHED / model), "--gpu-memory", str(gib), "--json", str(file)])
    plan = json.loads(file.read_text())
    assert plan["format_version"] == 1 and plan["kv_tokens"] >= least
    assert plan["full_contexts"] == plan["kv_tokens"] // plan["max_model_len"] >= 1
    assert sum(plan["bytes"].values()) == gib * GIB and min(plan["bytes"].values()) >= 0
    assert f"{plan['kv_tokens']:,}" in capsys.readouterr().out
    # In bfloat16: 8.29 and 8.77 billion parameters, and the layers' keys and values.
    parameters, kv = (8.29e9, 28 * 4) if "2.5" in model else (8.77e9, 36 * 8)
    assert plan["bytes"]["weights"] == pytest.approx(2 * parameters, rel=0.002)
    assert plan["bytes"]["kv_pool"] == plan["kv_tokens"] * kv * 128 * 2 * 2


@pytest.fixture
def plan(checkpoint, monkeypatch):
    config = wide_config(checkpoint("qwen3_vl"))
    monkeypatch.setattr("mmserve.engine.plan_command.load_model_config", lambda *_, **__: config)
    usual = {"draft": "none", "max_num_seqs": 8}
    return lambda gib, **options: make_plan(EngineOptions("", **usual | options), gib)


def test_an_unset_context_is_cut_and_a_set_one_is_refused_with_what_fits(plan):
    cut = plan(8)
    context = cut["max_model_len"]
    assert not cut["problem"] and context <= cut["kv_tokens"] < 2**18
    assert plan(8, max_model_len=context)["kv_tokens"] == cut["kv_tokens"]
    assert f"but {context} would" in plan(8, max_model_len=context + 256)["problem"]
    assert "no memory left" in plan(4)["problem"]
    assert "GiB are free" in plan(8, max_total_tokens=2**20)["problem"]
    assert plan(8, max_total_tokens=4096)["kv_tokens"] == 4096


def test_the_options_reach_the_plan(plan):
    usual = plan(79)["bytes"]
    assert plan(79, gpu_memory_utilization=0.5)["bytes"]["reserve"] == 79 * GIB // 2
    assert plan(79, quantization="int8")["bytes"]["weights"] < 0.8 * usual["weights"]
    assert plan(79, tensor_parallel_size=2)["bytes"]["kv_pool"] == usual["kv_pool"] // 2
    assert plan(79, enforce_eager=True)["bytes"]["graphs"] == 0 < usual["graphs"]
    few, many = (plan(79, attention="flashinfer", max_num_seqs=n)["bytes"] for n in (1, 8))
    assert many["flashinfer"] - few["flashinfer"] > 5 * 8 * 2**20  # five more graphs' wrappers


def test_a_hybrids_states_share_what_is_left_with_the_kv_pool(checkpoint):
    folder = str(checkpoint("qwen3_5"))

    def plan(share=0.9, **options):
        usual = {"draft": "none", "max_num_seqs": 64, "max_num_batched_tokens": 64}
        usual |= {"enforce_eager": True, "gpu_memory_utilization": share}
        return make_plan(EngineOptions(folder, **usual | options), 8)

    roomy, state_bytes = plan(), 2 * 4 * (6 * 16 * 32 + 3 * (6 * 16 + 6 * 32))
    assert roomy["recurrent_states"] == 4 * 64
    assert roomy["bytes"]["recurrent_states"] == 4 * 64 * state_bytes
    assert roomy["bytes"]["kv_pool"] == roomy["kv_tokens"] * 2 * 2 * 32 * 2 * 2  # two layers' KV
    caches = sum(roomy["bytes"][name] for name in ("kv_pool", "recurrent_states", "unused"))
    tight = plan(0.9 - (caches - 200.5 * state_bytes) / (8 * GIB))
    assert tight["recurrent_states"] == 100 and sum(tight["bytes"].values()) == 8 * GIB
    assert 0 <= tight["bytes"]["unused"] < state_bytes
    # A context that the user set comes before the states.
    share = 0.9 - (caches - 120 * state_bytes) / (8 * GIB)
    fixed = plan(share, max_model_len=4096)
    assert fixed["kv_tokens"] >= 4096 and 1 < fixed["recurrent_states"] < 60
    assert "max_recurrent_states 1000000 takes" in plan(max_recurrent_states=10**6)["problem"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu-memory", "nan"], "in GiB"),
        (["--gpu-memory", "-3"], "in GiB"),
        (["--gpu-memory", "8", "--device", "cpu"], "for a GPU"),
        (["--gpu-memory", "8", "--max-model-len", "9999"], "above the model's"),
        (["--gpu-memory", "8", "--mm-processor-kwargs", '{"max_pixel": 1}'], "max_pixel"),
        (["--gpu-memory", "8", "--draft", "none", "--port", "1", "--json", "."], "cannot write"),
        (["--gpu-memory", "1", "--draft", "none", "--gpu-memory-utilization", "0.5"], "no memory"),
    ],
)
def test_bad_input_is_named(checkpoint, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", str(checkpoint("qwen2_vl")), *flags])


@pytest.fixture
def start(checkpoint, monkeypatch, tmp_path):
    config = wide_config(checkpoint("qwen3_vl"))
    watch_specialisations(monkeypatch)
    monkeypatch.setattr("mmserve.kernels.triton.tuner.tune", lambda *_, **__: None)

    def start(**options):
        with MadeUpValues():
            return MetaEngine(
                config, monkeypatch, tmp_path, 23, None, draft="none", **options
            ).engine

    return start


def test_a_server_cuts_its_context_with_a_log_line(start, caplog):
    info = start().info
    assert info.max_model_len <= info.max_total_tokens < 2**18
    assert f"cut from the model's 262144 tokens to {info.max_model_len}" in caplog.text
    with pytest.raises(ConfigError, match=f"but {info.max_model_len} would"):
        start(max_model_len=2**18)


def test_a_profile_run_that_runs_out_of_memory_stops_the_start(start, monkeypatch):
    execute = Runner.execute

    def short(runner, step):
        if runner.tables.num_pages > 100:  # not the dry run's
            raise torch.OutOfMemoryError("CUDA out of memory")
        execute(runner, step)

    monkeypatch.setattr(Runner, "execute", short)
    with pytest.raises(ConfigError, match=r"profile run.*CUDA out of memory"):
        start()
