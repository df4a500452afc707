"""Reads compare.py's file of launch commands, and starts and stops the servers in it."""

import contextlib
import http.client
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

from compare_workloads import GROUPS, WORKLOADS, headings
from pydantic import BaseModel, Field, ValidationError

from mmserve.api.bench.client import Target
from mmserve.config import ConfigError

VERSION = 1
HOST = "127.0.0.1"
_START_SECONDS = 1800  # vLLM compiles the model at its first start.
_STOP_SECONDS = 30
_LOG_LINES = 30


class _Entry(BaseModel, extra="forbid"):
    name: str
    workloads: list[str]
    command: str
    env: dict[str, str] = Field(default_factory=dict)
    against: str | None = None


class _File(BaseModel, extra="forbid"):
    version: int
    defaults: dict[str, str] = Field(default_factory=dict)
    server: list[_Entry]


@dataclass(frozen=True)
class Server:
    name: str
    workloads: set[str]
    command: list[str]  # $PORT is still to be filled in.
    env: dict[str, str]
    against: str | None


def read_servers(file: Path, only: Collection[str], asked: Collection[str] | None) -> list[Server]:
    """Checks the chosen entries before any starts. The others' programs need not be installed."""
    content = _parse(file)
    if unknown := set(only) - {entry.name for entry in content.server}:
        raise ConfigError(f"{file} has no server named {', '.join(sorted(unknown))}")
    servers = []
    for entry in content.server:
        place = f"{file}, {entry.name}"
        if unknown := set(entry.workloads) - {*WORKLOADS, *GROUPS}:
            raise ConfigError(f"{place}: no workload is named {', '.join(sorted(unknown))}")
        workloads = headings(entry.workloads) & headings(asked or WORKLOADS)
        if workloads and (not only or entry.name in only):
            try:
                servers.append(_resolve(entry, workloads, content.defaults | dict(os.environ)))
            except KeyError as error:
                raise ConfigError(f"{place}: set the variable {error.args[0]}") from error
            except ValueError as error:
                raise ConfigError(f"{place}: {error}") from error
    if not servers:
        raise ConfigError(f"none of the chosen servers in {file} lists those workloads")
    return servers


def _parse(file: Path) -> _File:
    try:
        stored = tomllib.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error
    if (version := stored.get("version")) != VERSION:
        raise ConfigError(f"{file} has version {version!r}, and this script reads {VERSION}")
    try:
        return _File.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"{file}, {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def _resolve(entry: _Entry, workloads: set[str], variables: dict[str, str]) -> Server:
    if not {"HOST", "PORT"} <= set(Template(entry.command).get_identifiers()):
        raise ValueError("the command must listen on $HOST and $PORT")
    variables = variables | {"HOST": HOST, "PORT": "$PORT"}
    # Splitting comes first, so that a variable may hold a path with spaces.
    program, *flags = (Template(word).substitute(variables) for word in shlex.split(entry.command))
    env = {name: Template(value).substitute(variables) for name, value in entry.env.items()}
    # This finds mmserve in a virtual environment that is not activated.
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (found := shutil.which(program, path=folders)):
        raise ValueError(f"there is no program {program}")
    return Server(entry.name, workloads, [found, *flags], env, entry.against)


@contextlib.contextmanager
def running(server: Server) -> Iterator[Target]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            [word.replace("$PORT", str(port)) for word in server.command],
            env=os.environ | server.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            _wait_until_ready(server.name, process, port)
            yield Target(server.name, f"http://{HOST}:{port}")
        except ConfigError as error:
            log.seek(0)
            ending = "".join(log.readlines()[-_LOG_LINES:])
            raise ConfigError(f"{error}\nThe end of its log:\n{ending}") from error
        finally:
            _stop(process)


def _wait_until_ready(name: str, process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _is_healthy(port):
        if process.poll() is not None:
            raise ConfigError(f"{name} exited with status {process.returncode} before it was ready")
        if time.monotonic() > deadline:
            raise ConfigError(f"{name} was not ready in {_START_SECONDS} s")
        time.sleep(0.1)


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kills the whole group in the end: a worker that stayed would slow the next server."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
