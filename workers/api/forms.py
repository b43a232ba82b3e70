"""What differs between the generation routes: how a body is read, and how a reply is written."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from workers.api.samples import GenerationRequest, Sample
from workers.api.schemas import Body
from workers.api.text import Text

Json = dict[str, Any]
ANY_LENGTH = 2**31


class Form(ABC):
    """Reads one request and writes its reply. The constructor raises ApiError for a bad body."""

    id_prefix: ClassVar[str] = ""
    repeats_logprobs: ClassVar[bool] = False
    """Whether each event repeats all logprobs so far, which a resume must then recompute."""

    def __init__(self, body: Body, text: Text, model_name: str) -> None:
        self.text, self.model_name = text, model_name
        resume = body.resume
        self.id = (resume and resume.id) or self.id_prefix + os.urandom(16).hex()
        self.created = (resume and resume.created) or int(time.time())

    @property
    def repeats_prompt(self) -> bool:
        """Whether the reply holds the prompt's text or logprobs, which take long to write."""
        return False

    @abstractmethod
    def ask(self, context_length: int = ANY_LENGTH) -> GenerationRequest:
        """What the body asks the model to generate. `context_length` bounds the work."""

    @abstractmethod
    def events(self, sample: Sample) -> list[Json]:
        """The stream events for the part of a sample that has not been sent yet."""

    def token_event(self, sample: Sample) -> Json:
        """The event of one more token, which is neither the sample's first nor its last."""
        [event] = self.events(sample)
        return event

    def last_events(self, samples: Sequence[Sample]) -> list[Json]:
        """The stream events that follow the end of the last sample."""
        return []

    @abstractmethod
    def whole(self, samples: Sequence[Sample]) -> Json | list[Json]:
        """The reply to a request that is not streamed."""
