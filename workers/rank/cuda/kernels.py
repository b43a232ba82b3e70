# Triton reads annotations as its own types, and is not installed where there is no GPU.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-not-found"
"""Triton kernels. `qkv` and the cache are contiguous, in the layout that `KvPool` describes.

No kernel is specialised on a value that changes between steps, so none compiles while serving.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["positions", "rows", "window", "spare"])
def plan_splits(
    positions,
    firsts,
    owners,
    rows,
    window,
    spare,
    LEAST_SPAN: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
):
    """Grid (1). Gives each row a number of splits in proportion to the tokens that it sees.

    There are at most `rows + spare` splits, numbered in the order of the rows. `owners` gets each
    split's row. `firsts` gets each row's first split, and then the number of all splits.
    """
    tokens = tl.zeros([], tl.int64)
    for start in range(0, rows, ROW_BLOCK):
        at = start + tl.arange(0, ROW_BLOCK)
        tokens += tl.sum(tl.minimum(tl.load(positions + at, at < rows, -1) + 1, window), axis=0)
    span, count = tl.maximum(tl.cdiv(tokens, spare), LEAST_SPAN), tl.zeros([], tl.int32)
    for start in range(0, rows, ROW_BLOCK):
        at = start + tl.arange(0, ROW_BLOCK)
        lengths = tl.minimum(tl.load(positions + at, at < rows, -1) + 1, window)
        splits = tl.minimum(tl.cdiv(lengths, span), MOST_SPLITS).to(tl.int32)
        own, parts = count + tl.cumsum(splits, axis=0) - splits, tl.arange(0, MOST_SPLITS)[None, :]
        tl.store(firsts + at, own, at < rows)
        tl.store(owners + own[:, None] + parts, at[:, None], parts < splits[:, None])
        count += tl.sum(splits, axis=0)
    tl.store(firsts + rows, count)


@triton.jit
def _row_splits(row, positions, firsts, window, BLOCK: tl.constexpr):
    """A row's first split, the range of tokens that it sees, and how many each split takes."""
    first_split, end = tl.load(firsts + row), tl.load(positions + row).to(tl.int32) + 1
    first, splits = tl.maximum(end - window, 0), tl.load(firsts + row + 1) - first_split
    return first_split, first, end, tl.cdiv(end - first, BLOCK * splits) * BLOCK


@triton.jit(do_not_specialize=["positions", "tables", "pages", "rows", "window"])
def attend_splits(
    qkv,
    cache,
    positions,
    tables,
    pages,
    firsts,
    owners,
    partials,
    log_masses,
    rows,
    window,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (split, KV head): the query heads of one KV head, over part of one row's context."""
    split, kv_head = tl.program_id(0), tl.program_id(1)
    planned = split < tl.load(firsts + rows)
    row = tl.load(owners + split, mask=planned, other=0)
    first_split, first, last, span = _row_splits(row, positions, firsts, window, BLOCK)
    start = tl.where(planned, first + (split - first_split) * span, last)
    end = tl.minimum(start + span, last)
    if start < end:
        members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)
        heads, is_head = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
        in_query = is_head[:, None] & (dims < DIM)[None, :]
        at = (row * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims[None, :]
        queries = tl.load(qkv + at, mask=in_query, other=0.0)
        table = pages + tl.load(tables + row)

        peak = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
        mass = tl.zeros([GROUP_BLOCK], tl.float32)
        total = tl.zeros([GROUP_BLOCK, DIM_BLOCK], tl.float32)
        for block in range(start, end, BLOCK):
            tokens = block + tl.arange(0, BLOCK)
            seen = tokens < end
            # Pages are int64, and so are these offsets: a layer's cache can pass 2**31 elements.
            page = tl.load(table + tokens // PAGE_SIZE, mask=seen, other=0)
            slots = page * PAGE_SIZE + tokens % PAGE_SIZE
            vectors = cache + (slots * 2 * KV_HEADS + kv_head)[:, None] * DIM + dims[None, :]
            in_context = seen[:, None] & (dims < DIM)[None, :]
            keys = tl.load(vectors, mask=in_context, other=0.0)
            values = tl.load(vectors + KV_HEADS * DIM, mask=in_context, other=0.0)

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(seen[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
            mass = mass * decay + tl.sum(weights, axis=1)
            total *= decay[:, None]
            total += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            peak = new_peak

        out = (split * HEADS + heads).to(tl.int64)
        tl.store(partials + out[:, None] * DIM + dims[None, :], total / mass[:, None], in_query)
        tl.store(log_masses + out, peak + tl.log(mass), is_head)


@triton.jit(do_not_specialize=["positions", "window"])
def merge_splits(
    partials,
    log_masses,
    positions,
    firsts,
    attended,
    window,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (row, head): weighs each split that had tokens by its share of the softmax."""
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_split, first, last, span = _row_splits(row, positions, firsts, window, BLOCK)
    parts, dims = tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    used, vector = parts < tl.cdiv(last - first, span), (row * heads + head).to(tl.int64)
    at = ((first_split + parts) * heads + head).to(tl.int64)
    logs = tl.load(log_masses + at, mask=used, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, axis=0))
    wanted = used[:, None] & (dims < DIM)[None, :]
    values = tl.load(partials + at[:, None] * DIM + dims[None, :], mask=wanted, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(attended + vector * DIM + dims, merged.to(attended.dtype.element_ty), dims < DIM)


@triton.jit(do_not_specialize=["slots"])
def rotate_and_store(
    qkv,
    cache,
    slots,
    rotations,
    head_norms,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Grid (row, block of heads), with a row's query, key and value heads numbered together."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    present = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    turning = (heads < HEADS + KV_HEADS) & (dims < DIM)
    vectors = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    given = tl.load(vectors, mask=present, other=0.0)

    exact = given.to(tl.float32)
    if NORMED:
        exact *= tl.rsqrt(tl.sum(exact * exact, axis=1) / DIM + eps)[:, None]
        exact *= tl.load(head_norms + heads * DIM + dims, mask=turning, other=0.0).to(tl.float32)
    turn = tl.load(rotations + row * DIM + dims, mask=dims < DIM, other=0.0)
    cos, sin = tl.split(tl.reshape(turn, [1, DIM_BLOCK // 2, 2]))
    real, imaginary = tl.split(tl.reshape(exact, [HEAD_BLOCK, DIM_BLOCK // 2, 2]))
    pairs = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    result = tl.where(turning, tl.reshape(pairs, [HEAD_BLOCK, DIM_BLOCK]).to(given.dtype), given)

    tl.store(vectors, result, turning)
    stored = cache + (tl.load(slots + row) * 2 * KV_HEADS + heads - HEADS) * DIM + dims
    tl.store(stored, result, present & (heads >= HEADS))


@triton.jit
def gate(gate_up, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Grid (row, block of columns): SiLU of a row's first half, times its second."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gates = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
    product = gates * tl.sigmoid(gates) * ups
    tl.store(gated + row * WIDTH + columns, product.to(gated.dtype.element_ty), inside)
