"""What to send and when: arrivals, lengths, and prompts that share the prefixes they should."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdgate.bench.settings import BenchSettings
from pdgate.bench.traces import BLOCK_TOKENS, Request, read_trace

_DEFAULT_REQUESTS = 100
# With a space in front, each is one token in the usual vocabularies.
_WORDS = """
    the of and to in is that it for on with as was by at from or an be this are not but they have
    one all we can there will more when time up out if what about which so no people into year
    good some could them see other than then now look only come over think also back after use two
    how our work first well way even new want any these give day most water long little world
    house place light small large old high open next under while home hand part side life
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    """The requests of one run."""

    requests: Sequence[Request]
    """They are sorted by time of arrival."""
    seed: int
    block_tokens: int = BLOCK_TOKENS
    vocab_size: int | None = None

    def prompt(self, number: int) -> str | list[int]:
        """Build a request's prompt. A whole trace's prompts would not fit in memory."""
        if self.vocab_size:
            return self._draw(number, range(self.vocab_size))
        return " ".join(_WORDS[word] for word in self._draw(number, range(len(_WORDS))))

    def _draw(self, number: int, choices: range) -> list[int]:
        request, drawn = self.requests[number], list[int]()
        for block in request.blocks:
            count = min(self.block_tokens, request.input_tokens - len(drawn))
            drawn += random.Random(f"{self.seed} block {block}").choices(choices, k=count)
        own = random.Random(f"{self.seed} request {number}")
        return drawn + own.choices(choices, k=request.input_tokens - len(drawn))

    def describe(self) -> dict[str, float]:
        return {
            "requests": len(self.requests),
            "arrivals_s": round(self.requests[-1].at, 3),
            "prompt_tokens": sum(request.input_tokens for request in self.requests),
            "repeated_prompt_tokens": self._repeated_tokens(),
            "output_tokens": sum(request.output_tokens for request in self.requests),
        }

    def _repeated_tokens(self) -> int:
        """The prompt tokens that one unbounded prefix cache would reuse."""
        seen, total = set[int](), 0
        for request in self.requests:
            known = sum(1 for _ in itertools.takewhile(seen.__contains__, request.blocks))
            total += min(known * self.block_tokens, request.input_tokens)
            seen.update(request.blocks)
        return total


def make_workload(settings: BenchSettings) -> Workload:
    """Raises FatalError if the trace cannot be read."""
    if settings.trace is None:
        requests = [
            Request(at, settings.input_len, settings.output_len) for at in _arrival_times(settings)
        ]
    else:
        rows = read_trace(settings.trace)[: settings.num_prompts]
        requests = [_scaled(row, settings.speedup, settings.length_scale) for row in rows]
    block_tokens = _scale_length(BLOCK_TOKENS, settings.length_scale)
    return Workload(requests, settings.seed, block_tokens, settings.vocab_size)


def _arrival_times(settings: BenchSettings) -> list[float]:
    count, shape = settings.num_prompts or _DEFAULT_REQUESTS, settings.burstiness
    if math.isinf(settings.request_rate):
        return [0.0] * count
    draw, scale = random.Random(settings.seed).gammavariate, 1 / (settings.request_rate * shape)
    return list(itertools.accumulate((draw(shape, scale) for _ in range(count - 1)), initial=0.0))


def _scaled(request: Request, speedup: float, length_scale: float) -> Request:
    return replace(
        request,
        at=request.at / speedup,
        input_tokens=_scale_length(request.input_tokens, length_scale),
        output_tokens=_scale_length(request.output_tokens, length_scale),
    )


def _scale_length(tokens: int, factor: float) -> int:
    return max(1, round(tokens * factor))
