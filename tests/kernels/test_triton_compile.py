"""Compiles what the Triton back end launches at real models' shapes, with no GPU.

The back end runs on meta tensors, which would raise on any read from the host, and each launch
goes through Triton's own specialisation and compiler, stopping short of the device.
"""

import importlib
import os
import pkgutil
import re
import subprocess
import tempfile
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import (
    STATE_COLUMNS,
    AttentionBatch,
    DeltaNetWeights,
    Filters,
    Noise,
    Penalties,
)
from mmserve.kernels.quantized import QuantizedWeight, Scheme
from support.launches import watch_specialisations

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
)


class Tower(NamedTuple):
    pixels: int
    width: int
    inner: int
    head_dim: int
    activation: str


class Model(NamedTuple):
    hidden: int
    inner: int
    vocab: int
    kv_heads: int
    qk_norm: bool = False
    tower: Tower | None = None


class Hybrid(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    value_heads: int
    experts: int
    inner: int  # of one expert


MODELS = {
    "Qwen2-VL-7B": Model(3584, 18944, 152064, 4, False, Tower(1176, 1280, 5120, 80, "quick_gelu")),
    "Qwen3-VL-8B": Model(4096, 12288, 151936, 8, True, Tower(1536, 1152, 4304, 72, "gelu_tanh")),
    "Llama-3.1-8B": Model(4096, 14336, 128256, 8),
}
# Qwen3.5's mixers. The experts of the last two are Qwen3-30B-A3B's, whole and on one of 8 ranks.
HYBRIDS = {
    "Qwen3.5-35B-A3B": Hybrid(2048, 16, 2, 32, 256, 512),
    "Qwen3.5-27B": Hybrid(2048, 24, 4, 48, 128, 768),
    "Qwen3.5-0.8B": Hybrid(2048, 8, 2, 16, 128, 96),
}
HEAD_DIM, DRAFT_VOCAB = 128, 32000
# The most for one block, in KiB, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
# Every instruction of one kind sums the same products, whatever its width.
WARP_MMA = r"mma\.sync\.aligned\.m16n8k{}\."
TENSOR_CORE = {
    90: r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k{}\.",
    100: r"tcgen05\.mma\.|" + WARP_MMA,
}
EXHAUSTIVE = os.environ.get("MMSERVE_TEST_EXHAUSTIVE") == "1"
WITH_MMA = ("matmul_kernel", "attention_kernel", "window_attention_kernel")
ONLY_IN_HYBRIDS = {
    f"{name}_kernel"
    for name in (
        *("trace_batch", "trace_paths", "convolution", "overwrite_conv", "recurrence"),
        *("gated_norm", "sigmoid_mul", "route", "sort_pairs", "experts", "weighted_sum"),
    )
}
ONLY_WITH_ADAPTERS = {"lora_shrink_kernel", "lora_expand_kernel"}
# AWQ's, FP8's by block and by channel, W4A16's, GPTQ's with 8 bits, and W8A8's.
SCHEMES = [
    Scheme("int4", 128, torch.float16, has_zero_points=True),
    Scheme("fp8", 128, torch.float32),
    Scheme("fp8", 0, torch.float32),
    Scheme("int4", 32, torch.bfloat16),
    Scheme("int8", 96, torch.float16, has_zero_points=True),
    Scheme("int8", 0, torch.bfloat16),
]


@pytest.fixture(params=[80, 89, 90, 100, 120], ids="sm_{}".format)
def architecture(request):
    return request.param


@pytest.fixture
def compiled(architecture, monkeypatch):
    """The binaries launched so far: {kernel's name: {hash: binary}}."""
    jit = importlib.import_module("triton.runtime.jit")
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: target,
    )
    binaries, run = defaultdict(dict), jit.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
        binaries[binary.name][binary.hash] = binary

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return binaries


def meta_kernels(dtype, architecture):
    from mmserve.kernels.triton.backend import TritonKernels
    from mmserve.kernels.triton.tiles import gpu_tiles

    return TritonKernels(torch.device("meta"), dtype, gpu_tiles(dtype, architecture))


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def table(*shape, dtype=torch.int32):
    """A view into a larger buffer, whose alignment follows the batch."""
    return empty(shape[0] + torch.Size(shape).numel(), dtype=dtype)[shape[0] :].view(shape)


def project(kernels, rows, n, k, bias=False, operation="linear", quantize=False, **options):
    matrix = kernels.pack(empty(n, k), empty(n) if bias else None, quantize)
    return getattr(kernels, operation)(empty(rows, k, dtype=kernels.dtype), matrix, **options)


def quantized(scheme, *shape):
    groups = *shape[:-1], scheme.num_groups(shape[-1])
    zero_points = empty(*groups, dtype=torch.uint8) if scheme.has_zero_points else None
    codes, scales = empty(*shape, dtype=torch.uint8), empty(*groups, dtype=scheme.scale_dtype)
    return QuantizedWeight(scheme, codes, scales, zero_points)


def run_quantized_mlp(kernels, scheme, rows, hidden=3584, inner=18944):
    gate_up = kernels.pack(quantized(scheme, 2 * inner, hidden))
    x = kernels.linear_silu_mul(empty(rows, hidden, dtype=kernels.dtype), gate_up)
    kernels.linear(x, kernels.pack(quantized(scheme, hidden, inner)))


def run_quantized_experts(kernels, scheme, rows):
    routing = kernels.route(empty(rows, 128), 8, normalize=True)
    gate_up, down = (quantized(scheme, 128, *shape) for shape in ((1536, 2048), (2048, 768)))
    x = empty(rows, 2048, dtype=kernels.dtype)
    x = kernels.experts_silu_mul(x, routing, kernels.pack_experts(gate_up))
    kernels.experts_sum(x, routing, kernels.pack_experts(down))


def run_lora(kernels, rows, k=3584, part_sizes=(3584, 512, 512), slots=8, max_rank=16):
    out, x = (empty(rows, width, dtype=kernels.dtype) for width in (sum(part_sizes), k))
    kernels.add_lora(out, x, kernels.new_lora(slots, max_rank, k, part_sizes), table(rows))


def batch_of(rows, levels, table_width=16384):
    sequences = rows // (1 + rows % 3) or 1
    return AttentionBatch(
        query_starts=table(sequences + 1),
        req_indexes=table(sequences),
        page_table=table(257, table_width),
        lengths=table(rows),
        tree_starts=table(sequences),
        paths=table(rows, levels),
        max_query_len=1 + rows - sequences,
        first_key=rows % 2,
    )


def attend(kernels, model, rows, table_width=16384, levels=0):
    width = model.hidden + 2 * model.kv_heads * HEAD_DIM
    qkv = empty(rows, width, dtype=kernels.dtype)
    cache = kernels.new_cache(28, 300_000, model.kv_heads, HEAD_DIM)
    qk_norm = empty(2, HEAD_DIM) if model.qk_norm else None
    cos_sin, layer, batch = empty(rows, HEAD_DIM), rows % 28, batch_of(rows, levels, table_width)
    q = kernels.rotate_and_store(qkv, cos_sin, qk_norm, 1e-6, cache, layer, table(rows))
    kernels.attention(q, cache, layer, batch)
    sequences = len(batch.req_indexes)
    kernels.move_slots(cache, table(sequences, 1 + rows % 8), table(sequences, 1 + rows % 8))


def run_decoder(kernels, model, rows):
    """The target, and an EAGLE head of either kind."""
    hidden, qkv = model.hidden, model.hidden + 2 * model.kv_heads * HEAD_DIM
    for inputs in (1, 2, 3):  # a head reads a state beside a token, and several layers' features
        project(kernels, rows, qkv, min(inputs, 2) * hidden, bias=True)
        x = project(kernels, rows, hidden, inputs * hidden)
    kernels.rms_norm(x, empty(hidden), 1e-6)
    kernels.add_rms_norm(x, x, empty(hidden), 1e-6)
    for levels in (0, 1 + rows % 4):
        attend(kernels, model, rows, levels=levels)
    project(kernels, rows, 2 * model.inner, hidden, operation="linear_silu_mul")
    project(kernels, rows, hidden, model.inner)
    kernels.add_parts(empty(4, rows, hidden), None)

    noise = Noise(table(rows, dtype=torch.float32), table(rows, dtype=torch.int64), table(rows))
    for vocab in (DRAFT_VOCAB, model.vocab):
        logits = project(kernels, rows, vocab, hidden, operation="logits")
        kernels.perturb(logits, noise, table(vocab))
        kernels.log_sum_exp(logits)
        kernels.top_k(logits, 1 + rows % 20)
    kernels.sample(logits, noise, Filters(table(rows), noise.temperatures, noise.temperatures))
    tables = empty(258, model.vocab, dtype=torch.int32), empty(258, model.vocab)
    drafts = table(rows, rows % 4, dtype=torch.int64)
    settings = [noise.temperatures] * 3
    kernels.apply_penalties(
        logits, Penalties(*tables, noise.rng_keys, *settings, table(rows), drafts)
    )
    kernels.apply_bitmask(logits, noise.rng_keys, table(rows, model.vocab // 32 + 1))


def run_tower(kernels, model, patches):
    pixels, width, inner, head_dim, activation = model.tower
    x = project(kernels, patches, width, pixels)
    kernels.layer_norm(x, empty(width), empty(width), 1e-6)
    qkv = project(kernels, patches, 3 * width, width, bias=True).view(patches, 3, -1, head_dim)
    kernels.varlen_attention(qkv, empty(2, patches, head_dim // 2), table(2), patches)
    project(kernels, patches, width, width, bias=True)
    kernels.activate(project(kernels, patches, inner, width, bias=True), activation)
    project(kernels, patches, width, inner, bias=True)
    kernels.activate(project(kernels, patches, 4 * width, 4 * width, bias=True), "gelu")
    project(kernels, patches, model.hidden, 4 * width, bias=True)


def run_model(kernels, model, rows):
    run_decoder(kernels, model, rows)
    if model.tower:
        run_tower(kernels, model, rows)


def run_gated_attention(kernels, model, rows):
    cache = kernels.new_cache(10, 300_000, model.kv_heads, 256)
    qkv = empty(rows, (model.heads + 2 * model.kv_heads) * 256, dtype=kernels.dtype)
    q = kernels.rotate_and_store(qkv, empty(rows, 64), empty(2, 256), 1e-6, cache, 0, table(rows))
    for levels in (0, 1 + rows % 4):
        kernels.sigmoid_mul(kernels.attention(q, cache, rows % 10, batch_of(rows, levels)), q)


def run_delta_net(kernels, model, rows):
    heads, layer = model.value_heads, rows % 30
    config = DeltaNetConfig(16, heads, 128, 128, 4)
    states, x = kernels.new_states(config, 30, 700, 255), empty(rows, config.input_width)
    sizes = (4, config.conv_width), (heads,), (heads,), (128,)
    weights = DeltaNetWeights(*(empty(*size) for size in sizes), 1e-6)
    batch, slots = batch_of(rows, rows % 4), table(rows, STATE_COLUMNS)
    kernels.delta_net(x.to(kernels.dtype), weights, states, layer, batch, slots)
    kernels.replay_delta_net(weights, states, layer, table(rows, 1 + rows % 17, STATE_COLUMNS))


def run_experts(kernels, model, rows, quantize=False):
    gate_up = kernels.pack_experts(empty(model.experts, 2 * model.inner, model.hidden), quantize)
    down = kernels.pack_experts(empty(model.experts, model.inner, model.hidden).mT, quantize)
    routing = kernels.route(empty(rows, model.experts), 8, normalize=True)
    x = empty(rows, model.hidden, dtype=kernels.dtype)
    total = kernels.experts_sum(kernels.experts_silu_mul(x, routing, gate_up), routing, down)
    kernels.sigmoid_mul(x, empty(rows, 1, dtype=kernels.dtype), total)


def run_hybrid(kernels, model, rows):
    for run in (run_gated_attention, run_delta_net, run_experts):
        run(kernels, model, rows)


def run_candidates(kernels, shapes, only_largest=False):
    """Launch each candidate as the tuner does: for one shape that it suits, or for all of them."""
    from mmserve.kernels.triton.workloads import workload_for

    workloads = [workload_for(kernels, shape, 8192) for shape in shapes]
    candidates = workloads[0].candidates
    if only_largest:
        candidates = sorted(candidates, key=lambda t: t.stages * (t.rows + t.columns))[-1:]
    for number, tile in enumerate(candidates):
        sizes = [[size for size in w.sizes if w.suits(tile, size)] for w in workloads]
        suited = [(workload, own[0]) for workload, own in zip(workloads, sizes, strict=True) if own]
        assert suited, f"{tile} is never tried"
        for workload, size in suited if EXHAUSTIVE else [suited[number % len(suited)]]:
            kernels.choices.tuned = {workload.shape: [(size, tile)]}
            workload.prepare(size)()
    kernels.choices.tuned = {}


def defined_kernels():
    package = importlib.import_module("mmserve.kernels.triton")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def spilled_bytes(binary):
    """Of each thread's registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def check_binary(binary, architecture, mma_depth, is_narrow=False):
    """`mma_depth` is the K of its tensor-core instructions, or None if it may have none."""
    name, ptx = binary.name, binary.asm["ptx"]
    assert binary.asm["cubin"]
    needed = binary.metadata.shared
    assert needed <= SHARED_MEMORY[architecture] * 1024, f"{name} {binary.src.constants}"
    assert (binary.metadata.tmem_size or 0) <= 512, f"{name} has too many tensor memory columns"
    assert not re.search(r"\b(atom|red)\.", ptx), f"{name} has an atomic"
    products = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", ptx)
    if mma_depth is None:
        assert not products, f"{name} would round float32 to tf32"
        return
    assert products, f"{name} does not use tensor cores"
    instruction = TENSOR_CORE.get(architecture, WARP_MMA).format(mma_depth)
    is_narrow |= binary.metadata.num_warps < 4  # the wider instructions take four warps and 64 rows
    instruction = WARP_MMA.format(mma_depth) if is_narrow else instruction
    assert all(re.match(instruction, product) for product in products), name
    if name in ("matmul_kernel", "attention_kernel", "experts_kernel"):
        assert re.search(r"cp\.async\.(cg|bulk)", ptx), f"{name} does not fetch ahead in vectors"


def check_all(compiled, architecture, mma_depths):
    for name, binaries in compiled.items():
        for binary in binaries.values():
            check_binary(binary, architecture, mma_depths.get(name))


def test_every_kernel_and_candidate_compiles(compiled, architecture):
    """Outside sm_90, only the candidates that come nearest to the limit of shared memory.

    MMSERVE_TEST_EXHAUSTIVE=1 adds every model, float16, and each candidate's every use.
    """
    models, kernels = list(MODELS.values()), meta_kernels(torch.bfloat16, architecture)
    for model in models if EXHAUSTIVE else [models[architecture // 10 % 2]]:
        run_model(kernels, model, 8192)
    if EXHAUSTIVE:
        run_model(meta_kernels(torch.float16, architecture), models[0], 8192)
    elsewhere = {"quantize_kernel"} | ONLY_IN_HYBRIDS | ONLY_WITH_ADAPTERS
    assert set(compiled) == defined_kernels() - elsewhere
    project(kernels, 8, 3584, 9472, operation="partial_sums", part_length=4736)
    launched, only_largest = list(kernels.choices.launched), architecture != 90 and not EXHAUSTIVE
    references = {name: len(compiled[name]) for name in WITH_MMA}
    for kind in dict.fromkeys(map(type, launched)):
        run_candidates(kernels, [shape for shape in launched if type(shape) is kind], only_largest)
    check_all(compiled, architecture, dict.fromkeys(WITH_MMA, 16))
    tiles = kernels.tiles
    for name, own in zip(WITH_MMA, (tiles.matmul, tiles.attention, tiles.window), strict=True):
        assert len(compiled[name]) > references[name]
        assert only_largest or len(compiled[name]) > len(own.candidates)


def test_a_hybrids_kernels_fit_the_registers_and_shared_memory(compiled, architecture):
    """The reference tiles on sm_89, which has the least shared memory.

    MMSERVE_TEST_EXHAUSTIVE=1 adds every architecture, model and candidate.
    """
    if architecture != 89 and not EXHAUSTIVE:
        pytest.skip("needs MMSERVE_TEST_EXHAUSTIVE=1")
    models, kernels = list(HYBRIDS.values()), meta_kernels(torch.bfloat16, architecture)
    for model in models if EXHAUSTIVE else models[:1]:
        run_hybrid(kernels, model, 8192)
    assert set(compiled) > ONLY_IN_HYBRIDS
    launched = list(kernels.choices.launched) if EXHAUSTIVE else []
    for kind in dict.fromkeys(map(type, launched)):
        run_candidates(kernels, [shape for shape in launched if type(shape) is kind])
    check_all(compiled, architecture, {"attention_kernel": 16, "experts_kernel": 16})

    for name, binaries in compiled.items():
        for binary in binaries.values():
            # Attention spills a little, mostly outside its loops. A tile too large spills over 500.
            limit = 400 if name == "attention_kernel" else 64
            assert spilled_bytes(binary) <= limit, f"{name} {binary.src.constants}"
    for binary in compiled["recurrence_kernel"].values():
        assert "cp.async" in binary.asm["ptx"], "the recurrence does not fetch ahead"
        # With a column's keys spread over the whole warp, each of its two loops would have 80.
        assert binary.asm["ptx"].count("shfl.sync") < 80


@pytest.mark.skipif(not EXHAUSTIVE, reason="needs MMSERVE_TEST_EXHAUSTIVE=1")
def test_a_hybrid_compiles_in_the_other_types(compiled, architecture):
    model, kernels = HYBRIDS["Qwen3.5-35B-A3B"], meta_kernels(torch.float16, architecture)
    run_experts(kernels, model, 8192, quantize=True)
    run_candidates(kernels, list(kernels.choices.launched))
    # Rows this short are quantised with Hopper's narrow instructions, whatever their number.
    assert compiled.pop("quantize_kernel") and compiled["experts_kernel"]
    check_all(compiled, architecture, {"experts_kernel": 32})
    compiled.clear()
    run_hybrid(meta_kernels(torch.float32, architecture), model, 8192)
    check_all(compiled, architecture, {})


def test_int8_multiplies_on_the_tensor_cores(compiled, architecture):
    kernels, model = meta_kernels(torch.bfloat16, architecture), MODELS["Qwen2-VL-7B"]
    project(kernels, 8192, model.hidden, model.inner, quantize=True)
    if EXHAUSTIVE:
        for operation in ("linear", "logits", "linear_silu_mul"):
            project(kernels, 8192, 4608, model.hidden, operation=operation, quantize=True)
        run_candidates(kernels, list(kernels.choices.launched))
    assert compiled["matmul_kernel"] and compiled["quantize_kernel"]
    check_all(compiled, architecture, {"matmul_kernel": 32, "quantize_kernel": 16})


def check_unpacking(compiled, architecture):
    binaries = [*compiled["matmul_kernel"].values(), *compiled["experts_kernel"].values()]
    assert binaries
    check_all(compiled, architecture, {"matmul_kernel": 16, "experts_kernel": 16})
    for binary in binaries:
        name, ir = f"{binary.name} {binary.src.constants}", binary.asm["ttgir"]
        assert "e4m3" not in binary.asm["ptx"], f"{name} needs FP8 instructions"
        assert spilled_bytes(binary) <= 64, name
        if architecture != 100:  # whose tensor cores read no registers
            unpacked = re.search(r"local_alloc %.*-> !ttg.memdesc<\d+x\d+xb?f16", ir)
            assert not unpacked, f"{name} passes unpacked weights through shared memory"


def test_quantized_weights_are_unpacked_in_registers(compiled, architecture):
    """fp8 on sm_80, which has no instructions for it, and int4 on sm_90.

    MMSERVE_TEST_EXHAUSTIVE=1 adds every architecture and scheme, float16, experts and candidates.
    """
    kernels = meta_kernels(torch.bfloat16, architecture)
    if EXHAUSTIVE:
        for scheme in SCHEMES:
            run_quantized_mlp(kernels, scheme, 8192)
        run_quantized_mlp(kernels, SCHEMES[0], 8192, hidden=3420, inner=3420)
        for scheme in SCHEMES[:2]:
            run_quantized_mlp(meta_kernels(torch.float16, architecture), scheme, 8192)
            run_quantized_experts(kernels, scheme, 8192)
        for kind in dict.fromkeys(map(type, launched := list(kernels.choices.launched))):
            run_candidates(kernels, [shape for shape in launched if type(shape) is kind][:4])
    elif architecture in (80, 90):
        matrix = kernels.pack(quantized(SCHEMES[architecture == 80], 4608, 3584))
        kernels.linear(empty(8, 3584, dtype=kernels.dtype), matrix)
    else:
        pytest.skip("needs MMSERVE_TEST_EXHAUSTIVE=1")
    check_unpacking(compiled, architecture)


def test_lora_multiplies_on_the_tensor_cores(compiled, architecture):
    """On sm_90. MMSERVE_TEST_EXHAUSTIVE=1 adds every architecture, float16 and other layers."""
    if architecture != 90 and not EXHAUSTIVE:
        pytest.skip("needs MMSERVE_TEST_EXHAUSTIVE=1")
    run_lora(meta_kernels(torch.bfloat16, architecture), 8)
    for dtype in (torch.bfloat16, torch.float16) if EXHAUSTIVE else ():
        for k, part_sizes in (18944, [3584]), (1280, [3420, 3420]), (3420, [1280]):
            run_lora(meta_kernels(dtype, architecture), 8, k, part_sizes)
    assert set(compiled) == ONLY_WITH_ADAPTERS
    for binary in compiled["lora_shrink_kernel"].values():
        check_binary(binary, architecture, 16)
        assert "cp.async" in binary.asm["ptx"], "shrink does not fetch ahead"
        assert spilled_bytes(binary) <= 64
    for binary in compiled["lora_expand_kernel"].values():
        check_binary(binary, architecture, 16, is_narrow=True)
        assert spilled_bytes(binary) <= 64


@pytest.mark.parametrize(("architecture", "dtype"), [(89, torch.float32), (75, torch.float16)])
def test_float32_and_old_cards_keep_off_the_tensor_cores(compiled, architecture, dtype):
    kernels, model = meta_kernels(dtype, architecture), MODELS["Qwen2-VL-7B"]
    attend(kernels, model, 1, levels=3)
    project(kernels, 1, model.hidden, model.inner)
    kernels.varlen_attention(empty(8, 3, 16, 80, dtype=dtype), None, table(2), 8)
    if EXHAUSTIVE:
        run_model(kernels, model, 8192)
        run_hybrid(kernels, HYBRIDS["Qwen3.5-27B"], 8192)
        run_lora(kernels, 8)
        for scheme in SCHEMES:
            run_quantized_mlp(kernels, scheme, 8192)
        run_quantized_experts(kernels, SCHEMES[1], 8192)
    assert set(compiled) > set(WITH_MMA)
    check_all(compiled, architecture, {})


@pytest.mark.parametrize("name", MODELS | HYBRIDS)
def test_no_row_count_or_alignment_needs_a_binary_of_its_own(monkeypatch, name):
    """Another binary could sum in another order, and would stall a step while it compiled."""
    needed, kernels = watch_specialisations(monkeypatch), meta_kernels(torch.bfloat16, 90)
    run, model = (run_model, MODELS[name]) if name in MODELS else (run_hybrid, HYBRIDS[name])
    run(kernels, model, 8192)
    before = set(needed)
    for rows in (1, 2, 16, 17, 65, 255, 700, 3001):
        run(kernels, model, rows)
    assert needed == before
    assert sum(kernel == "attention_kernel" for kernel, *_ in needed) == 1


def test_no_batch_or_adapter_needs_a_binary_of_its_own(monkeypatch):
    needed, kernels = watch_specialisations(monkeypatch), meta_kernels(torch.bfloat16, 90)

    def run(rows, **lora):
        run_quantized_mlp(kernels, SCHEMES[0], rows)
        run_quantized_experts(kernels, SCHEMES[0], rows)
        run_lora(kernels, rows, **lora)

    run(8192)
    before = set(needed)
    for rows, slots, max_rank in (1, 1, 1), (16, 16, 512), (17, 3, 20), (1025, 8, 64):
        run(rows, slots=slots, max_rank=max_rank)
    assert needed == before
    assert {kernel for kernel, *_ in needed} > ONLY_WITH_ADAPTERS


def test_one_sequence_is_shared_out_within_bounds(monkeypatch):
    launches = {}

    def record(kernel, *arguments, grid, **options):
        launches[kernel.__name__] = grid, dict(zip(kernel.arg_names, arguments, strict=False))

    def grid_and_workspace(rows, table_width):
        attend(meta_kernels(torch.bfloat16, 90), MODELS["Qwen2-VL-7B"], rows, table_width)
        grid, arguments = launches["attention_kernel"]
        return grid, arguments["workspace"].nbytes

    monkeypatch.setattr(triton.runtime.jit.JITFunction, "run", record)
    grid, _ = grid_and_workspace(1, 2**11)
    assert torch.Size(grid).numel() >= 128
    for rows in (1, 30, 146, 147, 8192):
        assert grid_and_workspace(rows, 2**20) == grid_and_workspace(rows, 2**11)
        assert grid_and_workspace(rows, 2**20)[1] < 70e6
