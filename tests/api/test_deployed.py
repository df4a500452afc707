"""A server set up as in production: TLS, a key, CORS, traces and vLLM's metric names."""

import contextlib
import queue
import re
import shlex
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client.parser import text_string_to_metric_families

from mmserve.api.cli import build_parser, main, read_options
from mmserve.api.options import API_KEY_VARIABLE, ServerOptions
from mmserve.api.request_record import RequestRecord
from mmserve.api.server import SHUTDOWN_SECONDS
from mmserve.api.tls import tls_context
from mmserve.api.tracing import FLUSH_SECONDS, PROTOCOL_VARIABLE, Tracer
from mmserve.config import ConfigError, EngineOptions
from support.server import CHAT, DEADLINE_SECONDS, error_of, server_process, wait_for

ORIGIN = "https://app.example"
KEY = {"authorization": "Bearer sesame"}
BODY = {"messages": [{"role": "user", "content": "my secret"}], "max_tokens": 3, "seed": 0}
BODY |= {"ignore_eos": True, "temperature": 0.5, "top_p": 0.75, "n": 2}
TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8

# What vLLM's Grafana dashboard, its production stack's router, and the endpoint picker of
# Kubernetes' inference gateway read.
READ_BY_OTHERS = """
    e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
    inter_token_latency_seconds_bucket num_requests_running num_requests_waiting
    time_to_first_token_seconds_bucket kv_cache_usage_perc request_prompt_tokens_bucket
    request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
    request_prefill_time_seconds_sum request_decode_time_seconds_sum
    request_max_num_generation_tokens_sum gpu_cache_usage_perc gpu_prefix_cache_hits_total
    gpu_prefix_cache_queries_total cache_config_info
"""


class Collector(ThreadingHTTPServer):
    """Takes OTLP over HTTP. While `is_up` is clear, it accepts connections and never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), CollectorHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/traces"
        self.batches, self.num_calls, self.is_up = [], 0, threading.Event()
        self.is_up.set()

    def span(self, request_id):
        def find():
            spans = (span for batch in self.batches for span in spans_of(batch))
            return next((s for s in spans if fields_of(s)["gen_ai.request.id"] == request_id), None)

        return wait_for(find, "a span")


class CollectorHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.num_calls += 1
        self.server.is_up.wait()
        self.server.batches.append(ExportTraceServiceRequest.FromString(body))
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()

    def log_message(self, *arguments):
        pass


def spans_of(batch):
    return [span for part in batch.resource_spans for s in part.scope_spans for span in s.spans]


def fields_of(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Two self-signed certificates with their keys, and a key with a password."""
    folder = tmp_path_factory.mktemp("pem")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    commands = [
        f"{new} -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}"
        for name in ("server", "client")
    ]
    for command in *commands, "pkey -in server.key -aes128 -passout pass:word -out locked.key":
        subprocess.run(
            ["openssl", *shlex.split(command)], cwd=folder, check=True, capture_output=True
        )
    # As Windows' editors save it.
    text = (folder / "server").read_text()
    (folder / "server").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (folder / "empty").touch()
    return folder


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        yield collector
        collector.is_up.set()
        collector.shutdown()


def https_client(pem, url, certificate=None):
    context = ssl.create_default_context(cafile=pem / "server")
    if certificate:
        context.load_cert_chain(pem / certificate, pem / f"{certificate}.key")
    return httpx.Client(base_url=url, verify=context, timeout=DEADLINE_SECONDS, trust_env=False)


@pytest.fixture(scope="module")
def deployed(checkpoint, pem, collector):
    flags = ("--served-model-name", "tiny", "--max-total-tokens", 4096, "--device", "cpu")
    flags += ("--ssl-certfile", pem / "server", "--ssl-keyfile", pem / "server.key")
    flags += ("--ssl-ca-certs", pem / "client", "--ssl-cert-reqs", 2)
    flags += ("--allowed-origins", ORIGIN, "--allow-credentials", "--no-access-log")
    flags += ("--otlp-traces-endpoint", collector.url, "--vllm-metric-names")
    env = {API_KEY_VARIABLE: "sesame", "OTEL_BSP_SCHEDULE_DELAY": "20", "no_proxy": "127.0.0.1"}
    env |= {"OTEL_SERVICE_NAME": "pictures", "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    with server_process(checkpoint("llama"), *flags, env=env) as (process, log):

        def ready():
            assert process.poll() is None, log.read_text()
            return re.search(r"Ready: serving tiny at (https://\S+)\n", log.read_text())

        url = wait_for(ready, "the server")[1]
        with https_client(pem, url, "client") as http:
            yield SimpleNamespace(http=http, url=url, process=process, log=log)


@pytest.mark.parametrize("certificate", [None, "server"])
def test_a_client_needs_a_certificate_from_the_authority(deployed, pem, certificate):
    with https_client(pem, deployed.url, certificate) as http, pytest.raises(httpx.TransportError):
        http.get("/health")
    assert deployed.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--ssl-keyfile server.key", "ssl_keyfile needs ssl_certfile"),
        ("--ssl-certfile gone", "cannot read ssl_certfile gone: No such file"),
        ("--ssl-certfile server --ssl-keyfile .", "cannot read ssl_keyfile .: Is a directory"),
        ("--ssl-certfile server", "without ssl_keyfile also its key"),
        ("--ssl-certfile empty --ssl-keyfile server.key", "empty must hold a PEM certificate"),
        ("--ssl-certfile server --ssl-keyfile client.key", "key values mismatch"),
        ("--ssl-certfile server --ssl-keyfile locked.key", "locked.key is encrypted"),
        ("--ssl-certfile server --ssl-cert-reqs 2", "needs ssl_ca_certs"),
        ("--ssl-certfile server --ssl-cert-reqs 3", "must be 0, 1 or 2"),
        ("--ssl-certfile server --ssl-keyfile server.key --ssl-ca-certs empty", "certs empty must"),
        ("--allowed-origins https://app.example/", "with no path"),
        ("--allowed-origins app.example", "origins such as https://"),
        ("--allow-credentials", "needs allowed_origins"),
        ("--otlp-traces-endpoint 127.0.0.1:1/v1/traces", "must be a whole URL"),
        ("--otlp-traces-endpoint http://127.0.0.1:1/v1/traces", r"pip install 'mmserve\[otel]'"),
    ],
)
def test_a_bad_setup_fails_before_the_model_is_looked_at(pem, monkeypatch, flags, problem):
    monkeypatch.chdir(pem)
    monkeypatch.setattr("mmserve.api.launch.set_up_process", lambda *options: None)
    monkeypatch.setattr("mmserve.api.launch.started_frontend", None)
    if "pip install" in problem:
        monkeypatch.delitem(sys.modules, "mmserve.api.tracing")
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(SystemExit, match=f"^mmserve: error: .*{problem}.*$"):
        main(["serve", "model", "--port", "0", *flags.split()])


def test_an_authority_that_checks_nobody_gets_a_warning(pem, caplog):
    files = {"ssl_certfile": pem / "server", "ssl_keyfile": pem / "server.key"}
    assert tls_context(ServerOptions(**files, ssl_ca_certs=pem / "client"))
    assert "--ssl-cert-reqs 2" in caplog.text


def test_cors_lets_one_origin_in_and_lets_it_read_refusals(deployed):
    asks = {"access-control-request-method": "POST"}
    asks |= {"access-control-request-headers": "authorization,x-stainless-os"}
    preflight = deployed.http.options(CHAT, headers=asks | {"origin": ORIGIN})
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    refusal = deployed.http.post(CHAT, headers={"origin": ORIGIN})
    stream = deployed.http.post(
        CHAT, json=BODY | {"stream": True}, headers=KEY | {"origin": ORIGIN}
    )
    assert [r.status_code for r in (preflight, refusal, stream)] == [200, 401, 200]
    for response in preflight, refusal, stream:
        assert response.headers["access-control-allow-origin"] == ORIGIN
        assert response.headers["access-control-allow-credentials"] == "true"
        assert response.headers["x-request-id"]
    assert "x-request-id" in refusal.headers["access-control-expose-headers"]

    other = {"origin": "https://other.example"}
    assert deployed.http.options(CHAT, headers=asks | other).status_code == 400
    assert "access-control-allow-origin" not in deployed.http.get("/health", headers=other).headers
    error_of(deployed.http.options(CHAT, headers={"origin": ORIGIN}), 401)  # It is no preflight.


def test_vllms_names_have_the_values_of_ours(deployed):
    deployed.http.post(CHAT, json=BODY, headers=KEY)
    families = text_string_to_metric_families(deployed.http.get("/metrics", headers=KEY).text)
    samples = [sample for family in families for sample in family.samples]
    values = {(s.name, *sorted(s.labels.items())): s.value for s in samples}
    assert len(values) == len(samples)
    assert {f"vllm:{name}" for name in READ_BY_OTHERS.split()} <= {s.name for s in samples}
    for (name, *labels), value in values.items():
        ours = name.replace("vllm:", "mmserve:").replace(":gpu_cache", ":kv_cache")
        ours = ours.replace(":gpu_", ":").replace(":time_per_output_token", ":inter_token_latency")
        assert values[ours, *labels] == value
    assert values["vllm:generation_tokens_total", ("model_name", "tiny")] >= 6
    pool = ("block_size", "16"), ("model_name", "tiny"), ("num_gpu_blocks", "256")
    assert values["vllm:cache_config_info", *pool] == 1


def test_a_span_continues_the_clients_trace_and_holds_no_content(deployed, collector):
    headers = KEY | {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x-request-id": "traced"}
    usage = deployed.http.post(f"{CHAT}?token=secret", json=BODY, headers=headers).json()["usage"]
    span = collector.span("traced")
    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    fields = fields_of(span)
    assert fields.items() >= {
        ("gen_ai.usage.prompt_tokens", usage["prompt_tokens"]),
        ("gen_ai.usage.completion_tokens", 6),
        ("gen_ai.request.max_tokens", 3),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.request.top_p", 0.75),
        ("gen_ai.request.n", 2),
        ("gen_ai.response.model", "tiny"),
    }
    length = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert length == pytest.approx(fields["gen_ai.latency.e2e"])
    for part in "to_first_token", "in_queue", "in_model_prefill", "in_model_decode":
        assert 0 < fields[f"gen_ai.latency.time_{part}"] < length

    headers = KEY | {"traceparent": "nonsense", "x-request-id": "refused"}
    refusal = deployed.http.post(CHAT, json=BODY | {"model": "secret"}, headers=headers)
    assert "secret" in error_of(refusal, 404)["message"]
    span = collector.span("refused")
    assert (fields_of(span)["http.response.status_code"], span.parent_span_id) == (404, b"")
    assert not re.search("secret|sesame", str(collector.batches))
    assert fields_of(collector.batches[0].resource_spans[0].resource)["service.name"] == "pictures"


def test_a_grpc_endpoint_works_as_in_vllm(monkeypatch):
    import grpc

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    batches = queue.Queue()
    export = grpc.unary_unary_rpc_method_handler(
        lambda batch, context: batches.put(batch) or ExportTraceServiceResponse(),
        ExportTraceServiceRequest.FromString,
        ExportTraceServiceResponse.SerializeToString,
    )
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, {"Export": export})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with contextlib.closing(Tracer(f"grpc://127.0.0.1:{port}")) as tracer:
            tracer.trace(RequestRecord(id="failed", method="POST", status=503), {}, "tiny")
        batch = batches.get(timeout=DEADLINE_SECONDS)
    finally:
        server.stop(None)
    (span,) = spans_of(batch)
    assert (fields_of(span)["error.type"], span.status.code) == ("503", 2)
    assert fields_of(batch.resource_spans[0].resource)["service.name"] == "mmserve"


def test_an_unknown_protocol_is_refused(monkeypatch):
    monkeypatch.setenv(PROTOCOL_VARIABLE, "http/json")
    with pytest.raises(ConfigError, match="grpc or http/protobuf"):
        Tracer("http://127.0.0.1:1/v1/traces")


def test_the_kubernetes_example_fits_the_server(deployed):
    example = Path(__file__).parents[2] / "examples" / "kubernetes.yaml"
    deployment, service = yaml.safe_load_all(example.read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    args = build_parser().parse_args([*container["command"][1:], *container["args"]])
    options = read_options(ServerOptions, args)
    assert read_options(EngineOptions, args).model == container["args"][0]

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert (options.host, options.port) == (
        "0.0.0.0",
        ports[service["spec"]["ports"][0]["targetPort"]],
    )
    assert API_KEY_VARIABLE in {variable["name"] for variable in container["env"]}
    patience = {}
    for kind in "startup", "readiness", "liveness":
        probe = container[f"{kind}Probe"]
        assert ports[probe["httpGet"]["port"]] == options.port
        assert deployed.http.get(probe["httpGet"]["path"]).status_code == 200  # with no key
        patience[kind] = probe["periodSeconds"] * (probe["failureThreshold"] - 1)
    assert patience["startup"] < deployment["spec"]["progressDeadlineSeconds"]
    exit_seconds = options.drain_timeout + SHUTDOWN_SECONDS + FLUSH_SECONDS
    assert patience["readiness"] < exit_seconds < patience["liveness"]
    sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert sleep + exit_seconds < pod["spec"]["terminationGracePeriodSeconds"]


def test_a_silent_collector_holds_up_no_request_and_no_exit(deployed, collector):
    """It ends the module's server, so it comes last."""
    collector.is_up.clear()
    calls = collector.num_calls
    assert deployed.http.post(CHAT, json=BODY, headers=KEY).status_code == 200
    wait_for(lambda: collector.num_calls > calls, "an export")
    assert deployed.http.post(CHAT, json=BODY, headers=KEY).status_code == 200
    deployed.http.close()
    deployed.process.terminate()
    assert deployed.process.wait(DEADLINE_SECONDS) == 0
    log = deployed.log.read_text()
    assert "The last spans are lost" in log
    assert not re.search("Traceback|ERROR|Request id=", log), log
