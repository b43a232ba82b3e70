"""Serves the samples of a batch side by side, as requests of their own."""

import asyncio
import contextlib
from collections.abc import Callable

from router.attempt.dispatch import Dispatcher
from router.placement.prefixes import Prompt
from router.placement.requests import Placement
from router.request.bodies import Body
from router.request.calls import Call, Sink
from router.server.batches import Batch, Joiner, SampleSink
from router.server.prompts import prompt_of

BYTES_AT_ONCE = 2**22
"""A batch's samples are sent in waves of at most this many bytes, or else of one sample.

The next wave follows when every sample has a token, or after a pause. So workers can refuse a
prompt that is too long before they are sent many copies of it.
"""
FIRST_PAUSE_S, LATER_PAUSE_S = 1.0, 0.1
"""The pause for each BYTES_AT_ONCE in a wave. The first is longer, as most refusals come then."""


class _Sample(SampleSink):
    def __init__(self, joiner: Joiner, index: int, sink: Sink, accepted: Callable[[], None]):
        super().__init__(joiner, index, sink)
        self._accepted = accepted

    def begin(self, booking: Placement) -> None:
        self._accepted()
        super().begin(booking)


async def serve_split(
    dispatcher: Dispatcher, body: Body, batch: Batch, call: Call, sink: Sink
) -> bytes:
    """Returns the joined reply, or a stream's last events. Raises ApiError and MalformedReply."""
    joiner, samples = Joiner(body.route, batch.n), batch.split()
    if call.meter:
        call.meter.split(batch.size // batch.n, batch.n)

    async def serve(index: int, prompt: Prompt, accepted: asyncio.Event) -> bytes:
        own = _Sample(joiner, index, sink, accepted.set)
        booking, data = await dispatcher.serve(call, samples[index], prompt, own)
        own.begin(booking)
        if body.stream:
            own.send(data)
        return data

    served: list[asyncio.Task[bytes]] = []
    wave: list[asyncio.Event] = []
    wave_bytes, pause = 0, FIRST_PAUSE_S
    try:
        async with asyncio.TaskGroup() as group:
            for index, sample in enumerate(samples):
                if wave and wave_bytes + sample.size > BYTES_AT_ONCE:
                    await _wait_for(wave, pause * max(1, wave_bytes / BYTES_AT_ONCE))
                    wave, wave_bytes, pause = [], 0, LATER_PAUSE_S
                if index % batch.n == 0:
                    prompt = prompt_of(sample)
                wave.append(asyncio.Event())
                wave_bytes += sample.size
                served.append(group.create_task(serve(index, prompt, wave[-1])))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return joiner.last_events() if body.stream else joiner.whole([t.result() for t in served])


async def _wait_for(events: list[asyncio.Event], timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            for event in events:
                await event.wait()
