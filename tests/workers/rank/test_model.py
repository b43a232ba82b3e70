"""Our model against transformers, for every family and every kind of RoPE."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testing.models import reference, tiny_model
from tests.workers.rank.ranks import Local, deal_pages, generate, random_prompts
from workers.messages import Chunk
from workers.rank import linear
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.cpu import CpuAttention

VOCAB = 320
SHORT = {"original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
ALTERNATING = ["sliding_attention", "full_attention"] * 2


def scaled(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, **parameters}}


MODELS = {
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 24}),
    "llama-no-groups": ("llama", {"num_key_value_heads": 4}),
    "mistral": ("mistral", {}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral-layer-types": ("mistral", {"sliding_window": 20, "layer_types": ALTERNATING}),
    "granite": ("granite", {}),
    "granite-biased": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-4": ("granitemoehybrid", {"tie_word_embeddings": True}),
    "granite-4-no-rope": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {**SLIDING, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-window": ("qwen3", {**SLIDING, "layer_types": ALTERNATING}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic": ("llama", scaled("dynamic", factor=4.0)),
    "llama3": (
        "llama",
        scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "yarn": ("qwen3", scaled("yarn", factor=32.0, **SHORT)),
    "yarn-tuned": (
        "qwen2",
        scaled("yarn", factor=32.0, beta_fast=8.0, beta_slow=2.0, truncate=False, **SHORT),
    ),
    "yarn-mscale": ("llama", scaled("yarn", factor=32.0, mscale=1.0, mscale_all_dim=0.5, **SHORT)),
    "new-config": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
}


def all_logprobs(worker, prompt, lengths=(30, 150, 1, 1, 2, 1)):
    """For each position, the whole distribution, computed in chunks of these lengths."""
    [pages], start, rows = deal_pages(1), 0, []
    for length in lengths:
        tokens = prompt[start : start + length]
        [outcome] = worker.forward([Chunk(start, tokens, pages, None, tokens, VOCAB)])
        rows += [[logprob for _, logprob in sorted(score.top)] for score in outcome.scores]
        start += length
    return torch.tensor(rows)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(name):
    family, config = MODELS[name]
    model, [prompt] = tiny_model(family, **config), random_prompts(265)
    worker = Local(model, max_model_len=300)
    assert worker.runner.backend_type is CpuAttention, worker.reports
    found = all_logprobs(worker, prompt, (30, 230, 1, 1, 2, 1))
    expected = reference(model).logits(prompt).log_softmax(dim=1)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_16_bit_types_stay_close(dtype, limit):
    model, [prompt] = tiny_model("qwen3"), random_prompts(185)
    found = all_logprobs(Local(model, dtype=dtype), prompt)
    error = (found - reference(model).logits(prompt).log_softmax(dim=1)).abs().mean()
    assert 1e-4 < error < limit


@pytest.mark.parametrize("backend_type", [CpuAttention, AttentionBackend])
def test_a_ragged_batch_reads_no_slot_that_it_has_not_written(backend_type, monkeypatch):
    monkeypatch.setattr("workers.rank.attention.backend._GATHERED_TOKENS", 64)
    model, prompts = tiny_model(), random_prompts(1, 2, 17, 18, 40, 75)
    worker = Local(model)
    worker.runner.backend_type = backend_type
    with torch.inference_mode():
        worker.runner.pool.kv.fill_(torch.nan)
    answers = generate(worker, prompts, deal_pages(6), 8, step=16)
    assert answers == reference(model).greedy_batch(prompts, 8, ignore_eos=True)


def test_a_fast_path_that_is_wrong_is_not_used(monkeypatch):
    def forgets_the_context(self, qkv, cache, window):
        yield qkv[: len(self.batch.contexts), : self.heads]

    monkeypatch.setattr(CpuAttention, "attend_decodes", forgets_the_context)
    model, prompts = tiny_model(), random_prompts(9)
    worker = Local(model)
    [notice] = worker.reports
    assert "plain torch runs" in notice.text and "attention is off by" in notice.text
    assert generate(worker, prompts, deal_pages(1), 8) == reference(model).greedy_batch(
        prompts, 8, ignore_eos=True
    )


def test_a_checkpoint_in_several_files_with_packed_weights(tmp_path):
    wide = tiny_model(hidden_size=256, intermediate_size=256, initializer_range=0.05)
    folder = shutil.copytree(wide, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name].bfloat16() for name in files if files[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    [prompt] = random_prompts(185)
    expected = reference(str(folder)).logits(prompt).log_softmax(dim=1)
    torch.testing.assert_close(
        all_logprobs(Local(str(folder)), prompt), expected, atol=1e-3, rtol=0
    )


@pytest.mark.skipif(not linear.has_onednn(torch.float32), reason="weights are packed on x86 alone")
@pytest.mark.parametrize(
    ("saved_as", "scale", "form"),
    [
        (torch.bfloat16, 0.02, linear.halved),
        (torch.float32, 0.02, linear.packed),
        (torch.bfloat16, 1e-7, linear.packed),
        (torch.bfloat16, 1e6, linear.packed),
    ],
)
def test_weights_are_halved_only_where_that_loses_nothing(saved_as, scale, form):
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(s, generator=generator) for s in ((301, 257), (301,), (5, 257)))
    weight, bias = (weight * scale).to(saved_as).float(), bias * scale
    assert linear.best_form(weight) is form
    exact = x.double() @ weight.double().t() + bias
    assert (linear.linear(weight, bias)(x) - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.skipif(not linear.has_onednn(torch.float32), reason="weights are packed on x86 alone")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_without_a_16_bit_type_computes_its_products_in_float32(monkeypatch, dtype):
    monkeypatch.setattr(linear, "has_onednn", lambda _: False)
    generator, shapes = torch.Generator().manual_seed(0), ((301, 257), (301,), (5, 257))
    weight, bias, x = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    assert linear.best_form(weight) is linear.halved
    exact = x.double() @ weight.double().t() + bias.double()
    torch.testing.assert_close(linear.linear(weight, bias)(x), exact.to(dtype))


def test_a_private_operator_that_is_gone_is_passed_over(monkeypatch):
    def gone(weight, bias):
        raise AttributeError("no such operator")

    monkeypatch.setattr(linear, "halved", gone)
    monkeypatch.setattr(linear, "packed", gone)
    assert linear.best_form(torch.ones(256, 256)) is linear.plain
