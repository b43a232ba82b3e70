"""What a dialect may change. Left as it is, this is a plain OpenAI-compatible server."""

import contextlib

from router.attempt.failures import Failure, Kind, LegRole, failure
from router.attempt.runner import Attempt
from router.request.bodies import Route
from router.stream.events import MalformedReply, value_of


class Dialect:
    """Starts an attempt's legs; retries, deadlines and relaying are not its concern.

    The body that it gets holds no reserved field and, for a hand-off, one prompt and one sample.
    It may raise `Failure`, `MalformedReply` or, for a request that it cannot take, `ApiError`.
    """

    async def hand_off(self, attempt: Attempt) -> None:
        """Start a prefill leg and a decode leg, at once or in turn."""
        message = f"prefill {attempt.prefill.url}: its dialect has no hand-off"
        raise failure(Kind.FAILED, "prefill", 502, "no_handoff", message)

    async def alone(self, attempt: Attempt) -> None:
        """Have the decode do both phases."""
        attempt.send_decode(attempt.body.parts())

    def blame(self, attempt: Attempt, role: LegRole, failed: Failure) -> Failure:
        """Correct the owner of a failure that this leg reported, such as a failed transfer."""
        return failed

    def continues_text(self, route: Route) -> bool:
        """Whether it can resume from text: on chat, by `continue_final_message`."""
        return True

    async def count_tokens(self, attempt: Attempt, text: str) -> int | None:
        """For a resume from text, whose limit and usage must allow for what was sent."""
        ask = {"model": attempt.decode.model, "prompt": text, "add_special_tokens": False}
        leg = await attempt.fetch("decode", "/tokenize", ask)
        with contextlib.suppress(MalformedReply):
            match value_of(leg.body) if leg.status == 200 else None:
                case {"count": int(count)}:
                    return count
        return None


def message_of(attempt: Attempt, role: LegRole, failed: Failure) -> str:
    """The engine's own words. Match only their start: the rest may quote the client."""
    worker = attempt.prefill if role == "prefill" else attempt.decode
    return str(failed).removeprefix(f"{role} {worker.url}: ")


def link_failure(attempt: Attempt, why: str) -> Failure:
    """A failed transfer, which either worker may have caused, whichever reports it."""
    message = f"prefill {attempt.prefill.url} and decode {attempt.decode.url}: {why}"
    return failure(Kind.FAILED, "link", 502, "link_broken", message)
