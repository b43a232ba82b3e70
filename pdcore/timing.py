"""The header in which a native worker tells the router how it spent a request's time."""

from typing import Annotated

import msgspec

TIMING_HEADER = "x-pdgate-timing"

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class WorkerTimes(msgspec.Struct, omit_defaults=True, gc=False):
    """The header's JSON. The phases are in the order in which they happen, and do not overlap."""

    link: _Seconds = 0.0
    decode_queue: _Seconds = 0.0
    prefill_queue: _Seconds = 0.0
    prefill: _Seconds = 0.0
    handoff: _Seconds = 0.0
    unknown: _Seconds = 0.0
    """The sum of the three phases above, if the prefill's release does not report them apart."""
    decode: _Seconds = 0.0
    """A stream's header is sent at its first token, and so lacks this."""
    prompt_tokens: _Count = 0
    cached_tokens: _Count = 0


_decode = msgspec.json.Decoder(WorkerTimes).decode


def read_times(header: bytes) -> WorkerTimes | None:
    """None if the header is malformed, which is no reason to fail a request."""
    try:
        return _decode(header)
    except ValueError:
        return None
