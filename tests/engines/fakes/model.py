"""The fakes' model: a token is one character, and the KV of a text is its checksum."""

import random
import zlib
from dataclasses import dataclass

ALPHABET = 'abcdefghijklmnopqrstuvwxyz"\\é日🙂'
THINK, END_THINK, CALL, END, ANY = "\ue000\ue001\ue002\ue003\ue004"
"""Tokens for the markers. In a script, ANY stands for a letter that depends on the KV."""
_TAGS = {"<think>": THINK, "</think>": END_THINK}


def encode(prompt):
    """The ids of a text, of a list of ids or of a list of messages."""
    if isinstance(prompt, str):
        for tag, token in _TAGS.items():
            prompt = prompt.replace(tag, token)
        return [ord(character) for character in prompt]
    if isinstance(prompt[0], int):
        return list(prompt)
    text = "".join(f"<{message['role']}>{message['content']}</>" for message in prompt)
    return encode(text + "<assistant>")


def decode(ids):
    return "".join(map(chr, ids)).translate({ord(token): tag for tag, token in _TAGS.items()})


def kv_of(ids, before=0):
    return zlib.crc32(decode(ids).encode(), before)


@dataclass
class Output:
    text: str
    finish: str
    tokens: int
    """With those of a stop string, which `text` leaves out."""


def generate(kv, limit, options, script=""):
    """Continues whatever `kv` is the KV of, be that the request's prompt or not."""
    stop = options.get("stop") or []
    stops = [stop] if isinstance(stop, str) else stop
    noise = random.Random(options.get("seed"))
    text = ""
    while len(text) < limit:
        draw = noise.getrandbits(32) if options.get("temperature", 1) else 0
        token = script[len(text) : len(text) + 1] or ANY
        if token == END:
            return Output(text, "stop", len(text) + 1)
        text += ALPHABET[(kv + draw) % len(ALPHABET)] if token == ANY else token
        kv = kv_of(encode(text[-1]), kv)
        if ord(text[-1]) in (options.get("stop_token_ids") or ()):
            return Output(text[:-1], "stop", len(text))
        if found := next((stop for stop in stops if text.endswith(stop)), None):
            return Output(text.removesuffix(found), "stop", len(text))
    return Output(text, "length", len(text))


class Reference:
    """What transformers is to a real engine; see `testing.models.Reference`."""

    encode, decode = staticmethod(encode), staticmethod(decode)

    def greedy(self, prompt, max_tokens, ignore_eos=False):
        return encode(self.text(prompt, max_tokens))

    def text(self, prompt, max_tokens, ignore_eos=False):
        return generate(kv_of(encode(prompt)), max_tokens, {"temperature": 0}).text
