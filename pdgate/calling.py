"""What the commands that call a router or a registry share."""

import functools
from pathlib import Path

from pydantic import SecretStr

from pdcore.logs import printable
from pdcore.tls import client_tls
from pdgate.client import Client, ClientError

_PASTED = ("/dashboard", "/status")
"""Paths that come along when the address is copied from a browser."""


def connect(url: str, token: SecretStr | None, ca_file: Path | None, timeout: float) -> Client:
    """Raises FatalError for a bad CA file, and ClientError for a token that cannot be sent."""
    if ca_file:
        client_tls(ca_file, "--ca-file")  # Its error names the flag.
    url = functools.reduce(str.removesuffix, _PASTED, url)
    try:
        return Client(
            url, token.get_secret_value() if token else None, ca_file=ca_file, timeout=timeout
        )
    except ValueError as error:
        raise ClientError(str(error)) from None


def explain(error: ClientError, token_flag: str = "--cluster-token") -> str:
    """The error as one line, with the flag that would help."""
    if error.status == 401:
        return f"needs the right {'--api-key' if error.code == 'invalid_api_key' else token_flag}"
    hint = " (see --ca-file)" if error.status is None and "certificate" in str(error) else ""
    return printable(f"{error}{hint}")
