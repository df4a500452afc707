"""Which models each section covers, and in what order."""

from dataclasses import replace

from mmserve.check.accuracy import compare_named_model, compare_seeded_model
from mmserve.check.attention_kernels import check_attention_kernels
from mmserve.check.attention_speed import time_decoding, time_flashinfer, time_prefill, time_tower
from mmserve.check.context import Context, ModelCase
from mmserve.check.engine_speed import time_engine, time_transformers
from mmserve.check.expert_kernels import check_expert_kernels
from mmserve.check.expert_speed import time_experts
from mmserve.check.matmul_speed import time_matmul
from mmserve.check.memory import check_memory
from mmserve.check.recurrent_kernels import check_recurrent_kernels
from mmserve.check.recurrent_speed import time_recurrence
from mmserve.check.report import Report, Skip, release_memory
from mmserve.check.row_kernels import check_row_kernels
from mmserve.check.same_answer import check_same_answer
from mmserve.check.seeded_checkpoint import FAMILIES
from mmserve.check.tuning import tune_for_model
from mmserve.runner.loading import kernels_for

_QUANTIZATIONS = ("none", "int8")


def check_kernels(report: Report, context: Context) -> None:
    options, kernels = context.options, context.kernels
    for case in context.models:
        with report.labelled(case.label):
            report.check("tuner", tune_for_model, kernels, case.config, case.options)
            check_row_kernels(report, kernels, case.config, context.covers_int8)
            check_attention_kernels(report, kernels, case.config, options.attention == "auto")
            decoder = case.config.decoder
            if decoder.delta_net:
                check_recurrent_kernels(report, kernels, decoder.delta_net)
            if moe := decoder.moe:
                check_expert_kernels(report, kernels, moe, decoder.hidden_size, context.covers_int8)


def check_engine(report: Report, context: Context) -> None:
    main, *others = context.models
    # Each line starts an engine, so int8 runs on the models with fewer layers.
    runs = [(main, context.options.quantization)]
    runs += [(case, quantization) for case in others for quantization in _QUANTIZATIONS]
    for case, quantization in runs:
        label = _label(case.label, quantization)
        with report.labelled(label), report.guard("engine: loading the model"):
            report.need_time()
            check_same_answer(report, context.load(case, quantization=quantization))


def check_memory_plan(report: Report, context: Context) -> None:
    def check(case: ModelCase, with_head: bool) -> str:
        if context.kernels.device.type != "cuda":
            raise Skip("needs a GPU")
        subject = context.load(case) if with_head else context.load(case, draft="ngram")
        return check_memory(report, subject, with_head)

    main, *others = context.models
    runs = [(main, False), (main, True)]
    runs += [(case, case.config.decoder.has_mtp_head) for case in others]  # as they are served
    for case, with_head in runs:
        with report.labelled(case.label):
            drafts = "a head's trees" if with_head else "n-gram drafts"
            report.check(f"memory: the largest step, with {drafts}", check, case, with_head)


def check_against_transformers(report: Report, context: Context) -> None:
    options, name = context.options, "logprobs against transformers"
    if options.model:
        with report.labelled(_label("", options.quantization)):
            report.check(name, compare_named_model, report, context.models[0].config, options)
    # The seeded models always run: a real one in int8 has so wide a limit that it can hide a fault.
    for quantization in (options.quantization,) if options.model else _QUANTIZATIONS:
        for family, title in FAMILIES.items():
            folder = context.folder / f"seeded-{family}"
            changed = replace(options, quantization=quantization)
            with report.labelled(_label(title, quantization)):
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
    release_memory()
    time_transformers(report, ours, main.config)
    release_memory()
    time_flashinfer(report, ours, decoder)


def _label(model: str, quantization: str) -> str:
    return model if quantization == "none" else f"{model} {quantization}".strip()
