"""What finished prefills teach about how much work a model's workers need in hand."""

from dataclasses import dataclass

FEWEST_SAMPLES = 4
GROUP_FACTOR = 16
"""A group of short prompts is this many times a batch's fixed cost, so that the cost is small."""
LARGEST_GROUP = 8192
"""Engines split their work at about this many tokens, so a larger group saves nothing."""
SHORTEST_GROUP_S = 0.03
"""Nobody would notice the order of so little work, and holding it would only cost CPU."""
SHORTEST_LEAD_S = 0.002
"""A timer is late by about this much."""
SIDE_BY_SIDE = 1.3
"""A prompt ran beside those ahead of it if it took less than this multiple of its own time."""
MOST_LANES = 1024
FIRST_PROBES, PROBE_EVERY = 4, 128
"""A probe is a prompt sent to a busy worker, to see whether it runs one more side by side. A model
starts with `FIRST_PROBES`, and gains three for each that runs at once. When none is left, it gets
one for every `PROBE_EVERY` prefills."""


@dataclass(slots=True)
class Pace:
    """Recent prefill work and the time that it took."""

    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float, keep: float = 1.0) -> None:
        self.tokens = self.tokens * keep + tokens
        self.seconds = self.seconds * keep + seconds


class Timing:
    """The times of one model's prefills, each from the sending of a prompt to its end."""

    def __init__(self) -> None:
        self.samples, self.ended_at = 0, float("-inf")
        self.typical = 0.0
        """The mean uncached tokens of a prompt."""
        self.fixed_s = float("inf")
        """The shortest recent time: the round trip, and what a batch costs however small it is."""
        self.longest_s = 0.0
        """The longest recent time between two ends at one worker."""
        self.lanes = 1.0
        """How many prompts a worker runs side by side, as a pipeline or a set of replicas does."""
        self.probes = FIRST_PROBES
        """How many probes may still be sent."""
        self._alone = Pace()  # of prompts that had a worker to themselves, less the fixed time
        self.per_token_s = 0.0
        """What each token adds to the time of a prompt on an idle worker."""

    def own_s(self, tokens: float) -> float:
        """How long a prompt takes on an idle worker; 0 until that is known."""
        return self.fixed_s + tokens * self.per_token_s if self.samples else 0.0

    def add(self, tokens: int, seconds: float, lane: int, was_alone: bool) -> None:
        """`seconds` includes any wait at the worker. `lane` is as in `Booking`."""
        self.samples = samples = self.samples + 1
        self.typical += (tokens - self.typical) / (samples if samples < 64 else 64)
        if was_alone:
            self.fixed_s *= 1.02  # it must be able to rise, as when plain workers gain streams
        if seconds < self.fixed_s:
            self.fixed_s = seconds
        if was_alone:
            self._alone.add(tokens, seconds - self.fixed_s, 0.95)
            self.per_token_s = self._alone.seconds / self._alone.tokens
        if not samples % PROBE_EVERY:
            self.probes = self.probes or 1
        if lane > 1:
            self._adjust_lanes(lane, seconds < SIDE_BY_SIDE * self.own_s(tokens))

    def _adjust_lanes(self, lane: int, ran_at_once: bool) -> None:
        known = int(self.lanes)
        if ran_at_once and lane > known:
            self.lanes = min(self.lanes + 0.25 + known / 8, MOST_LANES)
            self.probes = min(self.probes + 3, 8 * FIRST_PROBES)
        elif ran_at_once:
            self.lanes = min(self.lanes + 0.25, known + 0.9)
        elif lane <= known:
            self.lanes = max(1.0, self.lanes - known / 8)
        elif lane == known + 1:
            self.lanes = max(known, self.lanes - 0.25)

    def allowance(self, tokens: int, rate: float) -> float:
        """The most tokens that a worker may have left when it is sent a prompt of this size.

        A long prompt is sent just before the worker would fall idle. Where prompts are mostly
        short, they go earlier, in groups, since a batch of one would waste the worker.
        """
        lead = max(self.fixed_s / 4, SHORTEST_LEAD_S) * rate
        group = max(min(GROUP_FACTOR * self.fixed_s * rate, LARGEST_GROUP), SHORTEST_GROUP_S * rate)
        return max(lead, group - max(tokens, self.typical))
