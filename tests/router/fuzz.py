"""A coverage-guided fuzzer for the router's parsers. Any exception that escapes is a fault.

pip install atheris && python -m tests.router.fuzz -max_total_time=60
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["router", "pdcore"]):
    from pdcore.errors import ApiError
    from router.client_apis import CLIENT_APIS
    from router.client_apis.relayed import api_of
    from router.dialects.errors import hidden_failure, read_failure
    from router.server.batches import Batch, Joiner
    from router.server.prompts import prompt_of
    from router.stream.events import MalformedReply
    from tests.router.puppets import DONE, USAGE, chunk, event
    from tests.router.stream.test_relay import Run
    from tests.router.test_upstream import REPLIES, in_pieces, outcome_of

REQUEST = {
    "model": "m",
    "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "\ud83c"}]}],
    "sampling_params": {"n": 2, "sampling_seed": 1},
    "max_tokens": 2,
    "n": 2,
    "stream": True,
}
BATCHES = {"prompt": ["a", "b"], "text": ["a", "b"]}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
STREAM = event(chunk("a", chat=True, token_ids=[1])) + event(
    chunk("", chat=True, tool_calls=[CALL])
)
STREAM += event(chunk("", "stop", chat=True) | {"usage": USAGE})


def request(data, size):
    for api in CLIENT_APIS.values():
        with contextlib.suppress(ApiError):
            body = api.read(data, {}).body
            batch = Batch.of(body) if api_of(body).task == "generate" else None
            for sample in batch.split()[:2] if batch else [body]:
                prompt_of(sample)
                sample.parts({"a": 1})


def reply(data, size):
    outcome_of(in_pieces(data, size))


def stream(data, size):
    Run(in_pieces(data, size)).progress.read()


def answer(data, size):
    read_failure("decode", "http://d:1", 200 + size, hidden_failure(data) or data)
    for api in CLIENT_APIS.values():
        asked = api.read(json.dumps(REQUEST).encode(), {})
        joiner, translator = Joiner(asked.body.route, 2), asked.translator
        with contextlib.suppress(MalformedReply):
            if translator and data.startswith(b"data"):
                translator.events(data + b"\n\n")
                translator.end()
            elif translator:
                translator.whole(data)
            else:
                joiner.events(0, data)
                joiner.whole([data, data])


WHOLE = {"choices": [{"message": {"content": "a", "tool_calls": [CALL]}}], "usage": USAGE}
SEEDS = {
    request: [json.dumps(REQUEST | more).encode() for more in ({}, BATCHES)],
    reply: REPLIES,
    stream: [STREAM + DONE],
    answer: [STREAM, json.dumps(WHOLE).encode(), b'{"error": {"message": "x", "code": 500}}'],
}


def one_input(data):
    """The first byte chooses a parser, and the second how the rest is split."""
    if len(data) > 2:
        list(SEEDS)[data[0] % len(SEEDS)](data[2:], data[1] + 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seeds in enumerate(SEEDS.values()):
            for index, seed in enumerate(seeds):
                Path(corpus, f"{number}-{index}").write_bytes(bytes([number, 200]) + seed)
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()
