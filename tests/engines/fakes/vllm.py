"""vLLM 0.35.0, or an older release, with NIXL or Mooncake. A lease never runs out here."""

import asyncio
import contextlib
import functools
import json
import os
import time
import uuid

from aiohttp import web

from tests.engines.fakes import chat, model
from tests.engines.fakes.scheduler import crash
from tests.engines.fakes.server import (
    CHAT,
    COMPLETIONS,
    Fake,
    Job,
    Refusal,
    check_types,
    constant,
    is_before,
    parser,
    prometheus,
    render,
    version,
)

BLOCK_TOKENS = 32


def main(arguments):
    flags = parser()
    flags.add_argument("--kv-transfer-config", type=json.loads)
    flags.add_argument("--max-model-len", type=int)
    flags.add_argument("--data-parallel-size", type=int, default=1)
    flags, _ = flags.parse_known_args(arguments)
    connectors = {"NixlConnector": Nixl, "MooncakeConnector": Mooncake}
    return connectors[flags.kv_transfer_config["kv_connector"]](flags).main()


class VllmJob(Job):
    def __init__(self, request, body, max_model_len):
        unlimited = is_before(0, 22) and body.get("max_tokens", 16) is None
        super().__init__(request, body, max_model_len, unlimited)

    @functools.cached_property
    def parser(self):
        is_old = is_before(0, 12)
        return chat.Parser(self.body, self.prompts[0], "reasoning", is_old, strips=not is_old)


def _name_of(request):
    """The key of a request in the engine, which older releases take from the client as it is."""
    name = request.path + request.headers.get("x-request-id", uuid.uuid4().hex)
    return name if is_before(0, 14) else f"{name}-{uuid.uuid4().hex}"


class Vllm(Fake):
    DETOKENIZED = "prompt"

    def __init__(self, flags):
        super().__init__(flags)
        self.side_port, self.started = int(os.environ[self.PORT_VARIABLE]), time.time()
        self.engine_ids = [str(uuid.uuid4()) for _ in range(flags.data_parallel_size)]
        self.held, self.prefix_cache, self.chores, self.live = {}, {}, set(), set()

    def routes(self):
        card = {"id": self.name, "object": "model", "owned_by": "vllm"}
        card |= {"max_model_len": self.flags.max_model_len}
        return [
            *(web.post(path, self.generate) for path in (COMPLETIONS, CHAT)),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.get("/health", constant()),
            web.get("/health_generate", self.health_generate),
            web.get("/version", constant({"version": version("0.35.0")})),
            web.get("/v1/models", constant({"object": "list", "data": [card]})),
            web.get("/load", constant({"server_load": 0})),
            web.get("/metrics", self.metrics),
        ]

    def error_body(self, refusal):
        return {"error": refusal.fields}

    def tokenize_chat(self, body):
        _check_schema(body)
        return render(body, appends=False)

    async def health_generate(self, request):
        try:
            await asyncio.wait_for(self.scheduler.step(), float(request.query.get("timeout_s", 20)))
        except TimeoutError:
            return web.json_response({"reason": "probe_timeout"}, status=503)
        return web.Response()

    async def metrics(self, request):
        pulled = 'vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}'
        return prometheus(
            {
                "process_start_time_seconds": self.started,
                "vllm:num_requests_running": self.counts["running"],
                "vllm:num_requests_waiting": self.counts["waiting"],
                "vllm:kv_cache_usage_perc": (len(self.held) + self.counts["running"]) / 256,
                f"vllm:{type(self).__name__.lower()}_num_kv_expired_reqs_total": 0,
                pulled: self.counts["pulled"],
            }
        )

    def admit(self, request, body):
        """The handler's checks. Unlike the schema's, they free what the prefill holds."""
        if body.get("model") not in (None, self.name):
            raise Refusal(404, f"The model `{body['model']}` does not exist.", "NotFoundError")
        job = VllmJob(request, body, self.flags.max_model_len)
        if (body.get("min_tokens") or 0) > job.limit:
            raise Refusal(400, "min_tokens must be less than or equal to max_tokens")
        if (body.get("n") or 1) > 1 and body.get("temperature") == 0:
            raise Refusal(400, "n must be 1 when using greedy sampling")
        return job

    async def generate(self, request):
        body = await self.read(request)
        _check_schema(body)
        params = body.get("kv_transfer_params") or {}
        if not params and (body.get("vllm_xargs") or {}).get("kv_transfer_params"):
            raise Refusal(500, "")
        name = _name_of(request)
        if name in self.live:
            raise Refusal(400, f"Request id {name} already running.")
        if params and is_before(0, 14):  # the blocks go by the request's own id
            params = params | {"remote_request_id": name}
        self.live.add(name)
        try:
            return await self.handle(request, body, params)
        finally:
            self.live.remove(name)

    async def handle(self, request, body, params):
        try:
            job = self.admit(request, body)
            with self.counting("waiting"):
                if job.streams:
                    await job.open()
                await self.scheduler.step()
        except (Refusal, ConnectionError, asyncio.CancelledError):
            if params.get("do_remote_prefill") and not is_before(0, 21):
                self.chores.add(asyncio.create_task(self.fetch(params, notify_only=True)))
            raise
        with self.counting("running"):
            return await self.run(job, params)

    async def run(self, job, params):
        if job.chat and params.get("prompt_token_ids") and not is_before(0, 35):
            job.prompts = [params["prompt_token_ids"]]
        kvs = [self.prefix_cache.get(tuple(p), model.kv_of(p)) for p in job.prompts]
        kvs = await self.pull(job, params) if params.get("do_remote_prefill") else kvs
        if job.chat and job.streams:
            await job.send_text(0, "", role=True)
        if None in kvs:
            failed = Refusal(500, "Internal server error")
            if job.streams:
                return await job.end(failed.fields)
            raise failed
        samples = range(job.body.get("n") or 1)
        outputs = [
            model.generate(kv, job.limit, job.body, job.script) for kv in kvs for _ in samples
        ]
        await self.produce(job, outputs)
        if job.streams:
            return await job.end()
        offer = None
        if params.get("do_remote_decode"):
            rank = job.request.headers.get("x-data-parallel-rank", len(self.requests))
            engine_id = self.engine_ids[int(rank) % len(self.engine_ids)]
            offer = self.hold(engine_id, params, kvs, outputs)
            if offer and is_before(0, 10) and len(job.prompts[0]) < BLOCK_TOKENS:
                del self.held[offer["remote_request_id"]]
                offer["remote_block_ids"] = []
        is_cut = outputs[0].finish == "length"
        if is_cut and job.body.get("tool_choice") == "required" and is_before(0, 20):
            raise Refusal(400, "1 validation error for list[FunctionDefinition]: Invalid JSON")
        reply = job.whole(outputs) | {"kv_transfer_params": offer}
        if job.body.get("prompt_logprobs"):
            scores = [{token: {"logprob": -1.0}} for token in job.prompts[0][1:]]
            reply["choices"][0]["prompt_logprobs"] = [None, *scores]
        return web.json_response(reply)

    async def pull(self, job, params):
        """Every prompt is given the same KV, and the prefix cache believes it."""
        self.chores.add(fetching := asyncio.create_task(self.fetch(params)))
        if (kv := await asyncio.shield(fetching)) is not None:
            self.prefix_cache |= {tuple(prompt): kv for prompt in job.prompts}
            self.counts["pulled"] += sum(map(len, job.prompts))
        return [kv for _ in job.prompts]


def _check_schema(body):
    check_types(body)
    if body.get("stream_options") and not body.get("stream"):
        raise Refusal(400, "Stream options need `stream=True`.", param="stream_options")
    if body.get("continue_final_message") and body.get("add_generation_prompt", True):
        raise Refusal(400, "Cannot set both `continue_final_message` and `add_generation_prompt`")


class Nixl(Vllm):
    PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_PORT"

    async def start(self):
        self.met, self.owed = set(), []
        await self.listen(self.side_port, [web.get("/read", self.read_blocks)])

    async def run(self, job, params):
        while self.owed:
            await self.fetch(self.owed.pop())
        return await super().run(job, params)

    def hold(self, engine_id, params, kvs, outputs):
        """Holds every output's blocks, but names only the first's."""
        names = [uuid.uuid4().hex for _ in outputs]
        names[0] = params.get("remote_request_id") or names[0]
        if names[0] in self.held:
            crash("two requests hold blocks under one id")
        self.held |= dict.fromkeys(names, kvs[0])
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[1]],
            "remote_engine_id": engine_id,
            "remote_request_id": names[0],
            "remote_host": self.flags.host,
            "remote_port": self.side_port,
        }

    async def read_blocks(self, request):
        """Blocks that were freed can still be read, and hold something else."""
        return web.json_response(self.held.pop(request.query["name"], 0))

    async def fetch(self, params, notify_only=False):
        if not params.get("remote_block_ids"):
            return None if notify_only else crash("assert num_external_tokens == 0")
        if notify_only and params["remote_engine_id"] not in self.met:
            return self.owed.append(params)  # after the handshake, which waits for the next step
        self.met.add(params["remote_engine_id"])
        url = f"http://{params['remote_host']}:{params['remote_port']}/read"
        return await self.ask_peer(url, name=params["remote_request_id"])


class Mooncake(Vllm):
    PORT_VARIABLE = "VLLM_MOONCAKE_BOOTSTRAP_PORT"

    async def start(self):
        self.role = self.flags.kv_transfer_config["kv_role"]
        if self.role != "kv_consumer":
            ranks = {rank: {"engine_id": name} for rank, name in enumerate(self.engine_ids)}
            routes = [web.get("/query", constant(ranks)), web.get("/read", self.read_blocks)]
            await self.listen(self.side_port, routes)

    def hold(self, engine_id, params, kvs, outputs):
        if self.role == "kv_consumer":
            crash("assert not self.is_kv_consumer")
        if params.get("transfer_id") and outputs[0].finish == "length":
            self.held[engine_id, params["transfer_id"]] = kvs[0]

    async def read_blocks(self, request):
        """Waits for a transfer that it does not know, however long ago that ended."""
        name = request.query["engine"], request.query["transfer"]
        if name[0] not in self.engine_ids:
            raise web.HTTPNotFound
        with contextlib.suppress(asyncio.CancelledError):
            while name not in self.held:
                await asyncio.sleep(0.05)
        return web.json_response(self.held.pop(name, None))

    async def fetch(self, params, notify_only=False):
        if self.role == "kv_producer":
            crash("assert not self.is_kv_producer")
        url, engine = f"{params['remote_bootstrap_addr']}/read", params["remote_engine_id"]
        return await self.ask_peer(url, engine=engine, transfer=params["transfer_id"])
