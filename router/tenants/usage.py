"""What each tenant and each alias has used, by model, and the metrics that show it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric

from router.metrics import MOST_MODELS, WAITS, Histogram
from router.request.meter import Tokens


class Account:
    """What one tenant or alias has used of one model."""

    def __init__(self) -> None:
        self.requests = Counter({200: 0})
        """By status."""
        self.tokens = {"prompt": 0, "completion": 0, "cached": 0}
        self.first_token, self.duration = Histogram(WAITS), Histogram(WAITS)

    def add(self, status: int, tokens: Tokens, seconds: float, first_token: float | None) -> None:
        self.requests[status] += 1
        self.tokens["prompt"] += tokens.prompt
        self.tokens["completion"] += tokens.completion
        self.tokens["cached"] += tokens.cached
        if status == 200:
            self.duration.observe(seconds)
        if first_token is not None:
            self.first_token.observe(first_token)


class Ledger:
    """The accounts of one tenant or alias."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}

    def account(self, model: str) -> Account:
        """Pass only a name from a worker or the file, or "": never one that a client made up."""
        if model not in self.accounts:
            if len(self.accounts) >= MOST_MODELS:
                del self.accounts[next(iter(self.accounts))]
            self.accounts[model] = Account()
        return self.accounts[model]


def usage_metrics(label: str, ledgers: Mapping[str, Ledger]) -> Iterator[Metric]:
    """`label` is "tenant" or "alias". It also starts the metrics' names."""
    prefix, labels = f"pdgate_router_{label}_", [label, "model"]
    requests = CounterMetricFamily(
        prefix + "requests", "Ended requests.", labels=[*labels, "status"]
    )
    tokens = CounterMetricFamily(
        prefix + "tokens", "Tokens used, also by cancelled requests.", labels=[*labels, "kind"]
    )
    first_token = HistogramMetricFamily(
        prefix + "time_to_first_token_seconds",
        "From a stream's arrival to its first token.",
        labels=labels,
    )
    duration = HistogramMetricFamily(
        prefix + "request_duration_seconds", "Duration of requests that succeeded.", labels=labels
    )
    for name, ledger in ledgers.items():
        for model, account in ledger.accounts.items():
            for status, count in account.requests.items():
                requests.add_metric([name, model, str(status)], count)
            for kind, count in account.tokens.items():
                tokens.add_metric([name, model, kind], count)
            for family, times in ((first_token, account.first_token), (duration, account.duration)):
                if any(times.counts):  # most tenants use few of the models
                    family.add_metric([name, model], times.buckets(), times.total)
    yield from (requests, tokens, first_token, duration)
