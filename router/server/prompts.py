"""Where a body keeps its prompt, whether that is a batch, and how placement sees it."""

import re
from itertools import islice
from zlib import crc32

from pdcore.errors import bad_request
from router.client_apis.relayed import api_of
from router.placement.prefixes import Prompt
from router.request.bodies import Body

_SALTS = frozenset({"cache_salt", "extra_key", "lora_path", "chat_template_kwargs"})
"""Equal prompts share no KV unless these are equal too."""

BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000
_SMALLEST_WITH_MEDIA = 2**16
_MOST_MEDIA = 4096
_MEDIA = re.compile(
    rb'_url"(?<="(?:image|video|audio)_url")\s*+:\s*+'
    rb'(?:\{\s*+(?:"detail"\s*+:\s*+(?:"\w*+"|null)\s*+,\s*+)?"url"\s*+:\s*+)?'
    rb'"data:[^";]{0,100}+;[^"]*+'
)
"""A media part's data: URL. Text cannot imitate one, since JSON escapes the quotes in a string."""
_BATCH = re.compile(rb'\[\s*+["\[]')
_IDS = re.compile(rb"\[\s*+\d")


def prompt_field(body: Body) -> str:
    names = api_of(body).prompt_fields
    for name in names:
        if name in body.fields:
            return name
    raise bad_request(f"{names[0]}: this field is required", names[0])


def is_batch(body: Body, name: str) -> bool:
    return name in ("prompt", "text", "input_ids") and bool(
        _BATCH.match(memoryview(body.fields[name]))
    )


def prompt_of(body: Body) -> Prompt:
    """This hashes the prompt's JSON as it is, since decoding it would make a copy."""
    if api_of(body).task != "generate":  # it is only load, and leaves nothing in a cache
        return Prompt([], body.size, body.size // BYTES_PER_TOKEN + 1)
    text = memoryview(body.fields[prompt_field(body)])
    tokens, salt = len(text) // BYTES_PER_TOKEN, 0
    if _IDS.match(text):
        sample = bytes(text[:1024])
        tokens = (sample.count(b",") + 1) * len(text) // len(sample)
    elif len(text) > _SMALLEST_WITH_MEDIA and api_of(body).has_messages:
        for media in islice(_MEDIA.finditer(text), _MOST_MEDIA):
            tokens += _TOKENS_PER_IMAGE - (media.end() - media.start()) // BYTES_PER_TOKEN
    if not _SALTS.isdisjoint(body.fields):
        for name in sorted(_SALTS.intersection(body.fields)):
            salt = crc32(memoryview(body.fields[name]), salt)
    if "tools" in body.fields:  # chat templates put them first, so they are cached like a prefix
        tools = memoryview(body.fields["tools"])
        return Prompt.of(text, tokens + len(tools) // BYTES_PER_TOKEN, salt, tools)
    return Prompt.of(text, tokens, salt)
