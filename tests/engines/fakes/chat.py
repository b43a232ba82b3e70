"""The fakes' chat templates, and their parser of reasoning and tool calls.

A request's `chat_template_kwargs.style` makes the model think, under a template that behaves like
Qwen3's ("qwen3") or DeepSeek-R1-Distill's ("r1"). With `tools`, the model ends with a call.
"""

from tests.engines.fakes import model
from tests.engines.fakes.model import ANY, CALL, END, END_THINK, THINK

_TURN = "<assistant>"


def style_of(body):
    return (body.get("chat_template_kwargs") or {}).get("style")


def render(body, appends=False):
    """The prompt's ids. With `appends`, a message to be continued bypasses the template."""
    *earlier, last = messages = body["messages"]
    continues, style = body.get("continue_final_message"), style_of(body)
    text = "<tools>" if body.get("tools") else ""
    text += "".join(f"<{m['role']}>{m['content']}</>" for m in (earlier if continues else messages))
    text += _TURN
    if appends or not continues:
        text += "<think>\n" * (style == "r1") + (last["content"] if continues else "")
        return model.encode(text)
    written, closed, said = last["content"].rpartition("</think>")
    if style == "qwen3":
        thought = (last.get("reasoning") or written.removeprefix("<think>")).strip("\n")
        said = f"<think>\n{thought}\n</think>\n\n" + said.lstrip("\n")
    elif not style:
        said = written + closed + said
    if last["content"].strip() not in said:
        raise ValueError("continue_final_message is set, but the final message does not appear")
    return model.encode(text + said)


def script(body, prompt):
    """The pattern of what the model has yet to say, or nothing if it only makes letters."""
    thought = f"{THINK}\n{ANY * 20}\n{END_THINK}\n\n" if style_of(body) else ""
    call = f'{CALL}{{"city": "{"o" * 20}"}}' if body.get("tools") else ""
    text = ANY * 20 if thought or body.get("user") == "wordy" else ""
    return (thought + text + call + END)[len(_begun(prompt)) :] if thought or call else ""


def _begun(prompt):
    return "".join(map(chr, prompt)).rpartition(_TURN)[2]


class Parser:
    """Turns the model's characters into deltas. It reads from the prompt where it starts."""

    def __init__(self, body, prompt, field, ignores_prompt=False, strips=False):
        """With `strips`, it drops the line break at the end of a thought."""
        self._strips, self._held = strips, ""
        begun, self._field = _begun(prompt), field
        is_open = THINK in begun and END_THINK not in begun
        self._channel = field if is_open or (ignores_prompt and style_of(body)) else "content"

    @property
    def has_called(self):
        return self._channel == "call"

    def deltas(self, text):
        for character in text:
            if character in (THINK, END_THINK):
                self._channel = self._field if character == THINK else "content"
            elif character == CALL:
                self._channel = "call"
                call = {"index": 0, "id": "call-1", "function": {"name": "get_weather"}}
                yield {"tool_calls": [call | {"type": "function"}]}
            elif self._channel == "call":
                yield {"tool_calls": [{"index": 0, "function": {"arguments": character}}]}
            elif self._channel == "content":
                yield {"content": character}
            elif self._strips and character == "\n":
                self._held += character
            else:
                yield {self._field: self._held + character}
                self._held = ""
