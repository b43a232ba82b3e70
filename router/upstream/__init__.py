"""The router's HTTP client, through which it calls workers."""

from router.upstream.client import Upstreams
from router.upstream.connections import Connection, Leg, Origin, discard

__all__ = ["Connection", "Leg", "Origin", "Upstreams", "discard"]
