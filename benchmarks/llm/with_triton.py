"""A peer in Triton 3.6 for each host function of `examples/llm/`, with the same signature and meaning.

They are written for an H100. Unlike the examples, they need contiguous arrays whose rows are multiples of 16 bytes.
"""

import math

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E, EPSILON = tl.constexpr(1 / math.log(2)), tl.constexpr(1e-5)
BAND, GROUP = tl.constexpr(8), tl.constexpr(128)


def tuned(names, configs, key, **options):
    """`triton.autotune`, where a config is the values of `names`, then the warps and the stages."""
    configs = [triton.Config(dict(zip(names.split(), c[:-2], strict=True)), *c[-2:]) for c in configs]
    return triton.autotune(configs, key.split(), **options)


def described(**tiles):
    """Pass these arguments as descriptors for TMA. They are made on the host, which spares each block that work."""

    class Described(triton.KernelInterface):
        def __init__(self, kernel):
            self.fn, self.arg_names = kernel, kernel.arg_names

        def run(self, *args, **named):
            named |= zip(self.arg_names, args, strict=False)
            for name, tile in tiles.items():
                extents = [named.get(extent, extent) for extent in tile]
                named[name] = TensorDescriptor.from_tensor(named[name], [1] * (named[name].ndim - 2) + extents)
            return self.fn.run(**named)

    return Described


def processors(x):
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2


OWN, STREAMED = ("ROWS", "WIDTH"), ("STEP", "WIDTH")


@triton.jit
def load_head(source, batch, head, first):
    return source.load([batch, head, first, 0]).reshape(source.block_shape[2], source.block_shape[3])


@triton.jit
def store_head(target, batch, head, first, tile):
    target.store([batch, head, first, 0], tile.to(target.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def keys_seen(first, length, lead, CAUSAL: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """How many keys each query sees; where the steps that need no mask end; and where all end."""
    if CAUSAL:
        limits = tl.minimum(length, lead + first + 1 + tl.arange(0, ROWS))
        return limits, tl.minimum(length, lead + first + 1) // STEP * STEP, tl.minimum(length, lead + first + ROWS)
    else:
        return length + tl.zeros((ROWS,), tl.int32), length // STEP * STEP, length


@tuned("ROWS STEP", [(128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 2)],
       "count keys WIDTH CAUSAL SHARE")  # fmt: skip
@described(q=OWN, k=STREAMED, v=STREAMED, out=OWN)
@triton.jit
def attend(q, k, v, out, lse, lengths, count, keys, SHARE: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
           ROWS: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    first, head, batch = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1), tl.program_id(2)
    length = keys if lengths is None else tl.load(lengths + batch)
    limits, whole, stop = keys_seen(first, length, keys - count, CAUSAL, ROWS, STEP)
    queries, scale = load_head(q, batch, head, first), WIDTH**-0.5 * LOG2_E
    total, mass = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), -math.inf, tl.float32)
    for masked in tl.static_range(2):
        for start in tl.range(whole if masked else 0, stop if masked else whole, STEP):
            scores, columns = tl.dot(queries, load_head(k, batch, head // SHARE, start).T), start + tl.arange(0, STEP)
            if masked:
                scores = tl.where(columns[None, :] < limits[:, None], scores, -math.inf)
            top = tl.maximum(peak, tl.max(scores, 1) * scale)
            odds, shrink = tl.exp2(scores * scale - top[:, None]), tl.exp2(peak - top)
            values = load_head(v, batch, head // SHARE, start)
            if masked and lengths is not None:
                values = tl.where(columns[:, None] < length, values, 0)
            total = tl.dot(odds.to(v.dtype), values, total * shrink[:, None])
            peak, mass = top, mass * shrink + tl.sum(odds, 1)
    store_head(out, batch, head, first, total * (1 / mass)[:, None])
    rows = first + tl.arange(0, ROWS)
    tl.store(lse + (batch * tl.num_programs(1) + head) * count + rows, peak + tl.log2(mass), rows < count)


def attention(q, k, v, out, lse, lengths=None, causal=False):
    (batch, heads, count, width), (groups, keys) = q.shape, k.shape[1:3]
    sizes = count, keys, heads // groups, width
    attend[lambda c: (cdiv(count, c["ROWS"]), heads, batch)](q, k, v, out, lse, lengths, *sizes, causal)


@tuned("ROWS STEP", [(128, 64, 8, 3), (128, 128, 8, 2), (128, 64, 4, 3), (64, 64, 4, 2)], "count keys WIDTH CAUSAL")
@described(q=OWN, k=STREAMED, v=STREAMED, out=OWN, d_out=OWN, d_q=OWN)
@triton.jit
def to_queries(q, k, v, out, d_out, d_q, lse, delta, lengths, count, keys, SHARE: tl.constexpr, WIDTH: tl.constexpr,
               CAUSAL: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    first, head, batch = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1), tl.program_id(2)
    length, rows = keys if lengths is None else tl.load(lengths + batch), first + tl.arange(0, ROWS)
    limits, whole, stop = keys_seen(first, length, keys - count, CAUSAL, ROWS, STEP)
    queries, grads = load_head(q, batch, head, first), load_head(d_out, batch, head, first)
    deltas = tl.sum(load_head(out, batch, head, first).to(tl.float32) * grads, 1)
    places = (batch * tl.num_programs(1) + head) * count + rows
    tl.store(delta + places, deltas, rows < count)
    logs, total = tl.load(lse + places, rows < count, 0), tl.zeros((ROWS, WIDTH), tl.float32)
    for masked in tl.static_range(2):
        for start in tl.range(whole if masked else 0, stop if masked else whole, STEP):
            tile, values = load_head(k, batch, head // SHARE, start), load_head(v, batch, head // SHARE, start)
            columns = start + tl.arange(0, STEP)
            if masked and lengths is not None:
                tile = tl.where(columns[:, None] < length, tile, 0)
            scores, d_odds = tl.dot(queries, tile.T), tl.dot(grads, values.T)
            d_scores = tl.exp2(scores * (WIDTH**-0.5 * LOG2_E) - logs[:, None]) * (d_odds - deltas[:, None])
            if masked:
                d_scores = tl.where(columns[None, :] < limits[:, None], d_scores, 0)
            total = tl.dot(d_scores.to(q.dtype), tile, total)
    store_head(d_q, batch, head, first, total * WIDTH**-0.5)


@tuned("ROWS STEP", [(128, 64, 8, 3), (128, 32, 8, 4), (64, 64, 4, 2), (64, 32, 4, 3)], "count keys WIDTH CAUSAL")
@described(q=STREAMED, k=OWN, v=OWN, d_out=STREAMED, d_k=OWN, d_v=OWN)
@triton.jit
def to_keys(q, k, v, d_out, d_k, d_v, lse, delta, lengths, count, keys, SHARE: tl.constexpr, WIDTH: tl.constexpr,
            CAUSAL: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    first, group, batch = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    length, lead = keys if lengths is None else tl.load(lengths + batch), keys - count
    tile, values, own = load_head(k, batch, group, first), load_head(v, batch, group, first), first + tl.arange(0, ROWS)
    d_keys, d_values = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    begin = tl.maximum(first - lead, 0) // STEP * STEP if CAUSAL else 0
    whole = tl.cdiv(tl.maximum(first + ROWS - lead, 0), STEP) * STEP if CAUSAL else 0
    for head in range(group * SHARE, (group + 1) * SHARE):
        base = (batch * tl.num_programs(1) * SHARE + head) * count
        for masked in tl.static_range(2 if CAUSAL else 1):
            for start in tl.range(begin if masked else whole, tl.minimum(whole, count) if masked else count, STEP):
                queries, grads = load_head(q, batch, head, start), load_head(d_out, batch, head, start)
                rows = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
                logs, deltas = (
                    tl.load(lse + base + rows, rows < count, 0),
                    tl.load(delta + base + rows, rows < count, 0),
                )
                scores, d_odds = tl.dot(tile, queries.T), tl.dot(values, grads.T)
                odds = tl.exp2(scores * (WIDTH**-0.5 * LOG2_E) - logs[None, :])
                if masked:
                    odds = tl.where(own[:, None] <= lead + rows[None, :], odds, 0)
                d_values = tl.dot(odds.to(q.dtype), grads, d_values)
                d_keys = tl.dot((odds * (d_odds - deltas[None, :])).to(q.dtype), queries, d_keys)
    store_head(d_k, batch, group, first, tl.where(own[:, None] < length, d_keys * WIDTH**-0.5, 0))
    store_head(d_v, batch, group, first, tl.where(own[:, None] < length, d_values, 0))


def attention_backward(q, k, v, out, lse, d_out, d_q, d_k, d_v, lengths=None, causal=False):
    """Two passes, so that no atomics are needed."""
    (batch, heads, count, width), (groups, keys) = q.shape, k.shape[1:3]
    rest = lse, torch.empty_like(lse), lengths, count, keys, heads // groups, width, causal
    to_queries[lambda c: (cdiv(count, c["ROWS"]), heads, batch)](q, k, v, out, d_out, d_q, *rest)
    to_keys[lambda c: (cdiv(keys, c["ROWS"]), groups, batch)](q, k, v, d_out, d_k, d_v, *rest)


MOST_SHARES = tl.constexpr(8)


@tuned("SHARES STEP", [(1, 64, 4, 5), (2, 64, 4, 5), (4, 64, 4, 3), (4, 128, 4, 3), (8, 32, 2, 5)], "pages WIDTH")
@triton.jit
def attend_to_pages(q, k, v, table, lengths, parts, logs, pages, GROUPS: tl.constexpr, HEADS: tl.constexpr,
                    PAGE: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    group, share, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length, own, across = tl.load(lengths + sequence), tl.arange(0, 16), tl.arange(0, WIDTH)[None, :]
    span, heads = tl.cdiv(length, SHARES * STEP) * STEP, (sequence * GROUPS + group) * HEADS + own
    stop = tl.minimum(length, (share + 1) * span)
    queries = tl.load(q + heads[:, None] * WIDTH + across, own[:, None] < HEADS, 0)
    total, mass = tl.zeros((16, WIDTH), tl.float32), tl.zeros((16,), tl.float32)
    peak = tl.full((16,), -math.inf, tl.float32)
    for start in tl.range(share * span, stop, STEP):
        tokens = start + tl.arange(0, STEP)
        page = tl.load(table + sequence * pages + tokens // PAGE, tokens < stop, 0).to(tl.int64)
        places = ((page * PAGE + tokens % PAGE)[:, None] * GROUPS + group) * WIDTH + across
        keys, values = tl.load(k + places, tokens[:, None] < stop, 0), tl.load(v + places, tokens[:, None] < stop, 0)
        scores = tl.where(tokens[None, :] < stop, tl.dot(queries, keys.T) * (WIDTH**-0.5 * LOG2_E), -math.inf)
        top = tl.maximum(peak, tl.max(scores, 1))
        odds, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        total = tl.dot(odds.to(values.dtype), values, total * shrink[:, None])
        peak, mass = top, mass * shrink + tl.sum(odds, 1)
    slots, total = heads * MOST_SHARES + share, tl.where(mass[:, None] > 0, total / mass[:, None], 0)
    tl.store(parts + slots[:, None] * WIDTH + across, total, own[:, None] < HEADS)
    tl.store(logs + slots, peak + tl.log2(mass), own < HEADS)


@triton.jit
def join_shares(parts, logs, out, WIDTH: tl.constexpr, SHARES: tl.constexpr):
    slots, across = tl.program_id(0) * MOST_SHARES + tl.arange(0, SHARES), tl.arange(0, WIDTH)
    weights = tl.load(logs + slots)
    weights = tl.exp2(weights - tl.max(weights))
    total = tl.sum(tl.load(parts + slots[:, None] * WIDTH + across[None, :]) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * WIDTH + across, total / tl.sum(weights))


def paged_attention(q, k, v, table, lengths, out):
    (sequences, heads, width), (page, groups) = q.shape, k.shape[1:3]
    parts, logs = (q.new_empty((sequences, heads, MOST_SHARES.value, n), dtype=torch.float32) for n in (width, 1))
    sizes = table.shape[1], groups, heads // groups, page, width
    attend_to_pages[lambda c: (groups, c["SHARES"], sequences)](q, k, v, table, lengths, parts, logs, *sizes)
    join_shares[(sequences * heads,)](
        parts, logs, out, width, attend_to_pages.best_config.kwargs["SHARES"], num_warps=1
    )


INPUTS, WEIGHTS = ("ROWS", "STEP"), ("COLUMNS", "STEP")


@triton.jit
def corner(number, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down a band before they go across, so that their operands stay in the cache."""
    in_band = BAND * tl.cdiv(n, COLUMNS)
    top = number // in_band * BAND
    height = tl.minimum(BAND, tl.cdiv(m, ROWS) - top)
    return (top + number % in_band % height) * ROWS, number % in_band // height * COLUMNS


def each_tile(m, n):
    return lambda c: (cdiv(m, c["ROWS"]) * cdiv(n, c["COLUMNS"]),)


def persistent(x, n):
    """`RESIDENT` blocks on each processor share the tiles. With 0, each tile has a block."""
    return lambda c: (min(each_tile(len(x), n)(c)[0], c["RESIDENT"] * processors(x) or math.inf),)


@tuned("ROWS COLUMNS STEP RESIDENT", [(128, 256, 64, 1, 8, 3), (128, 256, 64, 0, 8, 3), (256, 128, 64, 1, 8, 3),
       (128, 128, 64, 1, 4, 5), (16, 64, 128, 0, 4, 4)], "m n k")  # fmt: skip
@described(x=INPUTS, w=WEIGHTS, out=("ROWS", "COLUMNS"))
@triton.jit
def multiply(x, w, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, RESIDENT: tl.constexpr):
    for number in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS), tl.num_programs(0), flatten=True):
        top, left = corner(number, m, n, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in range(tl.cdiv(k, STEP)):
            total = tl.dot(x.load([top, i * STEP]), w.load([left, i * STEP]).T, total)
        out.store([top, left], total.to(out.dtype))


def linear(x, w, out):
    multiply[persistent(x, len(w))](x, w, out, len(x), *w.shape)


@tuned("ROWS COLUMNS STEP RESIDENT", [(128, 128, 64, 1, 8, 4), (128, 128, 64, 1, 8, 3), (128, 128, 64, 0, 8, 4),
       (128, 64, 64, 0, 4, 3), (16, 64, 128, 0, 4, 4)], "m n k")  # fmt: skip
@described(x=INPUTS, w_gate=WEIGHTS, w_up=WEIGHTS, out=("ROWS", "COLUMNS"))
@triton.jit
def multiply_and_gate(x, w_gate, w_up, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
                      RESIDENT: tl.constexpr):  # fmt: skip
    for number in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS), tl.num_programs(0), flatten=True):
        top, left = corner(number, m, n, ROWS, COLUMNS)
        gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in range(tl.cdiv(k, STEP)):
            inputs = x.load([top, i * STEP])
            gate = tl.dot(inputs, w_gate.load([left, i * STEP]).T, gate)
            up = tl.dot(inputs, w_up.load([left, i * STEP]).T, up)
        out.store([top, left], (tl.fdiv(gate, 1 + tl.exp(-gate)) * up).to(out.dtype))


def swiglu(x, w_gate, w_up, out):
    multiply_and_gate[persistent(x, len(w_up))](x, w_gate, w_up, out, len(x), *w_up.shape)


@tuned("ROWS COLUMNS STEP", [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (16, 64, 128, 4, 4)],
       "m n k")  # fmt: skip
@described(w=WEIGHTS)
@triton.jit
def multiply_by_experts(x, tokens, starts, w, out, m, n, k: tl.constexpr, experts, SLOTS: tl.constexpr,
                        ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    skipped, left = corner(tl.program_id(0), m + experts * ROWS, n, ROWS, COLUMNS)
    each = tl.arange(0, SLOTS)
    sizes = (tl.load(starts + each + 1, each < experts, 0) - tl.load(starts + each, each < experts, 0)).to(tl.int32)
    padded = tl.cdiv(sizes, ROWS) * ROWS
    is_before = tl.cumsum(padded) <= skipped
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= experts:
        return
    rows = tl.load(starts + expert) + skipped - tl.sum(tl.where(is_before, padded, 0)) + tl.arange(0, ROWS)
    is_own, across = rows < tl.load(starts + expert + 1), tl.arange(0, STEP)[None, :]
    places, total = x + tl.load(tokens + rows, is_own, 0)[:, None] * k + across, tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in range(0, k, STEP):
        inputs = tl.load(places + i) if k % STEP == 0 else tl.load(places + i, across < k - i, 0)
        total = tl.dot(inputs, w.load([expert, left, i]).reshape(COLUMNS, STEP).T, total)
    columns = left + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows[:, None] * n + columns, total, is_own[:, None] & (columns < n))


def grouped_linear(x, tokens, starts, w, out):
    (m, n), experts = out.shape, len(w)
    launch = multiply_by_experts[lambda c: each_tile(m + experts * c["ROWS"], n)(c)]
    launch(x, tokens, starts, w, out, m, n, x.shape[1], experts, next_power_of_2(experts))


@triton.jit
def unpack_int4(words, dtype: tl.constexpr):
    """Put in the mantissa of a power of two, two nibbles become floats with no conversion."""
    pairs = words[:, :, None] >> 4 * tl.arange(0, 4)[None, None, :] & 0xF000F
    pairs |= 0x43004300 if dtype == tl.bfloat16 else 0x64006400
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(words.shape[0], GROUP)
    return halves.to(dtype, bitcast=True) - (136 if dtype == tl.bfloat16 else 1032)


@tuned("ROWS COLUMNS", [(256, 128, 8, 3), (128, 128, 4, 3), (128, 256, 8, 4), (16, 64, 4, 5), (16, 32, 2, 4)], "m n k")
@described(x=("ROWS", 128), w=("COLUMNS", 16), out=("ROWS", "COLUMNS"))
@triton.jit
def multiply_int4(x, w, scales, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """It makes the transpose, since only the left operand of `wgmma` can come from registers."""
    top, left = corner(tl.program_id(0), m, n, ROWS, COLUMNS)
    steps, total = k // GROUP, tl.zeros((COLUMNS, ROWS), tl.float32)
    scales += tl.minimum(left + tl.arange(0, COLUMNS), n - 1) * steps
    scale = tl.load(scales)
    for i in range(steps):
        weights, inputs = unpack_int4(w.load([left, i * 16]), x.dtype), x.load([top, i * GROUP]).T
        if ROWS < GROUP:  # The product is the smaller thing to scale. Triton does not prefetch loads of two bytes.
            following = tl.load(scales + tl.minimum(i + 1, steps - 1))
            total, scale = total + tl.dot(weights, inputs) * scale[:, None], following
        else:  # Here a prefetched scale would send the weights through shared memory.
            total = tl.dot(weights * tl.load(scales + i)[:, None], inputs, total)
    out.store([top, left], total.to(out.dtype).T)


def linear_int4(x, w, scales, out):
    multiply_int4[each_tile(*out.shape)](x, w, scales, out, *out.shape, x.shape[1])


@tuned(
    "ROWS COLUMNS STAGES", [(128, 128, 4, 8, 4), (128, 128, 6, 8, 6), (64, 128, 3, 4, 3), (64, 128, 4, 4, 4)], "m n k"
)
@described(x=("ROWS", 128), w=("COLUMNS", 128), out=("ROWS", "COLUMNS"))
@triton.jit
def multiply_f8(
    x, x_scales, w, w_scales, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr
):
    top, left = corner(tl.program_id(0), m, n, ROWS, COLUMNS)
    steps, total = tl.cdiv(k, GROUP), tl.zeros((ROWS, COLUMNS), tl.float32)
    x_scales += tl.minimum(top + tl.arange(0, ROWS), m - 1) * steps
    for i in tl.range(steps, num_stages=STAGES):
        scale = tl.load(x_scales + i) * tl.load(w_scales + left // GROUP * steps + i)
        total += tl.dot(x.load([top, i * GROUP]), w.load([left, i * GROUP]).T) * scale[:, None]
    out.store([top, left], total.to(out.dtype))


def linear_f8(x, x_scales, w, w_scales, out):
    multiply_f8[each_tile(*out.shape)](x, x_scales, w, w_scales, out, *out.shape, x.shape[1])


@tuned("ROWS COLUMNS STEP RESIDENT", [(128, 256, 64, 1, 8, 4), (128, 256, 64, 0, 8, 4), (128, 128, 64, 0, 4, 3),
       (16, 64, 128, 0, 4, 4)], "m n k")  # fmt: skip
@described(x=INPUTS, w=WEIGHTS)
@triton.jit
def sum_logits(x, w, targets, logs, loss, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
               RESIDENT: tl.constexpr):  # fmt: skip
    for number in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS), tl.num_programs(0), flatten=True):
        top, left = corner(number, m, n, ROWS, COLUMNS)
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in range(tl.cdiv(k, STEP)):
            logits = tl.dot(x.load([top, i * STEP]), w.load([left, i * STEP]).T, logits)
        rows, across = top + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        wanted = tl.load(targets + rows, rows < m, -1).to(tl.int32) - left
        logits = tl.where(across < n - left, logits, -math.inf)
        peak = tl.max(logits, 1)
        total = tl.sum(tl.exp2(logits * LOG2_E - (peak * LOG2_E)[:, None]), 1)
        tl.store(logs + rows * tl.cdiv(n, COLUMNS) + left // COLUMNS, peak + tl.log(total), rows < m)
        picked = tl.sum(tl.where(across == wanted[:, None], logits, 0), 1)
        tl.store(loss + rows, -picked, (wanted >= 0) & (wanted < COLUMNS))


@triton.jit
def add_totals(logs, loss, count, SLOTS: tl.constexpr):
    row, each = tl.program_id(0), tl.arange(0, SLOTS)
    parts = tl.load(logs + row * count + each, each < count, -math.inf)
    peak = tl.max(parts)
    tl.store(loss + row, tl.load(loss + row) + peak + tl.log(tl.sum(tl.exp(parts - peak))))


def linear_cross_entropy(x, w, targets, loss):
    logs = loss.new_empty((len(x), cdiv(len(w), 64)))
    sum_logits[persistent(x, len(w))](x, w, targets, logs, loss, len(x), *w.shape)
    count = cdiv(len(w), sum_logits.best_config.kwargs["COLUMNS"])
    add_totals[(len(x),)](logs, loss, count, next_power_of_2(count), num_warps=1)


@tuned("", [(2, 1), (4, 1), (8, 1), (16, 1)], "width")
@triton.jit
def normalise(x, weight, out, width, SLOTS: tl.constexpr):
    start, each = tl.program_id(0).to(tl.int64) * width, tl.arange(0, SLOTS)
    row = tl.load(x + start + each, each < width, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + EPSILON)
    tl.store(out + start + each, row * scale * tl.load(weight + each, each < width), each < width)


def rmsnorm(x, weight, out):
    normalise[(len(x),)](x, weight, out, x.shape[1], next_power_of_2(x.shape[1]))


@tuned("RESIDENT STAGES", [(1, 4, 16, 1), (2, 3, 8, 1), (2, 4, 16, 1), (2, 5, 8, 1), (2, 1, 16, 1)], "count width",
       restore_value=["d_weight"])  # fmt: skip
@triton.jit
def normalise_backward(x, weight, d_out, d_x, d_weight, count, width, SLOTS: tl.constexpr, RESIDENT: tl.constexpr,
                       STAGES: tl.constexpr):  # fmt: skip
    each = tl.arange(0, SLOTS)
    weights, total = tl.load(weight + each, each < width, 0).to(tl.float32), tl.zeros((SLOTS,), tl.float32)
    for i in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=STAGES):
        places = tl.cast(i, tl.int64) * width + each
        row = tl.load(x + places, each < width, 0).to(tl.float32)
        grad = tl.load(d_out + places, each < width, 0).to(tl.float32)
        scale, overlap = tl.rsqrt(tl.sum(row * row) / width + EPSILON), tl.sum(row * grad * weights) / width
        tl.store(d_x + places, (grad * weights - row * (scale * scale * overlap)) * scale, each < width)
        total += grad * row * scale
    tl.atomic_add(d_weight + each, total, each < width, sem="relaxed")


def rmsnorm_backward(x, weight, d_out, d_x, d_weight):
    launch = normalise_backward[lambda c: (c["RESIDENT"] * processors(x),)]
    launch(x, weight, d_out, d_x, d_weight, *x.shape, next_power_of_2(x.shape[1]))


@tuned("", [(1, 1), (2, 1), (4, 1), (8, 1)], "HEADS HALF")
@triton.jit
def rotate(x, positions, frequencies, out, HEADS: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr):
    token, heads, each = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)[:, None], tl.arange(0, HALF)
    places = (token * HEADS + heads) * 2 * HALF + each[None, :]
    low, high = tl.load(x + places, heads < HEADS), tl.load(x + places + HALF, heads < HEADS)
    angles = tl.load(frequencies + each) * tl.load(positions + token).to(tl.float32)
    cos, sin = tl.cos(angles)[None, :], tl.sin(angles)[None, :]
    tl.store(out + places, low * cos - high * sin, heads < HEADS)
    tl.store(out + places + HALF, high * cos + low * sin, heads < HEADS)


def rope(x, positions, frequencies, out):
    rotate[(len(x),)](x, positions, frequencies, out, x.shape[1], x.shape[2] // 2, next_power_of_2(x.shape[1]))


@triton.jit
def greatest(values, places, K: tl.constexpr):
    """The places of the `K` greatest values, in order. Each pair is sorted as one integer."""
    bits = values.to(tl.int32, bitcast=True)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | (0x7FFFFFFF - places)
    return 0x7FFFFFFF - tl.topk(keys, K).to(tl.int32)


@tuned("COLUMNS PARTS", [(2048, 8, 8, 1), (2048, 8, 16, 1), (4096, 4, 16, 1)], "words k")
@triton.jit
def sample(logits, uniform, temperature, out, words, k, K: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
           PARTS: tl.constexpr):  # fmt: skip
    row, each, ranks = logits + tl.program_id(0).to(tl.int64) * words, tl.arange(0, COLUMNS), tl.arange(0, K)
    peaks = tl.full((COLUMNS,), -math.inf, tl.float32)
    for start in range(0, words, PARTS * COLUMNS):
        for part in tl.static_range(PARTS):
            places = start + part * COLUMNS + each
            peaks = tl.maximum(peaks, tl.load(row + places, places < words, -math.inf).to(tl.float32))
    # The k greatest are all in the k columns whose peaks are greatest.
    tokens = tl.ravel(greatest(peaks, each, K)[None, :] + COLUMNS * tl.arange(0, SLOTS // COLUMNS)[:, None])
    best = greatest(tl.load(row + tokens, tokens < words, -math.inf).to(tl.float32), tokens, K)
    noise = tl.log(-tl.log(tl.load(uniform + tl.program_id(0) * k + ranks, ranks < k, 0.5)))
    scores = tl.load(row + best, ranks < k, -math.inf).to(tl.float32) / temperature - noise
    tl.store(out + tl.program_id(0), tl.max(tl.where(scores == tl.max(scores), best, -1)))


def sample_top_k(logits, uniform, temperature, out):
    words, k = logits.shape[1], uniform.shape[1]
    sample[(len(logits),)](
        logits, uniform, temperature, out, words, k, next_power_of_2(k), max(4096, next_power_of_2(words))
    )


@triton.jit
def follow(decay, added, next_decay, next_added):
    return decay * next_decay, added * next_decay + next_added


@tuned("CHANNELS STEP", [(8, 16, 1, 3), (16, 8, 1, 3), (16, 16, 2, 3), (32, 16, 4, 3), (32, 32, 8, 3)], "length width")
@triton.jit
def scan(x, delta, a, b, c, out, length, width, STATES: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr):
    """Time is the outermost axis of a tile, which keeps the scan within each thread."""
    own, each = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.arange(0, STATES)
    rates, steps = tl.load(a + own * STATES + each[:, None], own < width, 0) * LOG2_E, tl.arange(0, STEP)[:, None]
    state = tl.zeros((STATES, CHANNELS), tl.float32)
    for t in tl.range(0, length, STEP, num_stages=3):
        rows, is_inside = tl.program_id(1) * length + t + steps, t + steps < length
        wide, narrow, mask = rows * width + own, rows * STATES + each[None, :], is_inside & (own < width)
        inputs, deltas = tl.load(x + wide, mask, 0), tl.load(delta + wide, mask, 0).to(tl.float32)
        into, out_of = tl.load(b + narrow, is_inside, 0), tl.load(c + narrow, is_inside, 0)
        decay, added = tl.exp2(deltas[:, None, :] * rates[None]), (deltas * inputs)[:, None, :] * into[:, :, None]
        added = tl.where(steps[:, :, None] == 0, decay * state[None] + added, added)
        _, history = tl.associative_scan((decay, added), 0, follow)
        tl.store(out + wide, tl.sum(history * out_of[:, :, None], 1), mask)
        last = tl.where(steps[:, :, None] == STEP - 1, history.to(tl.int32, bitcast=True), 0)
        state = tl.sum(last, 0).to(tl.float32, bitcast=True)  # As integers, so that adding the zeros is folded away.


def selective_scan(x, delta, a, b, c, out):
    batch, length, width = x.shape
    scan[lambda config: (cdiv(width, config["CHANNELS"]), batch)](x, delta, a, b, c, out, length, width, a.shape[1])
