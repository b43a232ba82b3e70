"""SGLang look-alikes whose every byte a test can dictate, and a client that keeps what it gets."""

import asyncio
import contextlib
import json
import socket
import struct

import aiohttp

from testing.waiting import free_port, until

MODEL = "m"
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


def event(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def chunk(text, finish=None, chat=False, id="first", **more):
    said = {"delta": {"content": text, **more}} if chat else {"text": text, **more}
    return {"id": id, "created": 1, "choices": [{"index": 0, **said, "finish_reason": finish}]}


class Leg:
    """One request that a puppet got."""

    def __init__(self, puppet, path, headers, raw, writer):
        self.puppet, self.path, self.headers, self.raw = puppet, path, headers, raw
        self.body = json.loads(raw or b"{}")
        self.writer, self.started, self.hung_up = writer, False, False

    def reply(self, value, status=200):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.writer.write(
            b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)
        )

    def refuse(self, status, message="refused", **more):
        self.reply({"error": {"message": message, **more}}, status)

    def write(self, data):
        if not self.started:
            self.started = True
            self.writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def say(self, *texts, **options):
        for text in texts:
            self.write(event(chunk(text, chat=self.path == CHAT, **options)))

    def end(self, data=b""):
        if data:
            self.write(data)
        self.write(b"")

    def finish(self, text="", id="first", usage=USAGE):
        last = chunk(text, "length", self.path == CHAT, id)
        if not self.body.get("stream"):
            self.reply(last | {"usage": usage})
        else:
            self.end(event(last) + event({"id": id, "choices": [], "usage": usage}) + DONE)

    def reset(self):
        reset(self.writer)

    async def closed(self):
        await until(lambda: self.hung_up, "the router to close a leg")


def reset(writer):
    if not writer.is_closing():
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()


def answer(leg):
    leg.finish("ok")


def hold(leg):
    pass


class Puppet:
    """`script` is called with each generation leg. `routes` holds the replies to other paths."""

    def __init__(self, role, legs, model=MODEL, host="127.0.0.1", tls=None, **info):
        self.role, self.host, self.port, self.tls = role, host, free_port(host), tls
        self.url = f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.script, self.legs, self.calls, self.frozen = answer, [], [], False
        self._all_legs, self._writers = legs, set()
        info |= {"served_model_name": model, "model_path": model, "disaggregation_mode": role}
        info |= {"disaggregation_bootstrap_port": free_port(), "version": "1.0.1"}
        self.routes = dict.fromkeys(["/health", "/health_generate", "/flush_cache"], b"")
        self.routes |= {"/server_info": info, "/model_info": info, "/abort_request": b""}
        self.routes["/v1/models"] = {"data": [{"id": model, "owned_by": "sglang"}]}

    async def start(self):
        self._server = await asyncio.start_server(self._serve, self.host, self.port, ssl=self.tls)
        return self

    def kill(self):
        self._server.close()
        for writer in list(self._writers):
            reset(writer)

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        leg = None
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode(errors="replace")
                first, *lines = head.strip().split("\r\n")
                headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
                raw = await reader.readexactly(int(headers.get("content-length", 0)))
                self._take(leg := Leg(self, first.split()[1], headers, raw, writer))
        if leg:
            leg.hung_up = True
        self._writers.discard(writer)
        writer.close()

    def _take(self, leg):
        if leg.path in (COMPLETIONS, CHAT, GENERATE):
            self.legs.append(leg)
            self._all_legs.append(leg)
            self.script(leg)
        elif not self.frozen:
            self.calls.append(leg)
            found = leg.path in self.routes
            leg.reply(self.routes.get(leg.path, {"detail": "Not Found"}), 200 if found else 404)


class Call:
    """A request that is sent at once and read in the background."""

    def __init__(self, http, url, data, headers):
        self.status, self.headers, self.raw = 0, {}, b""
        self.reading = asyncio.Event()
        self.reading.set()
        self.task = asyncio.create_task(self._read(http, url, data, headers))

    async def _read(self, http, url, data, headers):
        async with http.post(url, data=data, headers=headers) as reply:
            self.status, self.headers = reply.status, reply.headers
            async for piece in reply.content.iter_any():
                self.raw += piece
                await self.reading.wait()

    def __await__(self):
        yield from asyncio.wait_for(self.task, 60).__await__()
        return self

    @property
    def objects(self):
        raw = self.raw.replace(b": keep-alive\n\n", b"")
        if not raw.startswith(b"data:"):
            return [json.loads(raw)] if raw else []
        events = raw.split(b"\n\n")[:-1]
        return [json.loads(item[5:]) for item in events if item != DONE.strip()]

    @property
    def choices(self):
        return [choice for item in self.objects for choice in item.get("choices", ())]

    @property
    def text(self):
        return "".join(c.get("text") or c.get("delta", {}).get("content", "") for c in self.choices)

    @property
    def error(self):
        return self.objects[-1].get("error")

    async def has(self, text):
        await until(lambda: self.text == text, f"the client to have {text!r}")


class Stage:
    """A real router in front of puppets."""

    def __init__(self, services, http):
        self.services, self.http = services, http
        self.puppets, self.legs, self._calls, self._taken = [], [], [], set()

    async def add(self, role, **options):
        self.puppets.append(await Puppet(role, self.legs, **options).start())
        return self.puppets[-1]

    async def start(self, *flags, layout="PD", **options):
        """P is a prefill, D a decode and B a worker that does both. Gives every puppet."""
        for letter in layout:
            await self.add({"P": "prefill", "D": "decode", "B": "null"}[letter])
        for puppet in self.puppets:
            flags += ("--worker-urls" if puppet.role == "null" else f"--{puppet.role}", puppet.url)
        quick = ("--worker-startup-check-interval", 0.05, "--health-success-threshold", 1)
        self.router = self.services.start("router", *quick, *flags, **options)
        self.url = self.router.url
        if "--tls-cert-path" not in flags:
            await self.healthy(len(self.puppets))
        return self.puppets

    async def healthy(self, count):
        async def check():
            assert self.router.status is None, self.router.log
            with contextlib.suppress(aiohttp.ClientError):
                async with self.http.get(self.url + "/readiness") as reply:
                    return (await reply.json())["healthy_workers"] == count

        await until(check, f"{count} healthy workers")

    def script(self, role, script):
        for puppet in self.puppets:
            puppet.script = script if puppet.role == role else puppet.script

    def ask(self, path=COMPLETIONS, data=None, headers=None, **fields):
        prompt = {"prompt": "Hi"}
        if path != COMPLETIONS:
            prompt = {"messages": [{"role": "user", "content": "Hi"}]} if path == CHAT else {}
        data = json.dumps({"model": MODEL} | prompt | fields) if data is None else data
        self._calls.append(Call(self.http, self.url + path, data, headers))
        return self._calls[-1]

    async def next_leg(self, role):
        """The earliest leg at a worker of this role that has not been given out yet."""

        def find():
            legs = (leg for leg in self.legs if leg.puppet.role == role)
            return next((leg for leg in legs if leg not in self._taken), None)

        self._taken.add(leg := await until(find, f"a {role} leg"))
        return leg

    async def metric(self, name, **labels):
        return await self.router.metric(f"pdgate_router_{name}", **labels)

    async def at_rest(self):
        async def idle():
            names = ("requests_in_flight", "worker_bookings", "worker_queued_tokens")
            return not any([await self.metric(name) for name in names])

        await until(idle, "the router to hold nothing")

    async def serves(self):
        """The check that ends a fault: nothing is still booked, and a new request succeeds."""
        await self.at_rest()
        for puppet in self.puppets:
            puppet.script = answer
        call = await self.ask()
        assert (call.status, call.text) == (200, "ok"), call.raw

    async def close(self):
        for call in self._calls:
            call.task.cancel()
        await asyncio.gather(*(call.task for call in self._calls), return_exceptions=True)
        for puppet in self.puppets:
            puppet.kill()
