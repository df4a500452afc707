"""`mmserve check` on recurrent layers and experts: its planted faults, and the bandwidth floor."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.context import Context
from mmserve.check.expert_kernels import check_expert_kernels
from mmserve.check.expert_speed import time_experts
from mmserve.check.recurrent_kernels import check_recurrent_kernels
from mmserve.check.recurrent_speed import time_recurrence
from mmserve.check.report import Report
from mmserve.check.results import OURS
from mmserve.check.row_kernels import check_row_kernels
from mmserve.check.same_answer import check_same_answer
from mmserve.check.shapes import cache_traffic, experts_in_use, weights_in_a_step
from mmserve.check.workload import Subject
from mmserve.config import EngineOptions, MoeConfig
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.interface import DRAFT, SNAPSHOT, WRITE, Routing
from mmserve.kernels.placeholders import Placeholder
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model

EVERY_STEP = "delta_net: one row in every kind of step"
CROWDS = ["batched", "n-gram drafts", "a head's trees", "small chunks"]
SUMS = ["experts_sum, 256 x 64", "experts_sum, 256 x 64, int8"]


@pytest.fixture
def plant(monkeypatch):
    """plant(fault), where fault(sound, *arguments) stands in for the kernel that it names."""

    def replace_kernel(fault):
        sound = getattr(CpuKernels, fault.operation)

        def damaged(self, first, *rest):
            if isinstance(first, Placeholder):  # The tape would refuse a fault's arithmetic.
                return sound(self, first, *rest)
            return fault(sound.__get__(self), first, *rest)

        monkeypatch.setattr(CpuKernels, fault.operation, damaged)

    return replace_kernel


def fault_in(operation):
    def mark(fault):
        fault.operation = operation
        return fault

    return mark


@fault_in("delta_net")
def stored_state_is_rounded(sound, x, weights, states, layer, batch, slots):
    result = sound(x, weights, states, layer, batch, slots)
    for slot in set(slots[:, [WRITE, SNAPSHOT]].flatten().tolist()) - {-1}:
        states.recurrent[slot, layer].view(torch.int32).bitwise_and_(-16)  # too little to be seen
    return result


@fault_in("delta_net")
def snapshots_are_a_token_early(sound, x, weights, states, layer, batch, slots):
    slots = slots.clone()
    slots[:, SNAPSHOT] = slots[:, SNAPSHOT].roll(-1)
    return sound(x, weights, states, layer, batch, slots)


@fault_in("replay_delta_net")
def the_wrong_draft_is_replayed(sound, weights, states, layer, slots):
    """In place of the last accepted node, the path takes the node before it in the tree."""
    slots = slots.clone()
    slots[:, 1:, DRAFT] -= (slots[:, 1:, WRITE] >= 0).int()
    sound(weights, states, layer, slots)


@fault_in("experts_sum")
def experts_are_summed_as_they_arrive(sound, x, routing, experts):
    """The expert that has the fewest rows in this batch finishes first."""
    chosen = routing.experts.long()
    order = chosen.flatten().bincount()[chosen].argsort(dim=1, stable=True)
    parts = x.view(*chosen.shape, -1).take_along_dim(order[:, :, None], dim=1).flatten(1)
    arrived = Routing(routing.experts.gather(1, order), routing.weights.gather(1, order))
    return sound(parts, arrived, experts)


@fault_in("route")
def ties_go_to_the_highest_expert(sound, logits, k, normalize):
    routing = sound(logits.flip(1), k, normalize)
    return Routing(logits.shape[1] - 1 - routing.experts, routing.weights)


@fault_in("experts_silu_mul")
def experts_differ_from_the_dense_kernel(sound, *arguments):
    return sound(*arguments) * (1 + 2**-22)


def failures(report):
    assert not any("Error" in check.detail for check in report.checks), report.checks
    return [check.name for check in report.checks if check.status == "failed"]


def check_new_kernels(config, dtype=torch.float32):
    report, kernels, decoder = Report(), CpuKernels(dtype), config.decoder
    check_recurrent_kernels(report, kernels, decoder.delta_net)
    check_expert_kernels(report, kernels, decoder.moe, decoder.hidden_size, with_int8=True)
    return report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sound_kernels_pass(hybrid, dtype):
    assert [check.status for check in check_new_kernels(hybrid, dtype).checks] == ["passed"] * 10


@pytest.mark.parametrize(
    ("fault", "lines"),
    [
        (stored_state_is_rounded, [EVERY_STEP, "replay_delta_net"]),
        (snapshots_are_a_token_early, [EVERY_STEP, "replay_delta_net"]),
        (the_wrong_draft_is_replayed, ["replay_delta_net"]),
        (experts_are_summed_as_they_arrive, SUMS),
        (ties_go_to_the_highest_expert, ["route, 3 of 16"]),
        (
            experts_differ_from_the_dense_kernel,
            ["experts_silu_mul, 128 x 256", "experts_silu_mul, 128 x 256, int8"],
        ),
    ],
)
def test_a_planted_fault_fails_its_kernels_lines(hybrid, plant, fault, lines):
    plant(fault)
    assert failures(check_new_kernels(hybrid)) == lines


def test_a_wrong_recurrence_fails_against_float64(hybrid, damage):
    damage("delta_net", lambda result, *_: result * 1.01)
    assert [name.split(":")[0] for name in failures(check_new_kernels(hybrid))] == ["delta_net"] * 3


def test_a_wrong_gate_or_partial_rotation_is_caught(hybrid, damage):
    damage("sigmoid_mul", lambda result, *_: result * 1.01)
    damage(
        "rotate_and_store", lambda q, _, cos_sin, *__: q if cos_sin.shape[1] == 256 else q * 1.01
    )
    report, kernels = Report(), CpuKernels(torch.float32)
    check_row_kernels(report, kernels, hybrid)
    check_attention_kernels(report, kernels, hybrid, same_bits=True)
    gates = ["sigmoid_mul: the shared expert", "sigmoid_mul: attention"]
    assert failures(report) == [*gates, "rotate_and_store"]


@pytest.mark.parametrize(
    ("fault", "cases"),
    [
        (stored_state_is_rounded, [*CROWDS, "scoring"]),
        (the_wrong_draft_is_replayed, ["n-gram drafts", "a head's trees"]),
        (snapshots_are_a_token_early, CROWDS),
        (experts_are_summed_as_they_arrive, [*CROWDS, "scoring"]),
    ],
)
def test_a_planted_fault_fails_the_engine(hybrid, plant, fault, cases):
    options = EngineOptions(str(hybrid.path), device="cpu", load_format="dummy", enforce_eager=True)
    model = load_model(hybrid, options)
    plant(fault)
    report = Report()
    # The tape would call the sound kernels.
    check_same_answer(report, Subject(replace(model, decoder=model.decoder.eager()), options))
    assert [name.removeprefix("engine: ").split(",")[0] for name in failures(report)] == cases


def test_a_wrong_result_gets_no_time(hybrid, damage):
    for operation in ("delta_net", "experts_sum"):
        damage(operation, lambda result, *_: result * 1.05)
    report, kernels, decoder = Report(), CpuKernels(torch.float32), hybrid.decoder
    time_recurrence(report, kernels, decoder, bandwidth=1e9)
    time_experts(report, kernels, decoder.moe, decoder.hidden_size, bandwidth=1e9)
    ours = [timing for timing in report.timings if timing.implementation == OURS]
    assert len(ours) == len(failures(report)) == 10
    assert all(timing.seconds is None and "(limit" in timing.note for timing in ours)


def test_a_checkpoint_is_checked_with_its_mtp_head_if_it_has_one(checkpoint, tmp_path):
    def head_of(folder):
        options = EngineOptions(str(folder), device="cpu")
        context = Context(options, CpuKernels(torch.float32), tmp_path)
        return context.load(context.models[0]).model.head.name

    folder = shutil.copytree(checkpoint("qwen3_5", published_layout=True), tmp_path / "model")
    assert head_of(folder) == "mtp"
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        tensors |= {name: t for name, t in load_file(file).items() if not name.startswith("mtp.")}
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert (
        "mtp_num_hidden_layers" in json.loads((folder / "config.json").read_text())["text_config"]
    )
    assert head_of(folder) == "eagle3"


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_5", "qwen3_moe", "qwen3_vl_moe"])
def test_the_floor_counts_the_checkpoints_matrices_but_not_its_unused_experts(checkpoint, family):
    config = load_model_config(str(checkpoint(family))).decoder
    ignored = ("mtp.", "visual.", "embed_tokens", "lm_head", "conv1d", "shared_expert_gate")
    sizes = {
        name: tensor.numel()
        for file in checkpoint(family).glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if tensor.ndim > 1 and not any(part in name for part in ignored)
    }
    total = sum(sizes.values()) + config.vocab_size * config.hidden_size
    assert weights_in_a_step(config, math.inf) == total
    unused = sum(size for name, size in sizes.items() if ".experts." in name) * 4 // 7
    assert weights_in_a_step(config, 1) == total - unused


def test_the_experts_in_use_are_those_of_even_routing():
    chosen = torch.rand(200, 32, 256, generator=torch.Generator().manual_seed(0)).topk(8).indices
    counted = sum(len(batch.unique()) for batch in chosen) / len(chosen)
    assert experts_in_use(MoeConfig(256, 8, 512), 32) == pytest.approx(counted, rel=0.01)


def test_the_floor_counts_the_state_twice_and_only_the_attention_layers_kv(hybrid):
    kernels, config = CpuKernels(torch.bfloat16), hybrid.decoder
    states, kv = kernels.new_states(config.delta_net, 1, 1, 0), kernels.new_cache(1, 2, 1, 256)
    expected = (
        2 * (states.recurrent.nbytes + states.conv.nbytes) + kv.keys.nbytes + kv.values.nbytes
    )
    assert cache_traffic(config, length=32, kv_itemsize=2) == expected
