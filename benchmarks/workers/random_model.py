"""A checkpoint of Qwen3-4B's shape with random weights, for machines that can download nothing."""

import json
import shutil

import torch
from safetensors.torch import save_file

from testing.models import tiny_model
from workers.config import parse_config

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def write_qwen3_4b(parent, device):
    """Takes 8 GB of disk. The tokenizer is a tiny model's, so most tokens have no text."""
    folder = shutil.copytree(tiny_model("qwen3"), parent / "qwen3-4b")
    config = json.loads((folder / "config.json").read_text()) | SHAPE
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, shape in parse_config(config).tensor_shapes().items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        tensors[name] = tensor.normal_(float(name.endswith("norm.weight")), 0.02).cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
