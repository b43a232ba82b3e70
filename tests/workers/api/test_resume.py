"""Wherever a stream breaks, its resume completes it to exactly the unbroken answer."""

import random

import pytest

from testing.models import EOS
from tests.workers.api.answers import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    events_of,
    joined,
    resume_after,
    streamed,
)
from tests.workers.api.edge import POOL, edge, ids_of

ROOM = {"bootstrap_host": "127.0.0.1", "bootstrap_port": None, "bootstrap_room": 7}


def drawn(seed):
    """A script full of torn characters and near misses of its stop strings, and a body."""
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices("et 日🙂", k=draw.randint(1, 4)))

    script = [token for _ in range(4) for token in ids_of(word())]
    script.insert(draw.randrange(len(script)), draw.randrange(3, 320))
    body = {
        "max_tokens": draw.randint(2, len(script) + 2),
        "min_tokens": draw.randint(0, 2),
        "stop": [word() + word() for _ in range(draw.randint(0, 3))],
        "include_stop_str_in_output": draw.random() < 0.3,
    }
    if draw.random() < 0.5:
        messages = [{"role": "user", "content": "héllo"}]
        return (
            [*script, EOS],
            CHAT,
            body | {"messages": messages, "logprobs": True, "top_logprobs": 2},
        )
    prompt = draw.choice(["héllo", ids_of("héllo")])
    return [*script, EOS], COMPLETIONS, body | {"prompt": prompt, "logprobs": 2, "echo": seed % 2}


@pytest.mark.parametrize("seed", range(30))
async def test_a_resume_gives_the_very_chunks_that_were_still_to_come(http, backend, seed):
    backend.script, path, body = drawn(seed)
    backend.cached_tokens = 3
    unbroken = events_of(await http.post(path, json=streamed(body)))
    backend.cached_tokens = 5
    first_token = 2 if body.get("echo") else 1
    for cut in range(first_token, len(unbroken) - 1):
        resume = resume_after(unbroken[:cut])
        rest = events_of(await http.post(path, json=streamed(body | {"resume": resume})))
        assert rest == unbroken[cut:]
        assert backend.jobs[-1].output == resume["output_ids"]
        assert backend.jobs[-1].prompt == backend.jobs[0].prompt


async def test_text_that_the_client_lacks_is_sent_first(http, backend):
    backend.script = ids_of("a日b🙂c")
    body = {"prompt": "x", "max_tokens": len(backend.script)}
    resume = {"output_ids": backend.script[:5], "sent_chars": 1}
    rest = joined(events_of(await http.post(COMPLETIONS, json=streamed(body | {"resume": resume}))))
    assert rest["choices"][0]["text"] == "日b🙂c"


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("body", "last", "text", "finish"),
    [
        ({"max_tokens": 4}, [], "bcd", "length"),
        ({"stop": "cd"}, [], "b", "stop"),
        ({}, [EOS], "bcd", "stop"),
    ],
)
async def test_an_answer_that_is_already_over_needs_no_hand_off(
    backend, role, body, last, text, finish
):
    resume = {"output_ids": ids_of("abcd") + last, "sent_chars": 1, "id": "cmpl-1", "created": 9}
    async with edge(backend, role) as http:
        body = streamed({"prompt": "x", "resume": resume} | body | ROOM)
        events = events_of(await http.post(COMPLETIONS, json=body))
    (choice,), usage = joined(events).values()
    assert (choice["text"], choice["token_ids"], choice["finish"]) == (text, [], finish)
    assert usage["completion_tokens"] == 4 + len(last)
    assert {(event["id"], event["created"]) for event in events} == {("cmpl-1", 9)}
    assert backend.jobs == []


@pytest.mark.parametrize("logprobs", [False, True])
async def test_a_resumed_generate_repeats_everything_as_before(http, backend, logprobs):
    backend.script = ids_of("a日b stop")
    body = {"text": "héllo", "stream": True, "sampling_params": {"stop": "stop"}}
    body |= {"return_logprob": logprobs, "logprob_start_len": 0, "top_logprobs_num": 2}
    unbroken = events_of(await http.post(GENERATE, json=body))
    for cut, last in enumerate(unbroken[:-1], 1):
        resume = {"output_ids": last["output_ids"], "sent_chars": len(last["text"])}
        resume["id"] = last["meta_info"]["id"]
        assert (
            events_of(await http.post(GENERATE, json=body | {"resume": resume})) == unbroken[cut:]
        )


async def test_a_resume_is_scored_at_its_priority_before_it_takes_pages_of_its_own(http, backend):
    body = {"text": "a", "return_logprob": True, "resume": {"output_ids": backend.script[:2]}}
    body |= {"priority": 3, "sampling_params": {"max_new_tokens": 4}}
    reply = await http.post(GENERATE, json=body)
    assert reply.status_code == 200
    assert [(job.prompt_logprobs, job.priority) for job in backend.jobs] == [(0, 3), (None, 3)]


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("prompt", [POOL - 2, POOL + 1])
async def test_a_resume_that_outgrew_this_pool_is_left_to_another(http, backend, prompt, logprobs):
    body = {"input_ids": [7] * prompt, "return_logprob": logprobs}
    reply = await http.post(GENERATE, json=body | {"resume": {"output_ids": backend.script[:2]}})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "resume_too_long")
