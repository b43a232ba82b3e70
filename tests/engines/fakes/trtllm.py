"""TensorRT-LLM, as its source and documentation describe it: the engine itself needs a GPU."""

import base64
import hashlib
import hmac
import json
import os

from aiohttp import web

from tests.engines.fakes import model
from tests.engines.fakes.server import CHAT, COMPLETIONS, Fake, Job, Refusal, constant, parser

_COMMON = """model frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop
    stream stream_options temperature top_p top_k min_p user ignore_eos min_tokens stop_token_ids
    response_format disaggregated_params"""
_FIELDS = {
    COMPLETIONS: f"{_COMMON} prompt echo".split(),
    CHAT: f"""{_COMMON} messages max_completion_tokens prompt_token_ids tools tool_choice
        add_generation_prompt chat_template_kwargs""".split(),
}
_PARAMS = """request_type first_gen_tokens ctx_request_id encoded_opaque_state disagg_request_id
    ctx_info_endpoint ctx_usage"""


def main(arguments):
    flags = parser()
    flags.add_argument("--max_seq_len", type=int)
    return Trtllm(flags.parse_known_args(arguments)[0]).main()


class Trtllm(Fake):
    """The variables stand for settings in the engine's YAML file, but for FAKE_FAILURE.

    That one is a message with which every request fails.
    """

    def __init__(self, flags):
        super().__init__(flags)
        self.key = os.environ.get("FAKE_AUTH_KEY")
        self.side_port, self.held = int(os.environ["FAKE_TRANSCEIVER_PORT"]), {}

    async def start(self):
        await self.listen(self.side_port, [web.get("/read", self.read_blocks)])

    def routes(self):
        card = {"id": self.name, "object": "model", "owned_by": "tensorrt_llm"}
        return [
            *(web.post(path, self.generate) for path in (COMPLETIONS, CHAT)),
            web.post("/_internal/tokenize", self.tokenize),
            web.get("/health", constant()),
            web.get("/health_generate", self.health_generate),
            web.get("/version", constant({"version": "1.3.0"})),
            web.get("/v1/models", constant({"object": "list", "data": [card]})),
            web.get("/server_info", constant({"disaggregated_params": {}})),
            web.get("/metrics", self.metrics),
        ]

    async def tokenize(self, request):
        body = await self.read(request)
        if body.keys() != {"prompt"}:
            raise Refusal(400, "extra_forbidden")
        ids = [1, *model.encode(body["prompt"])]  # it always adds the start token
        return web.json_response({"tokens": ids, "count": len(ids)})

    async def health_generate(self, request):
        await self.scheduler.step()
        return web.Response()

    async def metrics(self, request):
        blocks = {"usedNumBlocks": len(self.held), "receivedNumBlocks": self.counts["pulled"]}
        active = self.counts["running"]
        return web.json_response([{"numActiveRequests": active, "kvCacheStats": blocks}])

    async def generate(self, request):
        body = await self.read(request)
        params = body.get("disaggregated_params") or {}
        unknown = body.keys() - _FIELDS[request.path]
        unknown |= params.keys() - _PARAMS.split()
        if unknown or "model" not in body:
            problem = f"extra_forbidden: {sorted(unknown)}" if unknown else "missing: model"
            return web.json_response({"error": problem}, status=400)
        if body.get("stream_options") and not body.get("stream"):
            raise Refusal(400, "Stream options can only be defined when stream is true.")
        job = Job(request, body, self.flags.max_seq_len, unlimited=True)
        job.prompts = [body["prompt_token_ids"]] if body.get("prompt_token_ids") else job.prompts
        if params and (len(job.prompts) > 1 or (body.get("n") or 1) > 1):
            raise Refusal(400, "a disaggregated request has one prompt and one sample")
        if message := os.environ.get("FAKE_FAILURE"):
            raise Refusal(400, message)
        with self.counting("running"):
            if params.get("request_type") == "context_only":
                return await self.context(job, params)
            return await self.generation(job, params)

    async def context(self, job, params):
        number = params["disagg_request_id"]
        if number in self.held or not 2**40 <= number < 2**63:
            raise Refusal(400, f"disagg_request_id {number} is in use or out of range")
        kv = model.kv_of(job.prompts[0])
        output = model.generate(kv, 1, job.body, job.script)
        await self.produce(job, [output])
        offer = {"request_type": "context_only", "ctx_request_id": None}
        if output.finish == "length":
            self.held[number] = kv
            state = base64.b64encode(f"{self.flags.host}:{self.side_port}".encode()).decode()
            offer |= {"ctx_request_id": number, "encoded_opaque_state": state}
            offer |= {"first_gen_tokens": model.encode(output.text)}
        offer |= {"disagg_request_id": offer["ctx_request_id"], "ctx_usage": None}
        reply = job.whole([output]) | {"prompt_token_ids": job.prompts[0]}
        reply["choices"][0]["disaggregated_params"] = offer
        return web.json_response(reply)

    async def read_blocks(self, request):
        return web.json_response(self.held.pop(int(request.query["number"]), None))

    async def generation(self, job, params):
        self.check_signature(job.request, params)
        if job.streams:
            await job.open()
        await self.scheduler.step()
        kvs = [await self.pull(params)] if params else map(model.kv_of, job.prompts)
        outputs = []
        for kv in kvs:
            if kv is None and job.streams:
                job.request.transport.abort()  # its stream has no error event
            if kv is None:
                raise Refusal(400, "Error in kv cache transfer for generation requests")
            outputs.append(model.generate(kv, job.limit, job.body, job.script))
        if job.chat and job.streams:
            await job.send_text(0, "", role=True)
        await self.produce(job, outputs)
        return await job.end() if job.streams else web.json_response(job.whole(outputs))

    async def pull(self, params):
        address = base64.b64decode(params["encoded_opaque_state"]).decode()
        self.counts["pulled"] += 1
        return await self.ask_peer(f"http://{address}/read", number=params["ctx_request_id"])

    def check_signature(self, request, params):
        if not (self.key and params):
            return
        signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
        text = json.dumps(signed, separators=(",", ":")).encode()
        digest = hmac.new(self.key.encode(), text, hashlib.sha256).hexdigest()
        if request.headers.get("x-trtllm-disagg-auth") != f"sha256={digest}":
            raise Refusal(400, "Invalid internal disaggregated request authentication")
