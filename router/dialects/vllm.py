"""vLLM: the prefill makes one token and keeps its blocks, and then the decode pulls them."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from msgspec import Struct

from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from router.client_apis.relayed import api_of
from router.dialects.base import Dialect, Legs, are_at_least, link_failure, message_of
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body, Route
from router.stream.events import MalformedReply, fields_of, value_of
from router.upstream import Leg

Params = dict[str, Any]

BOOTSTRAP_PORT = 8998
_MOST_PREFILLS = 4096
_NO_SUCH_MODEL = "pdgate-releases-blocks"
_PARAMS = "kv_transfer_params"

# Each of these is the first release in which the behaviour has been seen.
_MAKES_IDS_UNIQUE = (0, 14, 0)
_CUTS_REQUIRED_CALLS = (0, 20, 0)
_FREES_ON_REFUSAL = (0, 21, 0)
_NULL_LIMIT_IS_DEFAULT = _CONTINUES_FROM_IDS = (0, 35, 0)


class _Part(Struct):
    type: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None


class _Vllm(Dialect, ABC):
    """What the connectors share. Their params can crash a decode, and are good for one use."""

    async def hand_off(self, attempt: Legs) -> None:
        await (self.alone if _decode_recomputes(attempt.body) else self._transfer)(attempt)

    async def alone(self, attempt: Legs) -> None:
        attempt.send_decode(attempt.body.parts(_null_limit(attempt)), _request_id(attempt))

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        """A healthy decode reports a failed pull only as "Internal server error"."""
        pulling = role == "decode" and attempt.leg("prefill") and not attempt.has_token
        if pulling and message_of(attempt, role, failed) == "Internal server error":
            return link_failure(attempt, "the decode could not pull the KV")
        return failed

    def continues_reasoning(self, attempt: Legs) -> bool:
        return are_at_least(_CONTINUES_FROM_IDS, attempt.decode)

    def with_prompt_ids(self, attempt: Legs, ids: list[int]) -> dict[str, object]:
        is_known = are_at_least(_CONTINUES_FROM_IDS, attempt.prefill, attempt.decode)
        usable = is_known and _ids_can_stand_for(attempt.body)
        return {_PARAMS: {"prompt_token_ids": ids}} if usable else {}

    def default_completion_limit(self, attempt: Legs) -> int | None:
        return None if _null_limit(attempt) else super().default_completion_limit(attempt)

    @abstractmethod
    async def _transfer(self, attempt: Legs) -> None:
        """Call `_in_turn` with the prefill's params, and those of the decode that are known."""

    @abstractmethod
    def _second_params(self, reply: bytes, known: Params) -> Params | None:
        """The params that tell a decode where the KV is. None if the prefill holds no blocks."""

    async def _in_turn(
        self, attempt: Legs, first: Params, known: Params, headers: dict[str, str]
    ) -> None:
        body, request_id = attempt.body, _request_id(attempt)
        attempt.on_abandon(partial(self._release, attempt, known))
        attempt.send_prefill(_for_one_token(attempt, first).parts(), request_id | headers)
        put = _null_limit(attempt)
        if second := self._second_params(await attempt.prefill_reply(), known):
            put |= _with_params(body, second)
        attempt.send_decode(body.parts(put), request_id)

    def _release(self, attempt: Legs, known: Params) -> None:
        """Free blocks that no decode will pull, rather than leave them to their lease.

        There is no route for this, but a decode that refuses a request tells its prefill. An older
        one does not, so it is asked for one token, for which it pulls the blocks.
        """
        prefill, decode = attempt.leg("prefill"), attempt.leg("decode")
        if not prefill or prefill.is_open or prefill.status != 200:
            return
        is_old = (attempt.decode.release or _FREES_ON_REFUSAL) < _FREES_ON_REFUSAL
        if _decode_frees_blocks(decode, is_old, attempt.body.stream):
            return
        with contextlib.suppress(MalformedReply):
            if not (params := self._second_params(prefill.body, known)):
                return
            route, fields = Route.COMPLETIONS, {"model": _NO_SUCH_MODEL, "prompt": "x"}
            request: Params = fields | {_PARAMS: params}
            if is_old:
                route, request = attempt.body.route, _for_one_token(attempt, params).fields
            if decode and decode.broke == "unreachable":
                attempt.notify_spare(route, request, _request_id(attempt))
            else:
                attempt.notify("decode", route, request, _request_id(attempt))


class Nixl(_Vllm):
    """`NixlConnector`. The prefill's reply holds the decode's params."""

    async def _transfer(self, attempt: Legs) -> None:
        await self._in_turn(attempt, {"do_remote_decode": True, "do_remote_prefill": False}, {}, {})

    def _second_params(self, reply: bytes, known: Params) -> Params | None:
        match value_of(reply):
            case {"kv_transfer_params": {"remote_block_ids": list(blocks)} as params}:
                # Release 0.9 offers only full blocks, so it has none for a short prompt.
                return params if blocks else None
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


def _request_id(attempt: Legs) -> dict[str, str]:
    """Older releases key a request and its blocks by this header, so each attempt needs its own.

    Both legs must have the same one, since the decode names the blocks by it when it frees them.
    """
    if are_at_least(_MAKES_IDS_UNIQUE, attempt.prefill, attempt.decode):
        return {}
    return {"x-request-id": f"{attempt.call.id}-{attempt.room:x}"}


def _null_limit(attempt: Legs) -> Params:
    """Older releases run a completion to the end of the context if its `max_tokens` is null."""
    body = attempt.body
    if "max_tokens" not in body.nulls or "max_tokens" in body.fields or api_of(body).has_messages:
        return {}
    return {} if are_at_least(_NULL_LIMIT_IS_DEFAULT, attempt.decode) else {"max_tokens": None}


def _with_params(body: Body, params: Params) -> Params:
    """The body has params of its own only if a resume has put the prompt's ids there."""
    return {_PARAMS: fields_of(body.fields[_PARAMS]) | params if _PARAMS in body.fields else params}


def _for_one_token(attempt: Legs, params: Params) -> Body:
    body = attempt.body
    put: Params = {"stream": False, "max_tokens": 1} | _with_params(body, params)
    is_required = bytes(body.fields.get("tool_choice", b"")) == b'"required"'
    if is_required and not are_at_least(_CUTS_REQUIRED_CALLS, attempt.prefill, attempt.decode):
        # Older releases refuse when they cannot parse the one token as a list of calls. A named
        # call is not parsed, and leaves the tools in the prompt, which "none" may not.
        match value_of(body.fields.get("tools", b"null")):
            case [{"function": {"name": name}}, *_]:
                put["tool_choice"] = {"type": "function", "function": {"name": name}}
    return body.edited(put, ("max_completion_tokens", "min_tokens", "stream_options"))


def _ids_can_stand_for(body: Body) -> bool:
    """With media, or if asked for the prompt's text, the engine ignores ids that it is given."""
    # With "none", the chat route may leave out tools that /tokenize renders.
    if body.asks_for("return_prompt_text") or body.get("tool_choice", str, "") == "none":
        return False
    try:
        messages: list[_Message] = body.get("messages", list[_Message], [])
    except ApiError:
        return False
    lists = (message.content for message in messages if isinstance(message.content, list))
    return all(part.type == "text" for parts in lists for part in parts)


def _boot_of(attempt: Legs) -> tuple[str, str]:
    return attempt.prefill.id, attempt.prefill.boot_id


def _decode_recomputes(body: Body) -> bool:
    """For the prompt's logprobs, or for beams, a decode has no use for another's KV."""
    scores_echo = body.asks_for("echo") and body.asks_for("logprobs")
    return scores_echo or body.asks_for("prompt_logprobs") or body.asks_for("use_beam_search")


def _decode_frees_blocks(decode: Leg | None, is_old: bool, streamed: bool) -> bool:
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
            case {"type": "Bad Request"}:  # the same, in the shape of release 0.9
                return False
            case {"error": dict()} | {"object": "error"}:
                # An old handler frees nothing, but may also refuse after it has run the request.
                return not (is_old and (streamed or b"maximum context length" in decode.body))
    return False
