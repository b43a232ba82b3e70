"""A real checkpoint whose greedy answer to any chat is a text of our choice.

Its layers add nothing, so the next token follows from the last one alone. Each piece of the text
is a token of its own, which the output layer maps to the next piece.
"""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

from testing.models import EOS, tiny_model


def reciting_model(folder, pieces):
    """The pieces must all differ, and be longer than two characters. Gives the model's folder."""
    shutil.copytree(tiny_model(), folder)
    [newline] = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n").ids
    ids = _add_tokens(folder / "tokenizer.json", pieces)
    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor[:] = 0
    weights["model.norm.weight"][:] = 1
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for axis, (token, following) in enumerate(zip([newline, *ids], [*ids, EOS], strict=True)):
        embeddings[token] = np.eye(embeddings.shape[1])[axis]
        head[following, axis] = 10
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _add_tokens(path, pieces):
    """The pieces take the ids of the merged tokens, which nothing else needs."""
    tokenizer = json.loads(path.read_text())
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    vocab = {name: id for name, id in tokenizer["model"]["vocab"].items() if len(name) != 2}
    ids = list(range(len(vocab), len(vocab) + len(pieces)))
    vocab |= {spell(piece)[0][0]: id for piece, id in zip(pieces, ids, strict=True)}
    assert len(vocab) == ids[-1] + 1
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    path.write_text(json.dumps(tokenizer))
    return ids
