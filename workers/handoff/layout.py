"""Layout arithmetic: which rank holds which layers and heads, and who sends what to whom."""

import msgspec

from workers.config import Fixed, ModelConfig
from workers.messages import Route, Shard, Span

_PIECE_STATE_VALUES, _MOST_PIECE_STATES = 32 * 2**20, 8


def split(total: int, parts: int, index: int) -> Span:
    """Split `total` into `parts` spans and return one. The first spans take the remainder."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return start, start + size + (index < extra)


def overlap(a: Span, b: Span) -> Span | None:
    start, end = max(a[0], b[0]), min(a[1], b[1])
    return (start, end) if start < end else None


def piece_states(config: ModelConfig) -> int:
    """How many sequences' fixed states one transfer may carry: about 128 MiB, but at least one."""
    values = sum(state.size for state in config.states if isinstance(state, Fixed))
    return min(max(_PIECE_STATE_VALUES // values, 1), _MOST_PIECE_STATES) if values else 0


class Layout(msgspec.Struct, frozen=True):
    """How one model is spread over one worker's ranks."""

    layers: int
    heads: int
    kv_heads: int
    tp_size: int = 1
    pp_size: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.tp_size <= self.heads:
            raise ValueError(f"--tp-size {self.tp_size} is over the model's {self.heads} heads")
        if not 1 <= self.pp_size <= self.layers:
            raise ValueError(f"--pp-size {self.pp_size} is over the model's {self.layers} layers")

    @property
    def size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layers, self.heads, self.kv_heads

    def shard(self, rank: int) -> Shard:
        pp_rank, tp_rank = divmod(rank, self.tp_size)
        heads, kv_heads = self._heads(tp_rank)
        layers = split(self.layers, self.pp_size, pp_rank)
        return Shard(rank, tp_rank, pp_rank, layers, heads, kv_heads)

    def _heads(self, tp_rank: int) -> tuple[Span, Span]:
        group = self.heads // self.kv_heads
        if self.tp_size <= self.kv_heads:
            first, last = split(self.kv_heads, self.tp_size, tp_rank)
            return (first * group, last * group), (first, last)
        # Fewer KV heads than ranks: several ranks hold each one, and share out its query heads.
        holders = [split(self.tp_size, self.kv_heads, head) for head in range(self.kv_heads)]
        head, (first, last) = next((h, span) for h, span in enumerate(holders) if tp_rank < span[1])
        start, end = split(group, last - first, tp_rank - first)
        return (head * group + start, head * group + end), (head, head + 1)


def routes(prefill: Layout, decode: Layout) -> list[Route]:
    """Choose one sender for each layer and KV head of each decode rank.

    The routes are sorted, so that every rank builds its pairs in the same order.
    """
    senders = [prefill.shard(rank) for rank in range(prefill.size)]
    found = []
    for receiver in map(decode.shard, range(decode.size)):
        holders: dict[tuple[Span, Span], list[int]] = {}
        for sender in senders:
            layers = overlap(sender.layers, receiver.layers)
            if layers and (kv_heads := overlap(sender.kv_heads, receiver.kv_heads)):
                holders.setdefault((layers, kv_heads), []).append(sender.rank)
        for (layers, kv_heads), ranks in holders.items():
            # Ranks that hold the same head share the receivers, to spread the sending.
            found.append(
                Route(ranks[receiver.tp_rank % len(ranks)], receiver.rank, layers, kv_heads)
            )
    return sorted(found, key=lambda route: (route.prefill_rank, route.decode_rank))
