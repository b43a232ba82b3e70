"""Splitting prompt lists and `n` into single samples, and joining their answers into one."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from pdcore.errors import bad_request
from router.client_apis.relayed import RELAYED, api_of
from router.placement.requests import Placement
from router.request.bodies import Body, Route
from router.request.calls import Sink
from router.server.prompts import is_batch, prompt_field
from router.stream.events import Splitter, as_event, data_of, fields_of, objects_of, value_of

MAX_SAMPLES = 128
"""The largest `n`."""
MAX_CHOICES = 256
"""The largest product of prompts and `n`."""
MAX_COPIED_BYTES = 2**23
"""The largest product of `n` and the size of `sampling_params`, which each sample gets anew."""

_FOR_EACH_PROMPT = (
    *("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num", "lora_path"),
    *("image_data", "audio_data", "video_data", "token_ids_logprob", "custom_logit_processor"),
    *("extra_key", "cache_salt", "priority", "return_hidden_states"),
)
"""Fields that SGLang takes as a list with one entry for each prompt of a batch."""
_SEEDS = ("seed", "sampling_seed")
_RANDOM = -1
"""Engines take this seed to mean that there is none."""


def _options(body: Body) -> Body:
    """The part of a body that holds `n` and the seed."""
    if not (field := api_of(body).options_field):
        return body
    options: Any = body.get(field, dict[str, Raw] | list[dict[str, Raw]], {})
    return Body(body.route, (options or [{}])[0] if isinstance(options, list) else options)


class Batch:
    """A request for several choices, or with its one prompt in a list."""

    def __init__(self, body: Body, field: str, prompts: list[Raw] | None, n: int) -> None:
        self._body, self._field, self._prompts, self.n = body, field, prompts, n
        self.size = n * (len(prompts) if prompts else 1)
        if self.size > MAX_CHOICES:
            message = f"{field}: prompts times n is over the limit of {MAX_CHOICES}"
            raise bad_request(message, field)

    @classmethod
    def of(cls, body: Body) -> "Batch | None":
        """None for a single sample. Raises ApiError."""
        field, n = prompt_field(body), _options(body).get("n", int, 1)
        if not 1 <= n <= MAX_SAMPLES:
            raise bad_request(f"n: must be from 1 to the limit of {MAX_SAMPLES}", "n")
        if is_batch(body, field):
            return cls(body, field, body.entries(field, MAX_CHOICES), n)
        return cls(body, field, None, n) if n > 1 else None

    def split(self) -> list[Body]:
        """The single samples, in the order of their choices."""
        body = self._body
        if self.n > 1 and (
            body.asks_for("use_beam_search") or body.get("best_of", int, 1) > self.n
        ):
            message = "n: best_of and beam search compare samples, which run on separate workers"
            raise bad_request(message, "n", "unsupported_parameter")
        options = memoryview(body.fields.get("sampling_params", b"{"))
        is_shared = options[0] != ord("[")
        copied = len(options) * (self.size if is_shared else self.n)
        if self.n > 1 and copied > MAX_COPIED_BYTES:
            message = (
                f"sampling_params: its size times the samples is over {MAX_COPIED_BYTES} bytes"
            )
            raise bad_request(message, "sampling_params")
        return [sample for single in self._singles() for sample in self._samples(single)]

    def _singles(self) -> Iterator[Body]:
        body, prompts = self._body, self._prompts
        if prompts is None:
            yield body
            return
        columns = {self._field: prompts}
        for name in _FOR_EACH_PROMPT:
            if name in body.fields and memoryview(body.fields[name])[0] == ord("["):
                columns[name] = body.entries(name, MAX_CHOICES)
                if len(columns[name]) != len(prompts):
                    raise bad_request(f"{name}: needs one entry for each prompt", name)
        for index in range(len(prompts)):
            single = body.edited({name: column[index] for name, column in columns.items()})
            n = _options(single).get("n", int, 1) if "sampling_params" in columns else self.n
            if is_batch(single, self._field) or n != self.n:
                message = f"{self._field}: each entry must be one prompt, and all need the same n"
                raise bad_request(message, self._field)
            yield single

    def _samples(self, single: Body) -> Iterator[Body]:
        if self.n == 1:
            yield single.edited({}, ["rid"])
            return
        options = _options(single)
        seeds = {name: options.get(name, int, 0) for name in _SEEDS if options.asks_for(name)}
        for index in range(self.n):
            put = {name: seed if seed == _RANDOM else seed + index for name, seed in seeds.items()}
            sample = options.edited(put, ["n", "best_of", "rid"])
            field = api_of(single).options_field
            yield single.edited({field: sample.fields}, ["rid"]) if field else sample


class Joiner:
    """Gives the samples' answers one id, their own indexes and one usage. Raises MalformedReply."""

    def __init__(self, route: Route, n: int) -> None:
        self._has_choices, self._n = RELAYED[route].has_choices, n
        self._identity: dict[str, Any] | None = None
        self._usages: dict[int, Any] = {}
        self._usage_event: dict[str, Any] | None = None

    def whole(self, replies: list[bytes]) -> bytes:
        if not self._has_choices:
            return b"[%b]" % b",".join(replies)
        parts = [self._renumbered(index, fields_of(data)) for index, data in enumerate(replies)]
        choices = [choice for part in parts for choice in part["choices"]]
        return msgspec.json.encode(parts[0] | {"choices": choices, "usage": self._usage()})

    def events(self, index: int, events: bytes) -> bytes:
        joined = b""
        for data in filter(None, map(data_of, Splitter().feed(events))):
            fields = fields_of(data)
            if not self._has_choices:
                fields["index"] = index
            elif not self._renumbered(index, fields)["choices"] and index in self._usages:
                self._usage_event = fields
                continue
            joined += as_event(msgspec.json.encode(fields))
        return joined

    def last_events(self) -> bytes:
        if self._usage_event is None:
            return b""
        return as_event(msgspec.json.encode(self._usage_event | {"usage": self._usage()}))

    def _renumbered(self, index: int, fields: dict[str, Any]) -> dict[str, Any]:
        if self._identity is None:
            self._identity = {name: fields[name] for name in ("id", "created") if name in fields}
        if isinstance(usage := value_of(fields.get("usage", b"null")), dict):
            self._usages[index] = usage
        choices = objects_of(fields.get("choices", b"[]"))
        fields.update(self._identity, choices=[choice | {"index": index} for choice in choices])
        return fields

    def _usage(self) -> dict[str, Any] | None:
        """A prompt counts once, however many samples it has."""
        total: dict[str, Any] = {}
        for index, usage in sorted(self._usages.items()):
            first = index % self._n == 0
            _add(total, {k: v for k, v in usage.items() if first or not k.startswith("prompt")})
        if "total_tokens" in total:
            counts = (total.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
            total["total_tokens"] = sum(counts)
        return total or None


def _add(total: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        have = total.get(name)
        if isinstance(have, dict) and isinstance(value, dict):
            _add(have, value)
        elif isinstance(have, int) and isinstance(value, int):
            total[name] = have + value
        elif have is None:
            total[name] = value


class SampleSink:
    """Passes one sample's events into the stream of its batch."""

    def __init__(self, joiner: Joiner, index: int, sink: Sink) -> None:
        self._joiner, self._index, self._sink = joiner, index, sink

    def begin(self, booking: Placement) -> None:
        self._sink.begin(booking)

    def send(self, events: bytes) -> bool:
        joined = self._joiner.events(self._index, events)
        return self._sink.send(joined) if joined else True

    def when_drained(self, resume: Callable[[], None]) -> None:
        self._sink.when_drained(resume)

    def stay_open(self) -> None:
        self._sink.stay_open()
