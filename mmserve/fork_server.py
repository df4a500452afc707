"""What the grammar compiler and the media decoder share: a process that forks for each job."""

import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil


def start_fork_server(
    module: str, connection: socket.socket, stdin: int
) -> subprocess.Popen[bytes]:
    """Runs `python -m MODULE SOCKET_FD`, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(connection.fileno())],
        pass_fds=[connection.fileno()],
        stdin=stdin,
        process_group=0,
        # The process forks, which is safe only without threads.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def limit_fork(cpu_seconds: float, memory_bytes: int) -> None:
    """The kernel kills the calling fork after this much CPU time, and refuses it more memory."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    # A library's warnings would put the request's content in the log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # A lower limit may be in force already.
        limit = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
