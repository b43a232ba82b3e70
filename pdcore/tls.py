"""TLS contexts from the files that flags name. Each raises FatalError if one cannot be used."""

import functools
import ssl
from pathlib import Path

from pdcore.errors import FatalError


def server_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=lambda: b"")
    except OSError as error:
        raise FatalError(f"cannot use the certificate {certificate} and its key: {error}") from None
    return context


@functools.cache
def client_tls(ca_file: Path | None, flag: str) -> ssl.SSLContext:
    """A context that trusts `ca_file`, or else the system's certificates. Errors name `flag`."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise FatalError(f"{flag}: cannot read {ca_file}: {error}") from None
