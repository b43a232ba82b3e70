"""Loads a model's tokenizer, chat template, end tokens and sampling defaults from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pdcore.errors import FatalError, describe, first_problem
from workers.api.schemas import Options
from workers.api.template import ChatTemplate
from workers.api.vocabulary import Vocabulary, load_tokenizer

_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True, slots=True)
class Text:
    """Everything about a model that the API needs to turn text into tokens and back."""

    vocabulary: Vocabulary
    template: ChatTemplate | None
    end_ids: frozenset[int]
    """The tokens with which the model ends an answer."""
    defaults: Options
    """The values for options that a request leaves out."""


def load_text(model_dir: Path, vocab_size: int) -> Text:
    """Raises FatalError if the folder's files cannot be used."""
    model = _read(model_dir / "config.json")
    config = _read(model_dir / "tokenizer_config.json")
    generation = _read(model_dir / "generation_config.json") or model
    try:
        special = _special_tokens(_read(model_dir / "special_tokens_map.json") | config)
        family = model.get("model_type", "")
        tokenizer = load_tokenizer(
            model_dir / "tokenizer.json", config, family, [*special.values()]
        )
        vocabulary = Vocabulary(tokenizer, vocab_size)
        source = _template_source(model_dir, config)
        return Text(
            vocabulary,
            ChatTemplate(source, special) if source else None,
            _end_ids(generation.get("eos_token_id"), special.get("eos_token"), vocabulary),
            _defaults(generation),
        )
    except FatalError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        problem = describe(error)
        raise FatalError(f"the tokenizer or template in {model_dir} is broken: {problem}") from None


def _read(path: Path) -> dict[str, Any]:
    """Read a JSON file. A missing file counts as empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise FatalError(f"cannot read {path}: {describe(error)}") from None


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    given = {f"{kind}_token": config.get(f"{kind}_token") for kind in _SPECIAL_TOKENS}
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in given.items()
        if token
    }


def _template_source(model_dir: Path, config: dict[str, Any]) -> str | None:
    if (file := model_dir / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    source = config.get("chat_template")
    if isinstance(source, list):
        return next((item["template"] for item in source if item["name"] == "default"), None)
    return source


def _end_ids(
    listed: int | list[int] | None, eos_token: str | None, vocabulary: Vocabulary
) -> frozenset[int]:
    """Fine-tunes often name their end-of-turn token in only one of the two places."""
    named = vocabulary.id_of(eos_token) if eos_token else None
    ids = [*listed, named] if isinstance(listed, list) else [listed, named]
    return frozenset(i for i in ids if i is not None and 0 <= i < vocabulary.size)


def _defaults(generation: dict[str, Any]) -> Options:
    given = {name: generation.get(name) for name in _DEFAULTS}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise FatalError(f"generation_config.json: {field}: {problem}") from None
