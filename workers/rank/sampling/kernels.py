# Triton reads annotations as its own types, and is not installed where there is no GPU.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-not-found"
"""The sampler's Triton kernels. They compute what `SamplingBackend` does, and sort nothing.

A token's depth is the magnitude of its score, read as an int32. Depths order tokens as scores do,
from 0 for the likeliest, so top-k, top-p and min-p each come down to the greatest depth to keep.
"""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)
_DEEPEST = tl.constexpr(0x7F7FFFFF)
"""The greatest depth of a finite score."""


@triton.jit
def penalise(logits, counts, rows, slots, amounts, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Grid (penalised row, block of tokens). It touches only the logits of tokens seen before."""
    entry, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seen = tl.load(counts + tl.load(slots + entry) * VOCAB + tokens, mask=tokens < VOCAB, other=0)
    places = logits + tl.load(rows + entry) * VOCAB + tokens
    given = tl.load(places, mask=seen > 0, other=0.0)
    repetition = tl.load(amounts + 3 * entry).to(tl.float32)
    presence, frequency = tl.load(amounts + 3 * entry + 1), tl.load(amounts + 3 * entry + 2)
    scaled = tl.where(given > 0, tl.div_rn(given, repetition), given * repetition)
    times = seen >> 1
    shifts = (presence + times.to(tl.float64) * frequency).to(tl.float32)
    tl.store(places, tl.where(times > 0, scaled - shifts, scaled), seen > 0)


@triton.jit
def forbid(logits, rows, masks, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Grid (masked row, block of tokens). Allowed tokens become finite, and the rest -inf."""
    entry, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    packed = tl.load(masks + entry * ((VOCAB + 7) // 8) + tokens // 8, mask=inside, other=0)
    allowed = ((packed.to(tl.int32) >> (tokens % 8)) & 1) != 0
    places = logits + tl.load(rows + entry) * VOCAB + tokens
    given = tl.load(places, mask=inside & allowed, other=0.0)
    finite = tl.where(given == given, tl.minimum(tl.maximum(given, -_LARGEST), _LARGEST), 0.0)
    tl.store(places, tl.where(allowed, finite, -_INFINITY), inside)


@triton.jit
def sample(logits, limits, keys, lists, picked, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Grid (row). `lists` is scratch space, with room for each row's whole vocabulary.

    A greedy row is read once. With a temperature or a top-k it is read twice, and with top-p alone
    four times, plus two for each draw that misses the nucleus.
    """
    index = tl.program_id(0).to(tl.int64)
    source, listed, lanes = logits + index * VOCAB, lists + index * VOCAB, tl.arange(0, BLOCK)
    peaks, leaders = tl.full([BLOCK], -_INFINITY, tl.float32), lanes
    for start in range(0, VOCAB, BLOCK):
        tokens = start + lanes
        given = tl.load(source + tokens, mask=tokens < VOCAB, other=-_INFINITY).to(tl.float32)
        given = tl.where(given == given, given, _INFINITY)  # A NaN wins, as in torch's argmax.
        leaders = tl.where(given > peaks, tokens, leaders)
        peaks = tl.maximum(peaks, given)
    token, peak = _first_best(peaks, leaders), tl.max(peaks, axis=0)

    temperature, top_k = tl.load(limits + 4 * index), tl.load(limits + 4 * index + 1).to(tl.int32)
    if (temperature > 0) & (tl.abs(peak) < _INFINITY):
        row, own, key = (source, listed, peak, temperature), limits + 4 * index, keys + 2 * index
        if top_k < VOCAB:
            # The k-th best of the lanes' leaders is no better than the row's, and is seldom much
            # worse. So one more pass lists few tokens beyond the top k.
            tl.store(listed + lanes, leaders, lanes < VOCAB)
            tl.debug_barrier()
            bound = _kth_depth(row, tl.minimum(BLOCK, VOCAB), top_k, BLOCK)
            tl.debug_barrier()
            count = _list_within(row, bound, VOCAB, BLOCK)
            tl.debug_barrier()
            token = _draw(row, count, _kth_depth(row, count, top_k, BLOCK), own, key, True, BLOCK)
        else:
            token = _draw(row, VOCAB, tl.full([], _DEEPEST, tl.int32), own, key, False, BLOCK)
    tl.store(picked + index, token)


@triton.jit
def _read(row, start, count, LISTED: tl.constexpr, BLOCK: tl.constexpr):
    """A block of the row's tokens, or of its listed tokens, with their scores and depths."""
    source, listed, peak, temperature = row
    tokens = start + tl.arange(0, BLOCK)
    inside = tokens < count
    if LISTED:
        tokens = tl.load(listed + tokens, mask=inside, other=0)
    given = tl.load(source + tokens, mask=inside, other=-_INFINITY).to(tl.float32)
    scores = tl.div_rn(given - peak, temperature)
    return tokens, scores, _depth(scores)


@triton.jit
def _depth(scores):
    return scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _first_best(values, tokens):
    """The lowest of the tokens that have the largest value."""
    return tl.min(tl.where(values == tl.max(values, axis=0), tokens, 0x7FFFFFFF), axis=0)


@triton.jit
def _kth_depth(row, count, k, BLOCK: tl.constexpr):
    """The depth of the k-th best listed token, found a bit at a time. It is always finite."""
    found, bit = tl.zeros([], tl.int32), tl.full([], 1 << 30, tl.int32)
    while bit > 0:
        above = tl.zeros([BLOCK], tl.int32)
        for start in range(0, count, BLOCK):
            _, _, depths = _read(row, start, count, True, BLOCK)
            above += (depths < found + bit).to(tl.int32)
        found += tl.where(tl.sum(above, axis=0) < k, bit, 0)
        bit >>= 1
    return tl.minimum(found, _DEEPEST)


@triton.jit
def _list_within(row, deepest, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """List the tokens that are no deeper than `deepest`, in order, and return how many they are."""
    count = tl.zeros([], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens, _, depths = _read(row, start, VOCAB, False, BLOCK)
        kept = (depths <= deepest).to(tl.int32)
        tl.store(row[1] + count + tl.cumsum(kept, axis=0) - 1, tokens, kept != 0)
        count += tl.sum(kept, axis=0)
    return count


@triton.jit
def _mass_within(row, count, deepest, LISTED: tl.constexpr, BLOCK: tl.constexpr):
    masses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        _, scores, depths = _read(row, start, count, LISTED, BLOCK)
        masses += tl.where(depths <= deepest, tl.exp(scores), 0.0)
    return tl.sum(masses, axis=0)


@triton.jit
def _draw(row, count, deepest, limits, key, LISTED: tl.constexpr, BLOCK: tl.constexpr):
    """The token with the best noisy score, within `deepest`, top-p and min-p.

    A winner outside the nucleus is struck out with all that are less likely, and the draw is made
    again. The likeliest token is never struck out, so this ends, after about 1 - ln(p) rounds.
    """
    top_p, floor = tl.load(limits + 2), tl.load(limits + 3)
    factor, offset = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    nucleus = top_p
    if top_p <= 1:
        nucleus *= _mass_within(row, count, deepest, LISTED, BLOCK)
    deepest, winner = tl.minimum(deepest, _depth(floor)), tl.full([], -1, tl.int32)
    while winner < 0:
        best, leaders = tl.full([BLOCK], -_INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, count, BLOCK):
            tokens, scores, depths = _read(row, start, count, LISTED, BLOCK)
            noisy = tl.where(depths <= deepest, scores + _noise(tokens, factor, offset), -_INFINITY)
            leaders = tl.where(noisy > best, tokens, leaders)
            best = tl.maximum(best, noisy)
        winner = _first_best(best, leaders)
        depth = _depth(tl.div_rn(tl.load(row[0] + winner).to(tl.float32) - row[2], row[3]))
        if (top_p <= 1) & (depth > 0):
            deepest = depth - 1
            likelier = _mass_within(row, count, deepest, LISTED, BLOCK)
            winner = tl.where(likelier < nucleus, winner, -1)
    return winner


@triton.jit
def _noise(tokens, factor, offset):
    """The same as `gumbel_noise`."""
    bits = _mix(_mix(tokens.to(tl.uint32)) * factor + offset) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. This quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    return -tl.log(uniform * tl.where(rest < 1, tl.log(rest) / (rest - 1), 1.0))


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
