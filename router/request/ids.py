"""The ids that a client puts in a body. They are bounded, since the router copies them."""

from hashlib import sha256

from router.request.bodies import Body

LONGEST_ID = 1024
"""In characters."""
LONGEST_ID_BYTES = 12 * LONGEST_ID + 2
"""JSON spells a character in at most 12 bytes, so a longer value need not be decoded."""


def rid_of(body: Body) -> str:
    """The body's `rid`, or "" if /abort_request could not name it. The body keeps it either way."""
    raw = body.fields.get("rid")
    if raw is None or len(raw) > LONGEST_ID_BYTES or memoryview(raw)[0] != ord('"'):
        return ""
    rid = body.get("rid", str, "")
    return rid if len(rid) <= LONGEST_ID else ""


def routing_key_of(conversation: str) -> str:
    """A long id is hashed and not cut, so that ids which start alike go to different workers."""
    if len(conversation) <= LONGEST_ID:
        return conversation
    return sha256(conversation.encode(errors="replace")).hexdigest()
