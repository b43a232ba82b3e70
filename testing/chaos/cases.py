"""The requests that clients send, and what is compared in their answers."""

import json
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

from testing.cluster import MODEL_NAME
from testing.schemas import reference_chain

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "<think>\n{% if 'Think' not in messages[-1].content %}</think>\n{% endif %}"
)
"""A random model cannot choose to reason, so the template decides by the question."""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "pattern": "^[a-z]{6,12}$"}, "n": {"enum": [1, 22]}},
    "required": ["city", "n"],
    "additionalProperties": False,
}
_LOOK = {"name": "look", "parameters": SCHEMA, "strict": True}
_TEXT = {"content", "reasoning_content", "text", "thinking", "delta", "token"}
_CALLS = {"name", "arguments", "partial_json", "city", "n"}
_ENDS = {"finish_reason", "stop_reason", "status", "completion_tokens", "output_tokens"}
_COMPARED = _TEXT | _CALLS | _ENDS

_FEATURES = {
    (CHAT, "tools"): {
        "tools": [{"type": "function", "function": _LOOK}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
    },
    (RESPONSES, "tools"): {
        "tools": [{"type": "function", **_LOOK}],
        "tool_choice": {"type": "function", "name": "look"},
    },
    (MESSAGES, "tools"): {
        "tools": [{"name": "look", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "tool", "name": "look"},
    },
    (CHAT, "schema"): {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    },
    (RESPONSES, "schema"): {
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}
    },
    (MESSAGES, "schema"): {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    (CHAT, "logprobs"): {"logprobs": True, "top_logprobs": 1},
    (CHAT, "sampling"): {"temperature": 1, "seed": 7, "frequency_penalty": 0.5},
    (MESSAGES, "reasoning"): {"thinking": {"type": "adaptive"}},
    (CHAT, "reasoning"): {},
    (RESPONSES, "reasoning"): {},
    **{(path, kind): {} for path in (CHAT, RESPONSES, MESSAGES) for kind in ("text", "long")},
}
_SIGNS = {
    "tools": ("arguments", "partial_json", "input.city"),
    "reasoning": ("reasoning_content", "thinking", "reasoning_text.text"),
    "logprobs": ("token",),
}
"""One of these must be in the answer, or the case would not test what it is named for."""


@dataclass
class Reply:
    """What an answer says, whatever its ids, its timing and the way in which it was cut up."""

    words: defaultdict = field(default_factory=lambda: defaultdict(str))
    """By their place in the reply or in its events."""
    logprobs: list = field(default_factory=list)
    error: str = ""

    def add(self, value, place=""):
        if isinstance(value, list):
            for each in value:
                self.add(each, place)
        elif isinstance(value, dict):
            if error := value.get("error") or (value.get("type") == "error" and value):
                self.error = self.error or json.dumps(error)
            kind = f"{place}.{value['type']}" if "type" in value else place
            for key, each in value.items():
                self.add(each, f"{kind}.{key}")
        elif place.endswith(".logprob"):
            self.logprobs.append(value)
        elif value not in (None, "") and place.rpartition(".")[2] in _COMPARED:
            self.words[place] += str(value)

    def equals(self, other):
        """Layouts add in different orders, which shows in the last digits of a logprob."""
        if (self.words, len(self.logprobs)) != (other.words, len(other.logprobs)):
            return False
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return all(math.isclose(ours, theirs, abs_tol=1e-3) for ours, theirs in pairs)


@dataclass
class Case:
    path: str
    kind: str
    body: dict
    unbroken: Reply | None = None

    def __str__(self):
        return f"{self.kind} at {self.path}{', streamed' * self.body['stream']}"

    def is_exercised_by(self, reply):
        signs = _SIGNS.get(self.kind, "")
        return any(place.endswith(signs) for place in reply.words)


def all_cases():
    """Each feature on each API that has it, both streamed and whole."""
    rng, cases = random.Random(0), []
    for (path, kind), fields in _FEATURES.items():
        question = "".join(rng.choices("etaoin shrdlu", k=700 if kind == "long" else 40))
        messages = [{"role": "user", "content": "Think. " * (kind == "reasoning") + question}]
        limit = 120 if kind in ("tools", "schema") else 24
        if path == RESPONSES:
            body = {"input": messages, "max_output_tokens": limit}
        else:
            body = {"messages": messages, "max_tokens": limit}
        body = {"model": MODEL_NAME, "temperature": 0} | body | fields
        cases += [Case(path, kind, body | {"stream": stream}) for stream in (True, False)]
    return cases


def hostile_bodies():
    """Chat bodies that must each be refused, at no cost to anyone else."""

    def chat(content="a", **fields):
        messages = [{"role": "user", "content": content}]
        return json.dumps({"model": MODEL_NAME, "messages": messages} | fields).encode()

    def with_schema(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        return chat(response_format=wanted)

    return {
        "half a body": chat()[:-9],
        "bytes that are no text": b'{"model": "\xff\xfe"}',
        "deep nesting": chat()[:-1] + b', "x": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
        "a million samples": chat(n=10**6),
        "a prompt of a megabyte": chat("a " * 2**19),
        "messages that are numbers": chat(messages=[1] * 50_000),
        "a pattern that is none": with_schema({"type": "string", "pattern": "("}),
        "a chain of references": with_schema(reference_chain()),
    }
