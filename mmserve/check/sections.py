"""Which models each section covers, and in what order."""

from dataclasses import replace
from typing import Any

from mmserve.check.accuracy import compare_named_model, compare_seeded_model
from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.attention_speed import time_decoding, time_flashinfer, time_prefill, time_tower
from mmserve.check.context import Context, ModelCase
from mmserve.check.engine_speed import time_engine, time_transformers
from mmserve.check.expert_kernels import check_expert_kernels
from mmserve.check.expert_speed import time_experts
from mmserve.check.lora_kernels import check_lora_kernels
from mmserve.check.lora_speed import time_lora
from mmserve.check.matmul_speed import time_matmul, time_quantized_matmul
from mmserve.check.memory import check_memory
from mmserve.check.quantized_kernels import check_quantized_kernels
from mmserve.check.quantized_layers import QuantizedLayers, has_quantized_layers
from mmserve.check.recurrent_kernels import check_recurrent_kernels
from mmserve.check.recurrent_speed import time_recurrence
from mmserve.check.report import Report, Skip, release_memory
from mmserve.check.row_kernels import check_row_kernels
from mmserve.check.same_answer import check_same_answer
from mmserve.check.seeded_checkpoint import FAMILIES
from mmserve.check.tuning import tune_for_model
from mmserve.config import EngineOptions
from mmserve.models.qwen3_5_moe import Qwen35Moe
from mmserve.runner.loading import kernels_for

_QUANTIZATIONS = ("none", "int8")
# There are fewer slots than adapters, so that a slot is filled again between steps.
_INT4_WITH_ADAPTERS: dict[str, Any] = {"quantization": "int4", "enable_lora": True, "max_loras": 2}


def check_kernels(report: Report, context: Context) -> None:
    options, kernels = context.options, context.kernels
    for case in context.models:
        with report.labelled(case.label):
            report.check("tuner", tune_for_model, kernels, case.config, case.options)
            check_row_kernels(report, kernels, case.config, context.covers_int8)
            check_attention_kernels(report, kernels, case.config, options.attention == "auto")
            decoder, quantized = case.config.decoder, _quantized_layers(report, context, case)
            check_quantized_kernels(report, kernels, quantized.matrices)
            if case is context.models[0]:
                check_lora_kernels(report, kernels, decoder)
            if decoder.delta_net:
                check_recurrent_kernels(report, kernels, decoder.delta_net)
            if moe := decoder.moe:
                formats = context.covers_int8, quantized.expert_schemes
                check_expert_kernels(report, kernels, moe, decoder.hidden_size, *formats)


def check_engine(report: Report, context: Context) -> None:
    main, *others = context.models
    # Each line starts an engine, so int8 runs on the models with fewer layers.
    runs: list[tuple[ModelCase, dict[str, Any]]] = [(main, {})]
    runs += [(case, {"quantization": each}) for case in others for each in _QUANTIZATIONS]
    runs += [(case, _INT4_WITH_ADAPTERS) for case in others[-1:]]
    for case, changes in runs:
        label = _label(case.label, replace(case.options, **changes))
        with report.labelled(label), report.guard("engine: loading the model"):
            report.need_time()
            check_same_answer(report, context.load(case, **changes))


def check_memory_plan(report: Report, context: Context) -> None:
    def check(case: ModelCase, with_head: bool, changes: dict[str, Any]) -> str:
        if context.kernels.device.type != "cuda":
            raise Skip("needs a GPU")
        subject = context.load(case, **changes if with_head else changes | {"draft": "ngram"})
        return check_memory(report, subject, with_head)

    main, *others = context.models
    runs: list[tuple[ModelCase, bool, dict[str, Any]]] = [(main, False, {}), (main, True, {})]
    runs += [(case, case.config.decoder.has_mtp_head, {}) for case in others]  # as they are served
    runs += [(case, False, _INT4_WITH_ADAPTERS) for case in others[-1:]]
    for case, with_head, changes in runs:
        label = _label(case.label, replace(case.options, **changes)) if changes else case.label
        with report.labelled(label):
            drafts = "a head's trees" if with_head else "n-gram drafts"
            report.check(
                f"memory: the largest step, with {drafts}", check, case, with_head, changes
            )


def check_against_transformers(report: Report, context: Context) -> None:
    # These requests have no adapter.
    options, name = replace(context.options, enable_lora=False), "logprobs against transformers"
    if options.model:
        with report.labelled(_label("", options)):
            report.check(name, compare_named_model, report, context.models[0].config, options)
    # The seeded models always run: a real one in int8 has so wide a limit that it can hide a fault.
    quantizations = (options.quantization,) if options.model else _QUANTIZATIONS
    runs = [(family, quantization) for quantization in quantizations for family in FAMILIES]
    if not options.model:  # It has dense layers and experts.
        runs.append((Qwen35Moe.model_type, "int4"))
    for family, quantization in runs:
        folder = context.folder / f"seeded-{family}"
        changed = replace(options, quantization=quantization)
        with report.labelled(_label(FAMILIES[family], changed)):
            report.check(name, compare_seeded_model, report, family, folder, changed)


def measure_speed(report: Report, context: Context) -> None:
    main, options = context.models[0], context.options
    with report.guard("timing the engine"):
        report.need_time()
        # The model is freed after this call, so that what follows has the device to itself.
        time_engine(report, context.load(main), context.bandwidth)
    release_memory()
    ours, decoder = kernels_for(replace(options, attention="auto")), main.config.decoder
    for case in context.models if ours.device.type == "cuda" else ():
        with report.guard("tuning"):
            report.need_time()
            tune_for_model(ours, case.config, case.options)
    time_decoding(report, ours, decoder)
    time_prefill(report, ours, decoder)
    towers = [case.config.vision for case in context.models if case.config.vision]
    for vision in {(tower.num_heads, tower.hidden_size): tower for tower in towers}.values():
        time_tower(report, ours, vision)
    for sizes in (case.config.decoder for case in context.models):
        if sizes.delta_net:
            time_recurrence(report, ours, sizes, context.bandwidth)
        if sizes.moe:
            time_experts(report, ours, sizes.moe, sizes.hidden_size, context.bandwidth)
    time_matmul(report, ours, decoder, quantize=False)
    if context.covers_int8:
        time_matmul(report, ours, decoder, quantize=True)
    time_quantized_matmul(report, ours, decoder, _quantized_layers(report, context, main).matrices)
    time_lora(report, ours, decoder)
    release_memory()
    time_transformers(report, ours, main.config)
    release_memory()
    time_flashinfer(report, ours, decoder)


def _quantized_layers(report: Report, context: Context, case: ModelCase) -> QuantizedLayers:
    with report.guard("finding the quantised layers"):
        if has_quantized_layers(case.config, case.options):
            report.need_time()  # They may need the model loaded.
        return context.quantized_layers(case)
    return QuantizedLayers()


def _label(model: str, options: EngineOptions) -> str:
    quantization = "" if options.quantization == "none" else options.quantization
    return " ".join(filter(None, [model, quantization, "LoRA" * options.enable_lora]))
