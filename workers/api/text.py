"""Loads a model's tokenizer, chat template, end tokens and sampling defaults from its folder."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from pydantic import ValidationError

from pdcore.errors import FatalError, describe, first_problem
from workers.api.schemas import Options
from workers.api.template import ChatTemplate
from workers.api.vocabulary import Vocabulary, load_tokenizer
from workers.grammar.spec import Reasoning
from workers.output.detection import formats_of
from workers.output.formats.base import CallFormat
from workers.output.history import ToolSupport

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
    tools: ToolSupport = field(default_factory=ToolSupport)
    reasoning: Reasoning | None = None
    """The markers around the model's reasoning, if it has any."""
    tool_template: ChatTemplate | None = None
    """Some models have a second template, for conversations with tools."""

    @property
    def template_fingerprint(self) -> str:
        """A short digest of the templates in use."""
        sources = [template.source for template in (self.template, self.tool_template) if template]
        return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:12]


def load_text(
    model_dir: Path,
    vocab_size: int,
    chat_template: str | None = None,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Text:
    """Load a model's `Text`. Raises FatalError if a file or one of the three flags is unusable."""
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
        template: ChatTemplate | None
        if chat_template:
            template, tool_template = _template_from_flag(chat_template, special), None
        else:
            sources = (
                _template_source(model_dir, config, name) for name in ("default", "tool_use")
            )
            template, tool_template = (ChatTemplate(s, special) if s else None for s in sources)
        listed = generation.get("eos_token_id"), model.get("eos_token_id")
        call_format, reasoning = formats_of(
            "".join(each.source for each in (template, tool_template) if each),
            lambda marker: vocabulary.id_of(marker) is not None,
            tool_call_parser,
            reasoning_parser,
        )
        endings = [special.get("eos_token"), *(call_format.end_markers if call_format else ())]
        return Text(
            vocabulary,
            template,
            _end_ids(listed, endings, vocabulary),
            _defaults(generation),
            _tool_support(tool_template or template, call_format),
            reasoning,
            tool_template,
        )
    except FatalError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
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


def _template_source(model_dir: Path, config: dict[str, Any], name: str) -> str | None:
    is_default = name == "default"
    file = "chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"
    if (model_dir / file).is_file():
        return (model_dir / file).read_text(encoding="utf-8-sig")
    source = config.get("chat_template")
    if isinstance(source, list):
        return next((item["template"] for item in source if item["name"] == name), None)
    return source if is_default else None


def _template_from_flag(path: str, special: dict[str, str]) -> ChatTemplate:
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
        template = ChatTemplate(source, special)
    except (OSError, UnicodeError, TemplateError) as error:
        problem = f"is not a readable Jinja file in UTF-8: {describe(error)}"
        raise FatalError(f"--chat-template {path} {problem}") from None
    if "messages" not in source or "{{" not in source:
        raise FatalError(f"--chat-template {path} is not a Jinja template that uses `messages`")
    return template


def _tool_support(template: ChatTemplate | None, call_format: CallFormat | None) -> ToolSupport:
    if template is None:
        return ToolSupport()
    return ToolSupport.probe(
        lambda messages, tools: template.render(messages, {"tools": tools}, True), call_format
    )


def _end_ids(
    listed: Iterable[int | list[int] | None], names: list[str | None], vocabulary: Vocabulary
) -> frozenset[int]:
    """Fine-tunes often name their end-of-turn token in only one of the three files."""
    ids = [vocabulary.id_of(name) for name in names if name]
    for entry in listed:
        ids += entry if isinstance(entry, list) else [entry]
    return frozenset(i for i in ids if i is not None and 0 <= i < vocabulary.size)


def _defaults(generation: dict[str, Any]) -> Options:
    given = {name: generation.get(name) for name in _DEFAULTS}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise FatalError(f"generation_config.json: {name}: {problem}") from None
