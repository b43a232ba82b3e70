"""A worker whose streams stop at a known token, so that a test can kill it exactly there."""

import asyncio


def stall_after(tokens=None):
    """Run in a node process before it starts. Without `tokens`, a request's rid is the count."""
    from workers.api.replies import EventStream

    progress, send_now = EventStream._progress, EventStream._send_now

    def is_due(sample):
        return len(sample.tokens) == (tokens or int(sample.job.rid))

    async def stalling(stream, sample):
        await progress(stream, sample)
        if is_due(sample) and not sample.transcript.finish:
            await asyncio.Event().wait()

    EventStream._progress = stalling
    # A token that is sent at once never reaches `_progress`.
    EventStream._send_now = lambda stream, sample: not is_due(sample) and send_now(stream, sample)
