"""Finds this machine's GPUs and free ports."""

import contextlib
import ctypes
import socket
import subprocess
import sys

from pdcore.errors import FatalError
from pdgate.up.plan import WORKER_HOST

_COUNT_TIMEOUT_S = 120


def count_gpus() -> int:
    """The GPUs that a rank would see. Importing torch is slow, so look for a driver first."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        return int(subprocess.check_output(command, timeout=_COUNT_TIMEOUT_S).split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        raise FatalError("torch could not count the GPUs; --device cpu needs none") from None


class Ports(contextlib.ExitStack):
    """Free ports that stay ours until the block ends, also while a worker restarts."""

    def take(self) -> int:
        holder = self.enter_context(socket.socket())
        holder.bind((WORKER_HOST, 0))
        port: int = holder.getsockname()[1]
        if sys.platform == "linux":
            # A server may now listen on the port, but the kernel gives it to no other socket.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        else:
            holder.close()
        return port
