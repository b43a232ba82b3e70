"""The bodies of the generation routes, and their limits.

Unknown keys are ignored, since routers add their own. A key that asks for something we do not do
is refused by name.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from pdcore.errors import ApiError, bad_request
from pdcore.settings import Host, Port
from workers.grammar.fields import FIELDS as GRAMMAR_FIELDS
from workers.output.tool_fields import check_tool, read_tool_choice

MAX_SAMPLES = 128
MAX_CHOICES = 256
MAX_ALTERNATIVES = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_ROOM = 2**63 - 1

Prompt = str | list[int]

UNSUPPORTED = frozenset(
    {
        *("functions", "function_call", "web_search_options", "structural_tag", "stop_regex"),
        *("audio", "modalities", "image_data", "audio_data", "video_data", "documents"),
        *("input_embeds", "prompt_embeds", "return_hidden_states", "token_ids_logprob"),
        *("best_of", "use_beam_search", "length_penalty", "typical_p", "suffix", "prediction"),
        *("bad_words", "allowed_token_ids", "custom_logit_processor", "logits_processors"),
        *("lora_path", "session_params", "kv_transfer_params", "truncate_prompt_tokens"),
        *("chat_template", "prompt_logprobs", "thinking_token_budget"),
        *("return_tokens_as_token_ids", "logprob_token_ids", "return_routed_experts"),
    }
)
_CHAT_ONLY = frozenset({"tools", "tool_choice", "tool_calls", "reasoning_effort"})
"""These are refused wherever they are not a field."""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "best_of": (1,),
    "length_penalty": (1,),
    "typical_p": (1,),
}
"""These values ask for nothing, so they are accepted, as are null, false and empty values."""


def unsupported(param: str, what: str = "") -> ApiError:
    message = f"{param}: {what or 'this parameter'} is not supported"
    return bad_request(message, param, "unsupported_parameter")


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _as_prompts(value: Any) -> list[Prompt]:
    prompts = [value] if isinstance(value, str) or _is_ids(value) else value
    if not (isinstance(prompts, list) and all(isinstance(p, str) or _is_ids(p) for p in prompts)):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


def _any_of(*names: str) -> AliasChoices:
    """Accept OpenAI's, vLLM's and SGLang's names for a field. The first one present is used."""
    return AliasChoices(*names)


def _few_tokens(value: object) -> object:
    """pydantic checks a dict's length only after it has made an error for each bad entry."""
    if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"must have at most {MAX_LISTED_TOKENS} entries")
    return value


def _short_host(value: object) -> object:
    if isinstance(value, str) and len(value) > 255:
        raise ValueError("a host has at most 255 characters")
    return value


_OneOrMore = BeforeValidator(_listed)
_PerChoice = Field(max_length=MAX_CHOICES, fail_fast=True)
Prompts = Annotated[Any, AfterValidator(_as_prompts)]
Count = Annotated[int, Field(ge=0, le=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Name = Annotated[str, Field(max_length=256)]
Room = Annotated[int, Field(ge=1, le=MAX_ROOM)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]


class Schema(BaseModel):
    """The base of every object in a request body."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if name in UNSUPPORTED or (name in _CHAT_ONLY and name not in cls.model_fields):
                asks = value or type(value) in (int, float)
                if asks and value not in _NEUTRAL.get(name, ()):
                    raise unsupported(name)
        return {name: value for name, value in given.items() if value is not None}


class Options(Schema):
    """The sampling and stopping options, which are the same on every route."""

    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    max_tokens: Count | None = Field(
        default=None,
        validation_alias=_any_of("max_completion_tokens", "max_tokens", "max_new_tokens"),
    )
    min_tokens: Count = Field(default=0, validation_alias=_any_of("min_tokens", "min_new_tokens"))
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, validation_alias=_any_of("seed", "sampling_seed"))
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Bias], BeforeValidator(_few_tokens)] = {}
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), _OneOrMore] = []
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_LISTED_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    keep_stop: bool = Field(
        default=False, validation_alias=_any_of("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool = True


_OPTION_NAMES = [
    str(alias)
    for name, field in Options.model_fields.items()
    for alias in getattr(field.validation_alias, "choices", [name])
]


_NO_GRAMMAR: tuple[object, ...] = (None, False, "", [], {}, {"type": "text"})


class Resume(Schema):
    """What a client already has of an answer whose worker was lost. Only a router sends it."""

    output_ids: list[int] = Field(fail_fast=True)
    sent_chars: Count = 0
    cached_tokens: Count = 0
    id: Name = ""
    created: int = Field(default=0, ge=0, lt=2**63)

    @field_validator("sent_chars", mode="before")
    @classmethod
    def _content_only(cls, given: object) -> object:
        """A stream with reasoning or calls sends `{"content": N}`, which older workers refuse."""
        return given.get("content") if isinstance(given, dict) else given


class Body(Schema):
    """The fields that every generation route takes."""

    model: str = ""
    stream: bool = False
    rid: Annotated[list[Name], _PerChoice, _OneOrMore] = []
    cache_salt: Name = Field(default="", validation_alias=_any_of("cache_salt", "extra_key"))
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    bootstrap_host: Annotated[
        list[Annotated[Host, BeforeValidator(_short_host)]], _PerChoice, _OneOrMore
    ] = []
    bootstrap_port: Annotated[list[Port | None], _PerChoice, _OneOrMore] = []
    bootstrap_room: Annotated[list[Room], _PerChoice, _OneOrMore] = []
    resume: Resume | None = None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(Body, Options):
    """The fields that both of OpenAI's routes take."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class CompletionBody(OpenAIBody):
    """The body of `/v1/completions`."""

    prompt: Prompts
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: object) -> object:
        return None if value is False else value


class CalledFunction(Schema):
    name: Name
    arguments: str | dict[str, Any] = ""


class ToolCall(Schema):
    """A call in an earlier message of the assistant's."""

    id: Name = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    """One message of a chat."""

    role: Name
    content: str = ""
    name: Name = ""
    reasoning_content: str = Field(
        default="", validation_alias=_any_of("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: Name = ""

    _ROLES: ClassVar[tuple[str, ...]] = ("system", "user", "assistant", "tool")

    @field_validator("role")
    @classmethod
    def _known_role(cls, given: str) -> str:
        role = given.strip().lower().replace("developer", "system")
        if role == "function":
            raise unsupported("messages", "the role 'function', which 'tool' has replaced,")
        if role not in cls._ROLES:
            raise ValueError("must be system, developer, user, assistant or tool")
        return role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_defaults=True) | {"content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return message


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if "text" not in kind:
            raise unsupported("messages", f"content of type {kind[:40]!r}")
    raise ValueError('each part must be like {"type": "text", "text": "..."}')


class ChatBody(OpenAIBody):
    """The body of `/v1/chat/completions`."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False
    input_ids: Any = None
    tools: list[Annotated[dict[str, Any], AfterValidator(check_tool)]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name = ""
    enable_thinking: bool | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True

    @model_validator(mode="before")
    @classmethod
    def _read_other_switches(cls, given: Any) -> Any:
        """Anthropic's `thinking` and OpenRouter's `reasoning` objects set the same two fields."""
        implied: dict[str, object] = {}
        match given:
            case {"thinking": {"type": str(kind)}}:
                implied["enable_thinking"] = kind != "disabled"
            case {"reasoning": {"enabled": bool(enabled)}}:
                implied["enable_thinking"] = enabled
        match given:
            case {"reasoning": {"effort": str(effort)}}:
                implied["reasoning_effort"] = effort
        unset = {name: value for name, value in implied.items() if given.get(name) is None}
        return given | unset if unset else given

    @field_validator("messages", mode="before")
    @classmethod
    def _few_calls(cls, messages: object) -> object:
        if isinstance(messages, list):
            lists = (message.get("tool_calls") for message in messages if isinstance(message, dict))
            if sum(len(calls) for calls in lists if isinstance(calls, list)) > MAX_MESSAGES:
                raise ValueError(f"must have at most {MAX_MESSAGES} tool calls in all")
        return messages

    @field_validator("tool_choice")
    @classmethod
    def _known_choice(cls, choice: object) -> object:
        read_tool_choice(choice or "auto")
        return choice or "auto"

    @model_validator(mode="after")
    def _consistent(self) -> "ChatBody":
        for name in ("echo", "input_ids"):
            if getattr(self, name):
                raise unsupported(name, "on chat, this parameter")
        for name in ("tools", "documents"):
            if self.chat_template_kwargs.get(name):
                raise unsupported(f"chat_template_kwargs.{name}")
        if self.top_logprobs and not self.logprobs:
            raise bad_request("top_logprobs: needs logprobs to be true", "top_logprobs")
        return self


class TokenizeBody(BaseModel):
    """The body of `/tokenize`. With `messages` in place of `prompt`, it is also a chat body."""

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class GenerateBody(Body):
    """The body of `/generate`, SGLang's native route."""

    text: Prompts = None
    input_ids: Prompts = None
    sampling_params: Options = Options()
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in (*_OPTION_NAMES, *sorted(GRAMMAR_FIELDS)):
            value = given.get(name)
            if value is not None if name in _OPTION_NAMES else value not in _NO_GRAMMAR:
                raise bad_request(f"{name}: on /generate it goes inside sampling_params", name)
        return given
