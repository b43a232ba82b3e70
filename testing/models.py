"""Tiny random checkpoints, built with no download, and transformers as the reference."""

import functools
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from testing import families
from workers.config import ALL_FAMILIES, FAMILIES, parse_config
from workers.config.families import WRAPPERS

__all__ = [
    "ALL_FAMILIES",
    "DEFAULT_MODEL",
    "EXPERTS_MODEL",
    "FAMILIES",
    "TOOL_MODEL",
    "reference",
    "tiny_model",
]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
"""A small trained model that really calls tools."""
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
"""A small trained mixture of experts."""
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}(no thinking)\n{% endif %}"
    "{% endif %}"
)
_VOCAB_SIZE = 320
_FAMILY_CONFIGS = families.TEXT_CONFIGS | {
    "granite": families.GRANITE,
    "granitemoehybrid": families.GRANITE
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["attention"] * 4,
        "mamba_n_heads": 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 80,
    },
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdgate" / "models"


def tiny_model(family="llama", *, seed=0, generation=None, **overrides):
    """The folder, as a string, of a random model: 4 layers, 4 heads, 2 KV heads, 320 tokens.

    `overrides` go into config.json and `generation` into generation_config.json. Its output
    depends on all of its KV, and is random bytes: much of it is not valid UTF-8. The folder is
    shared, so copy it before changing it.
    """
    config = _text_config(WRAPPERS.get(family, family)) | overrides
    generation = {"eos_token_id": config["eos_token_id"]} | (generation or {})
    if family in WRAPPERS:
        config = families.wrap(family, config)
    code = Path(__file__).read_bytes() + Path(families.__file__).read_bytes()
    recipe = json.dumps([config, generation, seed]).encode() + code
    folder = _CACHE / f"{family}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=_CACHE))
        if family in WRAPPERS or parse_config(config).library:
            families.save_random_weights(draft, config, seed)
        else:
            _write_weights(draft, config, seed)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "generation_config.json").write_text(json.dumps(generation))
        _write_tokenizer(draft)
        try:
            draft.rename(folder)
        except OSError:  # another process was faster
            shutil.rmtree(draft)
    return str(folder)


def _text_config(family):
    config = {
        "model_type": family,
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "torch_dtype": "float32",
    }
    if family in FAMILIES:
        config["architectures"] = [f"{family.capitalize()}ForCausalLM"]
    else:  # Some families' defaults lie outside so small a vocabulary.
        config["pad_token_id"] = 0
    changes = _FAMILY_CONFIGS.get(family, {})
    removed = [name for name in changes if changes[name] is None and name in config]
    return {name: value for name, value in (config | changes).items() if name not in removed}


def _write_weights(folder, config, seed):
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in parse_config(config).tensor_shapes().items():
        values = random.standard_normal(shape, dtype=np.float32) * config["initializer_range"]
        # Norms and biases are random too: ones and zeros would hide a loader that skips them.
        tensors[name] = values + 1 if name.endswith("norm.weight") else values
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _write_tokenizer(folder):
    """Every byte is a token, and only ASCII is merged, so other characters take several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = "etaoinshr"
    merges = [("Ġ", a) for a in letters] + [(a, b) for a in letters for b in letters if a != b]
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = merges[: _VOCAB_SIZE - len(pieces)]
    pieces += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL_TOKENS[0],
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS],
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class Reference:
    """transformers in float32. A prompt is text, a list of token ids or a list of messages."""

    def __init__(self, model):
        import torch
        from transformers import PreTrainedTokenizerFast

        from workers.checkpoint import open_checkpoint

        torch.set_num_threads(1)  # on a busy machine, threads that wait for each other crawl
        checkpoint = open_checkpoint(model)
        folder = checkpoint.folder
        config = json.loads((folder / "config.json").read_text())
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        options = {}
        if checkpoint.config.library:  # SDPA, which is the default, leaves out soft caps.
            options = {
                "config": families.transformers_config(config),
                "attn_implementation": "eager",
            }
        self.model, loading = families.auto_class(config).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
        self._answers = {}

    def encode(self, prompt, **template_options):
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if isinstance(prompt[0], int):
            return list(prompt)
        options = {"add_generation_prompt": True} | template_options
        return self.tokenizer.apply_chat_template(prompt, return_dict=False, **options)

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def greedy(self, prompt, max_tokens, ignore_eos=False):
        """The ids that `generate` adds, with the end-of-sequence token if it came."""
        return self.greedy_batch([prompt], max_tokens, ignore_eos)[0]

    def greedy_batch(self, prompts, max_tokens, ignore_eos=False):
        """As `greedy` for each prompt, but much faster. Answers are remembered."""
        keys = [(tuple(self.encode(prompt)), max_tokens, ignore_eos) for prompt in prompts]
        if new := [key for key in dict.fromkeys(keys) if key not in self._answers]:
            answers = self._generate([key[0] for key in new], max_tokens, ignore_eos)
            self._answers.update(zip(new, answers, strict=True))
        return [list(self._answers[key]) for key in keys]

    def text(self, prompt, max_tokens, ignore_eos=False):
        return self.decode(self.greedy(prompt, max_tokens, ignore_eos))

    def logits(self, prompt):
        """A tensor with one row for each token: the logits of the token after it."""
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([self.encode(prompt)])).logits[0]

    def _generate(self, prompts, max_tokens, ignore_eos):
        import torch

        width = max(map(len, prompts))
        eos = self.model.generation_config.eos_token_id
        eos = [] if ignore_eos else [eos] if isinstance(eos, int) else eos
        rows = self.model.generate(
            torch.tensor([[0] * (width - len(p)) + list(p) for p in prompts]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=eos or None,
            pad_token_id=0,
        )[:, width:].tolist()
        return [row[: next((i + 1 for i, t in enumerate(row) if t in eos), None)] for row in rows]


@functools.cache
def reference(model=DEFAULT_MODEL):
    """For a folder or a hub name; loaded once in each process."""
    return Reference(str(model))
