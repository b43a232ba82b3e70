"""Reading replies the way clients and routers do, so that different paths can be compared."""

import json

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"


def events_of(response):
    """The events of a stream that ended properly."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def text_of(choice):
    if "text" in choice:
        return choice["text"]
    return choice.get("delta", choice.get("message")).get("content") or ""


def message_of(events):
    """Chat chunks, or one whole reply, as the one message that a client makes of them."""
    message = {"reasoning": "", "content": "", "calls": {}, "finish": None, "usage": None}
    for event in events:
        assert "error" not in event, event
        if usage := event.get("usage"):
            message["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in event["choices"]:
            part = choice.get("delta", choice.get("message"))
            assert part.get("reasoning") == part.get("reasoning_content")
            message["reasoning"] += part.get("reasoning", "")
            message["content"] += text_of(choice)
            message["finish"] = choice["finish_reason"]
            for at, call in enumerate(part.get("tool_calls", ())):
                first = [call.get("id"), call["function"].get("name"), ""]
                known = message["calls"].setdefault(call.get("index", at), first)
                known[2] += call["function"]["arguments"]
    return message | {"calls": list(message["calls"].values())}


def joined(events):
    """Chunks, or one whole reply, as its choices in order and its usage."""
    choices, usage = {}, None
    for event in events:
        assert "error" not in event, event
        usage = event.get("usage", usage)
        for part in event["choices"]:
            empty = {"text": "", "token_ids": [], "logprobs": {}, "roles": 0, "finish": None}
            choice = choices.setdefault(part["index"], empty)
            assert choice["finish"] is None, "a chunk came after the finish"
            choice["text"] += text_of(part)
            choice["token_ids"] += part["token_ids"]
            choice["roles"] += "role" in part.get("delta", part.get("message", {}))
            choice["finish"] = part["finish_reason"]
            for name, values in (part["logprobs"] or {}).items():
                choice["logprobs"].setdefault(name, []).extend(values)
    return {"choices": [choices[index] for index in range(len(choices))], "usage": usage}


def streamed(body):
    return {"stream_options": {"include_usage": True}, **body, "stream": True}


def answer_of(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        return joined(events_of(response))
    assert response.status_code == 200, response.text
    return joined([response.json()])


def resume_after(events):
    """What a router sends on once it has relayed these chunks."""
    generated = [event["choices"][0] for event in events if event["choices"][0]["token_ids"]]
    return {
        "output_ids": [token for part in generated for token in part["token_ids"]],
        "sent_chars": sum(len(text_of(part)) for part in generated),
        "cached_tokens": max(event.get("cached_tokens", 0) for event in events),
        "id": events[0]["id"],
        "created": events[0]["created"],
    }
