"""Published configs are accepted, or refused in one line before any weights are fetched."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pdcore.errors import FatalError
from workers.checkpoint import open_checkpoint
from workers.config import Fixed, Paged, parse_config
from workers.rank.models.library.mixers import CurrentPass, connect
from workers.rank.models.library.shard import build_empty

pytestmark = pytest.mark.programs
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CONFIGS = CACHE / "pdgate/model-configs/aiconfigurator_core/model_configs"
REFUSALS = {
    "unsupported architecture": (
        "DeepSeek-V3.2",
        "DeepSeek-V4",
        "GLM-5",
        "Kimi-K2.",
        "Kimi-K3",
        "Llama-4",
        "MiMo",
        "MiniMax-M3",
        "Nemotron-Super-49B",
        "Step-3.7",
    ),
    "quantized models": ("NVFP4",),
}
"""Each reason for a refusal, with parts of the names of the models that get it."""


class WeightsWanted(BaseException):
    """The checkpoint's small files were accepted."""


def published():
    assert CONFIGS.exists(), "the configs are not installed: run `make model-configs`"
    names = (path.name.removesuffix("_config.json") for path in CONFIGS.glob("*_config.json"))
    return sorted(name for name in names if not name.endswith("_hf_quant"))


def refusal(name, folder, monkeypatch):
    """Open a model on a stand-in for the hub. Gives the error, or None once weights are wanted."""

    def download(repository, allow_patterns, local_files_only):
        if any(pattern.endswith(".safetensors") for pattern in allow_patterns):
            raise WeightsWanted
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text("{}")
        for file in allow_patterns:
            if (CONFIGS / f"{name}_{file}").exists():
                shutil.copy(CONFIGS / f"{name}_{file}", folder / file)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises((FatalError, WeightsWanted)) as caught:
        open_checkpoint(name.replace("--", "/"))
    return str(caught.value) if caught.type is FatalError else None


def expected_refusal(name):
    return next((why for why, parts in REFUSALS.items() if any(p in name for p in parts)), None)


def config_of(name):
    return parse_config(json.loads((CONFIGS / f"{name}_config.json").read_bytes()))


def test_each_is_accepted_or_refused_in_one_line(tmp_path, monkeypatch):
    found = {name: refusal(name, tmp_path / name, monkeypatch) for name in published()}
    assert len(found) == 89
    for name, line in found.items():
        if why := expected_refusal(name):
            assert line and why in line and "\n" not in line and len(line) < 200, (name, line)
        else:
            assert line is None


def test_the_states_of_real_models_have_their_known_sizes():
    deepseek = config_of("deepseek-ai--DeepSeek-V3")
    assert (deepseek.kv_heads, deepseek.states) == (1, (Paged(1, 576),) * 61)
    qwen = config_of("Qwen--Qwen3.5-122B-A10B").states
    assert qwen[:4] == (*[Fixed(64 * 128 * 128 + 12_288 * 4)] * 3, Paged(2, 256))


def test_transformers_builds_each_accepted_model_with_the_states_that_the_leader_expects():
    configs = (config_of(name) for name in published() if not expected_refusal(name))
    for config in {config.library: config for config in configs if config.library}.values():
        setup = SimpleNamespace(config=config)
        device = SimpleNamespace(setup=setup, dtype=torch.bfloat16, where=torch.device("cpu"))
        layers = build_empty(device).base_model.layers
        assert len(layers) == config.layers
        for state in set(config.states):
            index = config.states.index(state)
            # This compares the layer's kind, and the size of a recurrent state.
            mixer = connect(layers[index], index, CurrentPass(), device)
            if isinstance(state, Paged):
                keys = mixer.kv_a_proj_with_mqa if state.parts == 1 else mixer.k_proj
                assert keys.out_features == config.kv_heads * state.width, config.family
