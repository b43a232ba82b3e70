"""A tenant's limits on requests and tokens a minute, and on samples at once."""

import math

from pdcore.errors import ApiError
from router.tenants.sections import TenantConfig

MINUTE = 60.0


class Allowance:
    """A token bucket that holds a minute's worth and refills evenly. It can go into debt."""

    def __init__(self) -> None:
        self.per_minute: int | None = None
        self._spent = self._spent_at = 0.0

    def set_limit(self, per_minute: int | None, now: float) -> None:
        """What has been spent still counts under the new limit."""
        self.spend(0, now)
        self.per_minute = per_minute

    def spent(self, now: float) -> float:
        if self.per_minute is None:
            return 0.0
        return max(0.0, self._spent - (now - self._spent_at) * self.per_minute / MINUTE)

    def spend(self, amount: float, now: float) -> None:
        """A negative amount is given back."""
        self._spent, self._spent_at = max(0.0, self.spent(now) + amount), now

    def wait_for(self, amount: int, now: float) -> float:
        """The seconds until there is this much. More than a minute's worth needs a full bucket."""
        if (limit := self.per_minute) is None:
            return 0.0
        return max(0.0, self.spent(now) + min(amount, limit) - limit) * MINUTE / limit

    def headers(self, unit: str, now: float) -> dict[str, str]:
        """OpenAI's three headers. The reset is the time until the bucket is full."""
        if (limit := self.per_minute) is None:
            return {}
        spent = self.spent(now)
        return {
            f"x-ratelimit-limit-{unit}": str(limit),
            f"x-ratelimit-remaining-{unit}": str(max(0, math.floor(limit - spent))),
            f"x-ratelimit-reset-{unit}": duration(spent * MINUTE / limit),
        }


def duration(seconds: float) -> str:
    """A time as OpenAI writes it, such as `20ms`, `1.5s` or `6m0s`."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{milliseconds / 1000:g}s"
    return f"{milliseconds}ms" if 0 < milliseconds < 1000 else f"{milliseconds / 1000:g}s"


class Limits:
    """A request pays for its estimated prompt when it starts, and for the rest when it ends."""

    def __init__(self) -> None:
        self.running = 0
        """Samples that have been let in and have not ended, whether they wait or run."""
        self._most_running: int | None = None
        self._requests, self._tokens = Allowance(), Allowance()

    def configure(self, config: TenantConfig, now: float) -> None:
        self._most_running = config.max_concurrent
        self._requests.set_limit(config.requests_per_minute, now)
        self._tokens.set_limit(config.tokens_per_minute, now)

    def check(self, samples: int, tokens: int, now: float) -> None:
        """Raises a 429 that names the limit with the longest wait."""
        for_request = self._requests.wait_for(1, now)
        for_tokens = self._tokens.wait_for(tokens, now)
        if for_tokens > for_request:
            raise _over(f"{self._tokens.per_minute} tokens a minute", for_tokens)
        if for_request:
            raise _over(f"{self._requests.per_minute} requests a minute", for_request)
        if self._most_running and self.running and self.running + samples > self._most_running:
            raise _over(f"{self._most_running} requests at once", 1)

    def start(self, samples: int, tokens: int, now: float) -> None:
        """Raises a 429, and then spends nothing."""
        self.check(samples, tokens, now)
        self.running += samples
        self._requests.spend(1, now)
        self._tokens.spend(tokens, now)

    def end(self, samples: int, more_tokens: int, now: float) -> None:
        """`more_tokens` is what the request used, less what it paid at its start."""
        self.running -= samples
        self._tokens.spend(more_tokens, now)

    def spent(self, now: float) -> tuple[float, float]:
        """The requests and the tokens that count against the limits."""
        return self._requests.spent(now), self._tokens.spent(now)

    def copy_spent(self, requests: float, tokens: float, now: float) -> None:
        """Take on what `spent` gave in another process, so that `headers` says the same."""
        self._requests.spend(requests - self._requests.spent(now), now)
        self._tokens.spend(tokens - self._tokens.spent(now), now)

    def headers(self, now: float) -> dict[str, str]:
        return self._requests.headers("requests", now) | self._tokens.headers("tokens", now)


def _over(limit: str, wait: float) -> ApiError:
    message = f"this tenant is at its limit of {limit}; try again in {duration(wait)}"
    headers = {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1000))}
    return ApiError(429, "rate_limit_exceeded", message, headers=headers)
