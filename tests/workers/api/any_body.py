"""Takes a body through all that a worker does before the engine, for generated inputs."""

import functools
from pathlib import Path

from pdcore.errors import ApiError
from testing.models import tiny_model
from workers.api.limits import parse_json_object
from workers.api.openai import ChatForm, CompletionForm
from workers.api.replies import encode_in_parts
from workers.api.samples import RequestContext, make_samples
from workers.api.sglang import GenerateForm
from workers.api.text import load_text
from workers.api.tokenize import tokenize
from workers.engine.jobs import StepOutput
from workers.messages import Token

PARSERS = ("hermes", "qwen3_coder", "llama3", "mistral")
_CONTEXT = RequestContext(4000, 4000, 8998, "", "")
_ARGUMENTS = {"a": "x", "b": [1]}


@functools.cache
def _text(parser):
    return load_text(Path(tiny_model()), 320, None, parser, "qwen3")


def _generate(form_type, fields, text):
    form = form_type(fields, text, "tiny")
    samples = make_samples(form.ask(_CONTEXT.context_length), text, _CONTEXT, form.id)
    answer = text.tools.call_format.write("f", _ARGUMENTS)
    for token in text.vocabulary.encode(answer, False, 1000):
        samples[0].record(StepOutput(Token(token)))
    return form.whole(samples[:1])


def serve_or_refuse(raw, parser="hermes"):
    """The number of routes that serve the body. Any error but a 4xx or a resume's 503 is raised."""
    text, served = _text(parser), 0
    routes = [functools.partial(_generate, f) for f in (ChatForm, CompletionForm, GenerateForm)]
    for route in (*routes, functools.partial(tokenize, context_length=_CONTEXT.context_length)):
        try:
            encode_in_parts(route(parse_json_object(raw), text))
            served += 1
        except ApiError as error:
            assert error.status == 400 or error.code == "resume_too_long"
            encode_in_parts(error.body())
    return served
