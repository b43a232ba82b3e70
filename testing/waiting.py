"""Waiting on conditions, never on the clock."""

import asyncio
import inspect
import socket
import time

_held = []


async def until(check, what="the condition to hold", timeout=60):
    """Poll `check`, which may be async, and return its first true result."""
    deadline = time.monotonic() + timeout
    while True:
        result = check()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        await asyncio.sleep(0.02)


def free_port(host="127.0.0.1"):
    """A port that refuses connections until a server of ours listens on it.

    A bound socket keeps the kernel from giving it to anyone else, also between restarts.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.bind((host, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _held.append(holder)
    return holder.getsockname()[1]
