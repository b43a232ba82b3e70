"""The APIs that workers speak themselves, which the router relays byte for byte."""

from collections.abc import Mapping
from dataclasses import dataclass

from router.client_apis.base import ClientApi, ClientRequest
from router.placement.requests import Task
from router.request.bodies import Body, Route


@dataclass(frozen=True)
class RelayedApi(ClientApi):
    """Its fields say how the API's requests and replies are laid out."""

    path: Route
    prompt_fields: tuple[str, ...]
    """The fields that can hold the prompt. The first is the usual one. Only generation has any."""
    scoring_fields: tuple[str, ...] = ()
    """A request that sets all of these wants the logprobs of its prompt."""
    has_messages: bool = False
    """The prompt is a list of messages, to which the worker applies a chat template."""
    has_choices: bool = True
    """A reply lists its samples as `choices`. Otherwise each sample is a reply of its own."""
    is_cumulative: bool = False
    """Each event of a stream repeats the whole answer so far."""
    options_field: str | None = None
    """The object that holds the sampling options, if they are not at the top level."""
    is_everywhere: bool = True
    """Every engine has this route."""
    task: Task = "generate"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        body = Body.parse(self.path, raw)
        body.stream &= self.task == "generate"
        return ClientRequest(body)

    def scores_prompt(self, body: Body) -> bool:
        return bool(self.scoring_fields) and all(map(body.asks_for, self.scoring_fields))


CHAT = RelayedApi(Route.CHAT, ("messages",), has_messages=True)
COMPLETIONS = RelayedApi(Route.COMPLETIONS, ("prompt", "prompt_embeds"), ("echo", "logprobs"))
GENERATE = RelayedApi(
    Route.GENERATE,
    ("text", "input_ids", "input_embeds"),
    ("return_logprob",),
    has_choices=False,
    is_cumulative=True,
    options_field="sampling_params",
    is_everywhere=False,
)
EMBEDDINGS = RelayedApi(Route.EMBEDDINGS, (), is_everywhere=False, task="pool")
RERANK = RelayedApi(Route.RERANK, (), is_everywhere=False, task="pool")
TOKENIZE = RelayedApi(Route.TOKENIZE, (), is_everywhere=False, task="tokenize")
RELAYED = {api.path: api for api in (CHAT, COMPLETIONS, GENERATE, EMBEDDINGS, RERANK, TOKENIZE)}


def api_of(body: Body) -> RelayedApi:
    """The API in which a worker gets this body. For a translated request, that is chat."""
    return RELAYED[body.route]
