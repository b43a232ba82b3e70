"""The `vllm` command on a machine with no GPU. Runs in vLLM's own environment.

vLLM's wheel has no CPU kernels, so the few that its CPU runner calls are written here in plain
torch. They are slow, and they leave out `allowed_token_ids`.

Each kernel gets a batch as `slots` (the row of each request in the runner's tables, negative for
padding) and `starts` (where each request's tokens start in the flattened batch).
"""

import torch
from nixl import _bindings as nixl
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def requests(slots, starts):
    """Each request's place in the batch, its slot, and the span of its tokens."""
    for place, slot in enumerate(slots.tolist()):
        if slot >= 0:
            yield place, slot, slice(int(starts[place]), int(starts[place + 1]))


def size(span):
    return span.stop - span.start


@kernel
def init_cpu_memory_env(*_):
    """Binds memory to a NUMA node, which does not matter here."""


@kernel
def get_scheduler_metadata(*_):
    """Splits attention among threads; ours has one."""


@kernel
def gather_block_table_cpu(block_tables, out, slots, *_):
    out[: len(slots)] = block_tables[slots]


@kernel
def compute_slot_mapping_cpu(block_tables, out, slots, starts, positions, block_size, *_):
    for _place, slot, span in requests(slots, starts):
        blocks = block_tables[slot, positions[span] // block_size]
        out[span] = blocks * block_size + positions[span] % block_size


@kernel
def prepare_prefill_inputs_cpu(input_ids, _next_ids, slots, starts, tokens, _lengths, computed):
    for _place, slot, span in requests(slots, starts):
        input_ids[span] = tokens[slot, computed[slot] : computed[slot] + size(span)]


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    """The token that follows each one in the batch."""
    following = torch.zeros(count, dtype=torch.long)
    for _place, slot, span in requests(slots, starts):
        following[span] = tokens[slot, computed[slot] + 1 : computed[slot] + 1 + size(span)]
    return following


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    for place, slot, span in requests(slots, starts):
        lengths[place] = computed[slot] + size(span)
        positions[span] = computed[slot] + torch.arange(size(span))


@kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids, slots, last_sampled, starts, lengths, prompt_lengths, *_
):
    """Feeds each request that is past its prompt its last token. Returns where logits are due."""
    ends = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prompt_lengths[slots]
    input_ids[ends] = torch.where(decoding, last_sampled[slots, 0].int(), input_ids[ends])
    return ends


@kernel
def post_update_cpu(
    slots,
    computed,
    last_sampled,
    counts,
    sampled,
    sampled_counts,
    _rejected,
    starts,
    tokens,
    totals,
):
    for place, slot, span in requests(slots, starts):
        new = sampled[place, : sampled_counts[place]]
        computed[slot] += size(span)
        last_sampled[slot, : len(new)] = new
        tokens[slot, totals[slot] : totals[slot] + len(new)] = new
        totals[slot] += len(new)
        if counts is not None:
            counts[slot].index_add_(0, new, torch.ones_like(new).int())


@kernel
def apply_logit_bias_cpu(logits, slots, positions, _allowed_counts, _allowed_ids, *tables):
    bias_counts, bias_ids, biases, min_lengths, stop_counts, _, stop_ids, _ = tables
    for row, slot, position in zip(logits, slots, positions, strict=False):
        row[bias_ids[slot, : bias_counts[slot]]] += biases[slot, : bias_counts[slot]]
        if position + 1 < min_lengths[slot]:
            row[stop_ids[slot, : stop_counts[slot]]] = -torch.inf


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = []
    for row, slot, position in zip(logits, slots, positions, strict=False):
        if temperatures[slot]:
            draws = torch.Generator().manual_seed(hash((int(seeds[slot]), int(position))) % 2**32)
            noise = -torch.empty(len(row)).exponential_(generator=draws).log()
            row = (row / temperatures[slot] if apply_temperature else row) + noise
        chosen.append(row.argmax())
    return torch.stack(chosen)


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, places, *_):
    """A cache is (block, head, token in block, channel)."""
    block_size = key_cache.shape[2]
    key_cache[places // block_size, :, places % block_size] = keys
    value_cache[places // block_size, :, places % block_size] = values


@kernel
def cpu_attention_with_kv_cache(queries, key_cache, value_cache, out, starts, lengths, *options):
    scale, _causal, _alibi, _window, block_tables, *_ = options
    for place, length, span in requests(lengths, starts):
        blocks = block_tables[place, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(size(span), length).tril(length - size(span)) > 0
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries[None, span].transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
        )
        out[span] = attended[0].transpose(0, 1)


def resting_agent(name, config, make_agent=nixl.nixlAgent):
    """NIXL's progress thread otherwise spins on a whole core while it is idle."""
    config.pthrDelay = 10_000  # microseconds
    return make_agent(name, config)


def uncompiled(function=None, **_):
    """Compiling on first use would stall the engine for as long as a freeze."""
    return function or uncompiled


torch.compile, nixl.nixlAgent = uncompiled, resting_agent
# An unknown architecture selects the runner that needs no Triton; no topology, no pinned cores.
CpuPlatform.get_cpu_architecture = lambda *_: CpuArchEnum.OTHER
CpuPlatform.discover_numa_topology = lambda *_: []
# The Mooncake connector notes the current device at its start, and torch has none to name.
torch.accelerator.current_device_index = lambda: 0

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
