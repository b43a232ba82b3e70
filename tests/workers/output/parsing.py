"""Feeds a parser, and adds up what it gives as a client would."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from workers.output.calls import Tool
from workers.output.parser import Parser

_DATA = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdgate/parser-data")


def installed(path):
    assert (_DATA / path).exists(), f"{path} is not installed: run `make parser-data`"
    return _DATA / path


def add_special_tokens(folder, tokens):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tools_of(specs):
    functions = [spec["function"] for spec in specs]
    return {f["name"]: Tool(f["name"], f.get("parameters") or {}) for f in functions}


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list
    """The name and parsed arguments of each finished call."""
    streamed: list
    """The id, name and argument text of each call that a stream began."""


def parse(options, pieces, seed="reply"):
    parser, reasoning, text, streamed = Parser(options, seed), "", "", {}
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        if parser.done:
            break
        text += parser.feed(piece, final)
        thought, deltas = parser.take()
        reasoning += thought
        assert len({delta.position for delta in deltas}) == len(deltas)
        for delta in deltas:
            assert bool(delta.id) == (delta.position not in streamed)
            streamed.setdefault(delta.position, [delta.id, delta.name, ""])[2] += delta.arguments
    assert [tuple(call) for call in streamed.values() if _parses(call[2])] == parser.calls
    calls = [(call.name, json.loads(call.arguments)) for call in parser.calls]
    return Parsed(reasoning, text, calls, list(streamed.values()))


def _parses(arguments):
    try:
        json.loads(arguments)
    except ValueError:
        return False
    return True
