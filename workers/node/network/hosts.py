"""Which of this machine's addresses others are told to dial."""

import contextlib
import socket

from pdcore.addresses import Endpoint, is_loopback, is_wildcard
from pdcore.errors import FatalError
from workers.settings import WorkerSettings


def advertised_host(settings: WorkerSettings) -> str:
    """Choose the host in the node's URL. Raises FatalError if the machine has no address."""
    if settings.advertise_host:
        return settings.advertise_host
    if not is_wildcard(settings.host):
        return settings.host
    family = socket.AF_UNSPEC if settings.host == "::" else socket.AF_INET
    peers = [
        Endpoint.parse(url).host for url in [settings.dist_init_addr, *settings.registry] if url
    ]
    found = [host for peer in [*peers, socket.gethostname()] if (host := _towards(peer, family))]
    if not found:
        raise FatalError("cannot tell this machine's address: set --advertise-host")
    return min(found, key=is_loopback)


def rank_host(settings: WorkerSettings, advertised: str) -> str:
    """Choose where ranks listen. A node on loopback may still join another machine."""
    if not (is_wildcard(settings.host) or is_loopback(settings.host)):
        return settings.host
    if is_loopback(advertised) and settings.nnodes > 1 and settings.dist_init_addr:
        return _towards(Endpoint.parse(settings.dist_init_addr).host) or advertised
    return advertised


def _towards(peer: str, family: int = socket.AF_UNSPEC) -> str:
    """Find the local address that routes to `peer`, without sending a packet."""
    with contextlib.suppress(OSError):
        found, kind, _, _, address = socket.getaddrinfo(peer, 9, family, socket.SOCK_DGRAM)[0]
        with socket.socket(found, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return ""
