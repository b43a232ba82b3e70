"""The flags of `pdgate bench`. Where vLLM's and SGLang's load tools agree on a name, we use it."""

import json
import math
import random
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pdcore.settings import AnyCase, Flag, Seconds, Secret, Settings, Url, flag_name

MAX_REQUESTS = 2_000_000
MAX_TOKENS = 10_000_000
_SYNTHETIC = ("request_rate", "burstiness", "input_len", "output_len")
_TRACED = ("speedup", "length_scale")

Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]


def _json_object(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None


class BenchSettings(Settings):
    """Load an OpenAI-compatible server, and report latency, throughput and failures."""

    url: Annotated[Url, Flag(positional=True, metavar="URL")] = Field(
        default="http://127.0.0.1:30000", description="The server."
    )
    model: str | None = Field(
        default=None, description="The model to ask for. Unset: the only one that is served."
    )
    api_key: Secret | None = Field(default=None, description="Bearer key to send.")
    ca_file: Path | None = Field(default=None, description="Certificates to trust for https.")
    endpoint: Annotated[Literal["completions", "chat"], AnyCase] = Field(
        default="completions", description="The route to load."
    )
    num_prompts: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None,
        ge=1,
        le=MAX_REQUESTS,
        description="Requests to send. Unset: 100, or the whole trace.",
    )
    request_rate: float = Field(
        default=math.inf, ge=1e-6, description="Mean requests a second; inf sends all at once."
    )
    burstiness: Annotated[Factor, Flag(metavar="SHAPE")] = Field(
        default=1, description="Shape of the gamma gaps: 1 is Poisson, less is burstier."
    )
    max_concurrency: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None, ge=1, description="Most requests open at once; the others wait, untimed."
    )
    input_len: Annotated[Length, Flag(aliases=("--random-input-len",))] = Field(
        default=128, description="Tokens in a prompt."
    )
    output_len: Annotated[Length, Flag(aliases=("--random-output-len",))] = Field(
        default=64, description="Tokens in an answer."
    )
    trace: Annotated[Path | None, Flag(metavar="FILE")] = Field(
        default=None, description="A Mooncake or Azure trace to take times and lengths from."
    )
    speedup: Annotated[Factor, Flag(metavar="FACTOR")] = Field(
        default=1, description="How much faster than life a trace is played."
    )
    length_scale: Annotated[Factor, Flag(metavar="FACTOR")] = Field(
        default=1, le=100, description="Multiplies a trace's lengths, to fit a small model."
    )
    vocab_size: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None,
        ge=2,
        le=2**31,
        description="Send token ids below N instead of words, for exact prompt lengths.",
    )
    seed: int = Field(
        default_factory=lambda: random.getrandbits(31),
        description="For prompts and arrivals. Unset: a new one, so that no cache knows them.",
    )
    disable_ignore_eos: bool = Field(
        default=False, description="Let answers end early, for servers that refuse ignore_eos."
    )
    extra_body: Annotated[dict[str, Any], BeforeValidator(_json_object), Flag(metavar="JSON")] = (
        Field(default={}, description="Fields to add to each request, or to change in it.")
    )
    slo_ttft: Annotated[Seconds, Flag(metavar="SECONDS")] = Field(
        default=2, description="Goodput counts answers whose first token came within this."
    )
    slo_tpot: Annotated[Seconds, Flag(metavar="SECONDS")] = Field(
        default=0.1, description="Goodput counts answers whose mean token gap is within this."
    )
    timeout: Annotated[Seconds, Flag(metavar="SECONDS")] = Field(
        default=600, description="Time for one request, in all."
    )
    output_format: Annotated[Literal["table", "json"], AnyCase, Flag(aliases=("--format",))] = (
        Field(default="table", description="How the report is written.")
    )
    dry_run: bool = Field(default=False, description="Describe the load, and send nothing.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.model_fields_set.intersection(_SYNTHETIC if self.trace else _TRACED):
            problem = "is set by --trace; see --speedup and --length-scale"
            raise ValueError(f"{flag_name(name)} {problem if self.trace else 'needs --trace'}")
        if self.vocab_size and self.endpoint == "chat":
            raise ValueError("--vocab-size needs --endpoint completions: chat takes no token ids")
        if self.extra_body.get("stream", True) is not True or self.extra_body.get("n", 1) != 1:
            raise ValueError("--extra-body: only one streamed answer to a request can be timed")
        return self
