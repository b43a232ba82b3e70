"""How much of each role a cohort's load uses, and how many workers it therefore needs.

Use is counted in workers, so an average stays true when a worker changes its role.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from bootstrap.records import ModelDemand, Worker
from bootstrap.roles.cohorts import SIDES, Cohort, Side

TARGETS: dict[Side, float] = {"prefill": 0.7, "decode": 0.8}
"""How full a role should run. A prefill serves one batch at a time, so it queues sooner."""
BATCH_COST_TOKENS = 256
"""A batch takes about as long as this many more tokens would, however small it is."""
FULL_SLOWDOWN = 4.0
"""A decode counts as full once its streams are this many times slower than at their fastest."""
NEARLY_FULL = 0.9
MEMORY, SHORT_MEMORY = 1 / 3, 1 / 10
"""The time constants, in windows, of the long averages and of the short ones."""
LEAD = 1 / 3
"""Decodes' use is forecast this many windows ahead. It trails the load by an answer's length, and a
change of role takes time too."""
HEADROOM = 0.5
"""A role that runs n things at once keeps room for this many times the square root of n more, since
bursts hurt a small pool most. A prefill runs one batch at a time, and a decode many requests."""
CATCH_UP_WINDOWS = 2
MOST_GROWTH = 3.0
"""The need includes workers to clear the queue in `CATCH_UP_WINDOWS`, but that raises it by at most
this factor."""
_FASTEST_GAP_WINDOWS = 1000
"""The fastest gap is forgotten over this time, since longer contexts make every step slower."""
_SHORTEST_GAP_S = 1e-4


class CohortUsage:
    """Moving averages of one cohort's load."""

    def __init__(self, window: float) -> None:
        self.sees_decodes = False
        """Whether any decode has shown its load or its speed."""
        self._window, self._age = window, 0.0
        self._means: defaultdict[str, float] = defaultdict(float)
        self._recent: defaultdict[str, float] = defaultdict(float)
        self._prefill_rate, self._slowdown = 0.0, _Slowdown(window)
        self._places_each: dict[Side, float] = {"prefill": 1.0, "decode": math.inf}

    @property
    def is_known(self) -> bool:
        return self.sees_decodes and self._age >= self._window / 2

    def add(
        self, cohort: Cohort, demands: Sequence[ModelDemand], share: float, seconds: float
    ) -> None:
        """Take a sample that stands for `seconds`. The cohort is `share` of its model's workers."""
        active = cohort.active  # A worker that is leaving a role still carries some of its load.
        prefills, decodes = ([w for w in active if w.role == side] for side in SIDES)
        at_prefills = sum(max(0, worker.load.waiting_tokens) for worker in prefills)
        sent = [sum(each.computing.get(worker.id, 0) for each in demands) for worker in prefills]
        held = share * sum(each.held_tokens for each in demands)

        decode_use = self._decode_use(decodes, demands, seconds)
        are_full = all(_fill(worker) >= NEARLY_FULL for worker in decodes)
        reported = [w.load.waiting_tokens for w in prefills if not (are_full and _only_waits(w))]
        samples = {
            "by routers": _prefill_use(sent, held),
            "by prefills": _prefill_use(reported, held),
            "decode": decode_use,
            "queue": held + max(at_prefills, sum(sent)),
        }
        self._age += seconds
        weight = min(1.0, seconds / min(self._age, self._window * MEMORY))
        for name, sample in samples.items():
            self._means[name] += weight * (sample - self._means[name])
        busy = max(samples["by routers"], samples["by prefills"])
        samples["busy share"] = min(1.0, busy / max(1, len(cohort.ready("prefill"))))
        samples["overflow"] = sum(map(_overflow, decodes))
        weight = min(1.0, seconds / min(self._age, self._window * SHORT_MEMORY))
        for name in ("busy share", "decode", "overflow", "queue"):
            self._recent[name] += weight * (samples[name] - self._recent[name])
        if rates := [each.prefill_rate for each in demands if each.prefill_rate]:
            self._prefill_rate = fmean(rates)

    def used(self, side: Side) -> float:
        """The workers of this role that the load fills."""
        if side == "decode":
            return self._means["decode"]
        # Routers' figures are fresher, but the prefills' also count routers that send no reports.
        return max(self._means["by routers"], self._means["by prefills"])

    @property
    def queued_tokens(self) -> float:
        """The prompt tokens that routers hold or prefills have yet to compute."""
        return self._means["queue"]

    @property
    def queue_s(self) -> float:
        """The seconds in which the busy prefills would compute what has lately been queued."""
        rate = max(1.0, self.used("prefill")) * self._prefill_rate
        return self._recent["queue"] / rate if rate else 0.0

    def fullness(self, side: Side, count: int) -> float:
        """How full a role is now, with the `count` workers that it has."""
        if side == "prefill":
            return self._recent["busy share"]
        return min(1.0, self._decodes_wanted() / count)

    def must_keep(self, side: Side) -> float:
        """The workers that a role would fill after it had given one up."""
        use = self.used(side) if side == "prefill" else self._coming_decode_use()
        return use + HEADROOM * math.sqrt(use / self._places_each[side])

    def needed_soon(self, side: Side) -> float:
        """Like `needed`, but it counts a rise that is under way at the decodes."""
        coming = self._decodes_wanted() / TARGETS[side] if side == "decode" else 0.0
        return max(self.needed(side), coming)

    def needed(self, side: Side) -> float:
        """The workers that would carry this load at the role's target, and clear the queue.

        A queued request needs a prefill and a decode, so a queue raises the need for both.
        """
        served = self.used("prefill") * self._prefill_rate * CATCH_UP_WINDOWS * self._window
        growth = min(1 + self.queued_tokens / served, MOST_GROWTH) if served else 1.0
        return max(1.0, self.used(side) * growth / TARGETS[side])

    def _decodes_wanted(self) -> float:
        # Waiting requests are added after the forecast, which would take a queue that empties for
        # a fall in load.
        return self._coming_decode_use() + self._recent["overflow"]

    def _coming_decode_use(self) -> float:
        # Each average trails a steady trend by its time constant, so their difference gives it.
        trend = (self._recent["decode"] - self._means["decode"]) / (MEMORY - SHORT_MEMORY)
        return max(0.0, self._recent["decode"] + trend * LEAD)

    def _decode_use(
        self, decodes: list[Worker], demands: Sequence[ModelDemand], seconds: float
    ) -> float:
        """The decodes that are filled, judged by their room or their speed, whichever is worse."""
        gaps = [gap for w in decodes for each in demands if (gap := each.token_gaps.get(w.id))]
        self.sees_decodes |= bool(gaps) or any(worker.load.total_tokens for worker in decodes)
        by_room, running = sum(map(_fill, decodes)), sum(worker.load.running for worker in decodes)
        if by_room and running > 0:
            self._places_each["decode"] = max(1.0, running / by_room)
        if not gaps:
            return by_room
        streaming = [w for w in decodes if any(w.id in each.token_gaps for each in demands)]
        streams = fmean(worker.load.running for worker in streaming)
        slowness = (self._slowdown.add(median(gaps), streams, seconds) - 1) / (FULL_SLOWDOWN - 1)
        return max(by_room, len(streaming) * min(1.0, slowness))


class _Slowdown:
    """How many times slower a cohort's streams have become because there are more of them."""

    def __init__(self, window: float) -> None:
        self._window, self._gap = window, 0.0
        self._fastest_gap, self._streams_then = math.inf, 1.0

    def add(self, gap: float, streams: float, seconds: float) -> float:
        """`streams` is the number on each decode, or 0 if the engine does not say."""
        weight = min(1.0, seconds / (self._window * SHORT_MEMORY)) if self._gap else 1.0
        self._gap += weight * (gap - self._gap)
        self._fastest_gap *= 1 + seconds / (_FASTEST_GAP_WINDOWS * self._window)
        if self._gap <= self._fastest_gap:
            self._fastest_gap, self._streams_then = self._gap, max(1.0, streams)
        # Twice the streams explain at most twice the gap. Any further slowdown has another cause,
        # which more decodes would not cure.
        most = streams / self._streams_then if streams > 0 else math.inf
        return min(self._gap / max(self._fastest_gap, _SHORTEST_GAP_S), most)


def _fill(decode: Worker) -> float:
    """The share of its KV or of its limit on running requests that is taken, whichever is more."""
    load = decode.load
    of_kv = load.used_tokens / load.total_tokens if load.total_tokens else 0.0
    of_requests = load.running / load.max_running if load.max_running else 0.0
    return min(1.0, max(0.0, of_kv, of_requests))


def _overflow(decode: Worker) -> float:
    """The share of another decode that would be filled by the requests that wait for this one."""
    if _fill(decode) < NEARLY_FULL:
        return 0.0
    return min(1.0, max(0, decode.load.waiting) / max(1, decode.load.running))


def _only_waits(prefill: Worker) -> bool:
    """Whether its queue may all await decodes. SGLang leaves such prompts out of its figure."""
    return prefill.capabilities.sends_heartbeats and not prefill.load.running


def _prefill_use(queues: Sequence[int], held_tokens: float) -> float:
    """A prefill that is busy with small batches has room, since larger ones cost less a token."""
    busy = [tokens for tokens in queues if tokens > 0]
    in_hand = (tokens + held_tokens / len(busy) for tokens in busy)
    return sum(tokens / (tokens + BATCH_COST_TOKENS) for tokens in in_hand)
