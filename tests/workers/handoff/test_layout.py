from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from testing.simulation.ranks import cells
from workers.handoff.layout import Layout, routes


@st.composite
def layouts(draw):
    layers, kv_heads, group = (draw(st.integers(1, most)) for most in (7, 5, 4))
    sizes = st.tuples(st.integers(1, kv_heads * group), st.integers(1, layers))
    return [Layout(layers, kv_heads * group, kv_heads, *draw(sizes)) for _ in range(2)]


@given(layouts())
def test_each_query_head_of_each_layer_is_on_one_rank_beside_its_kv_head(pair):
    layout = pair[0]
    shards, group = [*map(layout.shard, range(layout.size))], layout.heads // layout.kv_heads

    held = sorted(cell for shard in shards for cell in cells(shard.layers, shard.heads))

    assert held == cells((0, layout.layers), (0, layout.heads))
    for shard in shards:
        assert {head // group for head in range(*shard.heads)} == set(range(*shard.kv_heads))


@given(layouts())
def test_each_decode_rank_gets_what_it_holds_exactly_once_from_a_rank_that_has_it(pair):
    prefill, decode = pair
    found = routes(prefill, decode)

    for route in found:
        sender = prefill.shard(route.prefill_rank)
        assert set(cells(route.layers, route.kv_heads)) <= set(
            cells(sender.layers, sender.kv_heads)
        )
    for shard in map(decode.shard, range(decode.size)):
        own = [route for route in found if route.decode_rank == shard.rank]
        sent = Counter(cell for route in own for cell in cells(route.layers, route.kv_heads))
        assert sent == Counter(cells(shard.layers, shard.kv_heads))
    ends = [(route.prefill_rank, route.decode_rank) for route in found]
    assert ends == sorted(set(ends))
