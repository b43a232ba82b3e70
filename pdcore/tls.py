"""TLS contexts from the files that flags name. Each raises FatalError if one cannot be used."""

import functools
import logging
import ssl
import time
from pathlib import Path

from pdcore.errors import FatalError

log = logging.getLogger(__name__)

RELOAD_S = 5.0


def server_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """A context that follows its files, so that a renewed certificate needs no restart."""
    if certificate is None:
        return None
    context = _load(certificate, key)
    context.sni_callback = _Renewals(context, certificate, key)
    return context


def _load(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=lambda: b"")
    except OSError as error:
        raise FatalError(f"cannot use the certificate {certificate} and its key: {error}") from None
    return context


class _Renewals:
    """Gives each handshake the newest certificate that could be read."""

    def __init__(self, context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
        self._context, self._certificate, self._key = context, certificate, key
        self._read_at = time.monotonic()

    def __call__(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (now := time.monotonic()) - self._read_at >= RELOAD_S:
            self._read_at = now
            try:
                self._context = _load(self._certificate, self._key)
            except FatalError as error:
                log.warning("%s; the last good one is still served", error)
        connection.context = self._context


@functools.cache
def client_tls(ca_file: Path | None, flag: str) -> ssl.SSLContext:
    """A context that trusts `ca_file`, or else the system's certificates. Errors name `flag`."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise FatalError(f"{flag}: cannot read {ca_file}: {error}") from None
