"""Times quantised weights and LoRA adapters on a CPU, at Qwen2-VL-2B's shapes with random weights.

The contenders take turns in each round. Each figure is the median of the rounds, with their range.
With --llama-cpp, which needs the gguf package, llama.cpp's Q4_0 takes its turn too.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from engine_timing import (
    ANSWER_TOKENS,
    PROMPT_TOKENS,
    RANDOM,
    decode_seconds,
    load,
    show,
    step_times,
)

from mmserve.adapter import Adapter, LoraModule
from mmserve.check.workload import Subject
from mmserve.engine.core import Engine
from mmserve.kernels.interface import Matrix
from mmserve.loading.holdings import held_bytes

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS = 151936, 1536, 8960, 28, 12, 2
QWEN2_VL_2B = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "tie_word_embeddings": True,
}
# Each has a checkpoint's quantization_config, and the engine's options.
CONTENDERS = {
    "16-bit": (None, {}),
    "--quantization int4": (None, {"quantization": "int4"}),
    "AWQ, groups of 128": ({"quant_method": "awq", "group_size": 128}, {}),
    "AWQ, --quantization int4": (
        {"quant_method": "awq", "group_size": 128},
        {"quantization": "int4"},
    ),
    "FP8, blocks of 128": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {}),
}
PEER, PREFILL_TOKENS, NUM_ADAPTERS, RANK = "llama.cpp Q4_0", 256, 8, 16

Rates = tuple[float, float]  # tokens a second: of one stream, and of a prefill


def layer_share(subject: Subject) -> float:
    """The bytes of the layers' matrices, over those of their weights in 16 bits."""
    items = subject.model.holdings["decoder"].items
    matrices = [held for name, held in items if "layers." in name and isinstance(held, Matrix)]
    return sum(map(held_bytes, matrices)) / sum(
        2 * m.out_features * m.in_features for m in matrices
    )


def our_rates(engine: Engine) -> Rates:
    return 1 / decode_seconds(engine), PREFILL_TOKENS / sum(step_times(engine, PREFILL_TOKENS, 1))


def write_q4_0(programs: Path, folder: Path) -> Path:
    """The same shapes, quantised by llama.cpp's own tool. The tied LM head becomes Q6_K."""
    import gguf

    writer = gguf.GGUFWriter(folder / "f16.gguf", "qwen2")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(2048)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)

    def add(name: str, *shape: int) -> None:
        values = torch.empty(shape).uniform_(-1, 1) * shape[-1] ** -0.5
        writer.add_tensor(name, (values.half() if len(shape) > 1 else values).numpy())

    add("token_embd.weight", VOCABULARY, HIDDEN)
    add("output_norm.weight", HIDDEN)
    kv = HIDDEN // HEADS * KV_HEADS
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        for name, out in ("q", HIDDEN), ("k", kv), ("v", kv):
            add(f"{block}.attn_{name}.weight", out, HIDDEN)
            add(f"{block}.attn_{name}.bias", out)
        add(f"{block}.attn_output.weight", HIDDEN, HIDDEN)
        add(f"{block}.ffn_down.weight", HIDDEN, INNER)
        for name in "gate", "up":
            add(f"{block}.ffn_{name}.weight", INNER, HIDDEN)
        for name in "attn", "ffn":
            add(f"{block}.{name}_norm.weight", HIDDEN)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = [programs / "llama-quantize", folder / "f16.gguf", folder / "q4_0.gguf", "Q4_0"]
    subprocess.run(command, check=True, capture_output=True)
    (folder / "f16.gguf").unlink()
    return folder / "q4_0.gguf"


def peer_rates(programs: Path, model: Path) -> Rates:
    """llama-bench does not sample. It tries attention both ways, and the faster counts."""
    sizes = {"-p": PREFILL_TOKENS, "-n": ANSWER_TOKENS, "-t": torch.get_num_threads(), "-r": 1}
    flags = [str(word) for pair in sizes.items() for word in pair]
    command = [programs / "llama-bench", "-m", model, "-fa", "0,1", "-o", "json", *flags]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    decode, prefill = (max(r["avg_ts"] for r in runs if r[kind]) for kind in ("n_gen", "n_prompt"))
    return decode, prefill


def time_formats(rounds: int, programs: Path | None, folder: Path) -> None:
    measures: dict[str, Callable[[], Rates]] = {}
    if programs:
        measures[PEER] = partial(peer_rates, programs, write_q4_0(programs, folder))
    for name, (config, options) in CONTENDERS.items():
        subject = load("qwen2_vl", QWEN2_VL_2B | {"quantization_config": config}, **options)
        print(f"{name}: the layers take {layer_share(subject):.1%} of their 16-bit bytes")
        measures[name] = partial(our_rates, subject.engine())
        measures[name]()
    results = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    for name in measures:
        print(name)
        show("  one stream, tok/s", [each[name][0] for each in results], ".1f")
        for other in {"16-bit", PEER} & measures.keys() - {name}:
            show(f"    over {other}", [each[name][0] / each[other][0] for each in results], ".2f")
        show(f"  a prefill of {PREFILL_TOKENS}, tok/s", [each[name][1] for each in results], ".0f")


def random_adapter(subject: Subject, index: int) -> Adapter:
    def factor(*shape: int) -> np.ndarray:
        return (RANDOM.random(shape, np.float32) - 0.5) * shape[1] ** -0.5

    assert subject.model.adapters
    modules = {
        name: LoraModule(factor(RANK, part.in_features), factor(part.out_features, RANK), 0.5)
        for name, part in subject.model.adapters.layers.items()
    }
    return Adapter(bytes([index]), modules)


def time_adapters(rounds: int, quantization: str) -> None:
    """Each stream has its own adapter, on all seven projections of every layer."""
    options = {"max_num_seqs": NUM_ADAPTERS, "quantization": quantization}
    plain = load("qwen2_vl", QWEN2_VL_2B, **options).engine()
    subject = load("qwen2_vl", QWEN2_VL_2B, **options, enable_lora=True, max_loras=NUM_ADAPTERS)
    engine, names = subject.engine(), [str(index) for index in range(NUM_ADAPTERS)]
    for index, name in enumerate(names):
        engine.load_adapter(name, random_adapter(subject, index))

    def seconds(engine: Engine, adapters: list[str]) -> tuple[float, float]:
        prefill, *decodes = step_times(engine, PROMPT_TOKENS, ANSWER_TOKENS, adapters)
        return statistics.mean(decodes), prefill

    base = [""] * NUM_ADAPTERS
    runs = (plain, base), (engine, base), (engine, names)
    _, *results = ([seconds(*run) for run in runs] for _ in range(1 + rounds))
    print(f"{NUM_ADAPTERS} streams, quantization {quantization}")
    show("  without --enable-lora, tok/s", [NUM_ADAPTERS / r[0][0] for r in results], ".1f")
    show("  cost of enabling it", [r[1][0] / r[0][0] - 1 for r in results], ".1%")
    show(f"  cost of {NUM_ADAPTERS} adapters", [r[2][0] / r[0][0] - 1 for r in results], ".1%")
    show("    in their prefill", [r[2][1] / r[0][1] - 1 for r in results], ".1%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench and -quantize")
    parser.add_argument("--only", choices=("formats", "adapters"))
    arguments = parser.parse_args()
    if arguments.only != "adapters":
        with tempfile.TemporaryDirectory() as folder:
            time_formats(arguments.rounds, arguments.llama_cpp, Path(folder))
    if arguments.only != "formats":
        for quantization in "none", "int4":
            time_adapters(arguments.rounds, quantization)


if __name__ == "__main__":
    main()
