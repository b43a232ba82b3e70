"""`/tokenize`, in vLLM's and SGLang's shape: the tokens that a request's prompt would have."""

from pdcore.bodies import validate
from pdcore.errors import bad_request
from workers.api.forms import Json
from workers.api.limits import prompt_overflow, text_limit
from workers.api.openai import ChatForm
from workers.api.schemas import TokenizeBody
from workers.api.text import Text

_MIN_COUNT_LIMIT = 2**17
"""`Vocabulary.encode` counts up to twice its limit."""


def tokenize(fields: Json, text: Text, context_length: int) -> Json:
    """Answer `/tokenize`. An over-long prompt is counted too, so that a client can shorten it."""
    body = validate(TokenizeBody, fields)
    if (body.prompt is None) == (fields.get("messages") is None):
        raise bad_request("prompt: give either prompt or messages", "prompt")
    prompt, param, add_special_tokens = body.prompt, "prompt", body.add_special_tokens
    if prompt is None:
        request = ChatForm(fields, text, "").ask(context_length)
        prompt, param = str(request.prompts[0]), "messages"
        add_special_tokens = request.add_special_tokens
    ids = None
    if len(prompt) <= text_limit(context_length):
        limit = max(_MIN_COUNT_LIMIT, context_length)
        ids = text.vocabulary.encode(prompt, add_special_tokens, limit)
    if ids is None:
        raise prompt_overflow(param, None, context_length)
    names = list(map(text.vocabulary.name, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": context_length, "tokens": ids, "token_strs": names}
