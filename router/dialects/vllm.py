"""vLLM: the prefill makes one token and keeps its blocks, and then the decode pulls them."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from pdcore.addresses import Endpoint
from router.dialects.base import Dialect, Legs, link_failure, message_of
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body, Route
from router.stream.events import MalformedReply, fields_of, value_of
from router.upstream import Leg

Params = dict[str, Any]

BOOTSTRAP_PORT = 8998
_MOST_PREFILLS = 4096
_NO_SUCH_MODEL = "pdgate-releases-blocks"


class _Vllm(Dialect, ABC):
    """What the connectors share. Their params can crash a decode, and are good for one use."""

    async def hand_off(self, attempt: Legs) -> None:
        await (self.alone if _decode_recomputes(attempt.body) else self._transfer)(attempt)

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        """A healthy decode reports a failed pull only as "Internal server error"."""
        pulling = role == "decode" and attempt.leg("prefill") and not attempt.has_token
        if pulling and message_of(attempt, role, failed) == "Internal server error":
            return link_failure(attempt, "the decode could not pull the KV")
        return failed

    @abstractmethod
    async def _transfer(self, attempt: Legs) -> None:
        """Call `_in_turn` with the prefill's params, and those of the decode that are known."""

    @abstractmethod
    def _second_params(self, reply: bytes, known: Params) -> Params | None:
        """The params that tell a decode where the KV is. None if the prefill holds no blocks."""

    async def _in_turn(
        self, attempt: Legs, first: Params, known: Params, headers: dict[str, str]
    ) -> None:
        body = attempt.body
        put: Params = {"stream": False, "max_tokens": 1, "kv_transfer_params": first}
        drop = ("max_completion_tokens", "min_tokens", "stream_options")
        attempt.on_abandon(partial(self._release, attempt, known))
        attempt.send_prefill(body.parts(put, drop), headers)
        second = self._second_params(await attempt.prefill_reply(), known)
        attempt.send_decode(body.parts({"kv_transfer_params": second} if second else {}))

    def _release(self, attempt: Legs, known: Params) -> None:
        """Free blocks that no decode will pull, rather than leave them to their lease.

        There is no route for this, but a decode that refuses a request tells its prefill.
        """
        prefill, decode = attempt.leg("prefill"), attempt.leg("decode")
        if not prefill or prefill.is_open or prefill.status != 200:
            return
        if _decode_frees_blocks(decode):
            return
        with contextlib.suppress(MalformedReply):
            if params := self._second_params(prefill.body, known):
                refused = {"model": _NO_SUCH_MODEL, "prompt": "x", "kv_transfer_params": params}
                if decode and decode.broke == "unreachable":
                    attempt.notify_spare(Route.COMPLETIONS, refused)
                else:
                    attempt.notify("decode", Route.COMPLETIONS, refused)


class Nixl(_Vllm):
    """`NixlConnector`. The prefill's reply holds the decode's params."""

    async def _transfer(self, attempt: Legs) -> None:
        await self._in_turn(attempt, {"do_remote_decode": True, "do_remote_prefill": False}, {}, {})

    def _second_params(self, reply: bytes, known: Params) -> Params | None:
        match value_of(reply):
            case {"kv_transfer_params": dict(params)} if params.get("remote_block_ids"):
                return params
            case {"choices": [{"finish_reason": "length"}]}:
                raise MalformedReply("it offered no KV; is its kv_connector NixlConnector?")
        return None


class Mooncake(_Vllm):
    """`MooncakeConnector`. The prefill returns no params, so the router makes the decode's."""

    def __init__(self) -> None:
        self._engines: dict[tuple[str, str], list[tuple[int, str]]] = {}
        """Each prefill's data-parallel ranks and their engine ids, by worker id and boot id."""

    async def _transfer(self, attempt: Legs) -> None:
        bootstrap = Endpoint(attempt.prefill_host, attempt.prefill.bootstrap_port or BOOTSTRAP_PORT)
        engines = self._engines.get(_boot_of(attempt)) or await self._query(attempt, bootstrap)
        rank, engine_id = engines[attempt.room % len(engines)]
        transfer = {"transfer_id": f"xfer-{attempt.room:x}"}
        first = {"do_remote_decode": True, "do_remote_prefill": False, **transfer}
        second: Params = {"do_remote_decode": False, "do_remote_prefill": True, **transfer}
        second |= {"remote_bootstrap_addr": bootstrap.url, "remote_engine_id": engine_id}
        pin = {"x-data-parallel-rank": str(rank)} if len(engines) > 1 else {}
        await self._in_turn(attempt, first, second, pin)

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        if failed.kind != Kind.FINAL:  # it may have restarted under new ids
            self._engines.pop(_boot_of(attempt), None)
        return super().blame(attempt, role, failed)

    def _second_params(self, reply: bytes, known: Params) -> Params | None:
        """The prefill keeps no blocks if its one token ended the answer."""
        match value_of(reply):
            case {"choices": [{"finish_reason": "length"} | {"stop_reason": str()}]}:
                return known
        return None

    async def _query(self, attempt: Legs, bootstrap: Endpoint) -> list[tuple[int, str]]:
        """Fetch the engine ids. Only a producer answers, which spares a consumer a fatal leg."""
        leg = await attempt.fetch(bootstrap, "/query")
        engines = []
        with contextlib.suppress(ValueError, KeyError):
            ranks = fields_of(leg.body) if leg.status == 200 else {}
            engines = [(int(r), value_of(fields_of(e)["engine_id"])) for r, e in ranks.items()]
        if not engines:
            why = leg.why or f"status {leg.status}, and no engine id"
            message = (
                f"prefill {attempt.prefill.url}: GET {bootstrap}/query: {why}. Is it a "
                "kv_producer, and is that its VLLM_MOONCAKE_BOOTSTRAP_PORT?"
            )
            raise failure(Kind.FAILED, "prefill", 502, "prefill_failed", message)
        if len(self._engines) >= _MOST_PREFILLS:
            self._engines.clear()
        self._engines[_boot_of(attempt)] = engines
        return engines


def _boot_of(attempt: Legs) -> tuple[str, str]:
    return attempt.prefill.id, attempt.prefill.boot_id


def _decode_recomputes(body: Body) -> bool:
    """For the prompt's logprobs, or for beams, a decode has no use for another's KV."""
    scores_echo = body.asks_for("echo") and body.asks_for("logprobs")
    return scores_echo or body.asks_for("prompt_logprobs") or body.asks_for("use_beam_search")


def _decode_frees_blocks(decode: Leg | None) -> bool:
    """Whether the request may have reached the decode's handler, which frees the blocks.

    They must not be freed twice, or under a decode that may yet read them: it would cache
    whatever had taken their place.
    """
    if decode is None or isinstance(decode.connection, asyncio.Task):  # not sent, or not yet
        return False
    if decode.broke or decode.is_open or decode.status == 200 or decode.status >= 500:
        return decode.broke not in ("unreachable", "stale", "ours")
    with contextlib.suppress(MalformedReply):
        match value_of(decode.body):
            case {"error": {"type": "Bad Request"} | {"param": "stream_options"}}:
                return False  # its schema refused, before the handler
            case {"error": dict()}:
                return True
    return False
