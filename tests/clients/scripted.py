"""A prefill and two decodes that play a model which does one task with two tool calls.

The task is to read a word with one tool, and to write it backwards with another. The model keeps
no state and learns the word only from its prompt, so it finishes only if the results reach it.
"""

import json
import re
from dataclasses import dataclass

from tests.router.puppets import DONE, Puppet, event

WORD = "drawer"
FILE = f"The word is <{WORD}>.\n"
TASK = "Read the word, and write it backwards."
ANSWER = "I wrote reward."
THOUGHTS = ["I must read first.", "Now I can write.", "That is all."]
CACHED_TOKENS = 3


def rendered(body):
    """A chat request's prompt, as a template would write it."""
    prompt = f"<tools>{json.dumps(body.get('tools', []))}</tools>"
    for message in body["messages"]:
        prompt += f"<{message['role']}>"
        if message.get("reasoning_content"):
            prompt += f"<think>{message['reasoning_content']}</think>"
        prompt += message["content"]
        for call in message.get("tool_calls", ()):
            prompt += f"<call>{call['function']['name']} {call['function']['arguments']}</call>"
        prompt += "</turn>"
    if body.get("continue_final_message"):
        return prompt.removesuffix("</turn>")
    return prompt + "<assistant>"


def _words(text):
    return re.findall(r"\s*\S+", text)


def _chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return event({"id": "scripted", "created": 1, "choices": [choice]})


@dataclass
class Turn:
    reasoning: str
    text: str
    call: dict | None = None

    @property
    def finish(self):
        return "tool_calls" if self.call else "stop"

    def message(self):
        calls = [self.call] if self.call else None
        return {"reasoning_content": self.reasoning, "content": self.text, "tool_calls": calls}

    def chunks(self):
        yield _chunk({"role": "assistant", "content": ""})
        yield from (_chunk({"reasoning_content": word}) for word in _words(self.reasoning))
        yield from (_chunk({"content": word}) for word in _words(self.text))
        if self.call:
            name, arguments = self.call["function"].values()
            opening = self.call | {"index": 0, "function": {"name": name, "arguments": ""}}
            yield _chunk({"tool_calls": [opening]})
            for start in range(0, len(arguments), 4):
                piece = {"index": 0, "function": {"arguments": arguments[start : start + 4]}}
                yield _chunk({"tool_calls": [piece]})


class _Engine(Puppet):
    def _take(self, leg):
        if leg.path == "/tokenize":
            text = rendered(leg.body) if "messages" in leg.body else leg.body["prompt"]
            self.routes["/tokenize"] = {"tokens": list(map(ord, text)), "count": len(text)}
        super()._take(leg)


class ScriptedModel:
    """`read()` and `write(word)` give a call's name and arguments, for the client's own tools."""

    def __init__(self, read=lambda: ("read", {}), write=lambda word: ("write", {"word": word})):
        self._read, self._write = read, write
        self.requests = []
        """The bodies that decodes got, but for those that took up a broken turn."""
        self.dies_in_turn = None
        self.deaths = 0
        self._is_broken = False

    async def start(self, stage, *flags, **options):
        for role in ("prefill", "decode", "decode"):
            engine = await _Engine(role, stage.legs).start()
            stage.puppets.append(engine)
        stage.script("decode", self._decode)
        await stage.start(*flags, layout="", **options)
        return self

    def check_prompts(self):
        """Three turns, each of whose prompts begins with the prompt and the answer before it."""
        prompts = [rendered(body) for body in self.requests]
        assert len(prompts) == 3
        for before, after, thought in zip(prompts, prompts[1:], THOUGHTS, strict=False):
            assert after.startswith(f"{before}<think>{thought}</think>One moment.<call>")

    def _turn(self, body):
        results = [message for message in body["messages"] if message["role"] == "tool"]
        step = len(results)
        word = re.search(r"The word is <(\w+)>", results[0]["content"])[1] if results else ""
        if step == 2:
            return Turn(THOUGHTS[step], f"I wrote {word[::-1]}.")
        name, arguments = self._write(word[::-1]) if results else self._read()
        assert name in [tool["function"]["name"] for tool in body["tools"]]
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{len(self.requests)}_{self.deaths}", "type": "function"}
        return Turn(THOUGHTS[step], "One moment.", call | {"function": function})

    def _decode(self, leg):
        body, turn = leg.body, self._turn(leg.body)
        if body.get("continue_final_message"):
            turn.reasoning = ""
            turn.text = turn.text.removeprefix(body["messages"][-1]["content"])
        elif not self._is_broken:
            self.requests.append(body)
        self._is_broken = False
        usage = {"prompt_tokens": len(rendered(body)) // 4, "completion_tokens": 9}
        usage["prompt_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
        if not body.get("stream"):
            choice = {"index": 0, "message": turn.message(), "finish_reason": turn.finish}
            leg.reply({"choices": [choice], "usage": usage})
            return
        dies = len(self.requests) == self.dies_in_turn and not self.deaths
        for chunk in list(turn.chunks())[: -2 if dies else None]:
            leg.write(chunk)
        if dies:
            self.deaths, self._is_broken = 1, True
            leg.writer.close()  # as when a process dies, what it has written still arrives
            leg.puppet.kill()
        else:
            leg.end(_chunk({}, turn.finish) + event({"choices": [], "usage": usage}) + DONE)


async def check_no_client_retried(stage, model, route):
    """The client asked once for each turn, and the router made good every death by itself."""
    await stage.at_rest()
    assert await stage.metric("requests_total", route=route) == 3
    assert await stage.metric("requests_total", route=route, status="200") == 3
    assert model.deaths == (model.dies_in_turn is not None)
    assert await stage.metric("resumes_total") == model.deaths
