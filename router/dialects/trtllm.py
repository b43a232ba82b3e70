"""TensorRT-LLM: a context request, then a generation request with what that returned."""

import hashlib
import hmac
import json
import re
from typing import Any

import msgspec

from router.client_apis.relayed import RELAYED, api_of
from router.dialects.base import Dialect, Legs, count_in, link_failure, message_of
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body, Route
from router.stream.events import MalformedReply, fields_of, value_of

Json = dict[str, Any]

_UNFINISHED = ("length", "not_finished")
_PROMPT_IDS = ("prompt_token_ids_b64", "prompt_token_ids")
_OWN_FAILURE = re.compile(
    r"(Generation failed: )?(Request \d+ timed out|Request timed out \(KV transfer\)"
    r"|Disagg KV cache transfer|Error in kv cache transfer)"
)
"""The engine gives these the status 400, though the request is not at fault."""
_TAGS = 2**12
"""A transfer's tag is its id modulo this, and two transfers at once must not share one."""


class TensorRtLlm(Dialect):
    """The engine refuses any key that it does not know, so the router adds as few as it can."""

    def __init__(self) -> None:
        self._transfers = 0

    def default_completion_limit(self, attempt: Legs) -> int | None:
        return None

    async def count_tokens(self, attempt: Legs, text: str) -> int | None:
        """The route always adds the tokenizer's special tokens, which are what it makes of ""."""
        if (count := await _count(attempt, text)) is None:
            return None
        return count - (await _count(attempt, "") or 0)

    def continues_text(self, route: Route) -> bool:
        return not RELAYED[route].has_messages

    async def alone(self, attempt: Legs) -> None:
        attempt.send_decode(_with_model(attempt).parts())

    async def hand_off(self, attempt: Legs) -> None:
        body = _with_model(attempt)
        # The count starts at random, so that routers seldom use the same tags at once.
        self._transfers = (self._transfers or attempt.room) + 1
        number = attempt.room - attempt.room % _TAGS + self._transfers % _TAGS
        context = {"request_type": "context_only", "disagg_request_id": number}
        put = {"stream": False, "disaggregated_params": context}
        attempt.send_prefill(body.parts(put, ["stream_options"]))
        reply = fields_of(await attempt.prefill_reply())
        match value_of(reply.get("choices", b"null")):
            case [{"disaggregated_params": dict(params)} as choice]:
                del choice["disaggregated_params"]
            case _:
                raise MalformedReply("it gave no disaggregated_params; has it a cache transceiver?")
        if (
            choice.get("finish_reason") in _UNFINISHED
            or params.get("remote_tail_start") is not None
        ):
            params["disagg_request_id"] = params.get("disagg_request_id") or number
            _send_generation(attempt, body, reply, params)
        else:
            _answer_from_context(attempt, reply, choice)

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        """A failed transfer is a 400 or a 503; on a stream, a 200 that is cut at once."""
        leg, message = attempt.leg(role), message_of(attempt, role, failed)
        is_own = _OWN_FAILURE.match(message)
        is_cut = failed.kind == Kind.LOST and role == "decode" and leg and leg.status == 200
        is_cut = is_cut and attempt.body.stream
        if attempt.leg("prefill") and not attempt.has_token and (is_own or is_cut):
            return link_failure(attempt, message)
        if is_own:
            worker = attempt.prefill if role == "prefill" else attempt.decode
            why = f"{role} {worker.url}: {message}"
            return failure(Kind.FAILED, role, 502, f"{role}_failed", why)
        return failed


async def _count(attempt: Legs, text: str) -> int | None:
    return count_in(await attempt.fetch("decode", "/_internal/tokenize", {"prompt": text}))


def _with_model(attempt: Legs) -> Body:
    body = attempt.body
    return body if "model" in body.fields else body.edited({"model": attempt.decode.model})


def _send_generation(attempt: Legs, body: Body, reply: Json, params: Json) -> None:
    if params.get("ctx_request_id") is None:
        raise MalformedReply("its disaggregated_params have no ctx_request_id")
    params["request_type"] = "generation_only"
    if "ctx_usage" in params:
        params["ctx_usage"] = reply.get("usage")
    put: Json = {"disaggregated_params": params}
    # The decode must use the token ids from which the prefill computed the KV.
    given = [name for name in _PROMPT_IDS if bytes(reply.get(name, b"null")) != b"null"]
    if api_of(body).has_messages:
        put |= {name: reply[name] for name in given[:1]}
    elif "prompt_token_ids" in given:
        put["prompt"] = reply["prompt_token_ids"]
    key = attempt.decode_key
    headers = {"x-trtllm-disagg-auth": _signature(key.get_secret_value(), params)} if key else {}
    attempt.send_decode(body.parts(put, _PROMPT_IDS), headers)


def _signature(key: str, params: Json) -> str:
    signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
    if params.get("multimodal_cache_salt") is not None:
        signed["multimodal_cache_salt"] = params["multimodal_cache_salt"]
    text = json.dumps(signed, sort_keys=True, separators=(",", ":"))
    return "sha256=" + hmac.new(key.encode(), text.encode(), hashlib.sha256).hexdigest()


def _answer_from_context(attempt: Legs, reply: Json, choice: Json) -> None:
    """The first token ended the answer, so there is no KV to hand off."""
    answer = {name: value for name, value in reply.items() if name not in _PROMPT_IDS}
    if not attempt.body.stream:
        attempt.answer_with(msgspec.json.encode(answer | {"choices": [choice]}))
        return
    if "message" in choice:
        answer["object"], choice["delta"] = "chat.completion.chunk", choice.pop("message")
    events = [answer | {"choices": [choice], "usage": None}]
    options: Json = attempt.body.get("stream_options", dict[str, Any], {})
    if options.get("include_usage"):
        events.append(answer | {"choices": []})
    attempt.answer_with(*map(msgspec.json.encode, events))
