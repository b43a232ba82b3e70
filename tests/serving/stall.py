"""A worker whose streams stop at a known token, so that a test can kill it exactly there."""

import asyncio


def stall_after(tokens):
    """Run in a node process before it starts. `tokens` is a count, or gives one for a job."""
    from workers.api.replies import EventStream

    progress = EventStream._progress

    async def stalling(stream, sample):
        await progress(stream, sample)
        limit = tokens(sample.job) if callable(tokens) else tokens
        if len(sample.tokens) == limit and not sample.transcript.finish:
            await asyncio.Event().wait()

    EventStream._progress = stalling
