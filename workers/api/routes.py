"""The generation routes. Each reads a body, makes samples, runs them and writes the reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from pdcore.addresses import Endpoint
from pdcore.bodies import read_body
from pdcore.errors import ApiError
from pdcore.serving import json_response, request_id, trace_id
from workers.api.forms import Form, Json
from workers.api.limits import parse_json_object
from workers.api.openai import ChatForm, CompletionForm
from workers.api.replies import EventStream, Run, encode_in_parts, send_whole
from workers.api.samples import RequestContext, make_samples
from workers.api.sglang import GenerateForm
from workers.api.text import Text
from workers.api.tokenize import tokenize
from workers.engine.jobs import Backend

T = TypeVar("T")
FormType = Callable[[Json, Text, str], Form]
_Handler = Callable[[web.Request, dict[str, str]], Awaitable[web.StreamResponse]]
_FORMS: dict[str, FormType] = {
    "/v1/completions": CompletionForm,
    "/v1/chat/completions": ChatForm,
    "/generate": GenerateForm,
}
_NO_MODEL = ("", "unknown")
"""sglang-router sends these as the model when the client named none."""
LARGE_BODY_BYTES = 2**18
MAX_UNREAD_BYTES = 2**30
"""The most bytes of bodies that may wait to be tokenized. A single larger body is let in."""


@dataclass
class _Routes:
    backend: Backend
    text: Callable[[], Text]
    model_name: str
    role: Callable[[], str]
    default_bootstrap_port: int
    max_body_bytes: int
    started: int = field(default_factory=lambda: int(time.time()))
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "text"))
    """Work that grows with a request runs here, so that the loop stays free for the engine."""
    large_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "large"))
    """Large bodies take turns here, so that they neither add up in memory nor delay small ones."""
    unread_bytes: int = 0

    async def handle(self, handler: _Handler, request: web.Request) -> web.StreamResponse:
        headers = {"x-request-id": request_id(request.headers)}
        try:
            return await handler(request, headers)
        except ApiError as error:  # Many jobs may share this error, so it is left unchanged.
            return json_response(error.body(), error.status, error.headers | headers)

    async def generate(
        self, form_type: FormType, request: web.Request, headers: dict[str, str]
    ) -> web.StreamResponse:
        names = headers["x-request-id"], trace_id(request.headers)
        host_header = request.headers.get("Host", "")

        def prepare(fields: Json, text: Text, limits: tuple[int, int]) -> tuple[Run, bool]:
            context = RequestContext(*limits, self.default_bootstrap_port, *names)
            return self._prepare(form_type(fields, text, self.model_name), context, host_header)

        run, stream = await self._read(request, prepare)
        if stream:
            return await EventStream(request, run, headers).send()
        await run.finish()
        form, samples = run.form, run.samples
        if (
            len(samples) == 1
            and samples[0].job.sampling.logprobs is None
            and not form.repeats_prompt
        ):
            body = msgspec.json.encode(form.whole(samples))
        else:
            body = await asyncio.get_running_loop().run_in_executor(
                self.threads, lambda: encode_in_parts(form.whole(samples))
            )
        return await send_whole(request, _json_reply(body, headers))

    async def tokenize(self, request: web.Request, headers: dict[str, str]) -> web.StreamResponse:
        body = await self._read(
            request, lambda fields, text, limits: encode_in_parts(tokenize(fields, text, limits[0]))
        )
        return await send_whole(request, _json_reply(body, headers))

    async def _read(
        self, request: web.Request, use: Callable[[Json, Text, tuple[int, int]], T]
    ) -> T:
        """Read a body. On a thread, parse it and pass it to `use` with the context's limits."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self.unread_bytes > held and self.unread_bytes + size > MAX_UNREAD_BYTES:
                message = f"{self.unread_bytes} bytes of requests already wait to be tokenized"
                raise ApiError(429, "overloaded", message, headers={"Retry-After": "1"})
            held += size
            self.unread_bytes += size

        try:
            raw = await read_body(request, self.max_body_bytes, hold)
            limits, text = self.backend.max_context(), self.text()
            threads = self.large_thread if len(raw) > LARGE_BODY_BYTES else self.threads
            work = partial(_result_or_refusal, lambda: use(self._parse(raw), text, limits))
            result = await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self.unread_bytes -= held
        if isinstance(result, ApiError):
            raw = b""  # A cycle through the error's traceback would keep the body in memory.
            raise result
        return result

    def _parse(self, raw: bytes) -> Json:
        fields = parse_json_object(raw)
        if isinstance(model := fields.get("model"), str) and model not in _NO_MODEL:
            self._check_model(model)
        return fields

    def _prepare(self, form: Form, context: RequestContext, host_header: str) -> tuple[Run, bool]:
        ask = form.ask(context.context_length)
        samples = make_samples(ask, form.text, context, form.id)
        role = self.role()
        for sample in samples:
            if sample.job.room is not None:
                sample.job = replace(sample.job, role=role, dialled_host=_host_in(host_header))
                sample.prefill_leg = role == "prefill"
        return Run(self.backend, form, samples), ask.body.stream

    def _check_model(self, model: str) -> None:
        if model != self.model_name:
            message = f"model: {model[:200]!r} is not served here; this is {self.model_name!r}"
            raise ApiError(404, "model_not_found", message, param="model")

    def _card(self) -> Json:
        return {
            "id": self.model_name,
            "object": "model",
            "created": self.started,
            "owned_by": "pdgate",
            "root": self.model_name,
            "max_model_len": self.backend.max_context()[0],
        }

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._card())

    async def close(self, app: web.Application) -> None:
        for threads in (self.threads, self.large_thread):
            threads.shutdown(wait=False, cancel_futures=True)


def _host_in(header: str) -> str:
    try:
        return Endpoint.parse(header).host
    except ValueError:
        return ""


def _result_or_refusal(work: Callable[[], T]) -> T | ApiError:
    """Return a refusal without its traceback, which would keep the parsed body in memory."""
    try:
        return work()
    except ApiError as error:
        error.__context__ = None
        return error.with_traceback(None)


def _json_reply(body: bytes, headers: dict[str, str]) -> web.Response:
    return web.Response(body=body, headers=headers, content_type="application/json")


def add_routes(
    app: web.Application,
    backend: Backend,
    text: Callable[[], Text],
    *,
    model_name: str,
    role: str | Callable[[], str],
    default_bootstrap_port: int,
    max_body_bytes: int,
) -> None:
    """Mount the generation routes, `/tokenize` and `/v1/models` on an app that has `json_errors`.

    The port opens before the checkpoint is read: until then `text` raises ApiError (503).
    A worker whose role can change gives a function for `role`.
    """
    role_now = role if callable(role) else lambda: role
    routes = _Routes(backend, text, model_name, role_now, default_bootstrap_port, max_body_bytes)
    for path, form_type in _FORMS.items():
        app.router.add_post(path, partial(routes.handle, partial(routes.generate, form_type)))
    for path in ("/tokenize", "/v1/tokenize"):
        app.router.add_post(path, partial(routes.handle, routes.tokenize))
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.model)
    app.on_cleanup.append(routes.close)
