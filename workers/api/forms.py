"""What differs between the generation routes: how a body is read, and how a reply is written."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from workers.api.samples import Ask, Sample
from workers.api.schemas import Body
from workers.api.text import Text

Json = dict[str, Any]


class Form(ABC):
    """One request in its route's own terms. Making one checks the body, and raises ApiError."""

    id_prefix: ClassVar[str] = ""
    repeats_logprobs: ClassVar[bool] = False
    """Every event holds all logprobs so far, so a resume has to find the earlier ones again."""

    def __init__(self, body: Body, text: Text, model_name: str) -> None:
        self.text, self.model_name = text, model_name
        resume = body.resume
        self.id = (resume and resume.id) or self.id_prefix + os.urandom(16).hex()
        self.created = (resume and resume.created) or int(time.time())

    @abstractmethod
    def ask(self) -> Ask: ...

    @abstractmethod
    def events(self, sample: Sample) -> list[Json]:
        """Stream what is new of a sample."""

    def last_events(self, samples: Sequence[Sample]) -> list[Json]:
        """What follows the last sample's end in a stream."""
        return []

    @abstractmethod
    def whole(self, samples: Sequence[Sample]) -> Json | list[Json]:
        """The reply that is not streamed."""
