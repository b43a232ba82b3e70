"""Model folders without weights, whose tokenizers are laid out as each family publishes its own."""

import json

from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

LETTERS = "etaoinshr"
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501

INSTRUCTIONS = """\
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{{- bos_token }}
{%- for message in messages | rejectattr('role', 'equalto', 'system') %}
    {%- if (message.role == 'user') != (loop.index0 is even) %}
        {{- raise_exception('roles must alternate') }}
    {%- elif message.role == 'user' %}
        {{- '[INST] ' ~ (system ~ '\\n\\n' if system and loop.first else '') }}
        {{- message.content.strip() ~ ' [/INST]' }}
    {%- else %}
        {{- ' ' ~ message.content | trim ~ eos_token }}
    {%- endif %}
{%- endfor %}
"""
HEADERS = """\
{{ bos_token }}<|head|>system
Century: {{ strftime_now('%Y')[:2] }} {{ {'z': '<é>', 'a': tools is none} | tojson }}<|eot|>
{% for message in messages %}
  {% if not message['content'] %}{% continue %}{% endif %}
<|head|>{{ message['role'] }}

{% generation %}{{ message['content'] | trim }}{% endgeneration %}<|eot|>{% endfor %}
{% if add_generation_prompt %}<|head|>assistant

{% endif %}
"""
THINKING = """\
{%- set seen = namespace(last=-1) %}
{%- for message in messages[::-1] %}
    {%- if seen.last < 0 and message.role == 'user' %}
        {%- set seen.last = messages | length - loop.index %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content is string and loop.index0 > seen.last %}
        {{- '<think>' + message.reasoning_content + '</think>' }}
    {%- endif %}
    {{- message.content.split('</think>')[-1].lstrip('\\n') + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}
{%- endif %}
"""


def _merges(space):
    return [(space, a) for a in LETTERS] + [(a, b) for a in LETTERS for b in LETTERS if a != b]


def _with_bos(tokenizer, bos):
    tokens = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=tokens)
    return tokenizer


def _sentencepiece(old):
    special, merges = ["<unk>", "<s>", "</s>"], _merges("▁")
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é", *LETTERS]
    vocab = {piece: i for i, piece in enumerate(pieces + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if old:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(special)
    return _with_bos(tokenizer, "<s>")


def _byte_level(special, normalizer=None):
    merges = _merges("Ġ")
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.enable_truncation(8)  # some published files are saved with it on
    return tokenizer


def _llama(**config):
    return {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": INSTRUCTIONS,
    } | config


def _qwen(family):
    tokenizer = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], normalizers.NFC())
    size = tokenizer.get_vocab_size()
    late = {
        size + i: {"content": t, "special": False} for i, t in enumerate(["<think>", "</think>"])
    }
    known = {i: t.__getstate__() for i, t in tokenizer.get_added_tokens_decoder().items()}
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "added_tokens_decoder": known | late,
        "chat_template": [{"name": "default", "template": THINKING}],
    }
    return family, tokenizer, config


STYLES = {
    "llama2": lambda: ("llama", _sentencepiece(old=True), _llama(legacy=False)),
    "llama2-legacy": lambda: ("llama", _sentencepiece(old=True), _llama(legacy=True)),
    "mistral-old": lambda: ("mistral", _sentencepiece(old=True), _llama(legacy=False)),
    "mistral": lambda: ("mistral", _sentencepiece(old=False), _llama(legacy=False)),
    "llama3": lambda: (
        "llama",
        _with_bos(_byte_level(["<|begin|>", "<|head|>", "<|eot|>"]), "<|begin|>"),
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|begin|>",
            "eos_token": "<|eot|>",
            "chat_template": HEADERS,
        },
    ),
    "qwen2": lambda: _qwen("qwen2"),
    "qwen3": lambda: _qwen("qwen3"),
}
VOCAB_SIZE = 384
"""More than any of the tokenizers has, as in real models."""


def write_folder(folder, style):
    family, tokenizer, config = STYLES[style]()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return folder
