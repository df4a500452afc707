"""What becomes of each common flag of `vllm serve` and of `python -m sglang.launch_server`.

A flag is mapped to our options, accepted with a line in the log, or refused. One that would change
an answer is never just accepted. A flag that is ours too is here only for its other values.
"""

from typing import Any

from ..flag_values import json_object, size, string_list
from ..lora_modules_flag import lora_paths
from . import checks
from .rules import (
    Accepted,
    AfterFirst,
    ByKey,
    ByValue,
    Checked,
    Flag,
    Json,
    Maps,
    Ours,
    Refused,
    Rule,
    Sets,
    Several,
    Switch,
)


def _only(values: str, reason: str, instead: str) -> Rule:
    return ByValue({values: Accepted(reason)}, Refused(instead))


def _video_options(text: str) -> dict[str, Any]:
    return {"videos_kwargs": json_object(text)}


def _media_limit(option: str) -> Rule:
    sizes = Accepted("memory is planned for the largest image that the processor can give")
    return ByKey({"count": Maps(option, size), "width height num_frames": sizes}, bare_key="count")


_KERNELS = Accepted("mmserve's own kernels are always used")
_GRAPHS = Accepted("the graphs' sizes follow --max-num-seqs, and nothing else is compiled")
_CHUNKS = Accepted("prefills are always chunked and mixed with decoding, which changes no answer")
_OVERLAP = Accepted("steps overlap on a GPU and not on a CPU, which changes no answer")
_FAIR = Accepted("the queue is always fair between clients")
_MEDIA_CACHE = Accepted("the caches for media have fixed sizes")
_TOWER = Accepted("every rank has the whole tower, and the ranks share out the images")
_THREADS = Accepted("there is one front end, which prepares requests on threads")
_WARM_UP = Accepted("what a request needs is always prepared at start")
_LOOKUP = Accepted("the lookup always matches the last 2 to 4 tokens")
_GRAMMAR = Accepted("grammars are always compiled by xgrammar")
_WHITESPACE = Refused("send a grammar or a regex that has the whitespace that you want")
_LEVEL = Accepted("the log's level is always INFO")
_PROXY = Refused("put a reverse proxy in front of the server")
_PLUGIN = Refused("no plug-in is loaded, so leave it out")
_NO_POOLING = "keep the other server for embeddings, classification and reranking"
_TORCHRUN = "for several machines, start mmserve under torchrun, as docs/parallelism.md shows"
_EDIT_CONFIG = Refused("edit config.json in a copy of the model's folder, and serve that")
_NEUTRAL_SAMPLING = Sets(
    {
        "override_generation_config": {
            "temperature": 1.0,
            "top_p": 1.0,
            "top_k": 0,
            "repetition_penalty": 1.0,
        }
    },
    is_weak=True,
)
_REASONING_PARSER = ByValue(
    {
        "qwen3 qwen3-thinking deepseek_r1 deepseek-r1 auto": Checked(
            "accepted: <think> blocks are parsed if the template has them", checks.reasoning_parser
        )
    },
    Refused("only <think> blocks are parsed, and they need no flag"),
)
_DRAFT_METHOD = ByValue(
    {
        "ngram ngram_gpu": Sets({"draft": "ngram"}),
        "eagle eagle3 nextn mtp qwen3_5_mtp qwen3_next_mtp": Checked(
            "accepted, unless --draft is none or ngram", checks.draft_head
        ),
    },
    Refused("use an EAGLE head or ngram, or leave the speculation flags out"),
)
_DRAFT_MODEL = ByValue({"[ngram]": Sets({"draft": "ngram"})}, Maps("draft"))
_DRAFT_CHAIN = Maps("draft_steps", int, also={"draft_topk": 1})

_MODEL = [
    Flag("--model --model-path", Maps("model")),
    Several("--served-model-name", AfterFirst(Maps("model_aliases", string_list))),
    Switch("--trust-remote-code", Accepted("no code from a checkpoint is ever run")),
    Flag("--code-revision", Accepted("no code from a checkpoint is ever run")),
    Flag("--hf-token", Refused("set the environment variable HF_TOKEN")),
    Json(
        "--hf-overrides --json-model-override-args --rope-scaling",
        ByValue({"{}": Accepted("it is empty")}, _EDIT_CONFIG),
    ),
    Flag("--rope-theta --hf-config-path", _EDIT_CONFIG),
    Flag("--tokenizer --tokenizer-path", Checked("accepted only if it is MODEL", checks.tokenizer)),
    Flag(
        "--tokenizer-revision",
        Checked("accepted only if it is --revision", checks.tokenizer_revision),
    ),
    Flag(
        "--tokenizer-mode --config-format",
        _only("auto hf", "transformers' files are always read", "serve transformers' layout"),
    ),
    Switch("--skip-tokenizer-init", Refused("leave it out, since /v1/completions takes token ids")),
    Flag(
        "--task --runner --convert",
        _only("auto generate none", "models always generate", _NO_POOLING),
    ),
    Switch("--is-embedding", Refused(_NO_POOLING)),
    Flag(
        "--model-impl",
        _only("auto vllm sglang", "mmserve's own layers are always used", "leave it out"),
    ),
    Flag(
        "--load-format",
        ByValue(
            {
                "hf safetensors fastsafetensors runai_streamer": Accepted(
                    "safetensors files are always read"
                )
            },
            Ours(),
        ),
    ),
    Json("--model-loader-extra-config", Accepted("there is one loader, and it has no options")),
    Flag("--safetensors-load-strategy", Accepted("there is one loader, and it has no options")),
    Flag(
        "--dtype",
        ByValue({"half": Sets({"dtype": "float16"}), "float": Sets({"dtype": "float32"})}, Ours()),
    ),
    Flag(
        "--kv-cache-dtype",
        ByValue(
            {
                "bf16": Sets({"kv_cache_dtype": "bfloat16"}),
                "fp8 fp8_e4m3 fp8_e5m2": Refused(
                    "there is no fp8 KV cache, so use float16 or bfloat16"
                ),
            },
            Ours(),
        ),
    ),
    Flag(
        "--mamba-ssm-dtype --mamba-ssm-cache-dtype --mamba-cache-dtype",
        _only("auto float32", "recurrent states are always float32", "leave it out for float32"),
    ),
    Flag(
        "--quantization -q",
        ByValue(
            {
                "none": Sets({"quantization": "none"}),
                "int8 int4": Ours(),
                " ".join(dict.fromkeys(" ".join(checks.QUANTIZATION_METHODS.values()).split())): (
                    Checked("accepted only if the checkpoint is so quantised", checks.quantization)
                ),
            },
            Refused(
                "serve an FP8, AWQ, GPTQ or compressed-tensors checkpoint, or use int8 or int4"
            ),
        ),
    ),
    Flag("--torchao-config", Refused("use --quantization int8 or int4")),
]

_SAMPLING = [
    Flag(
        "--seed --random-seed",
        _only(
            "0",
            "0 is vLLM's default, and a request without a seed gets a random one",
            "send `seed` with each request, which then repeats its answer under any load",
        ),
    ),
    Flag(
        "--generation-config --sampling-defaults",
        ByValue(
            {
                "auto model": Accepted("the checkpoint's generation_config.json is always read"),
                "vllm openai": _NEUTRAL_SAMPLING,
            },
            Refused("give the settings to --override-generation-config"),
        ),
    ),
    Json("--preferred-sampling-params", Maps("override_generation_config", json_object)),
    Flag(
        "--max-logprobs",
        ByValue({"-1": Refused("give the highest number")}, Maps("max_top_logprobs", size)),
    ),
    Flag(
        "--logprobs-mode",
        _only("raw_logprobs", "logprobs are always the model's own", "leave it out for raw ones"),
    ),
    Switch("--return-tokens-as-token-ids", Refused("send `return_token_ids` with each request")),
    Switch("--allow-auto-truncate", Refused("count a prompt with /tokenize, and trim it")),
    Switch("--enable-deterministic-inference", Accepted("the same request gets the same answer")),
    Switch("--enable-custom-logit-processor", _PLUGIN),
    Several("--logits-processors", _PLUGIN),
]

_CHAT = [
    Switch("--enable-auto-tool-choice", Accepted("tool calls are always parsed")),
    Flag(
        "--tool-call-parser",
        ByValue(
            {
                " ".join(checks.TOOL_PARSERS.values()): Checked(
                    "accepted: the model's own format is always parsed", checks.tool_parser
                ),
                "auto": Accepted("the format is always found from the chat template"),
            },
            Refused("leave it out, since the format is found from the chat template"),
        ),
    ),
    Flag("--reasoning-parser", _REASONING_PARSER),
    Switch("--enable-reasoning", Accepted("a model's <think> block is always parsed")),
    Flag("--tool-parser-plugin --tool-server", _PLUGIN),
    Flag(
        "--chat-template-content-format",
        _only(
            "auto openai",
            "a template always gets the parts of a message, if it reads them",
            "leave it out, or send each message's content as one string",
        ),
    ),
    Flag("--response-role", _only("assistant", "the role is always assistant", "leave it out")),
    Switch("--trust-request-chat-template", Refused("give the template to --chat-template")),
    Flag("--guided-decoding-backend --grammar-backend", _GRAMMAR),
    Switch(
        "--guided-decoding-disable-any-whitespace --constrained-json-disable-any-whitespace",
        _WHITESPACE,
    ),
    Flag("--constrained-json-whitespace-pattern", _WHITESPACE),
    Json(
        "--structured-outputs-config",
        ByKey(
            {
                "backend": _GRAMMAR,
                "reasoning_parser": _REASONING_PARSER,
                "disable_any_whitespace": ByValue({"false": _GRAMMAR}, _WHITESPACE),
            }
        ),
    ),
]

_MEDIA = [
    Json(
        "--limit-mm-per-prompt --limit-mm-data-per-request",
        ByKey(
            {
                "image": _media_limit("max_images"),
                "video": _media_limit("max_videos"),
                "audio": Accepted("no model here takes audio"),
            }
        ),
    ),
    Switch("--language-model-only --disable-multimodal", Sets({"max_images": 0, "max_videos": 0})),
    Switch("--enable-multimodal", Accepted("a model with a tower takes images by default")),
    Json("--media-io-kwargs", ByKey({"video": Maps("mm_processor_kwargs", _video_options)})),
    Json("--mm-process-config", Refused("use --mm-processor-kwargs")),
    Flag("--media-url-timeout", Maps("fetch_timeout", float)),
    Several(
        "--allowed-media-domains",
        Refused("only public addresses are fetched, and --no-fetch-images turns that off"),
    ),
    Flag("--mm-processor-cache-gb --mm-processor-cache-type", _MEDIA_CACHE),
    Switch("--disable-mm-preprocessor-cache", _MEDIA_CACHE),
    Flag("--mm-max-concurrent-calls --mm-per-request-timeout", _THREADS),
    Flag("--mm-encoder-tp-mode", _TOWER),
    Switch("--mm-enable-dp-encoder", _TOWER),
    Switch("--keep-mm-feature-on-device", Accepted("embeddings always stay on the device")),
    Switch("--skip-mm-profiling", Accepted("memory is always planned for the largest image")),
    Switch("--enable-mm-embeds --enable-prompt-embeds", Refused("send text, token ids or images")),
    Flag(
        "--video-pruning-rate",
        _only("0 0.0", "no token is pruned", "lower fps or max_pixels in --mm-processor-kwargs"),
    ),
]

_CAPACITY = [
    Flag(
        "--max-model-len",
        ByValue({"auto -1": Sets({"max_model_len": None})}, Ours()),
    ),
    Flag("--context-length", Maps("max_model_len", size)),
    Flag(
        "--mem-fraction-static --device-memory-utilization", Maps("gpu_memory_utilization", float)
    ),
    Flag("--max-running-requests", Maps("max_num_seqs", size)),
    Flag("--chunked-prefill-size", ByValue({"-1": _CHUNKS}, Maps("max_num_batched_tokens", size))),
    Flag("--max-prefill-tokens", Maps("max_num_batched_tokens", size, is_weak=True)),
    Flag("--max-mamba-cache-size", Maps("max_recurrent_states", size)),
    Flag("--kv-cache-memory-bytes --num-gpu-blocks-override", Refused("use --max-total-tokens")),
    Flag("--block-size --page-size", Accepted("a page always has 16 tokens")),
    Flag("--swap-space", Accepted("a preempted request is always recomputed, to the same bits")),
    Flag(
        "--cpu-offload-gb",
        _only("0 0.0", "no weight is offloaded", "use --quantization int8 or int4, or --tp"),
    ),
    Switch("--disable-radix-cache", Sets({"enable_prefix_caching": False})),
    Flag(
        "--prefix-caching-hash-algo --radix-eviction-policy --mamba-cache-mode "
        "--mamba-scheduler-strategy --mamba-radix-cache-strategy --mamba-full-memory-ratio",
        Accepted("there is one prefix cache, and a hit changes no answer"),
    ),
    Switch("--enable-hierarchical-cache --enable-lmcache", Refused("raise --max-total-tokens")),
    Json("--kv-transfer-config", Refused("KV stays in one engine: scale with --replicas")),
    Flag(
        "--disaggregation-mode",
        _only("null", "one engine prefills and decodes", "scale with --replicas"),
    ),
    Switch("--enable-chunked-prefill --enable-mixed-chunk --disable-chunked-mm-input", _CHUNKS),
    Flag("--long-prefill-token-threshold --max-num-partial-prefills", _CHUNKS),
    Flag(
        "--scheduling-policy --schedule-policy",
        ByValue({"priority": Refused("there are no priorities, so leave it out")}, _FAIR),
    ),
    Switch("--enable-priority-scheduling", Refused("there are no priorities, so leave it out")),
    Flag("--schedule-conservativeness", _FAIR),
    Switch("--async-scheduling --disable-overlap-schedule", _OVERLAP),
    Flag("--num-scheduler-steps --num-continuous-decode-steps", _OVERLAP),
    Switch("--enable-sleep-mode --enable-memory-saver", Refused("use /pause, which frees nothing")),
]

_DEVICES = [
    Flag("-tp --tp-size", Maps("tensor_parallel_size", int)),
    Flag(
        "--data-parallel-size -dp --dp --dp-size",
        ByValue({"1": Sets({"replicas": None})}, Maps("replicas", int)),
    ),
    Switch("--enable-dp-attention", Refused("use --tp to share a model, and --dp to copy it")),
    Flag("--load-balance-method", Accepted("replicas have one router, which follows prefixes")),
    Flag(
        "--pipeline-parallel-size -pp --pp --pp-size --decode-context-parallel-size -dcp",
        _only("1", "only tensors are split", "use --tp"),
    ),
    Switch("--enable-expert-parallel -ep --enable-ep-moe", Accepted("--tp splits the experts")),
    Flag("--expert-parallel-size --ep --ep-size", Accepted("--tp splits the experts")),
    Flag("--nnodes", _only("1", "the ranks are on this machine", _TORCHRUN)),
    Flag("--node-rank", _only("0", "this machine has rank 0", _TORCHRUN)),
    Flag(
        "--dist-init-addr --nccl-init-addr --nccl-port --master-addr --master-port",
        Accepted("ranks on one machine need no address, and torchrun gives one to others"),
    ),
    Switch("--headless", Refused(_TORCHRUN)),
    Flag("--distributed-executor-backend", Accepted(f"ranks are local processes; {_TORCHRUN}")),
    Flag("--base-gpu-id", _only("0", "the first visible GPU is used", "set CUDA_VISIBLE_DEVICES")),
    Flag("--watchdog-timeout --dist-timeout", Accepted("--rank-timeout finds a frozen engine")),
    Switch("--sleep-on-idle", Accepted("an idle engine always sleeps")),
    Switch(
        "--disable-custom-all-reduce --enable-p2p-check",
        Accepted("only torch's own collectives are used"),
    ),
    Flag(
        "--attention-backend --prefill-attention-backend --decode-attention-backend "
        "--mm-attention-backend --mm-encoder-attn-backend",
        Accepted("mmserve's own attention is used, unless you give --attention flashinfer"),
    ),
    Flag("--sampling-backend --moe-backend --moe-runner-backend --lora-backend", _KERNELS),
    Switch("--disable-cascade-attn", _KERNELS),
    Switch("--disable-cuda-graph", Sets({"enforce_eager": True})),
    Flag(
        "--cuda-graph-max-bs --cuda-graph-max-bs-decode --max-cudagraph-capture-size "
        "--max-seq-len-to-capture --torch-compile-max-bs --optimization-level -O",
        _GRAPHS,
    ),
    Several("--cuda-graph-bs --cuda-graph-sizes --cudagraph-capture-sizes", _GRAPHS),
    Json("--compilation-config -cc", _GRAPHS),
    Switch(
        "--enable-torch-compile --disable-cuda-graph-padding --disable-piecewise-cuda-graph",
        _GRAPHS,
    ),
    Switch("--skip-server-warmup", _WARM_UP),
    Flag("--tokenizer-worker-num --api-server-count -asc", _THREADS),
    Switch("--disable-frontend-multiprocessing", _THREADS),
    Flag("--worker-cls --worker-extension-cls --scheduler-cls", _PLUGIN),
]

_SPECULATION = [
    Flag("--speculative-algorithm --spec-method", _DRAFT_METHOD),
    Flag(
        "--speculative-draft-model-path --speculative-draft-model --draft-model-path "
        "--speculative-model --spec-model",
        _DRAFT_MODEL,
    ),
    Flag("--speculative-num-steps --num-speculative-steps", Maps("draft_steps", int)),
    Flag("--speculative-eagle-topk --eagle-topk", Maps("draft_topk", int)),
    Flag("--speculative-num-draft-tokens --num-draft-tokens", Maps("draft_tokens", int)),
    Flag("--num-speculative-tokens --spec-tokens", _DRAFT_CHAIN),
    Flag("--ngram-prompt-lookup-max --ngram-prompt-lookup-min", _LOOKUP),
    Flag(
        "--speculative-accept-threshold-single --speculative-accept-threshold-acc",
        _only("1 1.0", "a draft never changes an answer", "drafts must match, so leave it out"),
    ),
    Json(
        "--speculative-config -sc",
        ByKey(
            {
                "method": _DRAFT_METHOD,
                "model": _DRAFT_MODEL,
                "num_speculative_tokens": _DRAFT_CHAIN,
                "prompt_lookup_max prompt_lookup_min": _LOOKUP,
                "draft_tensor_parallel_size max_model_len enforce_eager attention_backend": (
                    Accepted("a head follows its model's options")
                ),
                "disable_by_batch_size": Accepted("drafts shrink under load if no size is given"),
            }
        ),
    ),
]

_ADAPTERS = [
    Several("--lora-paths", Maps("lora_modules", lora_paths, also={"enable_lora": True})),
    Flag("--max-loras-per-batch --max-device-loras", Maps("max_loras", int)),
    Flag("--max-cpu-loras --max-host-loras", Accepted("every loaded adapter stays in memory")),
    Flag("--lora-dtype", _only("auto", "adapters follow the model's type", "use --dtype")),
    Several(
        "--lora-target-modules",
        _only('["all"]', "all of an adapter's layers are applied", "leave it out for all layers"),
    ),
    Switch("--fully-sharded-loras", Accepted("how an adapter is split changes no answer")),
]

_LOGS = [
    Flag("--log-level --max-log-len --log-requests-level --decode-log-interval", _LEVEL),
    Switch("--disable-log-stats --show-time-cost", Accepted("statistics are only in /metrics")),
    Switch("--enable-log-outputs", Refused("no content is ever logged, so log it in the client")),
    Switch(
        "--enable-prompt-tokens-details --enable-cache-report",
        Accepted("usage always has cached_tokens"),
    ),
]

# These are for `serve`, `run-batch` and `plan`.
ENGINE_FLAGS = [
    *_MODEL,
    *_SAMPLING,
    *_CHAT,
    *_MEDIA,
    *_CAPACITY,
    *_DEVICES,
    *_SPECULATION,
    *_ADAPTERS,
    *_LOGS,
]

_NO_ACCESS_LOG = Sets({"access_log": False})

# `run-batch` serves no HTTP, so it does not take these.
HTTP_FLAGS = [
    Several("--api-key", AfterFirst(Refused("there is one key, which all clients share"))),
    Flag("--admin-api-key", Refused("--enable-admin-routes uses the one --api-key")),
    Flag("--max-loaded-loras", Maps("max_loaded_adapters", int)),
    Flag("--max-queued-requests --max-num-queued-reqs", Refused("use --max-open-requests")),
    Flag("--shutdown-timeout", Maps("drain_timeout", float)),
    Flag(
        "--allowed-methods --allowed-headers",
        _only('["*"]', "all are allowed to the --allowed-origins", "leave it out for all"),
    ),
    Flag("--uds --root-path --fastapi-root-path --middleware --ssl-ciphers", _PROXY),
    Flag("--ssl-keyfile-password", Refused("give --ssl-keyfile a key that is not encrypted")),
    Switch("--enable-ssl-refresh", Refused("restart the server when its certificate changes")),
    Switch("--disable-fastapi-docs", Accepted("there is no /docs, and always an /openapi.json")),
    Switch("--enable-request-id-headers", Accepted("every response has X-Request-Id")),
    Switch(
        "--enable-force-include-usage",
        Refused('send "stream_options": {"include_usage": true} with each request'),
    ),
    Flag("--stream-interval", Accepted("each step's text is always sent at once")),
    Switch("--stream-output", Accepted("a stream's chunks never repeat text")),
    Switch(
        "--enable-metrics",
        Accepted("/metrics is always served, and --vllm-metric-names gives it vLLM's names"),
    ),
    Switch("--enable-trace", Accepted("traces are sent only if --otlp-traces-endpoint is given")),
    Flag("--oltp-traces-endpoint", Maps("otlp_traces_endpoint")),  # SGLang once spelt it so.
    Several("--collect-detailed-traces", Accepted("there is one level of detail")),
    Switch("--disable-uvicorn-access-log --disable-log-requests", _NO_ACCESS_LOG),
    Switch(
        "--enable-log-requests --log-requests",
        Accepted("--access-log, which is on by default, has a line for each, without its content"),
    ),
    Flag(
        "--uvicorn-log-level --log-level-http",
        ByValue({"warning warn error critical": _NO_ACCESS_LOG}, _LEVEL),
    ),
]
