"""What the routes send to the engine, and what they answer."""

import asyncio
import json
import socket

import openai
import pytest

from pdcore.errors import ApiError
from testing.models import EOS
from testing.waiting import until
from tests.workers.api.answers import CHAT, COMPLETIONS, GENERATE, answer_of, events_of, streamed
from tests.workers.api.edge import CONTEXT, edge, ids_of, tiny_text
from workers.api import replies
from workers.engine.jobs import RoomAddress
from workers.messages import Sampling

HELLO = [{"role": "user", "content": "hello"}]
CRASH = ApiError(503, "worker_crashed", "rank 1 failed", owner="decode")


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's, of completions
async def test_the_official_client_reads_every_reply(http, backend):
    backend.script = [*ids_of("naïve 日本"), EOS]
    client = openai.AsyncOpenAI(
        base_url=f"{http.base_url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    )
    async with client:
        ask = {"model": (await client.models.list()).data[0].id, "messages": HELLO}
        assert (await client.models.retrieve("org/tiny")).owned_by == "pdgate"
        whole = await client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
        async with client.chat.completions.stream(**ask) as stream:
            pieced = await stream.get_final_completion()
        plain = await client.completions.create(model="org/tiny", prompt="hello", logprobs=1)
    (choice,) = whole.choices
    assert choice.message.content == pieced.choices[0].message.content == "naïve 日本"
    assert (plain.choices[0].text, plain.choices[0].finish_reason) == ("naïve 日本", "stop")
    spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert spelled.decode() == "naïve 日本<|im_end|>"
    assert "bytes:\\xc3" in plain.choices[0].logprobs.tokens
    assert whole.usage.completion_tokens == len(backend.script)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["a", ids_of("bc")], "n": 3, "echo": True, "logprobs": 2}),
        (COMPLETIONS, {"prompt": "ab", "max_tokens": 0, "echo": True, "logprobs": 0}),
        (COMPLETIONS, {"prompt": "a", "stop": "two"}),
        (CHAT, {"messages": HELLO, "n": 2, "max_tokens": 5, "logprobs": True, "top_logprobs": 3}),
    ],
)
async def test_a_stream_adds_up_to_the_whole_reply(http, path, body):
    whole = answer_of(await http.post(path, json=body))
    assert answer_of(await http.post(path, json=streamed(body))) == whole


@pytest.mark.parametrize(
    ("first", "body", "text", "finish"),
    [
        ("a", {"max_tokens": 1}, "a", "length"),
        ("<|im_end|>", {}, "", "stop"),
        ("a", {"stop": "a"}, "", "stop"),
    ],
)
async def test_the_first_token_can_end_the_answer(http, backend, first, body, text, finish):
    backend.script = ids_of(first) + ids_of("bcd")
    (choice,), usage = answer_of(await http.post(COMPLETIONS, json={"prompt": "x"} | body)).values()
    assert (choice["text"], choice["finish"], usage["completion_tokens"]) == (text, finish, 1)


async def test_every_sampling_parameter_reaches_the_engine(http, backend):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 2**63 + 1}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2}
    sampling |= {"logit_bias": {5: -100}, "logprobs": 3}
    body = {"prompt": [4, 5], "max_tokens": 3, "min_tokens": 2, "stop_token_ids": [9]}
    headers = {"x-request-id": "r-1", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    body |= sampling | {"cache_salt": "tenant", "rid": "mine", "priority": -2}
    reply = await http.post(COMPLETIONS, json=body, headers=headers)
    (job,) = backend.jobs
    assert job.sampling == Sampling(**sampling)
    assert (job.prompt, job.max_tokens, job.min_tokens, job.stop_ids) == ([4, 5], 3, 2, {9, EOS})
    assert (job.cache_salt, job.rid, job.trace_id, job.room) == ("tenant", "mine", "a" * 32, None)
    assert job.priority == -2
    assert job.request_id == reply.headers["x-request-id"] == "r-1"


async def test_the_models_defaults_fill_only_what_a_request_leaves_out(backend):
    text = tiny_text(temperature=0.6, top_k=20, top_p=0.8, max_new_tokens=3)
    async with edge(backend, text=lambda: text) as http:
        await http.post(CHAT, json={"messages": HELLO, "top_p": 1, "temperature": None})
    (job,) = backend.jobs
    assert (job.sampling.temperature, job.sampling.top_k, job.sampling.top_p) == (0.6, 20, 1)
    assert job.max_tokens == 3


@pytest.mark.parametrize(
    ("path", "body", "max_tokens"),
    [
        (COMPLETIONS, {"prompt": "a"}, 16),
        (COMPLETIONS, {"prompt": "a", "min_tokens": 20}, 20),
        (CHAT, {"messages": HELLO}, None),
        (CHAT, {"messages": HELLO, "max_tokens": 3}, 3),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 4}, 4),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "max_completion_tokens": 4}, 4),
        (GENERATE, {"text": "a"}, 128),
        (GENERATE, {"text": "a", "sampling_params": {"max_new_tokens": 5, "top_k": -1}}, 5),
    ],
)
async def test_limit_fields_alone_together_and_absent(http, backend, path, body, max_tokens):
    backend.script = [9] * 20 + [EOS]
    assert (await http.post(path, json=body)).status_code == 200
    assert backend.jobs[0].max_tokens == (max_tokens or CONTEXT - len(backend.jobs[0].prompt))


@pytest.mark.parametrize(
    ("given", "rooms"),
    [
        (10, [10, 11, 12, 13]),
        ([10, 20], [10, 11, 20, 21]),
        ([4, 3, 2, 1], [4, 3, 2, 1]),
        (2**63 - 2, [2**63 - 2, 2**63 - 1, 1, 2]),
    ],
)
async def test_each_sample_has_its_own_room_and_seed(http, backend, given, rooms):
    backend.cached_tokens = 1
    body = {"prompt": ["ab", "cdf"], "n": 2, "max_tokens": 2, "bootstrap_room": given}
    body |= {"seed": 2**64 - 1}
    body |= {"bootstrap_host": "[::1]", "bootstrap_port": [None, "9000"]}
    choices, usage = answer_of(await http.post(COMPLETIONS, json=body)).values()
    places = zip([8998, 8998, 9000, 9000], rooms, strict=True)
    assert [job.room for job in backend.jobs] == [RoomAddress("::1", *place) for place in places]
    assert [job.sampling.seed for job in backend.jobs] == [2**64 - 1, 0] * 2
    assert (len(choices), usage["prompt_tokens"], usage["completion_tokens"]) == (4, 5, 8)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 2}


@pytest.mark.parametrize(
    ("header", "host"), [("Worker-1.:80", "worker-1"), ("[::1]:80", "::1"), ("[no host", "")]
)
async def test_a_leg_carries_the_name_by_which_the_worker_was_dialled(http, backend, header, host):
    body = {"prompt": "a", "max_tokens": 1, "bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
    reply = await http.post(COMPLETIONS, json=body, headers={"Host": header})
    assert (reply.status_code, backend.jobs[0].dialled_host) == (200, host)


async def test_a_prefill_leg_answers_with_one_token_but_keeps_the_requests_limits(backend):
    body = {"text": "abc", "sampling_params": {"max_new_tokens": 5}}
    body |= {"return_logprob": True, "logprob_start_len": 0}
    async with edge(backend, "prefill") as http:
        alone = (await http.post(GENERATE, json=body)).json()["meta_info"]
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
        leg = (await http.post(GENERATE, json=body | room)).json()["meta_info"]
    assert (alone["completion_tokens"], len(alone["input_token_logprobs"])) == (5, 3)
    assert (leg["completion_tokens"], leg["finish_reason"]["type"]) == (1, "length")
    assert leg["input_token_logprobs"] == []  # sglang-router puts these before the decode's
    assert (backend.jobs[1].max_tokens, backend.jobs[1].prompt_logprobs) == (5, 0)


async def test_echo_scores_the_prompt_and_offsets_point_into_the_text(http):
    body = {"prompt": "to é", "echo": True, "logprobs": 1, "max_tokens": 2}
    (choice,) = (await http.post(COMPLETIONS, json=body)).json()["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "to éone"
    assert logprobs["tokens"] == ["to", " ", "bytes:\\xc3", "bytes:\\xa9", "on", "e"]
    assert logprobs["text_offset"] == [0, 2, 3, 3, 4, 6]
    assert logprobs["token_logprobs"] == [None, -1 / 8, -2 / 8, -3 / 8, -4 / 8, -5 / 8]
    assert [top and len(top) for top in logprobs["top_logprobs"]] == [None, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ({}, "assistant\nso<|im_end|>\n<|im_start|>assistant\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "assistant\n(no thinking)\n"),
        ({"continue_final_message": True}, "<|im_start|>assistant\nso"),
        ({"add_generation_prompt": False}, "assistant\nso<|im_end|>\n"),
    ],
)
async def test_messages_become_the_prompt(http, backend, body, ending):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "so"}]
    await http.post(CHAT, json={"messages": messages, "max_tokens": 1} | body)
    prompt = tiny_text().vocabulary.decode(backend.jobs[0].prompt)
    assert prompt.startswith("<|im_start|>system\na\nb<|im_end|>") and prompt.endswith(ending)


async def test_usage_can_ride_on_every_chunk(http):
    body = {"messages": HELLO, "max_tokens": 3, "stream_options": {"continuous_usage_stats": True}}
    events = events_of(await http.post(CHAT, json=streamed(body)))
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]


async def test_generate_has_sglangs_shapes(http, backend):
    backend.script = [*ids_of("ab"), EOS]
    events = events_of(await http.post(GENERATE, json={"text": "x", "stream": True, "rid": "r"}))
    assert [(event["text"], len(event["output_ids"])) for event in events] == [
        ("a", 1),
        ("ab", 2),
        ("ab", 3),
    ]
    finishes = [event["meta_info"]["finish_reason"] for event in events]
    assert finishes == [None, None, {"type": "stop", "matched": EOS}]
    assert (await http.post(GENERATE, json={"text": "x", "rid": "r"})).json() == events[-1]
    batch = await http.post(GENERATE, json={"input_ids": [ids_of("x")], "rid": ["r"]})
    assert batch.json() == events[-1:]


@pytest.mark.parametrize(
    "typed",
    [
        b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 2}',
        '{"prompt": "a", "max_tokens": 2}'.encode("utf-16"),
        b'{"prompt": "a", "max_tokens": "2", "stream": "false", "stop": "", "logprobs": false}',
        b'{"prompt": ["a"], "max_tokens": 2.0, "model": null, "stop": null, "seed": null}',
        b'{"prompt": "a", "max_tokens": 2, "model": "unknown", "no_logs": {"x": 1}, "tools": []}',
        b'{"prompt": "a", "max_tokens": 2, "response_format": {"type": "text"}, "best_of": 1}',
    ],
)
async def test_a_body_as_people_and_routers_write_it_equals_the_clean_one(http, typed):
    clean = answer_of(await http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 2}))
    assert answer_of(await http.post(COMPLETIONS, content=typed)) == clean


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_before_the_first_token_is_the_http_status(http, backend, stream):
    backend.script = [CRASH]
    reply = await http.post(COMPLETIONS, json={"prompt": "a", "echo": True, "stream": stream})
    assert (reply.status_code, reply.json()) == (503, CRASH.body())


@pytest.mark.parametrize(
    ("ending", "code"),
    [([CRASH], "worker_crashed"), ([KeyError()], "internal_error"), ([], "internal_error")],
)
async def test_a_failure_in_mid_stream_is_an_event_and_never_a_finish(http, backend, ending, code):
    backend.script = [9, *ending]
    token, error = events_of(await http.post(COMPLETIONS, json=streamed({"prompt": "a"})))
    assert (token["choices"][0]["finish_reason"], error["error"]["code"]) == (None, code)


async def test_one_failed_sample_cancels_the_others(http, backend):
    backend.script_for = lambda job: [CRASH] if job.sampling.seed == 2 else [asyncio.Event()]
    reply = await http.post(COMPLETIONS, json={"prompt": "a", "n": 3, "seed": 0})
    assert (reply.status_code, len(backend.jobs), backend.open) == (503, 3, 0)


async def post_and_read_nothing(http, path, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((http.base_url.host, http.base_url.port))
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 2])
async def test_hanging_up_cancels_every_job(http, backend, stream, tokens):
    backend.script = [9] * tokens + [asyncio.Event()]
    with await post_and_read_nothing(http, COMPLETIONS, {"prompt": "a", "n": 2, "stream": stream}):
        await until(lambda: backend.open == 2, "both jobs to start")
    await until(lambda: backend.open == 0, "both jobs to be cancelled")


async def test_the_routes_answer_before_the_text_is_loaded(backend):
    loaded = []

    def text():
        if not loaded:
            raise ApiError(503, "not_ready", "still loading")
        return loaded[0]

    async with edge(backend, text=text) as http:
        early = await http.post(COMPLETIONS, json={"prompt": "a"})
        assert (early.status_code, early.json()["error"]["code"]) == (503, "not_ready")
        loaded.append(tiny_text())
        assert (await http.post(COMPLETIONS, json={"prompt": "a"})).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, {"text": "a", "sampling_params": {"max_new_tokens": 10**5}}),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 20}),
    ],
    ids=["large events", "small events"],
)
async def test_a_reader_that_stops_is_not_written_to_and_is_then_dropped(
    http, backend, monkeypatch, path, body
):
    monkeypatch.setattr(replies, "WRITE_TIMEOUT_S", 0.2)
    backend.context = 10**6, 10**6
    backend.script = [9] * 50_000 + [asyncio.Event()]  # far more than the sockets can hold
    with await post_and_read_nothing(http, path, body | {"stream": True}):
        await until(lambda: backend.jobs and not backend.open, "the job to be cancelled")


@pytest.mark.parametrize(("role", "listed"), [("decode", [[None, 7, None]]), ("prefill", [])])
async def test_one_leg_lists_a_scored_prompt_of_one_token(backend, role, listed):
    body = {"input_ids": [7], "return_logprob": True, "logprob_start_len": 0}
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
    async with edge(backend, role) as http:
        reply = await http.post(GENERATE, json=body | {"sampling_params": {"max_new_tokens": 1}})
    assert reply.json()["meta_info"]["input_token_logprobs"] == listed


async def test_half_an_emoji_is_served_as_a_replacement_character(http, backend):
    raw = rb'{"messages": [{"role": "user", "content": "a\ud83d \ud83d\ude42"}], "max_tokens": 1}'
    assert (await http.post(CHAT, content=raw)).status_code == 200
    assert "a\ufffd 🙂" in tiny_text().vocabulary.decode(backend.jobs[0].prompt)


async def test_a_seed_of_minus_one_is_random(http, backend):
    for _ in range(2):
        await http.post(COMPLETIONS, json={"prompt": "a", "seed": -1, "max_tokens": 1})
    assert len({job.sampling.seed for job in backend.jobs}) == 2


@pytest.mark.parametrize(
    ("fields", "text", "matched"),
    [
        ({"stop": "<|im_start|>"}, "a", "<|im_start|>"),
        ({"stop": "<|im_start|>c"}, "ab", "<|im_start|>c"),
        ({"stop": "<|im_start|>c", "no_stop_trim": True}, "ab<|im_start|>c", "<|im_start|>c"),
        ({"stop": "<|im_start|>d"}, "abc", EOS),
        ({"stop": "<|"}, "abc", EOS),
    ],
)
async def test_a_special_token_matches_as_a_stop_string(http, backend, fields, text, matched):
    backend.script = [*ids_of("a<|im_start|>b<|im_start|>c"), EOS]
    (choice,) = (await http.post(COMPLETIONS, json={"prompt": "x"} | fields)).json()["choices"]
    assert (choice["text"], choice["matched_stop"]) == (text, matched)
