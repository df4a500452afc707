"""`mmserve check`: it passes on sound code, and each kind of fault makes it fail."""

import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.api.cli import main
from mmserve.check import command, sections
from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.attention_speed import time_prefill, time_tower
from mmserve.check.context import Context
from mmserve.check.matmul_speed import time_matmul
from mmserve.check.native_trees import check_native_trees
from mmserve.check.random_model import write_head, write_model
from mmserve.check.report import Mismatch, Report
from mmserve.check.results import OURS, timing_table
from mmserve.check.row_kernels import check_row_kernels
from mmserve.check.same_answer import check_same_answer
from mmserve.check.shapes import matrix_shapes
from mmserve.check.workload import Subject
from mmserve.config import EngineOptions
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.native import load_extension
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model


def failures(report):
    return [check.name for check in report.checks if check.status == "failed"]


def last_bit_follows_the_batch(result, *_):
    return result.nextafter(result + 1) if 2 < len(result) <= 64 else result


def check_engine(config, folder, **options):
    write_head(folder / "head", config.decoder)
    options = EngineOptions(
        str(config.path), device="cpu", load_format="dummy", draft=str(folder / "head"), **options
    )
    report = Report()
    # Loaded without `attention`, which only picks the comparison here.
    model = load_model(config, replace(options, attention="auto"))
    check_same_answer(report, Subject(model, options))
    return report


def test_a_broken_kernel_makes_the_command_fail(damage, small, tmp_path, capsys):
    damage("silu_mul", lambda result, _: result * 1.01)
    flags = ["--device", "cpu", "--load-format", "dummy", "--quantization", "int8"]
    flags += ["--sections", "kernels", "--json", str(tmp_path / "out.json")]
    with pytest.raises(SystemExit, match="check failed"):
        main(["check", str(small.path), *flags])
    assert "FAILED   silu_mul" in capsys.readouterr().out
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["result"], written["setup"]["quantization"]) == ("failed", "int8")
    others = {c["name"]: c["status"] for c in written["checks"] if c["status"] != "passed"}
    assert others == {"tuner": "skipped", "silu_mul": "failed"}
    assert {c["section"] for c in written["checks"]} == {"kernels"}
    assert sum("int8" in c["name"] for c in written["checks"]) == 6


def test_the_default_run_covers_each_family_with_and_without_int8(monkeypatch):
    def engine(report, subject):
        family, adapters = subject.model.config.family, " LoRA" * bool(subject.adapters)
        report.check("", lambda: f"{family} {subject.options.quantization}{adapters}")

    def seeded(report, family, folder, options):
        return f"{family} {options.quantization}"

    monkeypatch.setattr(sections, "check_same_answer", engine)
    monkeypatch.setattr(sections, "compare_seeded_model", seeded)
    report = command.run_check(EngineOptions("", device="cpu"), None, "engine,transformers")
    details = [check.detail for check in report.checks]
    assert details[:3] == ["qwen2_vl none", "qwen3_vl none", "qwen3_vl int8"]
    assert details[3:6] == ["qwen3_5_moe none", "qwen3_5_moe int8", "qwen3_5_moe int4 LoRA"]
    families = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5_moe")
    assert details[6:-1] == [f"{name} {each}" for each in ("none", "int8") for name in families]
    assert details[-1] == "qwen3_5_moe int4"


@pytest.mark.parametrize("name", command.SECTIONS)
def test_checks_that_ran_out_of_time_are_no_pass(name, monkeypatch, capsys):
    monkeypatch.setitem(command.SECTIONS, name, replace(command.SECTIONS[name], seconds=0))
    with pytest.raises(SystemExit, match="check incomplete"):
        main(["check", "--device", "cpu", "--sections", name])
    assert "passed" not in capsys.readouterr().out


def test_a_section_that_is_late_or_crashes_does_not_stop_the_next(monkeypatch):
    def one_line(report, _):
        report.check("line", str)

    table = {
        "late": command.Section(one_line, 0),
        "crashes": command.Section(lambda *_: 1 / 0, 60),
        "unwanted": command.Section(one_line, 60),
        "sound": command.Section(one_line, 60),
    }
    monkeypatch.setattr(command, "SECTIONS", table)
    report = command.run_check(EngineOptions("", device="cpu"), None, "sound, crashes,late,sound")
    outcomes = [(check.section, check.status) for check in report.checks]
    assert outcomes == [("late", "not run"), ("crashes", "failed"), ("sound", "passed")]


@pytest.mark.parametrize("names", ["kernel", "kernels,", ""])
def test_an_unknown_section_is_refused_before_any_work(names, capsys):
    with pytest.raises(SystemExit, match=r"no section '\w*': choose from kernels, engine"):
        main(["check", "--sections", names])
    assert not capsys.readouterr().out


@pytest.mark.parametrize("file", ["absent/out.json", "."])
def test_a_bad_json_path_is_refused_before_any_work(file, tmp_path, capsys):
    with pytest.raises(SystemExit, match="cannot write"):
        main(["check", "--json", str(tmp_path / file)])
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "operations"),
    [
        (lambda result, *_: result + 1 if result.dtype == torch.int64 else result + 0.05, None),
        (lambda result, *_: result.roll(int(len(result) == 33), 0), None),
        (last_bit_follows_the_batch, ("logits", "rms_norm", "perturb", "log_sum_exp")),
    ],
    ids=["wrong", "wrong at one row count", "last bit"],
)
def test_each_row_kernel_is_caught(small, damage, fault, operations):
    every = ("logits", "rms_norm", "add_rms_norm", "silu_mul", "activate", "sample", "perturb")
    every += ("linear_silu_mul", "add_linear", "layer_norm", "apply_penalties", "apply_bitmask")
    operations = operations or (*every, "linear_activate", "log_sum_exp", "top_k")
    for operation in operations:
        damage(operation, fault)
    report = Report()
    check_row_kernels(report, CpuKernels(torch.float32), small)
    failed = {name.split()[0].replace("matmul", "logits") for name in failures(report)}
    assert failed == set(operations)
    assert not any("Error" in check.detail for check in report.checks)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda result: result * (128 / 127), "RMS error"),
        (lambda result: result.index_fill(1, torch.tensor([0]), 0), "RMS error"),
        (last_bit_follows_the_batch, "bits differ"),
    ],
    ids=["a scale of 128 levels", "one column", "last bit"],
)
def test_a_fault_only_in_int8_is_caught(small, damage, fault, complaint):
    damage("logits", lambda y, _, matrix: fault(y) if matrix.data.dtype == torch.int8 else y)
    report = Report()
    check_row_kernels(report, CpuKernels(torch.float32), small, with_int8=True)
    assert len(failures(report)) == 6
    assert failures(report) == [c.name for c in report.checks if "int8" in c.name]
    assert all(complaint in c.detail for c in report.checks if c.status == "failed")


def test_int8_must_round_as_its_reference_does(small, monkeypatch):
    pack = CpuKernels.pack
    monkeypatch.setattr(CpuKernels, "pack", lambda *a, quantize=False: pack(*a))
    report = Report()
    check_row_kernels(report, CpuKernels(torch.float32), small, with_int8=True)
    assert failures(report) == [c.name for c in report.checks if "int8" in c.name] != []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_sound_kernels_pass_in_every_dtype(small, dtype):
    report, kernels = Report(), CpuKernels(getattr(torch, dtype))
    check_row_kernels(report, kernels, small, with_int8=True)
    check_attention_kernels(report, kernels, small, same_bits=True)
    assert {check.status for check in report.checks} == {"passed"}


def test_each_attention_fault_is_caught(small, monkeypatch, damage):
    def failed():
        report = Report()
        check_attention_kernels(report, CpuKernels(torch.float32), small, same_bits=True)
        monkeypatch.undo()
        return failures(report)

    damage("attention", last_bit_follows_the_batch)
    monkeypatch.setattr(CpuKernels, "move_slots", lambda *_: None)
    assert failed() == ["move_slots", "attention: one row in every kind of step"]
    damage("attention", lambda result, *_: result * math.nan)
    assert len(failed()) >= 5


def test_a_last_bit_that_follows_the_batch_fails_the_engine(small, damage, tmp_path):
    damage("add_rms_norm", last_bit_follows_the_batch)
    report = check_engine(small, tmp_path, enforce_eager=True)
    statuses = [check.status for check in report.checks]
    assert statuses == ["passed"] * 2 + ["failed"] * 4 + ["skipped"] * 4 + ["failed", "passed"]
    assert "differs at token" in report.checks[2].detail


def test_with_flashinfer_the_engine_is_held_only_near(small, damage, tmp_path_factory):
    def run():
        folder = tmp_path_factory.mktemp("near")
        return failures(check_engine(small, folder, enforce_eager=True, attention="flashinfer"))

    damage("add_rms_norm", last_bit_follows_the_batch)
    assert not run()
    damage("logits", lambda result, *_: result * (1 + (len(result) > 1)))
    assert len(run()) == 4


@pytest.mark.parametrize("family", ["idefics3", "llama"])
def test_other_families_pass(checkpoint, family, tmp_path):
    report = check_engine(load_model_config(str(checkpoint(family))), tmp_path, enforce_eager=True)
    images = "skipped" if family == "llama" else "passed"
    assert [check.status for check in report.checks[:6]] == ["passed", images, *["passed"] * 4]
    last = [(check.name, check.status) for check in report.checks[-2:]]
    assert last == [("engine: scoring", "passed"), ("engine: draft trees in C++", "passed")]


@pytest.mark.parametrize("function", ["read_tables", "add_children", "verify_trees"])
def test_a_fault_in_the_native_trees_is_caught(small, tmp_path, monkeypatch, function):
    write_head(tmp_path / "head", small.decoder)
    options = EngineOptions(str(small.path), load_format="dummy", draft=str(tmp_path / "head"))
    model = load_model(small, replace(options, device="cpu"))
    extension = load_extension(model.kernels.instruction_set)
    sound = getattr(extension, function)

    def faulty(*arguments):
        if function == "read_tables":  # swaps the position offsets with the adapters' slots
            words = memoryview(bytearray(arguments[0])).cast("q")
            words[5], words[6] = words[6], words[5]
            return sound(words.tobytes(), *arguments[1:])
        # The vocabulary is a token short, which shifts every later row of logits.
        return sound(*arguments[:-2], arguments[-2] - 1, arguments[-1])

    monkeypatch.setattr(extension, function, faulty)
    with pytest.raises(Mismatch, match="differ from the tensor code's"):
        check_native_trees(model)


def test_a_crash_in_a_timing_fails_only_if_it_is_ours():
    report = Report()
    report.time("matmul", 1, "cuBLAS", lambda: 1 / 0)
    assert report.result == "passed"
    report.time("matmul", 1, OURS, lambda: 1 / 0)
    assert report.result == "failed"
    assert "ZeroDivisionError" in timing_table(report.timings)


@pytest.mark.parametrize("quantize", [False, True])
def test_a_wrong_result_gets_no_time(small, damage, quantize):
    for operation in ("linear", "attention", "varlen_attention"):
        damage(operation, lambda result, *_: result * 1.05)
    report, kernels = Report(), CpuKernels(torch.float32)
    time_matmul(report, kernels, replace(small.decoder, vocab_size=256), quantize)
    time_prefill(report, kernels, small.decoder)
    time_tower(report, kernels, small.vision)
    assert report.result == "failed"
    for timing in report.timings:
        is_ours = timing.implementation == OURS
        assert (timing.seconds is None, "(limit" in timing.note) == (is_ours, is_ours)


@pytest.mark.parametrize(
    ("family", "free_gib", "layers", "qkv"),
    [
        ("qwen2_vl", 79, 28, (4608, 3584)),
        ("qwen2_vl", 15, 4, (4608, 3584)),
        ("qwen2_vl", 7, 2, (384, 256)),
        ("qwen3_vl", 15, 4, (6144, 4096)),
        ("qwen3_vl", 7, 2, (512, 256)),
        ("qwen3_5_moe", 79, 4, (5120, 2048)),
        ("qwen3_5_moe", 15, 4, (5120, 2048)),
        ("qwen3_5_moe", 7, 2, (1024, 256)),
    ],
)
def test_a_gpu_gets_the_largest_shapes_that_fit(
    monkeypatch, tmp_path, family, free_gib, layers, qkv
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * 2**30, 0))
    kernels = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16)
    write_model(tmp_path / "m", kernels, family)
    config = load_model_config(str(tmp_path / "m")).decoder
    assert (config.num_layers, matrix_shapes(config)["qkv"]) == (layers, qkv)
    assert config.qk_norm == (family != "qwen2_vl")


def test_a_tied_checkpoint_that_kept_only_its_lm_head_loads(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    context = Context(EngineOptions(str(folder)), CpuKernels(torch.float32), tmp_path)
    embedding = context.load(context.models[0]).model.decoder.embed(torch.tensor([5]))
    assert torch.equal(embedding[0], tensors["lm_head.weight"][5].float())
