"""An alias is a name that splits conversations by weight over served models."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from zlib import crc32

import msgspec

from router.client_apis.relayed import api_of
from router.request.bodies import Body
from router.tenants.usage import Ledger

_SESSION_HEADERS = ("x-session-affinity", "x-claude-code-session-id", "session-id")
_MOST_INSTRUCTIONS = 8


class Alias:
    """It outlives reloads of the file, and so does its usage."""

    def __init__(self, name: str) -> None:
        self.name, self.ledger = name, Ledger()
        self.weights: dict[str, float] = {}
        """By model. All are above zero."""

    def ranked(self, conversation: bytes) -> list[str]:
        """Its models, in the order in which this conversation prefers them.

        This is weighted rendezvous hashing. Every router gives the same order, a model that drops
        out leaves its share to the others by their weights, and raising one model's weight moves
        conversations only to that model.
        """

        def distance(model: str) -> float:
            digest = hashlib.blake2b(model.encode() + b"\0" + conversation, digest_size=6).digest()
            return -math.log((int.from_bytes(digest) + 1) / 2**48) / self.weights[model]

        return sorted(self.weights, key=distance)


class Aliases:
    """The aliases of the config file."""

    def __init__(self) -> None:
        self.by_name: dict[str, Alias] = {}

    def configure(self, section: Mapping[str, Mapping[str, float]] | None) -> None:
        old, self.by_name = self.by_name, {}
        for name, weights in (section or {}).items():
            alias = self.by_name[name] = old.get(name) or Alias(name)
            alias.weights = {model: weight for model, weight in weights.items() if weight}
            for model in alias.weights:
                alias.ledger.account(model)

    def models_behind(self, names: Iterable[str]) -> set[str]:
        """These names, with each alias replaced by its models."""
        models: set[str] = set()
        for name in names:
            models.update(self.by_name[name].weights if name in self.by_name else [name])
        return models


class _Message(msgspec.Struct):
    role: str = ""


def conversation_of(body: Body, routing_key: str, headers: Mapping[str, str]) -> bytes:
    """What every turn of a conversation has in common: its id, or else how it opens."""
    for given in (routing_key, *map(headers.get, _SESSION_HEADERS)):
        if given:
            return given.encode(errors="replace")[-1024:]
    api, checksum = api_of(body), 0
    if api.has_messages and "messages" in body.fields:
        for message in body.entries("messages", _MOST_INSTRUCTIONS):
            checksum = crc32(memoryview(message), checksum)
            if not _is_instruction(message):
                break
    else:
        for name in body.fields.keys() & api.prompt_fields or body.fields:
            checksum ^= crc32(memoryview(body.fields[name]))
    return checksum.to_bytes(4)


def _is_instruction(message: msgspec.Raw) -> bool:
    try:
        return msgspec.json.decode(message, type=_Message).role in ("system", "developer")
    except ValueError:  # the worker will say what is wrong with it
        return False
