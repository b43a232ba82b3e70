"""llama.cpp's server as a peer, on the same weights. Converting them needs PyPI's `gguf`."""

import json

from safetensors.torch import load_file

from benchmarks.workers.harness import CORES, NAME, complete, fresh_prompt
from workers.checkpoint import open_checkpoint, weight_files
from workers.rank.models.rope import pair_up

_SLOT_TOKENS = 256


async def start(services, program, folder, slots):
    """With float32 weights and KV."""
    path = services.folder / "model.gguf"
    _convert(folder, path)
    command = [program, "--model", path, "--alias", NAME, "--threads", len(CORES)]
    command += ["--parallel", slots, "--ctx-size", slots * _SLOT_TOKENS, "--cache-ram", 0]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    return await services.start(command, "/health")


async def check_conversion(session, url, ours):
    prompt = fresh_prompt(32)
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "return_tokens": True}
    async with session.post(f"{url}/completion", json=body) as reply:
        tokens = (await reply.json())["tokens"]
    expected = (await complete(session, ours, prompt, len(tokens))).tokens
    assert tokens == expected, f"llama.cpp gives {tokens}, and we give {expected}"


def _convert(folder, path):
    import gguf

    config = open_checkpoint(str(folder)).config
    assert (config.family, config.rope["rope_type"]) == ("llama", "default"), "only plain Llamas"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.norm_eps)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for file in weight_files(folder):
        for name, tensor in load_file(folder / file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = pair_up(tensor, config.head_dim)  # it pairs dimensions as we do
            theirs = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(theirs, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
