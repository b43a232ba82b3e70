"""Turns a chat body into its prompt, its grammar and the options for parsing its answer."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from pdcore.errors import ApiError, bad_request
from workers.api.forms import Json
from workers.api.limits import TextBudget, parse_json_object, prompt_overflow, text_limit
from workers.api.schemas import ChatBody
from workers.api.template import ChatTemplate, PromptTooLong
from workers.api.text import Text
from workers.grammar.spec import Grammar, OneOf, Reasoning
from workers.output.calls import Tool
from workers.output.formats import harmony
from workers.output.parser import ParserOptions
from workers.output.tool_fields import read_tool_choice

_THINKING_SWITCHES = ("enable_thinking", "thinking")
"""Templates know the same switch by one of these names."""


@dataclass(frozen=True, slots=True)
class ChatPlan:
    """How to generate and read the answer to one chat request."""

    prompt: str
    grammar: Grammar | None
    parsing: ParserOptions | None


def plan_chat(body: ChatBody, answer: Grammar | None, text: Text, context_length: int) -> ChatPlan:
    """Plan a chat. `answer` is the grammar that the request asks for, if any. Raises ApiError."""
    prompt = _render(body, text, context_length)
    tools, required = _callable_tools(body)
    if isinstance(text.tools.call_format, harmony.Harmony):
        return _plan_harmony(body, prompt, tools, required, answer, text)
    reasoning = _reasoning(body, prompt, text.reasoning)
    grammar = _grammar(body, tools, required, answer, text)
    parsing = ParserOptions(
        reasoning if body.separate_reasoning or tools else None,
        text.tools.call_format if tools else None,
        {tool.name: tool for tool in tools},
        single_call=not body.parallel_tool_calls,
        enforced=grammar is not None,
        structured=answer is not None and not required,
        reasoning_as_text=not body.separate_reasoning,
    )
    if grammar:
        grammar = Grammar(grammar.answer, grammar.param, reasoning)
    return ChatPlan(prompt, grammar, parsing if parsing.reasoning or tools else None)


def _plan_harmony(
    body: ChatBody,
    prompt: str,
    tools: list[Tool],
    required: bool,
    answer: Grammar | None,
    text: Text,
) -> ChatPlan:
    """Harmony's answers are always parsed, since even plain text comes with a header."""
    if body.continue_final_message:  # The prompt ends inside the final message.
        if required:
            message = "tool_choice: this model cannot make a call with continue_final_message"
            raise bad_request(message, "tool_choice")
        return ChatPlan(prompt, answer, None)
    if grammar := _grammar(body, tools, required, answer, text):
        grammar = Grammar(harmony.after_reasoning(grammar.answer), grammar.param)
    parsing = ParserOptions(
        tools={tool.name: tool for tool in tools},
        single_call=not body.parallel_tool_calls,
        enforced=grammar is not None,
        reasoning_as_text=not (body.separate_reasoning and text.reasoning),
        harmony=True,
    )
    return ChatPlan(prompt, grammar, parsing)


def _render(body: ChatBody, text: Text, context_length: int) -> str:
    # A model that is shown tools may call them, whatever `tool_choice` says.
    tools = [] if body.tool_choice == "none" else body.tools
    uses_tools = tools or any(message.tool_calls for message in body.messages)
    template = (uses_tools and text.tool_template) or text.template
    if template is None:
        message = "messages: this model has no chat template; use /v1/completions"
        raise bad_request(message, "messages")
    messages = [message.for_template() for message in body.messages]
    budget = TextBudget(context_length)
    budget.spend(tools, "tools")
    budget.spend(body.chat_template_kwargs, "chat_template_kwargs")
    budget.spend(messages, "messages")
    _complete_history(messages)
    messages, tools = text.tools.prepare(messages, tools)
    variables = _variables(body) | {"tools": tools or None}
    if effort := body.reasoning_effort:
        if isinstance(text.tools.call_format, harmony.Harmony):
            effort = harmony.EFFORTS.get(effort, effort)
        # Agents always send an effort, and a template may refuse a name that it does not know.
        with suppress(ApiError):
            with_effort = {"reasoning_effort": effort} | variables
            return _apply(template, body, messages, with_effort, context_length)
    return _apply(template, body, messages, variables, context_length)


def _apply(
    template: ChatTemplate, body: ChatBody, messages: list[Json], variables: Json, context: int
) -> str:
    limit = text_limit(context)
    try:
        if not body.continue_final_message:
            return template.render(messages, variables, body.add_generation_prompt, limit)
        if body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
            message = "continue_final_message: cannot be used with add_generation_prompt"
            raise bad_request(message, "continue_final_message")
        return template.render_unfinished(messages, variables, limit)
    except PromptTooLong:
        raise prompt_overflow("messages", None, context) from None


def _complete_history(messages: list[Json]) -> None:
    """Templates want a call's arguments as an object, and some want a result's function name."""
    names: dict[str, str] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = _arguments(function["arguments"])
            names[call["id"]] = function["name"]
        if message["role"] == "tool" and (name := names.get(message.get("tool_call_id", ""))):
            message.setdefault("name", name)


def _arguments(given: str | Json) -> Json:
    if isinstance(given, dict):
        return given
    try:
        return parse_json_object(given.strip().encode() or b"{}")
    except ApiError:
        # Clients send back a call that was cut short. A 400 would end their conversation for good.
        return {"invalid_json": given}


def _variables(body: ChatBody) -> Json:
    """The template's variables. Those in `chat_template_kwargs` win over the body's fields."""
    given, effort = body.chat_template_kwargs, body.reasoning_effort
    switches = [*map(given.get, _THINKING_SWITCHES), body.enable_thinking]
    switches.append(effort != "none" if effort else None)
    thinks = next((switch for switch in switches if isinstance(switch, bool)), None)
    variables: Json = {} if thinks is None else dict.fromkeys(_THINKING_SWITCHES, thinks)
    return variables | given


def _reasoning(body: ChatBody, prompt: str, markers: Reasoning | None) -> Reasoning | None:
    """The reasoning that the answer may start with. None if the prompt is already past it."""
    if markers is None:
        return None
    if body.continue_final_message and (begun := body.messages[-1].content.strip()):
        opened = begun.startswith(markers.start) and markers.end not in begun
    elif not (opened := prompt.rstrip().endswith(markers.start + markers.label)):
        return None if prompt.rstrip().endswith(markers.end) else markers
    return msgspec.structs.replace(markers, opened=True) if opened else None


def _callable_tools(body: ChatBody) -> tuple[list[Tool], bool]:
    """The tools that the answer may call, and whether it must call one."""
    tools: dict[str, Tool] = {}
    for function in (tool["function"] for tool in body.tools):
        name = function["name"]
        tools[name] = Tool(name, function.get("parameters") or {}, function.get("strict") is True)
    mode, names = read_tool_choice(body.tool_choice)
    if missing := [name for name in names or () if name not in tools]:
        raise bad_request(f"tool_choice: tools has no {missing[0][:200]!r}", "tool_choice")
    chosen = [tools[name] for name in dict.fromkeys(tools if names is None else names)]
    if mode == "required" and not chosen:
        raise bad_request("tool_choice: a call is required, but there are no tools", "tool_choice")
    return [] if mode == "none" else chosen, mode == "required"


def _grammar(
    body: ChatBody, tools: list[Tool], required: bool, answer: Grammar | None, text: Text
) -> Grammar | None:
    call_format = text.tools.call_format
    if answer:
        answer = Grammar(call_format.as_answer(answer.answer), answer.param)
    if not tools:
        return answer
    named = isinstance(body.tool_choice, dict) and "function" in body.tool_choice
    single = named or not body.parallel_tool_calls
    if required:
        return Grammar(call_format.only_calls(tools, single), "tools")
    if answer:
        return Grammar(
            OneOf((call_format.marked_calls(tools, single), answer.answer)), answer.param
        )
    if any(tool.strict for tool in tools):
        return Grammar(call_format.text_and_calls(tools, single), "tools")
    return None
