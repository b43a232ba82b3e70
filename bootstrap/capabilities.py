"""What each dialect of engine can do. Other code asks for a capability, not for a name."""

from dataclasses import dataclass
from typing import Literal

Dialect = Literal["native", "sglang", "vllm-nixl", "vllm-mooncake", "trtllm"]


@dataclass(frozen=True, slots=True)
class Capabilities:
    """The defaults describe a plain OpenAI-compatible server."""

    sends_heartbeats: bool = False
    """It reports its own role, health and crashes, so these need not be guessed from probes."""
    takes_cluster_token: bool = False
    """It is trusted with the cluster token. Other engines get a key of their own."""
    prefills_for_itself: bool = False
    """Its decode can serve a request with no hand-off."""
    resumes_from_ids: bool = False
    """It streams token ids, and continues a single sample exactly from them."""
    refuses_other_names: bool = False
    """It knows its model by one name only, so a request under another cannot succeed."""


_CAPABILITIES: dict[Dialect | None, Capabilities] = {
    None: Capabilities(),
    "native": Capabilities(
        sends_heartbeats=True,
        takes_cluster_token=True,
        prefills_for_itself=True,
        resumes_from_ids=True,
        refuses_other_names=True,
    ),
    "sglang": Capabilities(),
    "vllm-nixl": Capabilities(prefills_for_itself=True),
    "vllm-mooncake": Capabilities(prefills_for_itself=True),
    "trtllm": Capabilities(),
}
PREFILLS_FOR_ITSELF = frozenset(d for d, can in _CAPABILITIES.items() if can.prefills_for_itself)


def capabilities_of(dialect: Dialect | None) -> Capabilities:
    """None stands for an engine that has not been identified yet."""
    return _CAPABILITIES[dialect]
