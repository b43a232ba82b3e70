"""Calls every route of a running cluster, and describes its routes, replies and metrics.

Each description maps a subject, such as `router GET /workers`, to a set of facts about it. A later
version is compatible if it has every subject with all of its facts.
"""

import json
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from testing.cluster import MODEL_NAME
from testing.waiting import free_port, until
from tests.compat.spy import ROUTE_MARK

_HEADERS = re.compile(r"x-.*|location|retry-after|allow")
_BY_CHANCE = re.compile(r".*(consequences\[\]|top_logprobs\[\]\.(?!token|logprob|bytes)).*")
"""Fields that depend on which rank fails first, or whose names are tokens."""
_TYPES = {str: "str", int: "num", float: "num", bool: "bool", list: "list", dict: "object"}

_GREEDY = {"model": MODEL_NAME, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TEXT = _GREEDY | {"prompt": "Hello", "logprobs": 2}
_CHAT = _GREEDY | {"messages": [{"role": "user", "content": "Hello"}]}
_CHAT |= {"logprobs": True, "top_logprobs": 2}
_SAMPLING = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
_GENERATE = {"text": "Hello", "sampling_params": _SAMPLING, "return_logprob": True}
_GENERATIONS = {
    "/v1/completions": _TEXT,
    "/v1/completions streamed": _TEXT | _STREAM,
    "/v1/completions n=2": _TEXT | {"n": 2},
    "/v1/completions refused": _TEXT | {"max_tokens": "many"},
    "/v1/chat/completions": _CHAT,
    "/v1/chat/completions streamed": _CHAT | _STREAM,
    "/generate": _GENERATE,
    "/generate streamed": _GENERATE | {"stream": True},
    "/generate batch": _GENERATE | {"text": ["Hello", "Goodbye"]},
}
_INFORMATION = "/health /health_generate /server_info /get_server_info /no_such_route"
_MODELS = "/model_info /get_model_info /v1/models /v1/models/{model}"
_TABLE = (
    "/workers /workers/ /workers/{prefill} /incidents /status /targets /dashboard "
    "/route?worker={prefill} /watch"
)
_ONE_RANK = "/route?prefill_dp_rank=0&prefill_cp_rank=0&target_tp_rank=0&target_pp_rank=0"


def parse(lines):
    pairs = (line.partition(":") for line in lines)
    return {subject: set(facts.split()) for subject, _, facts in pairs}


def as_lines(described):
    return [" ".join([f"{subject}:", *sorted(facts)]) for subject, facts in described.items()]


def lost(old, new):
    """What `old` has and `new` lacks, by subject."""
    gone = {subject: ["it is gone"] for subject in old if subject not in new}
    changed = {subject: sorted(old[subject] - new[subject]) for subject in old if subject in new}
    return gone | {subject: facts for subject, facts in changed.items() if facts}


def fields_of(value, path=""):
    """Such as `.choices[].text=str`. A null has only its path, so it may later hold anything."""
    if _BY_CHANCE.fullmatch(path):
        return
    if path:
        yield path
    if value is not None:
        yield f"{path}={_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, member in value.items():
            yield from fields_of(member, f"{path}.{name}")
    elif isinstance(value, list):
        for member in value:
            yield from fields_of(member, f"{path}[]")


def _facts_of(reply):
    kind = reply.headers.get("content-type", "").partition(";")[0]
    facts = {f"status={reply.status_code}", *([f"type={kind}"] if reply.content else [])}
    facts |= {f"header={name}" for name in reply.headers if _HEADERS.fullmatch(name)}
    if kind == "application/json":
        facts.update(fields_of(reply.json()))
    elif kind == "text/event-stream":
        for data in re.findall(r"^data: (.*)", reply.text, re.MULTILINE):
            facts.update([data] if data == "[DONE]" else fields_of(json.loads(data)))
    return facts


class Survey:
    """Starts a cluster whose services get `options`, which must install `spy`, and describes it."""

    def __init__(self, cluster, **options):
        self.routes, self.replies, self.metrics = (defaultdict(set) for _ in range(3))
        self._cluster = cluster
        registry, router = cluster.add_registry(**options), cluster.start("router", **options)
        cluster.router = router  # It embeds a registry, so the workers report to both.
        both = "--registry", router.url
        self._prefill = cluster.add_worker("prefill", *both, tp=2, nnodes=2, **options)
        self._decode = cluster.add_worker("decode", *both, **options)
        self._services = {"router": router, "registry": registry, "decode": self._decode.leader}
        self._services |= dict(zip(("prefill", "follower"), self._prefill.nodes, strict=True))
        self._names = {"model": MODEL_NAME, "prefill": self._prefill.id}

    async def run(self):
        await self._cluster.ready()
        for name in ("router", "registry"):
            await self._services[name].settled()
        for name in ("router", "decode"):
            for what, body in _GENERATIONS.items():
                await self._call(name, "POST", what, json=body)
        await self._until_status(lambda status: [x for x in status["links"] if x["state"] == "up"])
        await self._read_information()
        await self._scrape(*self._services)
        await self._administer()
        await self._fail_the_prefill()
        await self._call("decode", "POST", "/drain")
        for name, service in self._services.items():
            for method, path in re.findall(rf"{ROUTE_MARK}(\S+) (\S+)", service.log):
                self.routes[f"{name} {re.sub(r'{[a-z_]+}', '{}', path)}"].add(method)
        return self

    async def _call(self, name, method, what, **options):
        """`what` is a path, which words may follow that tell two calls apart."""
        path = what.split()[0].format_map(self._names)
        reply = await self._services[name].request(method, path, **options)
        facts = _facts_of(reply)
        if path == "/watch":  # It leaves out zeros, so its fields of load come and go.
            facts = {fact for fact in facts if ".load." not in fact}
        self.replies[f"{name} {method} {what}"] = facts
        return reply

    async def _until_status(self, check):
        async def both_agree():
            replies = [await self._services[name].get("/status") for name in ("router", "registry")]
            return all(check(reply.json()) for reply in replies)

        await until(both_agree, "the router and the registry to show a change")

    async def _read_information(self):
        paths = {
            "router": f"{_INFORMATION} {_MODELS} {_TABLE} /liveness /readiness /get_loads",
            "registry": f"/health /no_such_route {_TABLE}",
            "prefill": f"{_INFORMATION} {_MODELS} /ready /v1/loads /get_load /flush_cache",
            "decode": "/server_info",
            "follower": f"{_INFORMATION} /ready /v1/models",
        }
        for name, listed in paths.items():
            for path in listed.split():
                await self._call(name, "GET", path)
        for path in ("/health", "/route", _ONE_RANK):
            port = self._prefill.bootstrap_port
            await self._call("prefill", "GET", f"{path} on the bootstrap port", port=port)

    async def _administer(self):
        await self._call("router", "OPTIONS", "/v1/completions")
        await self._call("router", "POST", "/flush_cache")
        await self._call("decode", "POST", "/flush_cache")
        await self._call("decode", "POST", "/abort_request", json={"abort_all": True})
        heartbeat = await self._decode.account()
        for name in ("router", "registry"):
            await self._call(name, "PUT", "/ranks", json=heartbeat)
            spec = {"url": f"http://127.0.0.1:{free_port()}", "worker_type": "decode"}
            posted = await self._call(name, "POST", "/workers", json=spec)
            self._names["posted"] = posted.json()["worker_id"]
            await self._call(name, "PUT", "/workers/{posted}", json={"model_id": "other"})
            await self._call(name, "POST", "/workers/{posted}/check")
            await self._call(name, "POST", "/workers/{posted}/drain")
            await self._call(name, "DELETE", "/workers/{posted}")
            await self._call(name, "GET", "/workers/{posted} removed")

    async def _fail_the_prefill(self):
        self._services["follower"].kill()
        await self._services["prefill"].exited()
        await self._until_status(lambda status: status["incidents"])
        for name in ("router", "registry"):
            for path in ("/incidents", "/workers/{prefill}", "/route?worker={prefill}"):
                await self._call(name, "GET", f"{path} after a crash")
        await self._scrape("router", "registry")

    async def _scrape(self, *names):
        for name in names:
            text = (await self._services[name].get("/metrics")).text
            for family in text_string_to_metric_families(text):
                labels = {f"label={label}" for sample in family.samples for label in sample.labels}
                self.metrics[f"{name} {family.name}"] |= {family.type, *labels}
