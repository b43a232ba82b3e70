"""Runs a request's samples on the engine, and sends the reply."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from aiohttp import web

from pdcore.errors import ApiError
from workers.api.forms import Form, Json
from workers.api.samples import Sample
from workers.api.steps import feed
from workers.engine.jobs import Backend, Job, StepOutput

log = logging.getLogger(__name__)

WRITE_TIMEOUT_S = 60.0
_NEVER_PAUSED_BYTES = 8192
"""This is below a transport's low-water mark, so a write within it never has to wait."""
_EVENT_FRAME_BYTES = len(b"data: \n\n")
_SLICE_ITEMS = 1024
Progress = Callable[[Sample], Awaitable[None]]
QuickProgress = Callable[[Sample], bool]
"""Does the work of a `Progress` if that needs no wait, and returns whether it did."""


@dataclasses.dataclass(frozen=True, slots=True)
class Run:
    """The samples of one request. They end together: the first failure cancels the rest."""

    backend: Backend
    form: Form
    samples: Sequence[Sample]

    async def finish(
        self, progress: Progress | None = None, quick: QuickProgress | None = None
    ) -> None:
        """Run to the end. `progress` is called after each token, and at least once a sample.

        `quick` is tried in its place, for every token but a sample's last.
        """
        if len(self.samples) == 1:
            await self._follow(self.samples[0], progress, quick)
            return
        try:
            async with asyncio.TaskGroup() as group:
                for sample in self.samples:
                    group.create_task(self._follow(sample, progress, quick))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _follow(
        self, sample: Sample, progress: Progress | None, quick: QuickProgress | None
    ) -> None:
        def record(step: StepOutput) -> bool:
            sample.record(_final_step(step) if sample.prefill_leg else step)
            if sample.transcript.finish:
                return False
            return quick(sample) if quick else progress is None

        # Scoring comes first, since it could otherwise wait for pages that the sample holds.
        await self._recover_logprobs(sample)
        if sample.needs_engine:
            async with self.backend.generate(sample.job) as steps:
                while await feed(steps, record):
                    if sample.transcript.finish:
                        break
                    if progress:
                        await progress(sample)
                else:
                    raise RuntimeError("the engine ended a job without a finish reason")
        if progress:
            await progress(sample)

    async def _recover_logprobs(self, sample: Sample) -> None:
        """Score the prompt and the tokens from before a resume, if the reply repeats them."""
        job, alternatives = sample.job, sample.job.sampling.logprobs
        wanted = self.form.repeats_logprobs and alternatives is not None
        if not (wanted and sample.resumed) or sample.prefill_leg:
            return
        scoring = Job(
            job.prompt + job.output,
            max_tokens=1,
            prompt_logprobs=alternatives,
            cache_salt=job.cache_salt,
            request_id=job.request_id,
            trace_id=job.trace_id,
            rid=job.rid,
            priority=job.priority,
        )
        async with self.backend.generate(scoring) as steps:
            scores = (await anext(steps)).prompt_scores or []
        sample.scores, sample.tokens = scores[: len(job.prompt) - 1], scores[len(job.prompt) - 1 :]


def _final_step(step: StepOutput) -> StepOutput:
    """End a prefill leg. It sends no scores, as a router would add them to the decode leg's."""
    return StepOutput(step.token, step.finish or "length", step.cached_tokens)


class EventStream:
    """Server-sent events, with no header before the first token and exactly one ending."""

    def __init__(self, request: web.Request, run: Run, headers: dict[str, str]) -> None:
        self._request, self._run = request, run
        self._response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", **headers}
        )
        self._unfinished = len(run.samples)
        self._started: set[int] = set()
        self._write_lock = asyncio.Lock()
        self._direct: asyncio.Transport | None = None
        """The connection, once the headers have gone out and have announced a chunked body."""

    async def send(self) -> web.StreamResponse:
        try:
            await self._send_all()
        except (ConnectionError, TimeoutError):
            if not self._response.prepared:
                raise
            if self._request.transport:  # A plain close would wait for the reader.
                self._request.transport.abort()
        return self._response

    async def _send_all(self) -> None:
        try:
            alone = len(self._run.samples) == 1
            await self._run.finish(
                self._progress if alone else self._progress_locked, self._send_now
            )
        except Exception as error:
            if not self._response.prepared or isinstance(error, ConnectionError | TimeoutError):
                raise
            if not isinstance(error, ApiError):
                log.exception("a stream failed")
                error = ApiError(500, "internal_error", "internal error; see the log")
            await self._write(_as_events([error.body()]), last=True)

    def _send_now(self, sample: Sample) -> bool:
        """Send a token's event straight to the connection, unless its reader has fallen behind."""
        transport = self._direct
        if transport is None or transport.is_closing() or sample.index not in self._started:
            return False
        if transport.get_write_buffer_size() >= _NEVER_PAUSED_BYTES:
            return False
        event = msgspec.json.encode(self._run.form.token_event(sample))
        transport.write(b"%x\r\ndata: %b\n\n\r\n" % (len(event) + _EVENT_FRAME_BYTES, event))
        return True

    async def _progress_locked(self, sample: Sample) -> None:
        """Keep the samples' events in order while a write waits for a slow reader."""
        async with self._write_lock:
            await self._progress(sample)

    async def _progress(self, sample: Sample) -> None:
        form = self._run.form
        if form.repeats_prompt and sample.index not in self._started:
            data = await asyncio.to_thread(lambda: _as_events(form.events(sample), encode_in_parts))
        else:
            data = _as_events(form.events(sample))
        self._unfinished -= sample.transcript.finish is not None
        if not self._unfinished:
            data += _as_events(form.last_events(self._run.samples))
        await self._write(data, last=not self._unfinished)
        self._started.add(sample.index)
        if self._response.headers.get("Transfer-Encoding") == "chunked":
            self._direct = self._request.transport

    async def _write(self, data: bytes, last: bool) -> None:
        # Skip the timeout where possible, since its timer costs as much as the write.
        if not last and self._fits_write_buffer(data):
            await self._response.write(data)
            return
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            if not self._response.prepared:
                await self._response.prepare(self._request)
            if last:
                await self._response.write_eof(data + b"data: [DONE]\n\n")
            else:
                await self._response.write(data)

    def _fits_write_buffer(self, data: bytes) -> bool:
        transport = self._request.transport
        if transport is None or not self._response.prepared:
            return False
        return transport.get_write_buffer_size() + len(data) < _NEVER_PAUSED_BYTES


def _as_events(events: list[Json], encode: Callable[[Json], bytes] = msgspec.json.encode) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(event) for event in events])


def encode_in_parts(reply: object) -> bytes:
    """Encode a large reply as JSON in many short calls, so that other threads can run between."""
    return msgspec.json.encode(_with_lists_encoded(reply, is_choices=True))


def _with_lists_encoded(value: object, is_choices: bool = False) -> object:
    if isinstance(value, dict):
        return {key: _with_lists_encoded(item, key == "choices") for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if is_choices:
        return [_with_lists_encoded(item) for item in value]
    slices = (value[start : start + _SLICE_ITEMS] for start in range(0, len(value), _SLICE_ITEMS))
    return msgspec.Raw(b"[%b]" % b",".join([msgspec.json.encode(part)[1:-1] for part in slices]))


async def send_whole(request: web.Request, response: web.Response) -> web.StreamResponse:
    """Write a reply here, since the server would wait for a slow reader without a deadline."""
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await response.prepare(request)
            await response.write_eof()
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
    return response
