"""Starts a server on loopback, and sends it heavy requests: each kind alone, then random mixes.

Meanwhile a second client keeps asking for one token about a small new image. The run fails unless
that client is always answered in time, the server's memory stays bounded, a disconnect aborts the
work, and every answer has the same bits as when it is sent alone.
"""

import argparse
import contextlib
import hashlib
import http.client
import json
import random
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from heavy_requests import FINISHING, KINDS
from soak import resident_mib

from support.server import image_part, running_server

MAX_GROWTH_MIB, MAX_WAIT_SECONDS = 1024, 3
CONTEXT, MAX_PIXELS = 32_768, 12_845_056  # Qwen2-VL's own limits.
# The prefix cache eventually fills any pool, which would count as growth.
POOL_TOKENS = 131_072


class HeavyClient:
    """Sends one request, and keeps the status and a hash of the choices if it is answered."""

    def __init__(self, server, path, body):
        self._server, self._path = server, path
        self._body = json.dumps(body, ensure_ascii=False).encode()
        self._connection, self._is_sent = None, threading.Event()
        self.status = self.digest = None

    def run(self):
        try:
            self._connection = self._server.send_without_waiting(self._path, self._body)
        finally:
            self._is_sent.set()
        # Raised after `disconnect`.
        with contextlib.suppress(OSError, http.client.HTTPException):
            response = self._connection.getresponse()
            data, self.status = response.read(), response.status
            choices = memoryview(data)[data.find(b'"choices"') : data.rfind(b'"usage"')]
            self.digest = hashlib.sha256(choices).digest()
        self._connection.close()

    def disconnect(self):
        self._is_sent.wait()
        if connection := self._connection.sock:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Soak:
    def __init__(self, server, seconds):
        self._server, self._seconds = server, seconds
        self._small_answers, self._heavy_answers = [], {}
        self._num_compared = 0
        self.failures = []
        server.answer("warm up", image_part(56, 56), structured_outputs={"regex": "a+"})
        self._idle_mib = resident_mib(server)

    def round(self, kinds):
        server, peak, latencies = self._server, [0], []
        clients = {
            (kind, number): HeavyClient(server, *request)
            for kind in kinds
            for number, request in enumerate(kind())
        }
        is_over = threading.Event()

        def watch_memory():
            while not is_over.wait(0.02):
                peak[0] = max(peak[0], resident_mib(server))

        with ThreadPoolExecutor(len(clients) + 1) as pool:
            watcher = pool.submit(watch_memory)
            try:
                runs = [pool.submit(client.run) for client in clients.values()]
                deadline = time.monotonic() + self._seconds
                while not all(run.done() for run in runs):
                    latencies.append(self._ask_small())
                    time.sleep(0.1)
                    for (kind, _), client in clients.items():
                        if kind not in FINISHING and time.monotonic() > deadline:
                            client.disconnect()
                ended = time.monotonic()
                latencies.append(self._ask_small())
                server.wait_until_idle()
                idle_after = time.monotonic() - ended
            finally:
                is_over.set()
            for job in (watcher, *runs):
                job.result()

        name, growth = " + ".join(kind.__name__ for kind in kinds), peak[0] - self._idle_mib
        statuses = sorted({str(client.status or "disconnected") for client in clients.values()})
        print(
            f"{growth:5.0f} MiB; slowest of {len(latencies):3} probes {max(latencies):5.2f} s; "
            f"idle after {idle_after:4.2f} s; {', '.join(statuses)}: {name}",
            flush=True,
        )
        if growth >= MAX_GROWTH_MIB or max(*latencies, idle_after) >= MAX_WAIT_SECONDS:
            self.failures.append(f"too slow or too large: {name}")
        for key, client in clients.items():
            if client.status not in (None, 200, 400):
                self.failures.append(f"status {client.status}: {key[0].__name__}")
            if client.status == 200:
                self._num_compared += key in self._heavy_answers
                if self._heavy_answers.setdefault(key, client.digest) != client.digest:
                    self.failures.append(f"another answer than before: {key[0].__name__}")

    def compare_with_alone(self):
        self._server.http.post("/flush_cache").raise_for_status()
        if changed := [n for n, old in enumerate(self._small_answers) if self._small(n) != old]:
            self.failures.append(f"small requests answer differently when alone: {changed}")
        print(f"Compared {len(self._small_answers)} small and {self._num_compared} heavy answers")

    def _small(self, number):
        picture = image_part(112, 112, tuple(number.to_bytes(3)))
        return self._server.answer(picture, "what is this", max_tokens=1, top_logprobs=5)

    def _ask_small(self):
        started = time.monotonic()
        self._small_answers.append(self._small(len(self._small_answers)))
        return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", help="a vision model (default: a small seeded Qwen2-VL)")
    parser.add_argument("--vocab-size", type=int, default=32_768, help="of the seeded model")
    parser.add_argument("--kinds", nargs="+", choices=[kind.__name__ for kind in KINDS])
    parser.add_argument("--mixes", type=int, default=8, help="of two to five kinds")
    parser.add_argument("--seconds", type=float, default=10, help="until long requests disconnect")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    kinds = [kind for kind in KINDS if not args.kinds or kind.__name__ in args.kinds]
    rng = random.Random(args.seed)
    mixes = [rng.sample(kinds, min(len(kinds), rng.randint(2, 5))) for _ in range(args.mixes)]
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            from support.checkpoints import make_checkpoint

            sizes = {"vocab_size": args.vocab_size, "max_position_embeddings": CONTEXT}
            args.model = make_checkpoint("qwen2_vl", Path(folder), **sizes)
            flags = ["--mm-processor-kwargs", json.dumps({"max_pixels": MAX_PIXELS}), *flags]
            flags = ["--max-total-tokens", POOL_TOKENS, *flags]
        with running_server(args.model, *flags) as server:
            soak = Soak(server, args.seconds)
            for mix in [*([kind] for kind in kinds), *mixes]:
                soak.round(mix)
            soak.compare_with_alone()
            assert "Traceback" not in server.log, server.log
    if soak.failures:
        sys.exit("\n".join(soak.failures))
    print("Passed.")


if __name__ == "__main__":
    main()
