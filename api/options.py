"""The HTTP server's options."""

import ipaddress
import math
import re
from dataclasses import dataclass, fields
from pathlib import Path

from mmserve.config import MIB, ConfigError, option

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

API_KEY_VARIABLE = "MMSERVE_API_KEY"
_MAY_BE_ZERO = ("port", "drain_timeout", "max_fetch_redirects", "max_stored_bytes", "ssl_cert_reqs")


@dataclass(frozen=True)
class ServerOptions:
    """Each field is a flag of `mmserve serve`."""

    host: str = option("127.0.0.1", "the address")
    port: int = option(8000, "0 takes any free port")
    api_key: str | None = option(None, f"what clients must send (default: ${API_KEY_VARIABLE})")
    ssl_certfile: Path | None = option(None, "serve HTTPS with this certificate chain, as PEM")
    ssl_keyfile: Path | None = option(None, "its private key (default: in the certificate's file)")
    ssl_ca_certs: Path | None = option(None, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int = option(0, "a client's certificate is 0 ignored, 1 optional or 2 required")
    allowed_origins: tuple[str, ...] | None = option(
        None, "the origins whose web pages may call the server, or * for all (default: no CORS)"
    )
    allow_credentials: bool = option(False, "let those pages send cookies and client certificates")
    access_log: bool = option(True, "log a line for each request, without its content")
    otlp_traces_endpoint: str | None = option(
        None, "send OpenTelemetry traces to this collector; needs mmserve[otel]"
    )
    vllm_metric_names: bool = option(False, "also export the metrics under vLLM's own names")
    enable_admin_routes: bool = option(
        False, "add the routes that load adapters, pause and reload weights; needs an API key"
    )
    max_loaded_adapters: int = option(256, "adapters beyond which the admin routes load no more")
    max_open_requests: int = option(4096, "requests being prepared, queued or answered")
    max_body_bytes: int = option(128 * MIB, "a request's body, and again all that it has fetched")
    max_body_values: int = option(2**22, "a body's commas and opening brackets, outside strings")
    max_prompts: int = option(256, "prompts in one request for completions")
    max_unread_chunks: int = option(16384, "how far a stream's client may fall behind")
    max_stored_bytes: int = option(256 * MIB, "memory for previous_response_id; 0 stores nothing")
    client_timeout: float = option(60.0, "seconds that a client may stall, sending or reading")
    drain_timeout: float = option(30.0, "seconds that open requests get after SIGTERM")
    fetch_images: bool = option(True, "fetch media from http and https URLs")
    fetch_timeout: float = option(15.0, "seconds to fetch all the media of a request")
    max_fetch_bytes: int = option(64 * MIB, "one image, video or PDF from a URL or on disk")
    max_fetch_redirects: int = option(5, "redirects on the way to one file")
    allowed_media_networks: str | None = option(
        None, "non-public networks that media URLs may lead to, such as 10.1.0.0/16,127.0.0.1"
    )
    allowed_local_media_path: Path | None = option(None, "the folder that file:// URLs may read")
    replicas: int | None = option(None, "run this many engines on Ray Serve; needs mmserve[ray]")
    replica_config: Path | None = option(None, "a TOML file of Ray's settings for the replicas")

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if item.type not in (int, float):
                continue
            if item.name in _MAY_BE_ZERO:
                if not value >= 0:
                    raise ConfigError(f"{item.name} must be 0 or more: {value!r}")
            elif not 0 < value < math.inf:
                raise ConfigError(f"{item.name} must be a positive number: {value!r}")
        if self.port >= 2**16:
            raise ConfigError(f"port must be at most 65535: {self.port}")
        if self.replicas is not None and self.replicas < 1:
            raise ConfigError(f"replicas must be a positive number: {self.replicas}")
        if self.replica_config and not self.replicas:
            raise ConfigError("replica_config has no use without replicas")
        # An empty key is probably an unset secret, so it must not turn authentication off.
        key = self.api_key
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise ConfigError("api_key must be one or more ASCII characters, with no spaces")
        if self.otlp_traces_endpoint == "":
            raise ConfigError("otlp_traces_endpoint is empty")
        if self.enable_admin_routes and key is None:
            raise ConfigError(f"enable_admin_routes needs an API key: set ${API_KEY_VARIABLE}")
        if self.allowed_local_media_path and not self.allowed_local_media_path.is_dir():
            raise ConfigError(
                f"allowed_local_media_path {self.allowed_local_media_path} is no folder"
            )
        self.media_networks()
        self._check_tls()
        self._check_cors()

    def _check_tls(self) -> None:
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise ConfigError(f"ssl_cert_reqs must be 0, 1 or 2: {self.ssl_cert_reqs}")
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"):
            if getattr(self, name) and not self.ssl_certfile:
                raise ConfigError(f"{name} needs ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates")

    def _check_cors(self) -> None:
        # A browser's Origin header is compared as a string, so any other form would never match.
        for origin in self.allowed_origins or ():
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*,\sA-Z]+", origin):
                raise ConfigError(
                    "allowed_origins takes * or origins such as https://example.com:8443, in lower "
                    f"case and with no path: {origin!r}"
                )
        if self.allow_credentials and not self.allowed_origins:
            raise ConfigError("allow_credentials needs allowed_origins, since CORS is off without")

    def media_networks(self) -> list[Network]:
        names = (self.allowed_media_networks or "").replace(",", " ").split()
        try:
            return [ipaddress.ip_network(name) for name in names]
        except ValueError as error:
            raise ConfigError(f"allowed_media_networks: {error}") from None
