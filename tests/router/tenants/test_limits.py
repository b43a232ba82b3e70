"""Limits, on a clock that the test sets."""

import pytest

from pdcore.errors import ApiError
from router.tenants.limits import duration
from router.tenants.sections import Sections
from router.tenants.table import MOST_NAMED, NamedShares, Tenants


def configured(tenants, now=0, **fields):
    tenants.configure(Sections(tenants={"a": {"keys": ["k"], **fields}}).tenants, now)
    return tenants.with_key([b"k"]).limits


def refusal(limits, now, samples=1, tokens=0):
    with pytest.raises(ApiError) as caught:
        limits.start(samples, tokens, now)
    assert caught.value.status == 429
    return caught.value


def test_a_minutes_requests_may_come_at_once_and_the_next_is_told_when_to_come():
    limits = configured(Tenants(), requests_per_minute=6)
    for _ in range(6):
        limits.start(1, 0, 100)

    assert refusal(limits, 102.5).headers == {"Retry-After": "8", "retry-after-ms": "7500"}
    assert limits.headers(102.5) == {
        "x-ratelimit-limit-requests": "6",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "57.5s",
    }
    limits.start(1, 0, 110)
    refusal(limits, 110)


def test_a_greedy_tenant_gets_its_tokens_a_minute_and_no_more():
    limits, used = configured(Tenants(), tokens_per_minute=6000), 0
    for second in range(3600):
        try:
            limits.start(1, 50, second)
        except ApiError:
            continue
        limits.end(1, 950, second)
        used += 1000

    assert 60 * 6000 <= used <= 61 * 6000 + 1000


def test_prompts_are_paid_for_at_once_and_what_was_not_used_comes_back():
    limits = configured(Tenants(), tokens_per_minute=100, requests_per_minute=2)
    limits.start(1, 70, 0)
    assert "100 tokens a minute" in refusal(limits, 0, tokens=70).message

    limits.end(1, -70, 0)
    limits.start(1, 70, 0)  # so the refusal has not cost a request either


def test_a_prompt_over_the_whole_limit_runs_on_a_full_bucket_and_leaves_a_debt():
    limits = configured(Tenants(), tokens_per_minute=100)
    limits.start(1, 300, 0)

    assert refusal(limits, 0).headers["Retry-After"] == "120"


def test_concurrency_counts_samples_but_one_request_alone_always_runs():
    limits = configured(Tenants(), max_concurrent=3)
    limits.start(8, 0, 0)
    refusal(limits, 0)
    limits.end(8, 0, 0)
    limits.start(2, 0, 0)
    refusal(limits, 0, samples=2)
    limits.start(1, 0, 0)


def test_a_reload_keeps_what_was_spent_and_what_is_running():
    tenants = Tenants()
    configured(tenants, requests_per_minute=2).start(2, 0, 0)

    limits = configured(tenants, requests_per_minute=3, max_concurrent=2)

    assert limits.headers(0)["x-ratelimit-remaining-requests"] == "2"
    assert "2 requests at once" in refusal(limits, 0).message


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.02, "20ms"), (1, "1s"), (59.9999, "1m0s"), (361.5, "6m1.5s")],
)
def test_a_time_is_written_as_openai_writes_it(seconds, text):
    assert duration(seconds) == text


def test_names_from_headers_are_bounded_and_forgotten():
    named = NamedShares()
    shares = [named.take(str(number)) for number in range(MOST_NAMED + 1)]
    assert (shares[0].name, shares[-1].name, named.take("1").name) == ("0", "", "1")

    named.release(shares[0])
    assert named.take("new").name == "new"
