"""A worker as someone lists it: in a flag, in `POST /workers` or as a pod."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from bootstrap.records import MAX_RANKS, Dialect, Name, Record, Role
from pdcore.addresses import Endpoint
from pdcore.settings import Port, Secret, Url

Source = Literal["hand", "flag", "kubernetes", "router"]
"""Who listed a worker. `router` is a router that probes a worker from its registry's list."""

_SYNONYMS = {
    "regular": "both",
    "null": "both",
    "pdgate": "native",
    "vllm": "vllm-nixl",
    "tensorrt-llm": "trtllm",
    "trt-llm": "trtllm",
}


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("_", "-")
    return _SYNONYMS.get(word, word)


def _port(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a port number")
    return None if isinstance(value, str) and value.strip().lower() in ("none", "null") else value


def _field_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def _is_given(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and not value.strip())


Word = BeforeValidator(_word)


class WorkerSpec(Record):
    """How to reach a worker. Only `url` is required, since a probe finds out the rest."""

    model_config = ConfigDict(str_strip_whitespace=True)

    url: Url
    worker_type: Annotated[Role | None, Word] = Field(
        default=None, validation_alias=AliasChoices("worker_type", "role")
    )
    bootstrap_port: Annotated[Port | None, BeforeValidator(_port)] = None
    dialect: Annotated[Dialect | None, Word] = None
    model_id: Name = ""
    """The name to serve it under, if it reports none."""
    api_key: Secret | None = None
    leader: Url | None = None
    """Marks a follower, and names its leader."""
    node_rank: int | None = Field(default=None, ge=1, lt=MAX_RANKS)
    generates: bool | None = None
    """False marks a worker that only embeds or reranks, where a probe cannot tell."""

    @model_validator(mode="before")
    @classmethod
    def _normalise_names(cls, fields: Any) -> Any:
        """Field names may be in any case. A field that is null or blank counts as left out."""
        if not isinstance(fields, dict):
            return fields
        return {_field_name(name): value for name, value in fields.items() if _is_given(value)}

    @model_validator(mode="after")
    def _check_leader(self) -> "WorkerSpec":
        if self.leader == self.url:
            raise ValueError("leader: a worker cannot follow itself")
        return self

    @classmethod
    def from_words(cls, role: Role, words: Sequence[str]) -> "WorkerSpec":
        """Reads the words after `--prefill`, `--decode` or `--worker-urls`."""
        if len(words) > 2:
            raise ValueError("takes a URL and at most one bootstrap port; repeat it for more")
        fields = dict(zip(("url", "bootstrap_port"), words, strict=False))
        return cls.model_validate(fields | {"worker_type": role})

    @property
    def id(self) -> str:
        return Endpoint.parse(self.url).worker_id

    def updated(self, changes: "WorkerSpec") -> "WorkerSpec":
        """This spec with the fields that were given in `changes`."""
        given = {name: getattr(changes, name) for name in changes.model_fields_set}
        return self.model_copy(update=given)

    def revealed(self) -> dict[str, Any]:
        """The spec as JSON, including its key, for the state file and for other registries."""
        key = {"api_key": self.api_key.get_secret_value()} if self.api_key else {}
        return self.model_dump(mode="json", exclude_defaults=True) | key


def ignored_fields(fields: Mapping[str, object]) -> list[str]:
    """The first few fields of a posted worker that have no effect, such as `priority`."""
    given = {_field_name(name) for name, value in fields.items() if _is_given(value)}
    return [name[:50] for name in sorted(given - {*WorkerSpec.model_fields, "role"})[:16]]


@dataclass(frozen=True, slots=True)
class Listing:
    """A spec, and what its source knows that a probe cannot see."""

    spec: WorkerSpec
    hold: Literal["starting", "draining"] | None = None
    """Keeps traffic from the worker, however healthy it looks."""
    reason: str = ""
    missing_nodes: tuple[int, ...] = ()
