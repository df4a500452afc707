"""The `mmserve` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin

from mmserve.config import ConfigError, EngineOptions, TrainingOptions
from mmserve.request_errors import EngineError

from .batch.options import BatchOptions
from .bench.options import DEFAULT_URL, BenchOptions
from .flag_values import json_value, size, string_list
from .lora_modules_flag import LoraModulesAction
from .options import API_KEY_VARIABLE, ServerOptions
from .peer_flags.parser import CommandParser, PrintAction, report_notes
from .peer_flags.rules import Flag
from .peer_flags.table import ENGINE_FLAGS, HTTP_FLAGS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")

logger = logging.getLogger("mmserve")

_INTERRUPTED = "mmserve: interrupted; run the same command again to resume"
_LORA_FLAGS = ("enable_lora", "lora_modules", "max_loras", "max_lora_rank")
_HTTP_FLAGS = (
    "host",
    "port",
    "api_key",
    "ssl_",
    "allowed_origins",
    "allow_credentials",
    "access_log",
    "otlp_traces_endpoint",
    "vllm_metric_names",
    "enable_admin_routes",
    "max_loaded_adapters",
    "max_open_requests",
    "max_stored_bytes",
    "max_unread_chunks",
    "client_timeout",
    "drain_timeout",
)
_CHECK_FLAGS = (
    "device",
    "kernels",
    "attention",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "enforce_eager",
    "load_format",
    "enable_lora",
    "max_lora_rank",
)


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    _log_to_stderr()
    try:
        args.run(args)
    except (ConfigError, EngineError) as error:
        sys.exit(f"mmserve: error: {error}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmserve", description="An OpenAI-compatible server for vision-language models."
    )
    _add_version_flag(parser)
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=CommandParser
    )

    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    _add_flags(serve, "server options", ServerOptions)
    _add_engine_flags(serve)
    _add_peer_flags(serve, [*ENGINE_FLAGS, *HTTP_FLAGS])
    serve.set_defaults(run=_serve)

    batch = commands.add_parser(
        "run-batch", help="answer a file of requests, or a folder of media", allow_abbrev=False
    )
    for short, name, metavar, description in (
        ("-i", "--input-file", "IN", "JSONL in OpenAI's batch format, or with --prompt a folder"),
        ("-o", "--output-file", "OUT", "the results, as JSONL; run again with it to resume"),
    ):
        batch.add_argument(short, name, type=Path, required=True, metavar=metavar, help=description)
    _add_flags(batch, "batch options", BatchOptions)
    _add_flags(batch, "server options", ServerOptions, without=_HTTP_FLAGS)
    _add_engine_flags(batch)
    _add_peer_flags(batch, ENGINE_FLAGS)
    # A batch seldom comes back to an old row, whose KV would otherwise fill the whole pool.
    batch.set_defaults(run=_run_batch, max_cached_tokens=4096)

    plan = commands.add_parser("plan", help="show what fits on a GPU", allow_abbrev=False)
    plan.add_argument(
        "--gpu-memory", type=float, required=True, metavar="GIB", help="of one GPU, in GiB"
    )
    plan.add_argument("--json", type=Path, metavar="FILE", help="also write the plan here")
    _add_engine_flags(plan)
    _add_flags(plan, "server options, which take no GPU memory", ServerOptions)
    _add_peer_flags(plan, [*ENGINE_FLAGS, *HTTP_FLAGS])
    plan.set_defaults(run=_plan)

    bench = commands.add_parser("bench", help="measure servers under load", allow_abbrev=False)
    bench.add_argument(
        "sources",
        nargs="*",
        default=[DEFAULT_URL],
        metavar="[NAME=]URL|FILE",
        help=f"OpenAI-compatible servers, or saved results (default: {DEFAULT_URL})",
    )
    _add_flags(bench, "benchmark options", BenchOptions)
    bench.set_defaults(run=_bench)

    draft = commands.add_parser("draft", help="make draft heads for speculation")
    actions = draft.add_subparsers(title="commands", metavar="COMMAND", required=True)
    train = actions.add_parser("train", help="train an EAGLE-3 head", allow_abbrev=False)
    train.add_argument(
        "--data", type=Path, required=True, metavar="FILE", help="a JSONL file of chat requests"
    )
    train.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="run again with it to resume"
    )
    _add_flags(train, "training options", TrainingOptions)
    unused = ("draft", "served_model_name", "model_aliases", "default_chat_template_kwargs")
    _add_engine_flags(train, without=(*unused, "tensor_parallel", "rank", *_LORA_FLAGS))
    train.set_defaults(run=_train)

    check = commands.add_parser("check", help="test and time this machine", allow_abbrev=False)
    check.add_argument(
        "model", metavar="MODEL", nargs="?", default="", help="default: random weights"
    )
    check.add_argument(
        "--sections", metavar="A,B", help="run only these, such as kernels,engine (default: all)"
    )
    check.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results here, after each line"
    )
    check.add_argument(
        "--show", type=Path, metavar="FILE", help="print a file that --json wrote, and run nothing"
    )
    others = tuple(item.name for item in fields(EngineOptions) if item.name not in _CHECK_FLAGS)
    _add_flags(check, "engine options", EngineOptions, without=others)
    check.set_defaults(run=_check)
    return parser


def read_options(kind: type[Options], args: argparse.Namespace) -> Options:
    names = {item.name for item in fields(kind)}
    return kind(**{name: value for name, value in vars(args).items() if name in names})


def _serve(args: argparse.Namespace) -> None:
    if args.api_key is None:
        args.api_key = os.environ.get(API_KEY_VARIABLE)
    if args.api_key is None and "VLLM_API_KEY" in os.environ:
        logger.warning(f"VLLM_API_KEY is not read, so no key is needed: set {API_KEY_VARIABLE}")
    options = read_options(EngineOptions, args), read_options(ServerOptions, args)
    report_notes(args.notes, options[0])
    from .launch import serve

    serve(*options)


def _run_batch(args: argparse.Namespace) -> None:
    options = read_options(EngineOptions, args), read_options(ServerOptions, args)
    batch = read_options(BatchOptions, args)
    report_notes(args.notes, options[0])
    from .batch.command import run_batch
    from .launch import set_up_process

    try:
        set_up_process(*options)
        run_batch(*options, batch)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _plan(args: argparse.Namespace) -> None:
    options = read_options(EngineOptions, args)
    report_notes(args.notes, options)
    from mmserve.engine.plan_command import run_plan

    run_plan(options, args.gpu_memory, args.json)


def _bench(args: argparse.Namespace) -> None:
    from .bench.command import bench

    bench(args.sources, read_options(BenchOptions, args))


def _train(args: argparse.Namespace) -> None:
    options = read_options(EngineOptions, args), read_options(TrainingOptions, args)
    from mmserve.training.pipeline import train_head

    try:
        train_head(*options, args.data, args.out)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _check(args: argparse.Namespace) -> None:
    options = read_options(EngineOptions, args)
    if args.show:
        if args.json or args.sections is not None or options != EngineOptions(""):
            raise ConfigError("--show only prints a file, so it takes no model and no other flag")
        from mmserve.check.results import as_text
        from mmserve.check.results_file import read_results

        print(as_text(read_results(args.show)))
        return
    from mmserve.check.command import run_check

    if (result := run_check(options, args.json, args.sections).result) != "passed":
        sys.exit(f"mmserve: check {result}")


def _add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", action=PrintAction, text=_version, help="show the version and exit"
    )


def _version() -> str:
    from importlib.metadata import version

    return f"mmserve {version('mmserve')}"


def _add_peer_flags(parser: CommandParser, table: list[Flag]) -> None:
    parser.add_peer_flags(table)
    _add_version_flag(parser)


def _add_engine_flags(parser: argparse.ArgumentParser, without: tuple[str, ...] = ()) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a local folder")
    _add_flags(parser, "engine options", EngineOptions, without)


def _add_flags(
    parser: argparse.ArgumentParser, title: str, kind: type[Options], without: tuple[str, ...] = ()
) -> None:
    group = parser.add_argument_group(title)
    for option in fields(kind):
        if option.metadata and not option.name.startswith(without):
            names = filter(None, (option.name.replace("_", "-"), option.metadata["short"]))
            group.add_argument(*(f"--{name}" for name in names), **_flag_settings(option))


def _flag_settings(option: Field[Any]) -> dict[str, Any]:
    description = option.metadata["help"].replace("%", "%%")
    if option.default is not None:
        description += " (default: %(default)s)"
    settings = {"default": option.default, "help": description}

    if option.name == "lora_modules":
        return settings | {"action": LoraModulesAction, "nargs": "+", "metavar": "NAME=PATH"}
    kind = option.type
    if isinstance(kind, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    if kind is bool:
        return settings | {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is dict:
        return settings | {"type": json_value, "metavar": "JSON"}
    if get_origin(kind) is tuple:
        return settings | {"type": string_list, "metavar": "A,B|JSON"}
    if kind is int and option.name.startswith("max_"):
        return settings | {"type": size, "metavar": "N"}
    metavar = "N" if kind in (int, float) else None
    return settings | {"type": kind, "choices": option.metadata["choices"], "metavar": metavar}


def _log_to_stderr() -> None:
    # Other libraries stay at WARNING: at INFO they log every HTTP call.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logger.setLevel(logging.INFO)
