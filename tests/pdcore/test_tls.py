"""A service follows the renewals of its certificate."""

import asyncio
import ssl
import subprocess

import pytest
from aiohttp import web

from pdcore import tls
from pdcore.serving import listen, serving
from testing.waiting import free_port

MAKE = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])  # An address is not sent as a name.
async def test_a_renewal_is_served_and_a_broken_one_is_not(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setattr(tls, "RELOAD_S", 0)
    certificate, key, port = tmp_path / "tls.crt", tmp_path / "tls.key", free_port()

    def issue():
        command = [*MAKE.split(), "-out", certificate, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
        return ssl.PEM_cert_to_DER_cert(certificate.read_text())

    async def served():
        text = await asyncio.to_thread(ssl.get_server_certificate, (name, port), timeout=30)
        return ssl.PEM_cert_to_DER_cert(text)

    first = issue()
    context = tls.server_tls(certificate, key)
    async with serving(web.Application(), listen("127.0.0.1", port), context):
        assert await served() == first
        second = issue()
        assert await served() == second

        key.write_text("half a key")
        assert await served() == second
        assert "the last good one is still served" in caplog.text
