"""The pool and the staging buffers, with layers of every shape and no model."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from testing.models import tiny_model
from tests.workers.rank.ranks import make_setup
from workers.config import Fixed, Paged, parse_config
from workers.handoff.layout import Layout, routes
from workers.messages import Connect, Transfer
from workers.rank.device import Device
from workers.rank.pool import KvPool
from workers.rank.transfer.link import states_on
from workers.rank.transfer.staging import Staging

# Odd sizes, so that no part ends on a word of the frame.
STATES = (Fixed(7), Paged(1, 5), None, Paged(2, 3), Fixed(4), Paged(1, 5))
LAYOUTS = [(1, 1), (2, 1), (4, 1), (1, 6), (2, 4)]


def pools_of(tp, pp):
    layout, pools = Layout(len(STATES), 4, 2, tp, pp), []
    for rank in range(layout.size):
        setup = make_setup(tiny_model(), layout, rank, dtype="bfloat16")
        config = replace(setup.config, layers=len(STATES), layer_states=STATES)
        pools.append(KvPool(Device(replace(setup, config=config)), pages=2, states=3))
        pools[-1].clear()
    return layout, pools


def shares(pool, pages, states):
    """Pair each layer of a pool with its share of the whole model's values."""
    heads = slice(*pool.device.setup.shard.kv_heads)
    paged = [(cache, pages[layer][:, :, heads]) for layer, cache in pool.layers.items()]
    return paged, [(fixed, states[layer]) for layer, fixed in pool.fixed.items()]


@pytest.mark.parametrize(("source", "target"), [*itertools.product(LAYOUTS, repeat=2)], ids=str)
def test_state_of_every_shape_reaches_every_rank_of_any_layout_once(source, target):
    kinds = dict(enumerate(STATES))
    pages = {i: torch.randn(3, s.parts, 2, s.width) for i, s in kinds.items() if type(s) is Paged}
    states = {i: torch.randn(2, s.size) for i, s in kinds.items() if type(s) is Fixed}
    (prefill, senders), (decode, receivers) = pools_of(*source), pools_of(*target)
    here, there = torch.tensor([5, 0, 2]), torch.tensor([1, 7, 3])
    for pool in senders:
        paged, fixed = shares(pool, pages, states)
        for cache, values in paged:
            cache[here] = values.bfloat16()
        for memory, values in fixed:
            memory[[2, 0]] = values

    connect, sent = Connect(1, "decode", routes(prefill, decode), 4, 0, piece_states=2), 0
    for route in connect.routes:
        ends = senders[route.prefill_rank], receivers[route.decode_rank]
        out, into = (Staging(route, 4, p, p.device, states_on(route, connect)) for p in ends)
        out.gather(0, here[:1])
        out.gather(1, here[1:])
        out.gather_state(3, 0, 2)
        out.gather_state(3, 1, 0)
        out.seal(op := Transfer(1, 1, 1, 1, tokens=3, timeout=0, states=2))
        into.words[: into.frame_size(3, 2)] = out.words[: out.frame_size(3, 2)]
        into.check(op)
        into.scatter(0, there[:1])
        into.scatter(1, there[1:])
        into.scatter_state(3, 0, 0)
        into.scatter_state(3, 1, 1)
        sent += out.payload_bytes(op)

    assert sent == sum(3 * pool.token_bytes + 2 * pool.state_bytes for pool in receivers)
    for pool in receivers:
        paged, fixed = shares(pool, pages, states)
        assert all(torch.equal(cache[there], values.bfloat16()) for cache, values in paged)
        assert all(torch.equal(memory[:2], values) for memory, values in fixed)
        assert not pool.states[2:].any()
    assert {layer for pool in receivers for layer in pool.layers | pool.fixed} == {0, 1, 3, 4, 5}


def test_the_checksum_covers_fixed_states():
    layout, [pool] = pools_of(1, 1)
    buffer = Staging(routes(layout, layout)[0], 4, pool, pool.device, states=1)
    buffer.gather_state(0, 0, 1)
    buffer.seal(op := Transfer(1, 1, 1, 1, tokens=0, timeout=0, states=1))
    pool.states[1, -1] = 1

    buffer.gather_state(0, 0, 1)

    with pytest.raises(ValueError, match="wrong checksum"):
        buffer.check(op)


def test_deepseek_v3_is_kept_and_sent_as_its_latent_kv():
    published = {"num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128}
    published |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    published |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "hidden_size": 7168}
    tiny = json.loads(Path(tiny_model("deepseek_v3"), "config.json").read_text())
    config = parse_config(tiny | published)
    prefill, decode = (Layout(61, config.heads, config.kv_heads, *s) for s in ((8, 1), (1, 2)))

    sent = 0
    for route in routes(prefill, decode):
        setup = make_setup(tiny_model(), prefill, route.prefill_rank, dtype="bfloat16")
        pool = KvPool(Device(replace(setup, config=config)), pages=1)
        sent += Staging(route, 1000, pool, pool.device).words.nbytes - 256  # less the two stamps

    assert sent == 1000 * pool.token_bytes == 1000 * 61 * (512 + 64) * 2
