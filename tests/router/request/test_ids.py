import json

import pytest

from router.request.bodies import Body, Route
from router.request.ids import LONGEST_ID, rid_of, routing_key_of


@pytest.mark.parametrize(
    ("rid", "is_kept"),
    [("r" * LONGEST_ID, True), ("r" * (LONGEST_ID + 1), False), (["r"], False), (7, False)],
    ids=["longest", "too long", "list", "number"],
)
def test_only_a_rid_that_an_abort_can_name_is_kept(rid, is_kept):
    body = Body.parse(Route.GENERATE, json.dumps({"rid": rid}).encode())
    assert rid_of(body) == (rid if is_kept else "")


def test_long_conversation_ids_become_short_keys_that_still_differ():
    one, other = (routing_key_of("c" * LONGEST_ID + end) for end in "12")
    assert one != other and len(one) <= LONGEST_ID
    assert routing_key_of("short") == "short"
