"""Finds which transport NCCL chose for a link. It says so only in its log, which is kept in memory.

An operator who asks NCCL for a log gets it as usual, and the transport is then unknown here.
"""

import functools
import os
import re

from workers.messages import TRANSPORTS

_NAME = "pdgate-nccl-log"
_CONNECTION = re.compile(rb"NCCL INFO Channel .* via (P2P|SHM|NET/Socket|NET/IB|NET)")
_NAMES = {b"P2P": "p2p", b"SHM": "shm", b"NET/Socket": "tcp", b"NET/IB": "rdma", b"NET": "plugin"}


@functools.cache
def _file() -> int:
    return os.memfd_create(_NAME)


def capture() -> None:
    """Call this before NCCL's first use, which reads these variables."""
    quiet = os.environ.get("NCCL_DEBUG", "").upper() in ("", "VERSION")
    path = os.environ.get("NCCL_DEBUG_FILE")
    is_inherited = path is not None and _NAME in os.path.realpath(path)
    if is_inherited or (quiet and path is None):
        os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_SUBSYS"] = "INFO", "INIT"
        # In a child that inherits this, "self" would name one of the child's own files.
        os.environ["NCCL_DEBUG_FILE"] = f"{os.path.realpath('/proc/self')}/fd/{_file()}"


def forget() -> int:
    """Free the lines so far, and return the offset at which NCCL will write its next."""
    end = os.fstat(_file()).st_size
    os.ftruncate(_file(), 0)
    os.ftruncate(_file(), end)  # This leaves a hole, which takes no memory.
    return end


def transport_since(offset: int) -> str:
    """The slowest transport of the connections that were logged from `offset` on."""
    lines = os.pread(_file(), max(os.fstat(_file()).st_size - offset, 0), offset)
    used = {_NAMES[name] for name in _CONNECTION.findall(lines)}
    return next((transport for transport in TRANSPORTS if transport in used), "")
