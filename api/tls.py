"""Reads the certificates for HTTPS, so that a bad file is reported before the model loads."""

import logging
import ssl
from typing import NoReturn

from mmserve.config import ConfigError

from .options import ServerOptions

logger = logging.getLogger("mmserve")


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    certificate, key, authorities = options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs
    if certificate is None:
        return None
    # OpenSSL's errors do not say which file is missing.
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        try:
            if file := getattr(options, name):
                file.open("rb").close()
        except OSError as error:
            raise ConfigError(f"cannot read {name} {file}: {error.strerror}") from None

    def refuse_password() -> NoReturn:  # OpenSSL would otherwise wait for one on the terminal.
        raise ConfigError(f"the key in {key or certificate} is encrypted: give one that is not")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        raise ConfigError(
            f"ssl_certfile {certificate} must hold a PEM certificate, and "
            f"{f'ssl_keyfile {key}' if key else 'without ssl_keyfile also'} its key: {error}"
        ) from None
    if authorities:
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError as error:
            message = f"ssl_ca_certs {authorities} must hold PEM certificates: {error}"
            raise ConfigError(message) from None
        if not options.ssl_cert_reqs:
            logger.warning("No client's certificate is checked: that needs --ssl-cert-reqs 2")
    return context
