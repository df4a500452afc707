"""Runs `mmserve run-batch`: checks the files, finds what remains, and only then loads the model."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from mmserve.config import ConfigError, EngineOptions
from mmserve.request_errors import EngineError, RequestError

from ..launch import resume_gc, started_frontend
from ..options import ServerOptions
from .duplicates import with_unique_keys
from .folder import FolderReader
from .jsonl import read_jsonl
from .options import BatchOptions
from .output import OutputFile
from .progress import Progress
from .resume import FinishedRows
from .rows import BadRow, Row, RowResult, encode_body, rejected

logger = logging.getLogger("mmserve")


def run_batch(engine_options: EngineOptions, options: ServerOptions, batch: BatchOptions) -> None:
    """Returns only if every row of the input has its row in the output."""
    if batch.prompt is not None:
        options = _for_a_folder(options, engine_options.max_video_bytes)
    with _explaining_errors(), ExitStack() as stack:
        _check_input(batch)
        output = stack.enter_context(closing(OutputFile(batch.output_file)))
        finished = stack.enter_context(closing(FinishedRows(batch)))
        counts = finished.load(output, stack.enter_context(_rows(batch, options)))
        logger.info(f"{counts.remaining} of {counts.total} rows remain")
        progress = Progress(counts)
        stack.callback(progress.log_summary)

        def write(result: RowResult) -> None:
            output.append(result.line)
            progress.add(result)

        rows = stack.enter_context(_rows(batch, options))
        if counts.requests_to_run:
            frontend = stack.enter_context(started_frontend(engine_options, options))
            from .runner import BatchRunner  # The engine's process need not wait for FastAPI.

            resume_gc()
            BatchRunner(frontend, engine_options, options, write).run(rows, finished, progress)
        elif counts.remaining:
            for row in rows:
                if isinstance(row, BadRow) and row not in finished:
                    write(rejected(row))
        output.sync()
    if counts.remaining > 0:
        raise EngineError("some rows are unfinished; run the same command again to resume")


def _for_a_folder(options: ServerOptions, max_video_bytes: int) -> ServerOptions:
    """We write these requests ourselves, so the guards against clients do not apply by default."""
    if options.max_fetch_bytes == ServerOptions.max_fetch_bytes:
        options = replace(options, max_fetch_bytes=max_video_bytes)
    if options.max_body_bytes == ServerOptions.max_body_bytes:
        options = replace(
            options, max_body_bytes=max(options.max_fetch_bytes, options.max_body_bytes)
        )
    return replace(options, allowed_local_media_path=Path("/"))  # A file may link to anywhere.


def _check_input(batch: BatchOptions) -> None:
    path = batch.input_file
    path.stat()  # Its error says why a path is of no use.
    if path.is_dir():
        if batch.prompt is None:
            raise ConfigError(f"{path} is a folder, so it needs --prompt")
    elif batch.prompt is not None:
        raise ConfigError(f"--prompt needs a folder, and {path} is not one")
    elif not path.is_file():
        raise ConfigError(f"the input {path} must be a regular file, since it is read twice")
    if batch.output_file.exists() and batch.output_file.samefile(path):
        raise ConfigError(f"the output {batch.output_file} is the input: choose another")
    if batch.extra_body:
        _check_extra_body(encode_body(batch.extra_body | {"messages": [{}]}, ""))


def _check_extra_body(raw: bytes) -> None:
    """A mistake there would otherwise fail every row, after the model has loaded."""
    from mmserve.inputs.context import PreprocessContext

    from ..errors import ApiError
    from ..parsing import parse_body
    from ..protocols.chat import ChatBody

    try:
        body = parse_body(lambda: raw, ChatBody, PreprocessContext())
        body.sampling_params()
    except (ApiError, RequestError) as error:
        raise ConfigError(f"extra_body: {error}") from None
    if body.stream:
        raise ConfigError("extra_body: stream must be false in a batch")


def _rows(batch: BatchOptions, options: ServerOptions) -> AbstractContextManager[Iterator[Row]]:
    """One pass over the input."""
    if batch.prompt is None:
        rows = read_jsonl(batch.input_file, options.max_body_bytes)
    else:
        extra_body = batch.extra_body or {}
        rows = FolderReader(batch.input_file, batch.prompt, extra_body, batch.output_file).rows()
    return closing(with_unique_keys(rows))


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise ConfigError(f"cannot write to the temporary folder: {error}") from None
