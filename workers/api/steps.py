"""Carries a job's steps from the engine to its request, without waking a task for each one.

Waking a request's task costs more than turning a token into its event. So the task leaves a
function with the queue, and sleeps until that function meets a step that needs the task.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from pdcore.errors import ApiError
from workers.engine.jobs import StepOutput

Consumer = Callable[[StepOutput], bool]
"""Handles one step, and returns whether it can take another at once."""


class StepQueue:
    """A queue of one job's results. `max_tokens` bounds it, and the engine enforces a deadline."""

    def __init__(self) -> None:
        self.outcome = ""
        self.error: ApiError | None = None
        self._steps: deque[StepOutput] = deque()
        self._loop = asyncio.get_running_loop()
        self._reader: tuple[Consumer, asyncio.Future[bool]] | None = None

    def put(self, result: StepOutput | ApiError) -> None:
        """The engine's sink. The consumer runs later, so that the next plan goes out first."""
        if isinstance(result, ApiError):
            self.outcome, self.error = result.code, result
        else:
            self._steps.append(result)
            if result.finish:
                self.outcome = "finished"
        if self._reader:
            self._loop.call_soon(self._deliver)

    async def feed(self, consume: Consumer) -> bool:
        """Pass steps to `consume` until it returns False. Returns False if they ran out first."""
        self._reader = consume, (stopped := self._loop.create_future())
        try:
            self._deliver()
            if await stopped:
                return True
        finally:
            self._reader = None
        if self.error:
            raise self.error.with_traceback(None)
        return False

    def _deliver(self) -> None:
        if self._reader is None:
            return
        consume, stopped = self._reader
        if stopped.done():
            return
        try:
            while self._steps:
                if not consume(self._steps.popleft()):
                    stopped.set_result(True)
                    return
        except Exception as error:  # It is raised again in the request's task.
            stopped.set_exception(error)
        else:
            if self.outcome:
                stopped.set_result(False)

    def __aiter__(self) -> "StepQueue":
        return self

    async def __anext__(self) -> StepOutput:
        taken: list[StepOutput] = []

        def take_one(step: StepOutput) -> bool:
            taken.append(step)
            return False

        if not await self.feed(take_one):
            raise StopAsyncIteration
        return taken[0]


async def feed(steps: AsyncIterator[StepOutput], consume: Consumer) -> bool:
    """`StepQueue.feed`, for the steps of any backend."""
    if isinstance(steps, StepQueue):
        return await steps.feed(consume)
    async for step in steps:
        if not consume(step):
            return True
    return False
