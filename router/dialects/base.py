"""The base class of dialects, whose defaults suit a plain OpenAI-compatible server."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

from pydantic import SecretStr

from bootstrap.records import Worker
from pdcore.addresses import Endpoint
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body, Parts, Route
from router.request.calls import Call
from router.stream.events import MalformedReply, value_of
from router.stream.relay import Amend
from router.upstream import Leg

DEFAULT_LIMIT = 16
"""OpenAI's `max_tokens` for a completion that names none."""


class Legs(Protocol):
    """An attempt as a dialect sees it. Once it has failed, every wait raises its `Failure`."""

    call: Call
    body: Body
    prefill: Worker
    decode: Worker
    """With no hand-off, `prefill` and `decode` are the same worker."""
    room: int
    dp_rank: int
    amends: list[Amend]
    """These are applied to the JSON of the decode's reply, or of each of its events."""

    @property
    def prefill_host(self) -> str: ...

    @property
    def decode_key(self) -> SecretStr | None: ...

    @property
    def has_token(self) -> bool:
        """Whether the decode is known to have its KV."""

    def send_prefill(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        """`headers` are named in lower case, and may replace `x-request-id`."""

    def send_decode(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        """The client gets this leg's reply, but not before the dialect's method has returned."""

    async def prefill_reply(self) -> bytes:
        """Wait for the prefill leg to succeed, and return the body of its reply."""

    def answer_with(self, *documents: bytes) -> None:
        """End without a decode leg: with one JSON reply, or with the JSON of each event."""

    def on_abandon(self, action: Callable[[], object]) -> None:
        """Run `action` if the attempt does not succeed, just before its legs are closed."""

    def on_close(self, action: Callable[[], object]) -> None:
        """Run `action` when the attempt ends, in whatever way, after that of `on_abandon`."""

    def leg(self, role: LegRole) -> Leg | None:
        """The leg of this role, or None if it was not sent."""

    def notify(
        self, role: LegRole, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        """POST this as JSON to one of the two workers, without waiting."""

    def notify_spare(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        """Like `notify`, but to another decode that pairs with this prefill, if there is one."""

    async def fetch(self, where: LegRole | Endpoint, path: str, body: object = None) -> Leg:
        """GET, or POST `body` as JSON, within seconds. The leg's status is 0 if nothing came."""


class Dialect:
    """Starts an attempt's legs; retries, deadlines and relaying are not its concern.

    The body that it gets holds no reserved field and, for a hand-off, one prompt and one sample.
    It may raise `Failure`, `MalformedReply` or, for a request that it cannot take, `ApiError`.
    """

    misread_by_tokenize: tuple[str, ...] = ()
    """The fields of a chat request to which `/tokenize` gives another meaning."""

    async def hand_off(self, attempt: Legs) -> None:
        """Start a prefill leg and a decode leg, at once or in turn."""
        message = f"prefill {attempt.prefill.url}: its dialect has no hand-off"
        raise failure(Kind.FAILED, "prefill", 502, "no_handoff", message)

    async def alone(self, attempt: Legs) -> None:
        """Have the decode do both phases."""
        attempt.send_decode(attempt.body.parts())

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        """Correct the owner of a failure that this leg reported, such as a failed transfer."""
        return failed

    def is_deliberate_abort(self, attempt: Legs, data: bytes) -> bool:
        """Whether this failed reply or event only says that someone aborted it at the engine.

        The client then gets it as the end of its answer, and the request is not run again.
        """
        return False

    def continues_text(self, route: Route) -> bool:
        """Whether the engine can go on from text. On chat, that takes `continue_final_message`."""
        return True

    def continues_reasoning(self, attempt: Legs) -> bool:
        """Whether the engine's parser knows that a prompt can end in the middle of a thought."""
        return False

    def appends_final_message(self, body: Body) -> bool:
        """Whether the text to be continued is known to follow this chat's unchanged prompt.

        Such an engine can resume even if it has no route that tokenizes a chat.
        """
        return False

    def with_prompt_ids(self, attempt: Legs, ids: list[int]) -> dict[str, object]:
        """The fields that make these ids a chat's prompt. Empty if the engine has none."""
        return {}

    def default_completion_limit(self, attempt: Legs) -> int | None:
        """The limit of a completion with no `max_tokens`. None means the end of the context."""
        return DEFAULT_LIMIT

    async def count_tokens(self, attempt: Legs, text: str) -> int | None:
        """The number of tokens in `text`, or None if the engine cannot count them."""
        ask = {"model": attempt.decode.model, "prompt": text, "add_special_tokens": False}
        return count_in(await attempt.fetch("decode", "/tokenize", ask))


def count_in(leg: Leg) -> int | None:
    """The number of tokens in the reply of a route that tokenizes, if it gave one."""
    with contextlib.suppress(MalformedReply):
        match value_of(leg.body) if leg.status == 200 else None:
            case {"count": int(count)}:
                return count
    return None


def are_at_least(release: tuple[int, ...], *workers: Worker) -> bool:
    """Whether every one of these engines is known to be of this release or a later one."""
    return all((worker.release or ()) >= release for worker in workers)


def message_of(attempt: Legs, role: LegRole, failed: Failure) -> str:
    """The engine's own message. Match only its start, since the rest may quote the client."""
    worker = attempt.prefill if role == "prefill" else attempt.decode
    return str(failed).removeprefix(f"{role} {worker.url}: ")


def link_failure(attempt: Legs, why: str) -> Failure:
    """A failed transfer. It is the link's fault, since either worker may have caused it."""
    message = f"prefill {attempt.prefill.url} and decode {attempt.decode.url}: {why}"
    return failure(Kind.FAILED, "link", 502, "link_broken", message)
