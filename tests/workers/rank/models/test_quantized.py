"""A quantized checkpoint gives the logits that transformers gives for its widened weights."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pdcore.errors import FatalError
from testing.models import tiny_model
from tests.workers.rank.models.logits import assert_equals_transformers
from workers.checkpoint import open_checkpoint

BLOCK = (24, 20)
"""No weight is a whole number of these blocks, and every rank's share begins inside one."""
WHOLE = 10**6


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | more
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


FP8 = {
    "block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, "_scale_inv", BLOCK),
    "compressed-block": (compressed("block", block_structure=BLOCK), "_scale", BLOCK),
    "channel": (compressed("channel"), "_scale", (1, WHOLE)),
    "tensor": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (WHOLE, WHOLE)),
}


def to_fp8(weight, block):
    """The narrow weight, its scales, and the weight that those two stand for."""
    narrow, scales, wide = [], [], []
    for rows in weight.split(block[0]):
        tiles = rows.split(block[1], dim=1)
        scales.append([tile.abs().max() / 448 for tile in tiles])
        small = [(t / s).to(torch.float8_e4m3fn) for t, s in zip(tiles, scales[-1], strict=True)]
        narrow.append(torch.cat(small, dim=1))
        wide.append(torch.cat([t.float() * s for t, s in zip(small, scales[-1], strict=True)], 1))
    scales = torch.tensor(scales)
    return torch.cat(narrow), scales.view(()) if block[0] == WHOLE else scales, torch.cat(wide)


def write(tmp_path, name, model, tensors, quantization=None):
    folder = shutil.copytree(model, tmp_path / name)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
    return str(folder)


def fp8_tensors(model, scheme):
    """The tensors of a quantized copy of the model, and those of the same copy widened."""
    _, suffix, block = FP8[scheme]
    wide = load_file(f"{model}/model.safetensors")
    narrow = dict(wide)
    for name in filter(re.compile(r"proj\w*\.weight$").search, list(wide)):
        narrow[name], narrow[name + suffix], wide[name] = to_fp8(wide[name], block)
    return narrow, wide


@pytest.mark.parametrize(
    ("family", "scheme", "tp"),
    [
        ("qwen3", "block", 3),
        ("llama", "channel", 2),
        ("llama", "tensor", 1),
        ("deepseek_v3", "block", 2),
        ("qwen3_moe", "channel", 1),
        ("mistral", "compressed-block", 1),
    ],
)
def test_fp8(tmp_path, family, scheme, tp):
    model = tiny_model(family)
    narrow, wide = fp8_tensors(model, scheme)
    quantized = write(tmp_path, "narrow", model, narrow, FP8[scheme][0])
    assert_equals_transformers(quantized, tp, like=write(tmp_path, "wide", model, wide))


def test_mxfp4_and_the_memory_that_it_takes(tmp_path, caplog):
    model, generator = tiny_model("gpt_oss"), torch.Generator().manual_seed(0)
    wide = load_file(f"{model}/model.safetensors")
    narrow = dict(wide)
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, inputs, outputs = narrow.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"generator": generator}
        blocks = narrow[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options).byte()
        scales = narrow[f"{name}_scales"] = torch.randint(121, 125, shape, **options).byte()
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = write(tmp_path, "narrow", model, narrow, {"quant_method": "mxfp4"})
    assert_equals_transformers(quantized, 2, like=write(tmp_path, "wide", model, wide))

    stored = sum(tensor.nbytes for tensor in narrow.values()) / 2**30
    widened = sum(2 * tensor.numel() for tensor in wide.values()) / 2**30
    assert f"{stored:.4g} GiB on disk take {widened:.4g} GiB" in caplog.text


SCALE = "model.layers.1.self_attn.q_proj.weight_scale_inv"


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    ("edit", "quantization", "words"),
    [
        (lambda tensors: tensors.pop(SCALE), FP8["block"][0], "lack the scales of model.layers.1"),
        (lambda _: None, FP8["block"][0] | {"weight_block_size": [8, 8]}, "does not fit"),
        (lambda _: None, None, "does not describe quantized weights"),
        (lambda _: None, compressed("group"), "float8 by group"),
        (lambda _: None, compressed("group", type="int", num_bits=4), "compressed-tensors int4"),
        (
            lambda _: None,
            compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}},
            "with a transform_config",
        ),
    ],
)
def test_weights_that_cannot_be_widened_are_refused(tmp_path, family, edit, quantization, words):
    model = tiny_model(family)
    narrow, _ = fp8_tensors(model, "block")
    edit(narrow)
    with pytest.raises(FatalError, match=words):
        open_checkpoint(write(tmp_path, "narrow", model, narrow, quantization))
