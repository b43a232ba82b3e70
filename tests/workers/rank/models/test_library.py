"""transformers' classes over our paged state, against the same classes on whole sequences."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdcore.errors import FatalError
from testing.families import GRANITE_HYBRID
from testing.models import reference, tiny_model
from tests.workers.rank.models.logits import assert_equals_transformers, logprobs_of
from tests.workers.rank.ranks import GREEDY, Local, random_prompts
from workers.checkpoint import open_checkpoint
from workers.messages import Chunk, Forward, Plan
from workers.node.model import layout_of
from workers.rank.attention import scored
from workers.rank.models.library import mixers
from workers.settings import WorkerSettings

NAMED = [
    "qwen3_moe",
    "deepseek_v3",
    *(
        pytest.param(family, marks=pytest.mark.programs)
        for family in ("mixtral", "granitemoe", "gpt_oss", "gemma3", "qwen3_5")
    ),
]
"""`tests/workers/state/test_families.py` covers every family, with two ranks."""
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize("family", NAMED)
def test_logits_equal_transformers_with_heads_experts_and_vocabulary_split_unevenly(family):
    assert_equals_transformers(tiny_model(family), tp=3)


def test_granite_with_mamba_layers_and_a_tied_head_on_another_stage():
    model = tiny_model("granitemoehybrid", **GRANITE_HYBRID, tie_word_embeddings=True)
    assert_equals_transformers(model, pp=2)


def test_a_long_chunks_queries_are_scored_in_blocks(monkeypatch):
    monkeypatch.setattr(scored, "_MOST_SCORES", 500)
    assert_equals_transformers(tiny_model("gpt_oss"))


def test_longrope_ends_the_context_where_it_would_rotate_earlier_keys_again():
    model = tiny_model("phi3", rope_scaling=LONGROPE, original_max_position_embeddings=256)
    assert open_checkpoint(model).config.max_positions == 256
    assert_equals_transformers(model)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
def test_bfloat16_stays_close(family):
    model, [prompt] = tiny_model(family), random_prompts(55)
    found = logprobs_of(Local(model, dtype="bfloat16"), prompt)
    assert 1e-4 < (found - reference(model).logits(prompt).log_softmax(dim=1)).abs().mean() < 0.2


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "model.layers.0.mlp.experts.4.gate_proj.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w3.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj_bias"),
        ("gemma3", "language_model.model.layers.0.self_attn.q_norm.weight"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
    ],
)
def test_a_tensor_is_read_by_its_published_name(tmp_path, family, name):
    with pytest.raises(FatalError, match=re.escape(name.partition("layers")[2]) + r" is \(3,\)"):
        Local(edited(tmp_path, family, lambda tensors: tensors.update({name: torch.zeros(3)})))


def edited(tmp_path, family, edit=lambda tensors: None, shape=None, **config):
    folder = shutil.copytree(tiny_model(family, **shape or {}), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


@pytest.mark.parametrize("square", [None, "gate_up_proj", "down_proj"])
def test_qwen3_vl_publishes_its_experts_transposed(tmp_path, square):
    def transpose(tensors):
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}

    shape = {}
    if square:
        hidden = open_checkpoint(tiny_model("qwen3_vl_moe")).config.hidden_size
        shape = {"moe_intermediate_size": hidden // 2 if square == "gate_up_proj" else hidden}
    model = tiny_model("qwen3_vl_moe", **shape)
    assert_equals_transformers(edited(tmp_path, "qwen3_vl_moe", transpose, shape), like=model)


def test_our_own_layers_prefer_a_stored_head_to_a_config_that_ties_it(tmp_path):
    model = edited(tmp_path, "llama", tie_word_embeddings=True)
    assert_equals_transformers(model, like=tiny_model("llama"))


@pytest.mark.parametrize(
    "rope",
    [
        LONGROPE | {"rope_type": "yarn"},
        LONGROPE | {"rope_type": "su"},
        {"full_attention": LONGROPE},
    ],
)
def test_longrope_ends_the_context_however_it_is_spelled(tmp_path, rope):
    model = edited(tmp_path, "phi3", rope_scaling=rope, original_max_position_embeddings=256)
    assert open_checkpoint(model).config.max_positions == 256


def test_a_missing_tensor_is_named(tmp_path):
    name = "model.layers.2.mlp.experts.1.up_proj.weight"
    with pytest.raises(FatalError, match=f"weights lack {name}"):
        Local(edited(tmp_path, "qwen3_moe", lambda tensors: tensors.pop(name)))


def test_a_config_that_transformers_refuses_takes_one_line(tmp_path):
    with pytest.raises(FatalError, match=r"^transformers refuses config.json: .*num_experts.*$"):
        Local(edited(tmp_path, "mixtral", num_experts_per_tok="two"))


def test_a_fingerprint_ignores_what_generating_text_does_not_use(tmp_path):
    unused = {name: torch.ones(3) for name in ("mtp.fc.weight", "model.layers.4.eh_proj.weight")}
    config = {"transformers_version": "9.9", "_attn_implementation": "someone/kernel"}
    same = edited(tmp_path / "same", "deepseek_v3", lambda t: t.update(unused), **config)
    expert = "model.layers.1.mlp.experts.7.down_proj.weight"
    trained = edited(tmp_path / "trained", "deepseek_v3", lambda t: t[expert].mul_(2))
    rescaled = edited(tmp_path / "rescaled", "deepseek_v3", routed_scaling_factor=2.0)
    models = tiny_model("deepseek_v3"), same, trained, rescaled
    original, *others = (open_checkpoint(model).fingerprint for model in models)
    assert [other == original for other in others] == [True, False, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_that_mixes_up_packed_sequences_fails_the_start(monkeypatch, dtype):
    def unaware(self, hidden_states, **options):
        return self.module(hidden_states)

    monkeypatch.setattr(mixers.Recurrent, "forward", unaware)
    with pytest.raises(FatalError, match="on packed sequences, layer 0 differs from transformers"):
        Local(tiny_model("qwen3_5"), dtype=dtype)


def test_attention_that_lacks_a_feature_fails_the_start(monkeypatch):
    monkeypatch.setattr(mixers, "Scoring", lambda scale, window, *_: scored.Scoring(scale, window))
    with pytest.raises(FatalError, match="layer 0 differs from transformers"):
        Local(tiny_model("gpt_oss"))


def test_a_layout_that_a_family_lacks_is_refused_by_name():
    model = tiny_model("olmo2")
    with pytest.raises(FatalError, match="olmo2 models do not support tensor parallelism"):
        layout_of(open_checkpoint(model), WorkerSettings(model_path=model, tp_size=2))
    assert layout_of(open_checkpoint(model), WorkerSettings(model_path=model, pp_size=2)).size == 2


def test_another_release_of_transformers_is_refused_only_where_it_is_needed(monkeypatch):
    own, library = tiny_model("llama"), tiny_model("mixtral")
    monkeypatch.setattr("importlib.metadata.version", lambda name: "6.0.0")
    assert open_checkpoint(own).config.family == "llama"
    with pytest.raises(FatalError, match=r"mixtral models need transformers .* 6.0.0 is installed"):
        open_checkpoint(library)


def test_the_node_opens_a_model_without_torch():
    code = (
        "import sys, workers.node.app, workers.checkpoint as c;"
        "config = c.open_checkpoint(sys.argv[1]).config;"
        "print(config.family, {'torch', 'transformers'} & {*sys.modules})"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, tiny_model("qwen3_5")], text=True
    )
    assert printed == "qwen3_5_text set()\n"


def test_on_a_gpu_it_decodes_without_graphs(fake_gpu):
    model, [prompt] = tiny_model("qwen3_moe"), random_prompts(55)
    worker = Local(model, device="cuda")
    assert worker.runner.backend_type.capturable and worker.runner.graphs is None
    expected = reference(model).logits(prompt).log_softmax(dim=1)
    torch.testing.assert_close(logprobs_of(worker, prompt), expected, atol=1e-3, rtol=0)


def test_on_a_gpu_a_step_is_reported_before_the_next_is_launched(fake_gpu):
    executor = Local(tiny_model("qwen3_moe"), device="cuda").executor

    executor.launch(Plan(7, [Forward([Chunk(0, [9], [0], GREEDY, slot=0)])]))

    assert [done.plan for done in executor.finished(interrupted=lambda: True)] == [7]


def test_on_gpus_a_layers_read_from_the_device_counts_as_a_wait_for_other_ranks(
    fake_gpu, monkeypatch
):
    worker, tolist, waiting = Local(tiny_model("qwen3_moe"), device="cuda"), torch.Tensor.tolist, []
    groups, progress = worker.runner.groups, worker.runner.progress
    groups._tp = SimpleNamespace(allreduce=lambda *_: None)
    groups._stores.append(None)

    def read(tensor):
        waiting.append(progress.waiting)
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", read)
    worker.executor.launch(Plan(1, [Forward([Chunk(0, [9], [0], slot=0)])]))

    assert set(waiting) == {True}
    assert progress.collectives and not progress.waiting
