"""The generation routes. Each reads a body, makes samples, runs them and writes the reply."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from aiohttp import web

from pdcore.bodies import parse_object, read_body
from pdcore.errors import ApiError
from pdcore.serving import json_response, request_id, trace_id
from workers.api.forms import Form, Json
from workers.api.openai import ChatForm, CompletionForm
from workers.api.replies import EventStream, Run, send_whole
from workers.api.samples import RequestContext, make_samples
from workers.api.sglang import GenerateForm
from workers.api.text import Text
from workers.engine.jobs import Backend

T = TypeVar("T")
FormType = Callable[[Json, Text, str], Form]
_FORMS: dict[str, FormType] = {
    "/v1/completions": CompletionForm,
    "/v1/chat/completions": ChatForm,
    "/generate": GenerateForm,
}
_NO_MODEL = ("", "unknown")
"""sglang-router sends these as the model when the client named none."""
MAX_UNREAD_BYTES = 2**30
"""The most bytes of bodies that may wait to be tokenized. A single larger body is let in."""


@dataclass
class _Routes:
    backend: Backend
    text: Callable[[], Text]
    model_name: str
    role: str
    default_bootstrap_port: int
    max_body_bytes: int
    started: int = field(default_factory=lambda: int(time.time()))
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "text"))
    """Work that grows with a request runs here, so that the loop stays free for the engine."""
    unread_bytes: int = 0

    async def generate(self, form_type: FormType, request: web.Request) -> web.StreamResponse:
        headers = {"x-request-id": request_id(request.headers)}
        try:
            return await self._answer(form_type, request, headers)
        except ApiError as error:  # Many jobs may share this error, so it is left unchanged.
            return json_response(error.body(), error.status, error.headers | headers)

    async def _answer(
        self, form_type: FormType, request: web.Request, headers: dict[str, str]
    ) -> web.StreamResponse:
        run, stream = await self._read(form_type, request, headers["x-request-id"])
        if stream:
            return await EventStream(request, run, headers).send()
        await run.finish()
        if run.samples[0].job.sampling.logprobs is None:
            whole = run.form.whole(run.samples)
        else:
            whole = await self._off_loop(partial(run.form.whole, run.samples))
        return await send_whole(request, json_response(whole, headers=headers))

    async def _read(self, form_type: FormType, request: web.Request, name: str) -> tuple[Run, bool]:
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
            names = name, trace_id(request.headers)
            context = RequestContext(
                *self.backend.max_context(), self.default_bootstrap_port, *names
            )
            return await self._off_loop(
                partial(self._prepare, form_type, raw, self.text(), context)
            )
        finally:
            self.unread_bytes -= held

    def _off_loop(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.threads, work)

    def _prepare(
        self, form_type: FormType, raw: bytes, text: Text, context: RequestContext
    ) -> tuple[Run, bool]:
        fields = parse_object(raw)
        if isinstance(model := fields.get("model"), str) and model not in _NO_MODEL:
            self._check_model(model)
        form = form_type(fields, text, self.model_name)
        ask = form.ask()
        samples = make_samples(ask, text, context, form.id)
        for sample in samples:
            sample.prefill_leg = self.role == "prefill" and sample.job.room is not None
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
        self.threads.shutdown(wait=False, cancel_futures=True)


def add_routes(
    app: web.Application,
    backend: Backend,
    text: Callable[[], Text],
    *,
    model_name: str,
    role: str,
    default_bootstrap_port: int,
    max_body_bytes: int,
) -> None:
    """Mount the generation routes and `/v1/models` on an app that has `json_errors`.

    The port opens before the checkpoint is read: until then `text` raises ApiError (503).
    """
    edge = _Routes(backend, text, model_name, role, default_bootstrap_port, max_body_bytes)
    for path, form_type in _FORMS.items():
        app.router.add_post(path, partial(edge.generate, form_type))
    app.router.add_get("/v1/models", edge.models)
    app.router.add_get("/v1/models/{name:.+}", edge.model)
    app.on_cleanup.append(edge.close)
