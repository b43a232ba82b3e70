"""A worker whose streams stop at a known token, so that a test can kill it exactly there."""

import asyncio


def stall_after(tokens):
    """Run in a node process before it starts."""
    from workers.api.replies import EventStream

    progress = EventStream._progress

    async def stalling(stream, sample):
        await progress(stream, sample)
        if len(sample.tokens) == tokens and not sample.transcript.finish:
            await asyncio.Event().wait()

    EventStream._progress = stalling
