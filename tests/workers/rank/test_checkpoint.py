"""Models that cannot be served are refused in one line, and a fingerprint follows the content."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from pdcore.errors import FatalError
from testing.models import tiny_model
from workers.checkpoint import open_checkpoint

NORM = "model.norm.weight"
GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "layer_types": ["attention"] * 4,
    "mamba_n_groups": 1,
    "mamba_d_state": 8,
    "mamba_d_conv": 4,
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def refusal(path):
    with pytest.raises(FatalError) as caught:
        open_checkpoint(str(path))
    assert "--model-path" in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized models ('awq')"),
        ({"model_type": ["llama"]}, "unsupported architecture"),
        (GRANITE_4 | {"layer_types": ["attention", "other"] * 2}, "layer type 'other'"),
        (GRANITE_4 | {"layer_types": None}, "no attention layer"),
        ({"model_type": "gemma3"}, "gemma3 needs a text_config"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "attends both ways"),
        ({"model_type": "gemma4_text"}, "with hidden_size_per_layer_input are not supported"),
        ({"model_type": "deepseek_v3"}, "it lacks kv_lora_rank"),
        ({"model_type": "mixtral", "head_dim": -1}, "head_dim"),
        ({"model_type": "mixtral", "rope_scaling": {"type": "new"}}, "RoPE scaling 'new'"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "name every layer"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "RoPE scaling 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 5}, "lack model.layers.4"),
        ({"vocab_size": 400}, "config.json says (400, 64)"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served(folder, changes, words):
    edit_config(folder, changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "malformed config.json"),
        ("config.json", b"[]", "not a JSON object"),
        ("tokenizer.json", None, "no tokenizer.json; transformers writes one"),
        ("model.safetensors", None, "only safetensors"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "not a safetensors"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "outside"),
    ],
)
def test_a_file_that_is_missing_or_malformed(folder, name, content, words):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    assert words in refusal(folder)


def test_weights_that_are_cut_short_or_quantized(folder):
    whole = (folder / "model.safetensors").read_bytes()
    edit_weights(folder, lambda tensors: tensors.update({NORM: tensors[NORM].astype("int8")}))
    assert "quantized weights" in refusal(folder)
    (folder / "model.safetensors").write_bytes(whole[:-1])
    assert "cut short" in refusal(folder)


def test_a_path_that_is_no_folder(folder):
    assert "neither a folder nor" in refusal(folder / "nowhere")
    assert "neither a folder nor" in refusal(folder / "config.json")


def test_a_fingerprint_follows_config_weights_and_tokenizer_but_not_the_place(folder):
    seen = [open_checkpoint(str(folder)).fingerprint]
    edit_config(folder, {"transformers_version": "9.9"})
    assert [open_checkpoint(path).fingerprint for path in (str(folder), tiny_model())] == seen * 2
    for change in (
        lambda: edit_config(folder, {"rope_theta": 500.0}),
        lambda: edit_weights(folder, lambda tensors: tensors.update({NORM: tensors[NORM] * 2})),
        lambda: (folder / "tokenizer.json").write_text("{}"),
    ):
        change()
        seen.append(open_checkpoint(str(folder)).fingerprint)
    assert len(set(seen)) == 4


def test_a_fingerprint_follows_granites_multipliers(folder):
    seen = set()
    for residual in (0.2, 0.3):
        edit_config(folder, {"model_type": "granite", "residual_multiplier": residual})
        seen.add(open_checkpoint(str(folder)).fingerprint)
    assert len(seen) == 2


def test_a_fingerprint_is_the_one_that_the_first_release_gives(folder):
    """Workers of two releases link only if it is."""
    (folder / "tokenizer.json").write_text("{}")
    edit_weights(
        folder, lambda tensors: tensors.update({n: abs(t) * 0 for n, t in tensors.items()})
    )
    assert open_checkpoint(str(folder)).fingerprint == "6961901b8cdbec30e3f3100e4346e1c1"
