"""Packed conversions and arithmetic give the bits of the scalar ones: on a GPU, and on models of its instructions."""

import assembling
import numpy as np
import packed_models
import pytest
from helpers import has_cuda
from packed_models import rounded

import gridwork as gw
from gridwork.lang.numbers.narrow_floats import side_by_side

HALVES, BYTES = [gw.f16, gw.bf16], [gw.f8e4m3, gw.f8e5m2]
EVERY = np.arange(2**16, dtype=np.uint32)
WORDS = EVERY | np.random.default_rng(0).permutation(EVERY) << 16  # Each half has every value.


@pytest.fixture(params=["models", "cuda"])
def ctx(request, monkeypatch, batch):
    if request.param == "models":
        packed_models.install(monkeypatch, "sm_90")
    elif not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    architectures = assembling.ARCHITECTURES if assembling.is_wanted() else ()
    with (
        gw.DeviceContext("cuda" if request.param == "cuda" else "check:sm_90") as context,
        assembling.every_kernel(batch, "check", architectures),
        np.errstate(all="ignore"),
    ):
        yield context
        context.synchronize()


def kernel_for(function):
    @gw.kernel(checked=False)
    def each(x, y, out):
        i = gw.block_idx.x * gw.block_dim.x + gw.thread_idx.x
        for k, result in enumerate(function(x[i], y[i])):
            out[k, i] = result

    return each


def run(function, count, x=WORDS, y=WORDS[::-1], dtype=np.uint32):
    out = np.zeros((count, len(x)), dtype)
    kernel_for(function)[len(x) // 256, 256](x, y.copy(), out)
    return out


def assert_same(found, expected):
    """Bit for bit, but for which NaN."""
    assert found.dtype == expected.dtype
    bits = f"u{found.itemsize}"
    found, expected = (np.where(x != x, -1, np.ascontiguousarray(x).view(bits).astype(int)) for x in (found, expected))
    np.testing.assert_array_equal(found, expected)


def element(word, position, dtype):
    return gw.bitcast(dtype.unsigned(word >> position * dtype.bits), dtype)


def pair(function):
    return side_by_side([function(0), function(1)])


def steps(a, b, at, maximum):
    """Each is rounded, and so none may be fused. `at` casts."""
    return [a + b, a - b, a * b, a * b + a, at(1.5) - a * a, -(a * b), abs(a) * at(0.1), maximum(abs(a), at(2)), a / b]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_arithmetic(ctx, dtype):
    def packed(x, y):
        low, high = [steps(element(x, k, dtype), element(y, k, dtype), dtype, np.maximum) for k in (0, 1)]
        return [side_by_side(both) for both in zip(low, high, strict=True)]

    def alone(x, y):
        return steps(element(x, 0, dtype), element(y, 1, dtype), dtype, np.maximum)

    a, b = WORDS.view(dtype.dtype), WORDS[::-1].copy().view(dtype.dtype)
    assert_same(run(packed, 9).view(dtype.dtype), np.array(steps(a, b, dtype.dtype.type, np.maximum)))
    assert_same(run(alone, 9, dtype=dtype.dtype), np.array(steps(a[::2], b[1::2], dtype.dtype.type, np.maximum)))


@pytest.mark.parametrize("dtype", HALVES + BYTES, ids=str)
def test_rounding(ctx, dtype):
    wide = EVERY.astype(dtype.unsigned.dtype).view(dtype.dtype)[: 2**dtype.bits].astype(np.float32)
    ties = wide / 2 + np.roll(wide, 1) / 2
    edges = np.resize(np.float32([np.inf, -np.inf, np.nan, 3e38, -1e-45]), len(wide))
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), edges, wide * 1.07])
    count = 32 // dtype.bits

    def narrow(a, b):
        return side_by_side([dtype(v) for v in (a, b, -b, -a)[:count]]), gw.bitcast(dtype(b), dtype.unsigned)

    words, singles = run(narrow, 2, x, y := x[::-1])
    assert_same(words.view(dtype.dtype).reshape(-1, count).T, rounded(np.array([x, y, -y, -x][:count]), dtype))
    assert_same(singles.astype(dtype.unsigned.dtype).view(dtype.dtype), rounded(y, dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_choosing_among_roundings(ctx, dtype):
    x = np.random.default_rng(0).normal(size=512).astype(np.float32)
    y = x[::-1]

    def choose(a, b):
        others = [(dtype(-1.5), dtype(0)), (dtype(a * b), dtype(np.nan))]
        return [side_by_side([dtype(a) if b > 0 else p, q if a > 0 else dtype(b)]) for p, q in others]

    wanted = [[np.where(y > 0, x, p), np.where(x > 0, q, y)] for p, q in [(-1.5, 0), (x * y, np.nan)]]
    found = run(choose, 2, x, y).view(dtype.dtype).reshape(2, -1, 2).transpose(0, 2, 1)
    assert_same(found, rounded(np.float32(wanted), dtype))


@pytest.mark.parametrize("source", BYTES, ids=str)
def test_widening(ctx, source):
    def widen(x, y):
        codes = [element(x, k, source) for k in range(4)]
        pairs = [(dtype(codes[a]), dtype(codes[b])) for dtype in HALVES for a, b in ((0, 1), (2, 3), (3, 0))]
        return [*map(side_by_side, pairs), *[gw.bitcast(gw.f32(code), gw.u32) for code in codes]]

    out, numbers = run(widen, 10), WORDS.view(source.dtype).reshape(-1, 4).astype(np.float32)
    for dtype, rows in zip(HALVES, (out[:3], out[3:6]), strict=True):
        expected = [numbers[:, columns].ravel() for columns in ([0, 1], [2, 3], [3, 0])]
        assert_same(rows.view(dtype.dtype), np.array(expected).astype(dtype.dtype))
    assert_same(out[6:].view(np.float32), numbers.T)


def small_integers(x, y, k, at):
    """The `k`th of each pair. `at(value, name)` casts."""
    signed, shift = at(x, "i32"), (y & 3) * 4
    return [
        *[x >> 4 * j + 16 * k & 15 for j in range(4)],
        at(x >> 8 + 4 * k & 15, "i32") - 8,
        x >> shift + 16 * k & 15,
        signed >> at((y & 7) * 4 + 12 - 12 * k, "i32") & 15,  # This may shift every bit out.
        (x, y)[k] >> 5 & 7,
        x >> 13 + 9 * k & (127, 3)[k],
        signed << 28 - 12 * k >> 28,
        (at(x >> 4 * k, "i8") & 15 ^ 8) - 8,
        at(x >> 8 * k, "i8"),
        at(x >> 16 + 8 * k, "u8"),
        at(at((y, x)[k] >> 3, "u8"), "i32") - (128, 3)[k],
        x >> 20 - 19 * k & 1023,
        at(x >> 16 * k, "i16"),
        (at(x, "i64") << 32 | at(y, "i64")) >> 30 + 20 * k & 15,
        at(x >> 4 * k & 15, "u8") - 8,  # It wraps.
        at(x >> 4 * k & 15, "i32") + 241,
        (x, y)[k],
        (signed, signed >> 5)[k],
    ]


@pytest.mark.parametrize("dtype", [*HALVES, gw.f32], ids=str)
def test_small_integers(ctx, dtype):
    def convert(x, y):
        low, high = [small_integers(x, y, k, lambda value, name: getattr(gw, name)(value)) for k in (0, 1)]
        if dtype is gw.f32:
            return [gw.bitcast(gw.f32(number), gw.u32) for number in low + high]
        return [side_by_side([dtype(a), dtype(b)]) for a, b in zip(low, high, strict=True)]

    cast = lambda value, name: value.astype(getattr(gw, name).dtype)
    numbers = np.array([small_integers(WORDS, WORDS[::-1], k, cast) for k in (0, 1)], np.float64)
    if dtype is gw.bf16:  # ml_dtypes would round twice.
        fraction, exponent = np.frexp(numbers)
        numbers = np.ldexp(np.rint(fraction * 256), exponent - 8)
    expected = numbers.reshape(-1, len(WORDS)) if dtype is gw.f32 else np.stack(numbers, -1).reshape(-1, 2 * len(WORDS))
    assert_same(run(convert, len(expected)).view(dtype.dtype), expected.astype(dtype.dtype))


def dequantiser(dtype):
    def dequantise(x, y):
        zero, scale = element(y, 0, dtype), element(y, 1, dtype)
        return [
            pair(lambda k: (dtype(x >> 16 * k & 15) - zero) * scale),
            pair(lambda k: dtype(gw.i32(x >> 4 + 16 * k & 15) - 8) * scale),
            pair(lambda k: (dtype(x >> 8 + 16 * k & 15) - 8) * scale),
        ]

    return dequantise


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_dequantising(ctx, dtype):
    zero, scale = np.repeat(WORDS[::-1].copy().view(dtype.dtype).reshape(-1, 2), 2, axis=0).T
    a, b, c = ((WORDS.view(np.uint16) >> shift & 15).astype(dtype.dtype) for shift in (0, 4, 8))
    eight = dtype.dtype.type(8)
    expected = np.array([(a - zero) * scale, (b - eight) * scale, (c - eight) * scale])
    assert_same(run(dequantiser(dtype), 3).view(dtype.dtype), expected)


def test_a_packed_value_serves_its_other_uses(ctx):
    def round_and_add(x, y):
        first, second = x * 3, y * 5
        early = gw.bf16(first), gw.bf16(second)
        late = gw.bf16(x)
        later = gw.bf16(late / y)  # Its pair cannot be made until after `late` is used.
        total = gw.f32(early[0]) + gw.f32(early[1])
        return side_by_side(early), side_by_side([late, later]), gw.bitcast(total, gw.u32)

    x, y = np.random.default_rng(0).normal(size=(2, 256)).astype(np.float32)
    out, (a, b, late) = run(round_and_add, 3, x, y), np.array([x * 3, y * 5, x]).astype(gw.bf16.dtype)
    expected = np.array([np.stack(both, -1).ravel() for both in ((a, b), (late, (late / y).astype(a.dtype)))])
    assert_same(out[:2].view(a.dtype), expected)
    assert_same(out[2].view(np.float32), a.astype(np.float32) + b.astype(np.float32))
    assert kernel_for(round_and_add).compile(x, y, out, target="cuda:sm_90").code.count("cvt.rn.bf16.f32") == 1


def test_bytes_are_moved(ctx):
    def move(x, y):
        orders = [(x, x >> 8, x >> 16, x >> 24), (x >> 24, y, x, y >> 16), (x, y >> 8, x + y, 7), (x >> 4, y, x * y, x)]
        return [side_by_side([gw.u8(part) for part in order]) for order in orders]

    x, y = WORDS, WORDS[::-1]
    orders = [(x, x >> 8, x >> 16, x >> 24), (x >> 24, y, x, y >> 16), (x, y >> 8, x + y, 7), (x >> 4, y, x * y, x)]
    expected = [sum((part & 255) << 8 * k for k, part in enumerate(order)) for order in orders]
    np.testing.assert_array_equal(run(move, 4), expected)


def scaler(length):
    @gw.kernel
    def scale(x, out):
        i = (gw.block_idx.x * gw.block_dim.x + gw.thread_idx.x) * length
        row = x[i:].tile(length, 0).astype(gw.bf16) * gw.bf16(0.75)
        out[i:].tile(length, 0)[:] = row

    return scale


@pytest.mark.parametrize(
    ("source", "target", "length"),
    [(gw.bf16, gw.bf16, 8), (gw.i8, gw.f16, 16), (gw.f8e4m3, gw.f8e5m2, 4), (gw.u8, gw.f8e4m3, 2)],
    ids=str,
)
def test_wide_accesses(ctx, source, target, length):
    x = WORDS[::16].copy().view(source.dtype)
    out = ctx.zeros(len(x), target)
    scaler(length)[len(x) // length // 64, 64](ctx.tensor(x), out)
    product = x.astype(np.float32).astype(gw.bf16.dtype) * gw.bf16.dtype.type(0.75)
    assert_same(out.numpy(), rounded(product.astype(np.float32), target))


def test_the_packed_instructions_are_used():
    code = kernel_for(dequantiser(gw.bf16)).compile(WORDS, WORDS, WORDS.reshape(2, -1), target="cuda:sm_90").code
    assert (code.count("lop3.b32"), code.count(".rn.bf16x2"), code.count("cvt.rn")) == (3, 7, 0)
    code = scaler(4).compile(np.zeros(4, np.float32), np.zeros(4, gw.f8e4m3.dtype), target="cuda:sm_89").code
    assert "cvt.rn.satfinite.e4m3x2.f32" in code and "st.global.b32" in code
