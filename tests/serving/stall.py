"""A worker whose streams stop at a known token, so that a test can kill it exactly there."""

import asyncio


def stall_after(tokens=None):
    """Run in a node process before it starts. Without `tokens`, a request's rid is the count."""
    from workers.api.replies import EventStream

    progress = EventStream._progress

    async def stalling(stream, sample):
        await progress(stream, sample)
        limit = tokens or int(sample.job.rid)
        if len(sample.tokens) == limit and not sample.transcript.finish:
            await asyncio.Event().wait()

    EventStream._progress = stalling
