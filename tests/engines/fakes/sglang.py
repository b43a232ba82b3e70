"""SGLang 1.0.1, or an older release.

Its waits for a peer never end here, since the real ones last 300 s.
"""

import asyncio
import os
import socket
import time
from collections import Counter, defaultdict

from aiohttp import web

from tests.engines.fakes import model
from tests.engines.fakes.scheduler import crash
from tests.engines.fakes.server import (
    CHAT,
    COMPLETIONS,
    Fake,
    Job,
    Refusal,
    constant,
    is_before,
    parser,
    prometheus,
    render,
    version,
)

NO_TRANSFER_HOST = "2.2.2.2"  # a label that health checks use; never an address
GRAPH_GB = 1.5
_ROUTE_QUERY = {"prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"}
_SAMPLING = {"max_new_tokens", "temperature", "top_p", "top_k", "stop", "ignore_eos", "n"}


def _address(text):
    host, _, port = text.rpartition(":")
    return host, int(port)


def main(arguments):
    flags = parser()
    flags.add_argument("--model-path")
    flags.add_argument("--dist-init-addr", type=_address)
    flags.add_argument("--disaggregation-mode", default="null")
    flags.add_argument("--enable-pd-role-switch", action="store_true")
    flags.add_argument("--admin-api-key")
    defaults = {"tp-size": 1, "dp-size": 1, "nnodes": 1, "node-rank": 0, "page-size": 1}
    defaults |= {"context-length": 2048, "disaggregation-bootstrap-port": 8998}
    for name, default in defaults.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags, _ = flags.parse_known_args(arguments)
    return Follower(flags).main(flags.dist_init_addr) if flags.node_rank else Sglang(flags).main()


class Follower(Fake):
    """A node other than the first: health that checks nothing, and no other route."""

    async def start(self):
        pass

    def routes(self):
        return [web.get(path, constant()) for path in ("/health", "/health_generate", "/ping")]


class Room:
    def __init__(self):
        self.claimed, self.settled = asyncio.Event(), asyncio.Event()
        self.kv, self.decode_left = None, False


class Sglang(Fake):
    DETOKENIZED = "text"

    def __init__(self, flags):
        super().__init__(flags)
        self.mode, self.started, self.healthy = flags.disaggregation_mode, time.time(), True
        self.rooms, self.sent = defaultdict(Room), Counter()
        self.live, self.aborted_early = {}, set()
        self.graph_gb = GRAPH_GB if self.mode == "decode" else 0

    async def start(self):
        if self.flags.nnodes > 1:
            with socket.create_server(self.flags.dist_init_addr) as listener:
                for _ in range(self.flags.nnodes - 1):
                    self.scheduler.add(listener.accept()[0])
        if self.mode == "prefill" or self.flags.enable_pd_role_switch:
            routes = [web.get("/route", self.route), web.get("/claim", self.claim)]
            routes += [web.get("/health", constant())]
            await self.listen(self.flags.disaggregation_bootstrap_port, routes)

    def routes(self):
        about = {"model_path": self.flags.model_path, "served_model_name": self.name}
        about |= {"is_generation": True, "disaggregation_mode": self.mode}
        card = {"id": self.name, "object": "model", "owned_by": "sglang"}
        card |= {"max_model_len": self.flags.context_length}
        return [
            *(web.post(path, self.generate) for path in (COMPLETIONS, CHAT, "/generate")),
            *(web.get(path, self.health) for path in ("/health", "/health_generate")),
            *(web.get(path, self.server_info) for path in ("/server_info", "/get_server_info")),
            *(web.get(path, constant(about)) for path in ("/model_info", "/get_model_info")),
            web.get("/v1/models", constant({"object": "list", "data": [card]})),
            web.get("/ready", self.ready),
            web.get("/v1/loads", self.loads),
            web.get("/metrics", self.metrics),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.post("/abort_request", self.abort),
            web.post("/pd_role_switch", self.switch),
            web.route("*", "/flush_cache", constant()),
        ]

    def tokenize_chat(self, body):
        if is_before(0, 5, 12):
            raise Refusal(400, "1 validation error: body.prompt", "Bad Request")
        if body.get("continue_final_message") and body.get("add_generation_prompt") is False:
            raise Refusal(400, "continue_final_message needs add_generation_prompt")
        return render(body, appends=True)

    async def health(self, request):
        try:
            timeout = int(os.environ.get("SGLANG_HEALTH_CHECK_TIMEOUT", 20))
            await asyncio.wait_for(self.scheduler.step(), timeout)
            self.healthy = True
        except TimeoutError:
            self.healthy = False
        return await self.ready(request)

    async def ready(self, request):
        return web.Response(status=200 if self.healthy else 503)

    async def server_info(self, request):
        await self.scheduler.step()
        fixed = {
            "version": version("1.0.1"),
            "pp_size": 1,
            "attn_dp_size": 1,
            "kv_cache_dtype": "auto",
        }
        fixed |= {"disaggregation_transfer_backend": "mooncake", "dist_init_addr": None}
        if address := self.flags.dist_init_addr:
            fixed["dist_init_addr"] = "{}:{}".format(*address)
        # The flags keep the role that it started in.
        state = {"disaggregation_mode": self.mode, "decode_cuda_graph_memory_gb": self.graph_gb}
        return web.json_response(vars(self.flags) | fixed | {"internal_states": [state]})

    async def switch(self, request):
        self.require_admin(request, always=True)
        order, old = await self.read(request), self.mode
        new, given_gb = order.get("new_role"), order.get("decode_cuda_graph_memory_gb")
        problem = ""
        if not self.flags.enable_pd_role_switch:
            problem = "--enable-pd-role-switch is not set on this server"
        elif new != old and self.live:
            problem = "instance is not idle; drain all requests before switching"
        elif new == "decode" and not self.graph_gb and given_gb is None:
            problem = "decode_cuda_graph_memory_gb is required before capturing decode graphs"
        else:
            self.mode, self.graph_gb = new, GRAPH_GB if new == "decode" else self.graph_gb
        answer = {"success": not problem, "message": problem or "ok", "old_role": old}
        answer |= {"new_role": new, "safe_to_restore": bool(problem)}
        return web.json_response(answer, status=400 if problem else 200)

    async def loads(self, request):
        ranks = []
        for rank in range(self.flags.dp_size):
            running, waiting = self.counts["running", rank], self.counts["waiting", rank]
            load = {"dp_rank": rank, "num_running_reqs": running, "num_waiting_reqs": waiting}
            load |= {"num_used_tokens": running + waiting, "max_total_num_tokens": 4096}
            load |= {"num_waiting_uncached_tokens": 0, "max_running_requests": 2048}
            ranks.append(load | {"disaggregation": {"mode": self.mode}})
        return web.json_response({"process_start_time": self.started, "loads": ranks})

    async def metrics(self, request):
        name = "sglang:kv_transfer_total_mb"
        counts = {f'{name}_count{{dp_rank="{rank}"}}': n for rank, n in self.sent.items()}
        return prometheus(counts | {f"{name}_sum": self.sent.total()})

    async def route(self, request):
        if not request.query.keys() >= _ROUTE_QUERY:
            return web.Response(status=400, text="Missing inputs for bootstrap server.")
        sizes = {"attn_tp_size": self.flags.tp_size, "dp_size": self.flags.dp_size, "pp_size": 1}
        return web.json_response(sizes | {"page_size": self.flags.page_size})

    async def claim(self, request):
        """Stands for the sockets on which a decode asks one rank for a room's KV."""
        number = int(request.query["room"])
        room = self.rooms[int(request.query.get("rank", number % self.flags.dp_size)), number]
        room.claimed.set()
        try:
            await room.settled.wait()
        except asyncio.CancelledError:
            room.decode_left = True
            raise
        return web.json_response(room.kv)

    def require_admin(self, request, always=False):
        """Once there is an admin key, no other will do. Some routes are closed until there is."""
        if key := self.flags.admin_api_key:
            if request.headers.get("authorization") != f"Bearer {key}":
                raise Refusal(401, "Unauthorized")
        elif always:
            raise Refusal(403, "This endpoint requires admin API key")

    async def abort(self, request):
        self.require_admin(request)
        order = await self.read(request)
        rid = order.get("rid")
        if order.get("abort_all") or rid in self.live:
            self.cancel(rid or "")
        elif rid:
            self.aborted_early.add(rid)
        return web.Response()

    def cancel(self, prefix):
        for name, work in self.live.items():
            if name.startswith(prefix) and not work.cancelling():
                work.cancel()

    async def generate(self, request):
        body = await self.read(request)
        kind = NativeJob if request.path == "/generate" else OpenAiJob
        job = kind(request, body, self.flags.context_length)
        job.id, job.computes_prompt = body.get("rid") or job.id, self.mode != "decode"
        pinned = request.headers.get("x-data-parallel-rank", body.get("routed_dp_rank"))
        room = body.get("bootstrap_room")
        rank = (room or 0) % self.flags.dp_size if pinned is None else int(pinned)
        if self.mode != "null" and (body.get("n") or 1) > 1:
            raise Refusal(400, "n > 1 is not supported in disaggregated mode")
        if not 0 <= rank < self.flags.dp_size:
            raise Refusal(400, f"routed_dp_rank={rank} out of range")
        if job.id in self.live:
            raise Refusal(400, f"Duplicate request ID detected: {job.id}")
        if self.mode == "prefill" and (room or 0) >= 2**63:
            crash("Overflow when unpacking long long")
        await job.begin()
        work = self.live[job.id] = asyncio.create_task(self.work(job, rank))
        work.add_done_callback(lambda _: self.live.pop(job.id))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # A hang-up is noticed at once only by a stream that has begun; else by a poll.
            poll = int(os.environ.get("SGLANG_REQUEST_STATE_WAIT_TIMEOUT", 4))
            delay = 0 if job.response.prepared else poll
            asyncio.get_running_loop().call_later(delay, self.cancel, job.id)
            raise

    async def work(self, job, rank):
        try:
            if job.id in self.aborted_early:
                return await job.abort()
            with self.counting(("waiting", rank)):
                await self.scheduler.step()
                kvs = [await self.hand_over(job, rank, i) for i in range(len(job.prompts))]
            limit = 1 if self.mode == "prefill" else job.limit
            outputs = [model.generate(kv, limit, job.body, job.script) for kv in kvs]
            with self.counting(("running", rank)):
                job.is_running = True
                await job.announce()
                if job.body.get("regex") == "([" and self.mode != "prefill":
                    raise Refusal(400, "Invalid grammar request")
                await self.produce(job, outputs)
            return await job.end() if job.streams else web.json_response(job.whole(outputs))
        except Refusal as refusal:
            return await job.fail(refusal)
        except asyncio.CancelledError:
            if job.made or job.is_running or self.mode == "null":
                return await job.abort()
            phase = "Prefill bootstrap" if self.mode == "prefill" else "Decode transfer"
            return await job.fail(Refusal(500, f"{phase} failed: Aborted by AbortReq."))

    async def hand_over(self, job, rank, index):
        """The KV of one prompt. Nothing compares the prompts of the two legs."""
        kv, host = model.kv_of(job.prompts[index]), job.body.get("bootstrap_host")
        if self.mode == "null" or (self.mode == "prefill" and not host and job.limit == 1):
            return kv
        if job.body.get("bootstrap_room") is None:
            raise Refusal(400, "Disaggregated request received without bootstrap room id.")
        if host == NO_TRANSFER_HOST:
            return kv if self.mode == "prefill" else 0
        number = job.body["bootstrap_room"] + index
        named = job.body.get("disagg_prefill_dp_rank")
        if self.mode == "decode":
            port = job.body.get("bootstrap_port") or self.flags.disaggregation_bootstrap_port
            if ":" in host and not is_before(1, 0):
                host = f"[{host.strip('[]')}]"
            return await self.receive(f"http://{host}:{port}", number, named)
        if named is None and rank != number % self.flags.dp_size:
            raise Refusal(500, "Prefill bootstrap failed: follow_bootstrap_room conflict")
        return await self.deliver(rank, number, kv)

    async def deliver(self, rank, number, kv):
        room = self.rooms[rank, number]
        await room.claimed.wait()
        try:
            await self.scheduler.step()
            if room.decode_left:
                raise Refusal(500, "Prefill transfer failed: Aborted by AbortReq.")
            room.kv = kv
            self.sent[rank] += 1
            return kv
        finally:
            room.settled.set()

    async def receive(self, prefill, number, rank):
        if not await self.ask_peer(f"{prefill}/route", **dict.fromkeys(_ROUTE_QUERY, -1)):
            raise Refusal(500, "Decode handshake failed: Aborted by AbortReq.")
        named = {} if rank is None else {"rank": rank}
        kv = await self.ask_peer(f"{prefill}/claim", room=number, **named)
        if number == 0:  # which it reads as "not written yet"
            await asyncio.Event().wait()
        if kv is None:
            raise Refusal(500, "Decode transfer failed: lost the connection with the prefill")
        return kv


class OpenAiJob(Job):
    """Sends no header before its first chunk, and the first two tokens as one."""

    APPENDS = True
    _held, _echoed, is_running = "", False, False

    def choice(self, index, text, finish=None, role=False):
        """Only the leg that computed the prompt has its logprobs."""
        echo, self._echoed = self.body.get("echo") and not self._echoed, True
        prompt = model.decode(self.prompts[0]) if echo else ""
        choice = super().choice(index, prompt + text, finish, role)
        if self.body.get("logprobs") and not self.chat:
            scored = list(prompt * self.computes_prompt + text)
            choice["logprobs"] = {"tokens": scored, "token_logprobs": [-1.0] * len(scored)}
        return choice

    async def begin(self):
        pass

    async def announce(self):
        if self.chat and self.streams:
            await super().send_text(0, "", role=True)

    async def send_text(self, index, text, finish=None, role=False):
        text, self._held = self._held + text, ""
        if self.made == 1 and not finish:
            self._held = text
        elif self.chat and finish:
            await super().send_text(index, text)
            await super().send_text(index, "", finish)
        else:
            await super().send_text(index, text, finish)

    async def fail(self, refusal):
        error = {"object": "error", **refusal.fields}
        if self.streams and is_before(0, 5, 10):
            return await self.abort()
        if self.streams:
            return await self.end(error)
        return web.json_response(error, status=refusal.status)

    async def abort(self):
        if not self.streams:
            return web.json_response(self.whole([model.Output(self.said, "abort", self.made)]))
        await super().send_text(0, "", "abort")
        return await self.end()


class NativeJob(OpenAiJob):
    """`/generate`, which sends its 200 before any work, and all the text so far in each event."""

    _text = ""

    def __init__(self, request, body, max_model_len):
        sampling = body.get("sampling_params") or {}
        if unknown := sampling.keys() - _SAMPLING:
            raise Refusal(400, f"unknown sampling_params: {sorted(unknown)}")
        prompt = body.get("text") or body.get("input_ids")
        body = body | sampling | {"prompt": prompt, "max_tokens": sampling.get("max_new_tokens")}
        super().__init__(request, body, max_model_len)

    async def begin(self):
        if self.streams:
            await self.open()

    def event(self, text, finish):
        meta = {"id": self.id, "finish_reason": finish, **self.usage()}
        if self.body.get("return_logprob"):
            scored = self.prompts[0] if self.computes_prompt else []
            meta["input_token_logprobs"] = [[-1.0, token, None] for token in scored]
        return {"text": text, "output_ids": model.encode(text), "meta_info": meta}

    def whole(self, outputs):
        events = [self.event(output.text, {"type": output.finish}) for output in outputs]
        return events if len(events) > 1 else events[0]

    async def send_text(self, index, text, finish=None, role=False):
        self._text += text
        await self.send(self.event(self._text, finish and {"type": finish}))

    async def fail(self, refusal):
        if not self.streams:
            return await super().fail(refusal)
        return await self.abort(message=str(refusal), status_code=refusal.status)

    async def abort(self, **cause):
        event = self.event(self.said, {"type": "abort", "status_code": None} | cause)
        if not self.streams:
            return web.json_response(event)
        await self.send(event)
        return await self.end()
