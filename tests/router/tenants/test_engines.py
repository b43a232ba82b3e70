"""Each engine gets a priority in its own sense."""

import pytest

from bootstrap.records import Worker
from router.dialects.tenancy import engine_fields
from router.request.bodies import Body, Route


@pytest.mark.parametrize(
    ("dialect", "more", "sent"),
    [
        ("native", {}, [3, None]),
        ("sglang", {}, [3, 0]),
        ("sglang", {"metadata": {"low_priority_first": "true"}}, [-3, 0]),
        ("vllm-nixl", {"engine_version": "0.35.0"}, [-3, None]),
        ("vllm-mooncake", {}, [-3, None]),
        ("vllm-nixl", {"engine_version": "0.9.0"}, [None, None]),
        ("trtllm", {}, [None, None]),
        (None, {}, [None, None]),
    ],
)
def test_what_is_sent_for_the_priorities_three_and_zero(dialect, more, sent):
    worker = Worker(
        id="w", url="http://127.0.0.1", role="both", state="ready", dialect=dialect, **more
    )
    body = Body.parse(Route.CHAT, b"{}")

    assert [engine_fields(body, priority, worker).get("priority") for priority in (3, 0)] == sent
