"""Structured output from real workers, through a router and a hand-off."""

import asyncio
import functools
import json
import re

import jsonschema
import openai
import pydantic
import pytest

from testing.cluster import MODEL_NAME, Answer, Cluster, complete
from testing.models import EOS, TOOL_MODEL
from testing.schemas import hostile_schemas, random_schema
from testing.waiting import until
from tests.serving.stall import stall_after

PROMPT = [5, 6, 7]
ROW = {"type": "string", "minLength": 3, "maxLength": 6}
TABLE = {"type": "array", "items": ROW, "minItems": 8, "maxItems": 8}


def under(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"response_format": response_format, "ignore_eos": False, "max_tokens": 500} | fields


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("grammars")) as cluster:
        cluster.add_router()
        cluster.add_worker("prefill")
        cluster.add_worker("decode")
        cluster.add_worker("null", "--max-total-tokens", 256, pp=2, register=False)
        yield cluster


@pytest.fixture
async def shared(started):
    await started.ready(*started.workers[:2])
    return started


@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.programs)])
async def test_every_finished_answer_to_varied_schemas_is_valid(shared, count):
    schemas, turns = [random_schema(seed) for seed in range(count)], asyncio.Semaphore(60)

    async def ask(seed):
        async with turns:
            fields = under(schemas[seed], temperature=2, seed=seed, max_tokens=150)
            return await shared.complete(PROMPT, **fields)

    answers = await asyncio.gather(*map(ask, range(len(schemas))))

    assert [(seed, a.error) for seed, a in enumerate(answers) if a.error] == []
    finished = [(a, s) for a, s in zip(answers, schemas, strict=True) if a.finish_reason == "stop"]
    assert len(finished) > 0.75 * count
    print(f"{len(finished)} of {count} answers finished")
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for answer, schema in finished:
        jsonschema.Draft202012Validator(schema, format_checker=checker).validate(
            json.loads(answer.text)
        )


async def test_the_first_token_is_constrained_on_every_route(shared):
    chat = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hi"}], "n": 3}
    generate = {"text": "Hi", "sampling_params": {"regex": "Q[0-9]{3}"}}

    chosen = await shared.router.post("/v1/chat/completions", chat | {"guided_choice": ["X", "Z"]})
    generated = await shared.router.post("/generate", generate)

    assert [c["message"]["content"] in ("X", "Z") for c in chosen.json()["choices"]] == [True] * 3
    assert re.fullmatch("Q[0-9]{3}", generated.json()["text"])


@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({"ignore_eos": True}, "1-2", "stop"),
        ({"min_tokens": 5}, "1-2!!", "stop"),
        ({"min_tokens": 9}, "1-2!!!", "stop"),
        ({"logit_bias": {EOS: 100, 70: 100}}, "1-2", "stop"),
        ({"logit_bias": {EOS: -100}}, "1-2!!!", "stop"),
        ({"stop": "-"}, "1", "stop"),
        ({"max_tokens": 2}, "1-", "length"),
    ],
)
async def test_other_options_work_within_the_grammar(shared, fields, text, finish):
    usual = {"regex": "1-2!{0,3}", "ignore_eos": False, "logit_bias": {EOS: 50}, "max_tokens": 20}

    answer = await shared.complete(PROMPT, **usual | fields)

    assert (answer.error, answer.text, answer.finish_reason) == (None, text, finish)


async def test_a_schema_that_cannot_be_enforced_is_a_400_that_says_why(shared):
    answer = await shared.complete(PROMPT, **under({"type": "array", "uniqueItems": True}))

    assert (answer.status, answer.error["param"]) == (400, "response_format")
    assert answer.error["code"] == "invalid_grammar" and "uniqueItems" in answer.error["message"]


@pytest.mark.programs
async def test_hostile_schemas_cost_only_their_own_requests(shared):
    usual = await shared.complete(PROMPT, **under(TABLE))
    hostile = {
        name: asyncio.create_task(shared.complete(PROMPT, 500, json_schema=json.dumps(schema)))
        for name, schema in hostile_schemas().items()
    }

    while not all(task.done() for task in hostile.values()):
        assert (await shared.complete(PROMPT, **under(TABLE))).tokens == usual.tokens

    codes = {name: (task.result().error or {}).get("code") for name, task in hostile.items()}
    assert codes == dict.fromkeys(hostile, "invalid_grammar")
    assert "crashed" in hostile["a chain of references"].result().error["message"]
    assert await shared.incidents() == []
    for worker in shared.workers[:2]:
        await worker.at_rest()


async def test_preemption_and_parallelism_change_nothing(shared):
    small = await shared.workers[2].ready()
    bodies = [under(TABLE, temperature=1, seed=seed) for seed in range(6)]
    usual = await asyncio.gather(*(shared.complete(PROMPT, **body) for body in bodies))

    crowded = await asyncio.gather(*(complete(small.url, PROMPT, **body) for body in bodies))

    assert [answer.tokens for answer in crowded] == [answer.tokens for answer in usual]
    assert {answer.finish_reason for answer in crowded} == {"stop"}
    assert await small.metric("pdgate_engine_preemptions_total") > 0


async def test_decodes_killed_inside_a_document_go_unnoticed(shared, cluster):
    bodies, cuts = [under(TABLE, temperature=1, seed=seed) for seed in range(4)], [1, 9, 30]
    usual = await asyncio.gather(*(shared.complete(PROMPT, **body) for body in bodies))
    cluster.add_router("--retry-max-retries", 5)
    cluster.add_worker("prefill")
    stalls = [functools.partial(stall_after, cut) for cut in cuts]
    decodes = [cluster.add_worker("decode", prepare=p, start=False) for p in [*stalls, None]]
    await cluster.ready(cluster.workers[0], decodes[0].start())
    answers = [Answer() for _ in bodies]
    streams = asyncio.gather(
        *(cluster.complete(PROMPT, answer=a, **b) for a, b in zip(answers, bodies, strict=True))
    )

    for cut, doomed, spare in zip(cuts, decodes, decodes[1:], strict=False):
        await until(lambda cut=cut: {len(a.tokens) for a in answers} == {cut}, f"{cut} tokens")
        await cluster.ready(spare.start())
        doomed.kill()
    await streams

    def seen(answer):
        return answer.error, answer.text, answer.tokens, answer.finish_reason, answer.usage

    assert list(map(seen, answers)) == list(map(seen, usual))
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), TABLE)


class Person(pydantic.BaseModel):
    name: str
    age: int
    languages: list[str]


@pytest.mark.programs
async def test_the_sdk_parses_a_trained_models_answer_through_a_hand_off(tmp_path):
    question = "Maria is 34 years old and speaks Spanish and French. Describe her in JSON."
    with Cluster(tmp_path, TOOL_MODEL) as cluster:
        router = cluster.add_router()
        cluster.add_worker("prefill", "--context-length", 1024, "--max-total-tokens", 1024)
        decode = cluster.add_worker("decode", "--context-length", 1024, "--max-total-tokens", 1024)
        await cluster.ready()

        async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="none") as client:
            reply = await client.chat.completions.parse(
                model=MODEL_NAME,
                messages=[{"role": "user", "content": question}],
                response_format=Person,
                temperature=0,
            )

        assert await decode.metric("pdgate_kv_handoff_tokens_total") == reply.usage.prompt_tokens
    expected = Person(name="Maria", age=34, languages=["Spanish", "French"])
    assert reply.choices[0].message.parsed == expected
