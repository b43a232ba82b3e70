"""Tokenizers and chat templates give what transformers gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdcore.errors import ApiError, FatalError
from testing.models import DEFAULT_MODEL, tiny_model
from tests.workers.api.folders import STYLES, VOCAB_SIZE, write_folder
from workers.api.text import load_text
from workers.api.transcript import StopRules, Transcript
from workers.checkpoint import open_checkpoint

FRAGMENTS = ["the", " is", " ", "  ", "\n", "é", "e\u0301", "日本", "🙂", "12", "<s>", "</s>", "'s"]
FRAGMENTS += ["<|im_end|>", "<|eot|>", "<think>", "\t", "\0"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " Où est 東京? "},
    {"role": "assistant", "content": "<think>hm</think>\nIn Japan."},
    {"role": "user", "content": "thanks"},
]


@pytest.fixture(scope="module", params=[*STYLES, DEFAULT_MODEL])
def pair(request, tmp_path_factory):
    from transformers import AutoTokenizer

    if request.param == DEFAULT_MODEL:
        checkpoint = open_checkpoint(DEFAULT_MODEL)
        folder, size = checkpoint.folder, checkpoint.config.vocab_size
    else:
        folder, size = write_folder(tmp_path_factory.mktemp("model"), request.param), VOCAB_SIZE
    return load_text(folder, size), AutoTokenizer.from_pretrained(folder)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(prompt=texts, special=st.booleans())
def test_text_is_encoded_as_by_transformers(pair, prompt, special):
    ours, theirs = pair
    expected = theirs.encode(prompt, add_special_tokens=special)
    assert ours.vocabulary.encode(prompt, special, 1000) == expected


@settings(max_examples=60, deadline=None, derandomize=True)
@given(answer=texts, skip=st.booleans())
def test_tokens_decoded_one_by_one_continue_the_prompt_as_in_transformers(pair, answer, skip):
    ours, theirs = pair
    prompt, ids = theirs.encode("to"), theirs.encode(answer, add_special_tokens=False)
    transcript = Transcript(ours.vocabulary, StopRules(len(ids), skip_special=skip))
    shown = theirs.decode(prompt, skip_special_tokens=skip) + "".join(map(transcript.add, ids))
    assert shown == theirs.decode(prompt + ids, skip_special_tokens=skip)


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("open_reply", [True, False])
def test_a_chat_gets_the_tokens_that_transformers_gives_it(pair, variables, open_reply):
    ours, theirs = pair
    prompt = ours.template.render(CHAT, variables, open_reply)
    assert ours.vocabulary.encode(prompt, False, 1000) == theirs.apply_chat_template(
        CHAT, add_generation_prompt=open_reply, return_dict=False, **variables
    )


@pytest.mark.parametrize("start", ["It is", "It is ", "One\n\n", ""])
def test_a_final_message_is_left_open_as_by_transformers(pair, start):
    ours, theirs = pair
    chat = [*CHAT, {"role": "assistant", "content": start, "reasoning_content": "so"}]
    expected = theirs.apply_chat_template(chat, continue_final_message=True, tokenize=False)
    assert ours.template.render_unfinished(chat, {}) == expected


def test_a_huge_text_is_refused_from_its_start_but_a_sparse_one_is_read():
    checkpoint = open_checkpoint(DEFAULT_MODEL)
    vocabulary = load_text(checkpoint.folder, checkpoint.config.vocab_size).vocabulary
    assert vocabulary.encode("word " * 5_000_000, False, 100) is None
    assert vocabulary.decode(vocabulary.encode("-" * 2000, False, 100)) == "-" * 2000


def test_a_template_that_objects_is_quoted(tmp_path):
    template = load_text(write_folder(tmp_path, "mistral"), VOCAB_SIZE).template
    with pytest.raises(ApiError, match="roles must alternate") as caught:
        template.render([CHAT[1], CHAT[1]], {}, True)
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_template_file_wins_and_cannot_reach_python(tmp_path):
    (write_folder(tmp_path, "qwen2") / "chat_template.jinja").write_text("{{ ''.__class__.mro() }}")
    with pytest.raises(ApiError, match="SecurityError"):
        load_text(tmp_path, VOCAB_SIZE).template.render(CHAT, {}, True)


def test_end_tokens_and_defaults_come_from_the_model(tmp_path):
    generation = {"eos_token_id": [5, 6], "temperature": 0.6, "top_k": 20, "top_p": None}
    (write_folder(tmp_path, "llama2") / "generation_config.json").write_text(json.dumps(generation))
    text = load_text(tmp_path, VOCAB_SIZE)
    assert text.end_ids == {2, 5, 6}
    assert (text.defaults.temperature, text.defaults.top_k, text.defaults.top_p) == (0.6, 20, 1)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("tokenizer.json", "{", "tokenizer or template"),
        ("tokenizer_config.json", "[1", "tokenizer_config.json"),
        ("chat_template.jinja", "{% if %}", "TemplateSyntaxError"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p"),
    ],
)
def test_a_broken_folder_gives_one_clear_line(tmp_path, name, content, named):
    file = write_folder(tmp_path, "qwen3") / name
    file.write_text(content) if content else file.unlink()
    with pytest.raises(FatalError, match=named) as caught:
        load_text(tmp_path, VOCAB_SIZE)
    assert "\n" not in str(caught.value)


def test_the_edge_imports_neither_torch_nor_transformers():
    check = "import sys, workers.api.routes; assert not {'torch', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_end_token_that_only_config_json_names_counts():
    folder = tiny_model(eos_token_id=[2, 7], generation={"eos_token_id": 2})
    assert load_text(Path(folder), 320).end_ids == {2, 7}
