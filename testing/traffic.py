"""Steady requests through a cluster's router, each of which must give reference tokens."""

import asyncio
import contextlib
import random

from testing.cluster import complete, prompts
from testing.models import reference
from testing.waiting import until

NEAR_TIE = 1e-3
"""Layouts add in different orders, so logits closer than this may fall either way."""


def clear_cases(model, count, max_tokens):
    """Prompts whose greedy answers pass no near-tie, each with that answer."""
    oracle, batch = reference(model), prompts(count, seed=7)
    cases = []
    for prompt, answer in zip(batch, oracle.greedy_batch(batch, max_tokens, True), strict=True):
        best = oracle.logits(prompt + answer[:-1])[len(prompt) - 1 :].topk(2).values
        if (best[:, 0] - best[:, 1]).min() > NEAR_TIE:
            cases.append((prompt, answer))
    return cases


class Traffic:
    def __init__(self, cluster, clients=3, max_tokens=12, urls=None, **fields):
        """`urls` are the routers to choose from, if not the cluster's own. Bodies get `fields`."""
        self._urls, self._clients, self._stopping = urls or [cluster.router.url], clients, False
        self._cases = clear_cases(cluster.model, 32, max_tokens)
        self._tasks, self._fields = [], fields
        self.answered = 0

    async def _client(self, rng):
        while not self._stopping:
            prompt, tokens = rng.choice(self._cases)
            # A salt makes a prompt new to every prefix cache.
            salt = rng.choice([{}, {"cache_salt": f"{rng.getrandbits(64):x}"}])
            url = rng.choice(self._urls)
            answer = await complete(url, prompt, len(tokens), **self._fields, **salt)
            assert (answer.error, answer.done, answer.tokens) == (None, True, tokens), answer
            assert answer.usage["completion_tokens"] == len(tokens)
            self.answered += 1

    async def goes_on(self, count=10):
        """Wait for more answers. Raises what any client has met."""
        target = self.answered + count

        def enough():
            for task in self._tasks:
                if task.done():
                    task.result()
            return self.answered >= target

        await until(enough, "more answers")

    @contextlib.asynccontextmanager
    async def running(self):
        clients = [self._client(random.Random(seed)) for seed in range(self._clients)]
        self._tasks = [asyncio.create_task(client) for client in clients]
        try:
            await self.goes_on()
            yield self
            self._stopping = True
            await asyncio.gather(*self._tasks)
        finally:
            for task in self._tasks:
                task.cancel()
