"""What reaches workers of a client's request, and what is refused at the door."""

import asyncio
import codecs
import gzip
import io
import json

import pytest

from testing.waiting import until
from tests.router.puppets import CHAT, COMPLETIONS, GENERATE, USAGE, chunk, hold

CLEAN = '{"model": "m", "prompt": "héllo"}'


def unnamed(body):
    return {name: value for name, value in body.items() if name != "rid"}


async def test_a_body_goes_to_both_legs_byte_for_byte(stage):
    await stage.start()
    sent = (
        b'{ "z":1.10, "prompt":"\\u0041","seed":18446744073709551615, "x":{"z":null,"a":[],"m":1e3}'
    )
    headers = {"X-Custom": "1", "X-Override-Bootstrap-Host": "localhost", "Accept-Encoding": "br"}
    call = await stage.ask(data=sent + b"}\n", headers=headers)
    await until(lambda: len(stage.legs) == 2)
    for leg in stage.legs:
        assert leg.raw.startswith(sent)
        assert leg.headers["x-custom"] == "1"
        assert leg.headers["x-request-id"] == call.headers["x-request-id"]
        assert not {"x-override-bootstrap-host", "accept-encoding"} & set(leg.headers)
    assert [call.headers[f"x-pdgate-{p.role}"] for p in stage.puppets] == [
        puppet.url for puppet in stage.puppets
    ]


@pytest.mark.parametrize("layout", ["PD", "B"])
async def test_a_client_cannot_choose_what_a_worker_dials(stage, layout):
    await stage.start(layout=layout)
    chosen = {"remote_host": "chosen"}
    fields = {"bootstrap_host": "chosen", "kv_transfer_params": chosen, "resume": chosen}
    fields |= {"disaggregated_params": chosen, "vllm_xargs": {"kv_transfer_params": chosen, "a": 1}}
    escaped = '{"prompt": "a", "bootstrap\\u005fhost": "chosen", "bootstrap_host": "chosen"}'
    assert (await stage.ask(data=escaped)).status == 200
    assert (await stage.ask(**fields)).status == 200
    assert not any(b"chosen" in leg.raw for leg in stage.legs)
    assert stage.puppets[-1].legs[-1].body["vllm_xargs"] == {"a": 1}


async def test_input_as_people_send_it_gives_the_same_request(stage):
    (worker,) = await stage.start(layout="B")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for data, headers in [
        (CLEAN.encode(), form),
        (codecs.BOM_UTF8 + CLEAN.encode(), None),
        (CLEAN.encode("utf-16"), None),
        (f"\r\n {CLEAN}\r\n", None),
        (gzip.compress(CLEAN.encode()), {"Content-Encoding": "gzip"}),
        (CLEAN[:-1] + ', "n": null, "stream": null, "stop": null, "max_tokens": null}', None),
    ]:
        assert (await stage.ask(data=data, headers=headers)).status == 200
        assert unnamed(worker.legs[-1].body) == json.loads(CLEAN)
        assert worker.legs[-1].headers["content-type"] == "application/json"
    assert (await stage.ask(data='{"prompt": "a"}')).status == 200


async def test_bad_input_gets_an_error_that_names_the_field_or_the_limit(stage):
    await stage.start()
    await stage.router.settled()
    deep = json.loads("[" * 64 + "]" * 64)
    for request, status, words in [
        ({"data": '{"model": "m", "prom'}, 400, "not valid JSON"),
        ({"data": b""}, 400, "not valid JSON"),
        ({"data": "[1]"}, 400, "JSON object"),
        ({"data": '{"a":' + "[" * 100_000}, 400, "limit of 64 levels"),
        ({"tools": deep}, 400, "limit of 64 levels"),
        ({"data": '{"model": "m"}'}, 400, "prompt: this field is required"),
        ({"path": GENERATE}, 400, "text: this field is required"),
        ({"model": "other"}, 404, "'other' is not served here; there is 'm'"),
        ({"model": 3}, 400, "model: "),
        ({"stream": "maybe"}, 400, "stream: "),
        ({"n": 0}, 400, "n: "),
        ({"n": 129}, 400, "limit of 128"),
        ({"prompt": ["a"] * 129, "n": 2}, 400, "limit of 256"),
        ({"prompt": ["a", ["b"]]}, 400, "one prompt"),
        ({"n": 2, "best_of": 3}, 400, "best_of"),
    ]:
        call = await stage.ask(**request)
        assert call.status == status and words in call.error["message"], (request, call.raw)
        assert {"type", "code", "param"} <= set(call.error) and call.headers["x-request-id"]
    assert not stage.legs
    assert await stage.metric("requests_total", model="other") == 0
    await stage.serves()


async def test_bodies_up_to_the_limit_pass_whether_chunked_or_not(stage):
    limit = 4 * 2**20
    await stage.start("--max-payload-size", limit)

    async def in_chunks(data):
        yield data

    for size, status in [(3 * 2**20, 200), (limit, 200), (limit + 1, 413)]:
        data = b'{"prompt":"%b"}' % (b"x" * (size - 13))
        for body in (io.BytesIO(data), in_chunks(data)):
            call = await stage.ask(data=body)
            assert call.status == status
            assert status == 200 or str(limit) in call.error["message"]


async def test_an_http_1_0_client_gets_a_stream_without_chunks(stage):
    await stage.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", stage.router.port)
    body = b'{"prompt": "a", "stream": true}'
    writer.write(
        b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )
    head, _, events = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"chunked" not in head
    assert events.startswith(b"data: {") and events.endswith(b"data: [DONE]\n\n")


async def test_models_are_paired_only_with_themselves(stage):
    for model in ("a", "b"):
        for role in ("prefill", "decode"):
            await stage.add(role, model=model)
    await stage.start(layout="")
    for number in range(8):
        assert (await stage.ask(model="ab"[number % 2], prompt=str(number))).status == 200
    await until(lambda: len(stage.legs) == 16)
    assert [{leg.body["model"] for leg in p.legs} for p in stage.puppets] == [*map(set, "aabb")]
    assert [card["id"] for card in (await stage.router.get("/v1/models")).json()["data"]] == [
        "a",
        "b",
    ]
    assert (await stage.ask(model=None)).error["message"] == "model: name one of 'a', 'b'"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_batch_with_n_is_split_and_joined_into_indexed_choices(stage, stream):
    _, decode = await stage.start()

    def echo(leg):
        name = f"{leg.body['prompt']}{leg.body['seed']}"
        if stream:
            leg.say("<", id=name)
        leg.finish(name, id=name)

    decode.script = echo
    call = await stage.ask(prompt=["a", "b"], n=3, seed=4, stream=stream)
    texts = ["".join(c["text"] for c in call.choices if c["index"] == i) for i in range(6)]
    assert texts == ["<" * stream + name for name in ("a4", "a5", "a6", "b4", "b5", "b6")]
    assert len({item["id"] for item in call.objects}) == 1
    assert [item["usage"] for item in call.objects if "usage" in item] == [
        {"prompt_tokens": 10, "completion_tokens": 12, "total_tokens": 22}
    ]
    assert len({leg.body["bootstrap_room"] for leg in decode.legs}) == 6
    assert not any("n" in leg.body for leg in decode.legs)


async def test_a_generate_batch_takes_its_own_parameters_for_each_prompt(stage):
    _, decode = await stage.start()
    decode.script = lambda leg: leg.reply(
        {"text": [leg.body["input_ids"], leg.body["sampling_params"]]}
    )
    options = [{"top_k": 1}, {"top_k": 2}]
    call = await stage.ask(GENERATE, input_ids=[[1, 2], [3]], sampling_params=options)
    assert json.loads(call.raw) == [{"text": [[1, 2], options[0]]}, {"text": [[3], options[1]]}]


async def test_one_refused_sample_cancels_the_rest_of_its_batch(stage):
    _, decode = await stage.start()
    decode.script = hold
    call = stage.ask(CHAT, n=3)
    first, *rest = [await stage.next_leg("decode") for _ in range(3)]
    first.refuse(400)
    assert (await call).status == 400
    for leg in rest:
        await leg.closed()
    await stage.serves()


async def test_a_plain_worker_gets_a_batch_whole_and_must_finish_every_choice(stage):
    (worker,) = await stage.start(layout="B")
    worker.script = lambda leg: leg.reply({"choices": chunk("a", "stop")["choices"] * 4})
    assert (await stage.ask(prompt=["a", "b"], n=2)).text == "aaaa"
    assert unnamed(worker.legs[0].body) == {"model": "m", "prompt": ["a", "b"], "n": 2}
    worker.script = lambda leg: leg.finish("only one")
    assert (await stage.ask(n=2, stream=True)).error["code"] == "decode_bad_reply"


async def test_metrics_count_requests_tokens_and_times(stage):
    _, decode = await stage.start()
    await stage.ask()
    decode.script = lambda leg: (leg.say("a", "b"), leg.finish("c"))
    await stage.ask(CHAT, stream=True)
    await stage.at_rest()
    for route in (COMPLETIONS, CHAT):
        assert await stage.metric("requests_total", model="m", route=route, status="200") == 1
    assert await stage.metric("tokens_total", kind="prompt") == 2 * USAGE["prompt_tokens"]
    assert await stage.metric("tokens_total", kind="completion") == 2 * USAGE["completion_tokens"]
    assert await stage.metric("time_to_first_token_seconds_count") == 1
    assert await stage.metric("inter_token_seconds_count") == 1
    assert await stage.metric("request_duration_seconds_bucket", le="+Inf") == 2
    assert await stage.metric("queue_seconds_count") == 2
    assert await stage.metric("model_ready", model="m") == 1


async def test_only_bytes_that_have_arrived_count_against_the_buffer(stage):
    _, decode = await stage.start("--max-buffered-bytes", 2**20, "--max-payload-size", 2**20)
    _, writer = await asyncio.open_connection("127.0.0.1", stage.router.port)
    writer.write(b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % 2**20)
    await stage.router.get("/health")
    await stage.serves()
    await stage.next_leg("decode")
    decode.script = hold
    large = stage.ask(data=io.BytesIO(b'{"prompt":"%b"}' % (b"x" * (2**20 - 13))))
    leg = await stage.next_leg("decode")
    assert (await stage.ask()).status == 429
    leg.finish()
    await large
    await stage.serves()
    writer.close()


async def test_a_large_prompt_is_tried_once_before_its_other_samples_are_sent(stage):
    _, decode = await stage.start()
    decode.script = lambda leg: leg.refuse(400, "too long")

    call = await stage.ask(data=io.BytesIO(b'{"n":128,"prompt":"%b"}' % (b"x" * 2**24)))

    assert call.status == 400 and len(decode.legs) == 1
    await stage.serves()
