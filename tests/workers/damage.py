"""Turns a well-formed MessagePack frame into one that a faulty peer might send."""

import math

import msgspec

ODD_VALUES = (
    *(None, True, 0, 1, -1, 2, 50, 2**31, 2**63, 2**64 - 1, -(2**63), 0.5, math.inf, math.nan),
    *("", "\x00\n", "é" * 9000, "link_idle", "{}", '{"kind": "exit", "error": "", "rank": 99}'),
    *(b"", b"\xff" * 70_000, [], [[]], [0] * 3, {}, {"type": "Ping"}, {"cause": 1}),
)
TOO_DEEP = msgspec.Raw(b"\x91" * 5000 + b"\x00")


def damaged(rng, frame):
    """Mostly one value is replaced, which gets past the parser. Else the bytes are changed."""
    if rng.random() < 0.15:
        at = rng.randrange(len(frame))
        return frame[:at] + rng.randbytes(rng.randrange(4)) + frame[at + rng.randrange(4) :]
    tree = msgspec.msgpack.decode(frame)
    container, key = rng.choice(list(_places(tree)))
    if isinstance(container, dict) and rng.random() < 0.1:
        key = "unknown"
    container[key] = rng.choice((*ODD_VALUES, TOO_DEEP))
    return msgspec.msgpack.encode(tree)


def _places(container):
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        yield container, key
        if isinstance(value, dict | list):
            yield from _places(value)
