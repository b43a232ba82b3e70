"""Converts text to token ids, and each token id to its bytes."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, pre_tokenizers

_SLICE_CHARS = 2**16
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_alphabet()


class Vocabulary:
    """A model's tokenizer. Output is decoded from bytes, so a token needs no context."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        """The model's vocabulary size, which is often padded beyond the tokenizer's."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, spec in added.items() if spec.special)
        self._special_names = [(added[token].content, token) for token in self.special]
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._pieces: dict[int, bytes] = {}

    def to_json(self) -> str:
        """The tokenizer, in the format of `tokenizer.json`."""
        source: str = self._tokenizer.to_str()
        return source

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def special_tokens_in(self, texts: Iterable[str]) -> frozenset[int]:
        """The special tokens that are spelled somewhere in these texts."""
        joined = "\0".join(texts)
        return frozenset(token for name, token in self._special_names if joined and name in joined)

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """The text's ids, or None if there are more than twice `limit`.

        Tokenizing takes hundreds of bytes for each token, so a text that may be far too long is
        first counted in slices.
        """
        if len(text) > 6 * limit or len(text.encode()) > 6 * limit:
            count, size = 0, min(16 * limit, _SLICE_CHARS)
            for start in range(0, len(text), size):
                count += len(self._encode(text[start : start + size], False))
                if count > 2 * limit:
                    return None
        encoding = self._encode(text, add_special_tokens)
        return encoding.ids if len(encoding) <= 2 * limit else None

    def _encode(self, text: str, add_special_tokens: bool) -> Encoding:
        # Unlike `encode`, the batch form releases the interpreter's lock.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, ids: list[int]) -> str:
        """Decode a whole prompt, special tokens included."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def piece(self, token: int) -> bytes:
        """What a token adds to the text before it. It may be part of a character."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def _find_piece(self, token: int) -> bytes:
        if (written := self._tokenizer.id_to_token(token)) is None:
            return b""
        if "ByteLevel" in self._steps and all(letter in _ALPHABET for letter in written):
            return bytes(_ALPHABET[letter] for letter in written)
        if "ByteFallback" in self._steps and (byte := _BYTE_TOKEN.fullmatch(written)):
            return bytes.fromhex(byte[1])
        # SentencePiece drops the space that starts a text, so see what a second copy adds.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def name(self, token: int) -> str:
        """How a token appears among logprobs. Part of a character is spelled as OpenAI does."""
        piece = self.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def load_tokenizer(
    path: Path, config: dict[str, Any], family: str, special_tokens: list[str]
) -> Tokenizer:
    """Read `tokenizer.json`, and amend it from `tokenizer_config.json` as transformers does."""
    # A request has one text to encode, and a pool of threads would take cores from the ranks.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    sentencepiece = getattr(tokenizer.model, "byte_fallback", False)
    if family == "llama" and sentencepiece and "Llama" in config.get("tokenizer_class", ""):
        # Older files put a space after every special token, which only `legacy` asks for.
        scheme = "always" if config.get("legacy") else "first"
        scheme = "never" if config.get("add_prefix_space") is False else scheme
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    added = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    for _, spec in added:
        flags = {flag: spec[flag] for flag in _TOKEN_FLAGS if flag in spec}
        tokenizer.add_tokens([AddedToken(spec["content"], **flags)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special_tokens if token not in known])
    return tokenizer
