"""Random bytes that nobody can guess, without a system call for each request."""

import io
import os

_BLOCK_BYTES = 4096
_unused = io.BytesIO()


def random_bytes(count: int) -> bytes:
    """Like `os.urandom`, for up to a few thousand bytes."""
    if len(drawn := _unused.read(count)) < count:
        _refill()
        return _unused.read(count)
    return drawn


def _refill() -> None:
    _unused.seek(0)
    _unused.write(os.urandom(_BLOCK_BYTES))
    _unused.seek(0)


os.register_at_fork(after_in_child=_refill)  # Otherwise a child would repeat its parent's bytes.
