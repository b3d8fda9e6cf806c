"""Weak and typed numbers: the type and the value of each operation."""

import itertools
import math
import operator

import numpy as np
import pytest
from helpers import assert_like_python, on_device

import gridwork as gw

INTEGERS = (gw.i8, gw.i16, gw.i32, gw.i64, gw.u8, gw.u16, gw.u32, gw.u64)
FLOATS = (gw.f16, gw.bf16, gw.f32, gw.f64)
NARROW = (gw.f16, gw.bf16, gw.f8e4m3, gw.f8e5m2)
REALS = (gw.bool, *INTEGERS, *FLOATS)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
EDGES = (0, 1, -1, 3, -7, 127, 255, 2049, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1)


def samples(dtype):
    if dtype.is_float:
        return np.array([dtype(float(x)) for x in (*EDGES, 0.5, -2.5, math.inf, math.nan)], dtype)
    return np.array([dtype(x) for x in (*EDGES, 2, 64, dtype.min, dtype.max)], dtype)


def exact(array):
    return (array if array.dtype.kind in "biu" else array.astype(np.float64)).tolist()


def promoted(a, b):
    """The smallest integer type that holds both, else u64."""
    holding = [t for t in INTEGERS if t.min <= min(a.min, b.min) and max(a.max, b.max) <= t.max]
    return min(holding, key=lambda t: t.bits, default=gw.u64)


@gw.kernel
def each_pair(function, left, rights, outs):
    i, j = gw.block_idx.x, gw.thread_idx.x
    for right, out in zip(rights, outs, strict=True):
        out[i, j] = function(left[i], right[j])


def on_pairs(function, left, rights, dtypes, width):
    outs = tuple(np.zeros((len(left), len(left), width), dtype) for dtype in dtypes)
    each_pair[len(left), len(left)](function, left, tuple(rights), outs)
    return outs


def type_of(function, *arguments, **options):
    """The type that `function` gives, as the compiler sees it. That of a weak number is `int` or `float`."""
    seen = []

    @gw.kernel(**options)
    def probe(*values):
        kind = type(function(*values))
        gw.comptime(seen.append(kind))

    probe.compile(*arguments, target="cuda:sm_80")
    return seen[-1]


@pytest.mark.no_ptxas
def test_the_type_of_each_pair():
    def expected(a, b):
        if a.is_complex or b.is_complex:
            return gw.c128 if {a, b} & {gw.f64, gw.c128} else gw.c64
        floats = {t for t in (a, b) if t.is_float}
        if floats:
            return gw.f32 if floats == {gw.f16, gw.bf16} else max(floats, key=lambda t: t.bits)
        return gw.i64 if a is b is gw.bool else promoted(a, b)

    dtypes = (*REALS, gw.c64, gw.c128)
    table = {pair: expected(*pair) for pair in itertools.product(dtypes, dtypes)}

    @gw.kernel
    def check(*numbers):
        for a, b in itertools.product(numbers, repeat=2):
            gw.static_assert((a + b).dtype is table[a.dtype, b.dtype], f"{a.dtype} + {b.dtype}")

    check.compile(*dtypes, target="cuda:sm_80")


def accumulate(start, x, n):
    for _ in range(n):
        start += x
    return start


def annotated(x, n):
    total: gw.f16 = 0
    for _ in range(n):
        total += x
    return total


TYPES = [
    (lambda x: x * 0.1, [gw.f32(1)], gw.f32),
    (lambda x: x * 0.1, [gw.f16(1)], gw.f16),
    (lambda x: x * 0.1, [gw.i64(1)], gw.f32),
    (lambda x, array: x * 0.1, [gw.i64(1), np.zeros(1)], gw.f64),
    (lambda x, a: x * a, [gw.bf16(1), np.float64(2)], gw.bf16),
    (lambda x: x * 1j, [gw.f32(1)], gw.c64),
    (lambda x: x + 1, [gw.u64(1)], gw.u64),
    (lambda x: x + 300, [gw.u8(1)], gw.u8),
    (lambda x: x // 300, [gw.u8(1)], gw.i64),
    (lambda x: max(x, -1), [gw.u8(1)], gw.i64),
    (lambda x: x / x, [gw.i32(1)], gw.f32),
    (lambda x, n: x << n, [gw.u8(1), gw.i64(1)], gw.u8),
    (lambda n: 1 << n, [gw.u8(1)], gw.i64),
    (lambda x: x & x, [True], gw.bool),
    (lambda a, b: a * b + 1, [2, 3], int),
    (lambda a, b: a / b, [2, 3], float),
    (lambda a: int(a), [2.5], int),
    (lambda x: round(x), [gw.f32(1)], gw.i64),
    (lambda x: abs(x), [gw.c64(1)], gw.f32),
    (lambda: gw.thread_idx.x, [], gw.i64),
    (lambda x, n: accumulate(0, x, n), [gw.i32(1), 3], gw.i32),
    (lambda x, n: accumulate(0, x, n), [gw.u8(1), 3], gw.i64),
    (lambda x, n: accumulate(0, x, n), [gw.f16(1), 3], gw.f32),
    (lambda x, n: accumulate(0, x, n), [gw.c64(1), 3], gw.c64),
    (lambda x, n: accumulate(0.0, x, n), [gw.f64, 3], gw.f64),
    (lambda x, n: accumulate(2**40, x, n), [gw.i32(1), 3], gw.i64),
    (lambda x, n: accumulate(1e300, x, n), [gw.f32(1), 3], gw.f64),
    (lambda x, n: accumulate(x, x, n), [gw.u8(1), 3], gw.u8),
    (annotated, [gw.f32(1), 3], gw.f16),
    (lambda x, flag: x if flag else -1, [gw.u32(1), True], gw.i64),
    (lambda x, y, flag: x if flag else y, [gw.i32(1), gw.f32(1), True], gw.f32),
]


@pytest.mark.no_ptxas
@pytest.mark.parametrize("case", range(len(TYPES)))
def test_types(case):
    function, arguments, expected = TYPES[case]
    assert type_of(function, *arguments) is expected


@pytest.mark.no_ptxas
def test_the_default_float_can_be_chosen():
    assert type_of(lambda x: x * 0.5, gw.i32(1), float=gw.f64) is gw.f64
    assert type_of(lambda x: x[0] / 2, np.zeros(1, np.int8), float=np.float32) is gw.f32


def compare_all(a, b):
    return a == b, a < b, a <= b


@pytest.mark.no_ptxas
@pytest.mark.parametrize("dtype", [gw.bool, gw.i32, gw.i64, gw.u64, gw.f16, gw.f32, gw.f64], ids=str)
def test_comparisons_are_exact(ctx, dtype):
    left, rights = samples(dtype), [samples(other) for other in REALS]
    for right, out in zip(rights, on_pairs(compare_all, left, rights, [bool] * len(REALS), 3), strict=True):
        expected = [[compare_all(a, b) for b in exact(right)] for a in exact(left)]
        np.testing.assert_array_equal(out, expected, err_msg=str(right.dtype))


@pytest.mark.parametrize("dtype", [gw.u8, gw.i64, gw.u64, gw.f32], ids=str)
def test_comparisons_with_constants_are_exact(ctx, dtype):
    constants = (-1, 256, 2**24 + 1, 2**63, 2**64, -(2**70), 0.5, -0.5, 2.0**63, math.inf, math.nan)

    def compare(x):
        return [test(x, constant) for constant in constants for test in COMPARISONS]

    assert_like_python(compare, samples(dtype), dtype=bool, width=len(constants) * len(COMPARISONS))


def integer_operations(a, b):
    divisor = b + (b == 0)
    return a + b, a - b, a * b, a & b, a | b, a ^ b, a // divisor, a % divisor, min(a, b), max(a, b)


@pytest.mark.no_ptxas
@pytest.mark.parametrize(
    ("dtype", "others"),
    [(gw.i8, (gw.i8, gw.u8)), (gw.u16, (gw.u8, gw.i16)), (gw.i32, (gw.i32, gw.u32)), (gw.u64, (gw.u64, gw.u32))],
    ids=str,
)
def test_integers_wrap_and_divide_as_in_python(ctx, dtype, others):
    left, rights, results = samples(dtype), [samples(other) for other in others], [promoted(dtype, t) for t in others]
    for right, result, out in zip(
        rights, results, on_pairs(integer_operations, left, rights, results, 10), strict=True
    ):
        expected = [[list(map(result.wrap, integer_operations(a, b))) for b in exact(right)] for a in exact(left)]
        assert out.tolist() == expected


@pytest.mark.parametrize("dtype", [gw.i8, gw.u16, gw.i32, gw.u64], ids=str)
def test_shifts_and_powers(ctx, dtype):
    left = samples(dtype)
    counts = np.array([0, 1, 2, 5, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 127, 128, 256, 257, 1000], np.int32)
    (out,) = on_pairs(lambda a, n: (a << n, a >> n, a ** a.dtype(n % 128), a**5), left, [counts], [dtype], 4)
    rows = [[(a << n, a >> n, a ** (n % 128), a**5) for n in exact(counts)] for a in exact(left)]
    assert out.tolist() == [[list(map(dtype.wrap, cell)) for cell in row] for row in rows]


def test_cases_that_other_languages_got_wrong(ctx):
    def integers(a, b, c, n):
        first, second = a, b
        first, second = second, first + second
        return a // b, a % b, c >> (b - 1), 1 << n, first, second

    inputs = [np.array([number], np.int32) for number in (-7, 2, -8, 32)]
    assert on_device(integers, *inputs, width=6).tolist() == [[-4, 1, -4, 4294967296, 2, -5]]
    assert on_device(lambda x: x + 1, np.array([2**63 + 1], np.uint64), dtype=np.uint64).tolist() == [2**63 + 2]

    def floats(x, half, minus_one, one):
        return x * 0.1, gw.f64(math.pi), round(x), bool(half), minus_one**one, minus_one**1

    inputs = [np.array([number], np.float32) for number in (2.5, 0.5, -1, 1)]
    expected = [np.float32(2.5) * np.float32(0.1), math.pi, 2, 1, -1, -1]
    assert on_device(floats, *inputs, dtype=np.float64, width=6).tolist() == [list(map(float, expected))]


def test_bytes_are_summed_in_a_wide_type(ctx):
    def total(row):
        s = 0
        for i in range(len(row)):
            s += row[i]
        return s, sum(row)

    assert on_device(total, np.full((1, 1000), 200, np.uint8), width=2).tolist() == [[200_000, 200_000]]


def test_half_precision_arguments_and_functions(ctx):
    @gw.kernel
    def halves(x, large: gw.f16, out):
        out[0], out[1] = math.exp(x[0]), large

    out = np.zeros(2)
    halves[1, 1](np.ones(1, np.float16), 65500.0, out)
    assert out.tolist() == [2.71875, 65504]


def test_weak_numbers_keep_their_precision_until_they_meet_a_type(ctx):
    @gw.kernel(float=gw.f32)
    def weak(a, b, n, single, out):
        out[0] = (a + b) - a
        out[1] = single[0] * (1e-60 * 1e60)
        out[2] = n * n
        out[3] = single[0] + b

    out = np.zeros(4)
    weak[1, 1](1.0, 2.0**-40, 2**20 + 1, np.ones(1, np.float32), out)
    assert out.tolist() == [2.0**-40, 1, (2**20 + 1) ** 2, 1]


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_floats_truncate_and_saturate(ctx, source):
    def expected(x, dtype):
        return 0 if math.isnan(x) else int(max(dtype.min, min(x, dtype.max)))

    values = np.concatenate([samples(source), -samples(source)])
    out = on_device(lambda x: [gw.u64(dtype(x)) for dtype in INTEGERS], values, dtype=np.uint64, width=8)
    assert out.tolist() == [[expected(x, dtype) % 2**64 for dtype in INTEGERS] for x in exact(values)]


def test_casts_of_constants_agree_with_those_at_run_time(ctx):
    numbers = (0.1, -2.5, 300.0, 65519.9, 65520.0, 1e-7, 1e30, -math.inf)
    dtypes = (gw.bool, gw.i8, gw.u32, gw.f16, gw.bf16, gw.f32, gw.f8e5m2)

    def both(place, x):
        early = [[gw.f64(dtype(number)) for dtype in dtypes] for number in numbers]
        return [a == gw.f64(dtype(x)) for a, dtype in zip(early[place], dtypes, strict=True)]

    assert on_device(both, np.arange(len(numbers)), numbers, dtype=bool, width=len(dtypes)).all()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_convert_as_numpy_and_ml_dtypes_do(ctx, dtype):
    every = np.arange(2**dtype.bits).astype(dtype.unsigned).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(on_device(lambda x: gw.f32(x), every, dtype=np.float32), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        hard = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), wide * 1.07])
        saturates = (np.isfinite(hard) & (dtype.bits == 8)) | (dtype is gw.f8e4m3)
        expected = np.where(saturates, hard.clip(dtype.min, dtype.max), hard).astype(dtype)
        narrowed = on_device(lambda x: x, hard, dtype=dtype)
        np.testing.assert_array_equal(narrowed.astype(np.float32), expected.astype(np.float32))


def test_a_double_is_rounded_to_half_only_once(ctx):
    values = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, -(1 + 3 * 2.0**-11 - 2.0**-40), 1e300, 1e-300])
    assert on_device(lambda x: x, values, dtype=np.float16).tolist() == [1 + 2**-10, 1, -(1 + 2**-10), math.inf, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_arithmetic_is_ieee(ctx, dtype):
    def operations(a, b):
        return a + b, a - b, a * b, a / b, -a, abs(a)

    values = samples(dtype)
    (out,) = on_pairs(operations, values, [values], [dtype], 6)
    with np.errstate(all="ignore"):
        expected = np.stack(np.broadcast_arrays(*operations(values[:, None], values[None, :])), axis=-1)
        np.testing.assert_array_equal(out.astype(np.float64), expected.astype(np.float64))


def test_floats_divide_round_and_compare_as_in_python(ctx):
    def operations(a, b):
        return a // b, a % b, *divmod(b, 2), round(a), round(a, 1), int(a), min(a, b), max(a, b), a**2, 2**-1 * a

    a, b = np.meshgrid([0.0, 0.25, 0.35, 1.5, 2.5, -2.5, -7.75, 1e15], [2.0, -2.0, 0.1, 3e-5, math.pi])
    assert_like_python(operations, a.ravel(), b.ravel(), dtype=np.float64, width=11)


def test_integer_built_ins(ctx):
    def operations(a):
        return abs(a), round(a, -1), a.bit_count(), a.bit_length(), ~a, -a, gw.ceildiv(a, 4), gw.clamp(a, -3, 20)

    assert_like_python(operations, np.array([0, 1, 5, 15, 25, -15, -16, 2**40 + 3]), width=8)


@pytest.mark.parametrize("dtype", [gw.c64, gw.c128], ids=str)
def test_complex_numbers(ctx, dtype):
    def operations(z, w):
        parts = z.real, z.imag, abs(z), complex(z.imag, 2), z.conjugate(), z == w, z != 1, bool(z)
        return z + w, z - w, z * w, z / w, -z, 2 - z, z * 1j, 1 / w, z / 2, z**3, w**-1, *parts

    z, w = np.array([1, 0, 1 + 2j, -3.5j, 0.25 - 4j], dtype), np.array([1, 2j, 1 + 2j, -1 + 0.5j, 1e15 + 1e15j], dtype)
    expected = [operations(*pair) for pair in zip(z.tolist(), w.tolist(), strict=True)]
    np.testing.assert_allclose(on_device(operations, z, w, dtype=dtype, width=19), expected, rtol=1e-6)


def test_bools_add_as_ints(ctx):
    def operations(a, b):
        return a + b, a - b, a * 5, -a, a & b, a | b, a ^ b, not a, a and b, a << 3, a < b, max(a, b), a is True

    assert_like_python(operations, [False, False, True, True], [False, True, False, True], width=13)


def test_bitcast(ctx):
    def bits(x):
        return gw.bitcast(x, gw.u32), gw.bitcast(gw.f16(x), np.int16), gw.bitcast(1.0, gw.u32), gw.bitcast(-1, gw.u8)

    out = on_device(bits, np.array([-2], np.float32), width=4)
    assert out.tolist() == [[0xC0000000, -0x4000, 0x3F800000, 255]]


def test_the_types_of_numpy_and_pytorch_are_accepted(ctx):
    torch = pytest.importorskip("torch")
    offset = np.uint8(250)

    def convert(x):
        short: torch.int16 = x
        return np.int8(x), x.astype(torch.uint8), short, offset + np.uint8(10), isinstance(x, np.int64)

    assert on_device(convert, [65536 + 200], width=5).tolist() == [[-56, 200, 200, 4, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nans_from_constants_that_only_the_back_end_can_see(ctx, dtype):
    @gw.kernel
    def judge(given, out):
        held = gw.local(given.dtype, 3)
        held[0], held[1], held[2] = 0, math.inf, -1
        zero, infinite, negative = held[0], held[1], held[2]
        quotients = zero / zero, zero / given[0], given[0] / zero, given[0] / given[0], infinite / infinite
        others = infinite - infinite, zero * infinite, math.sqrt(negative), gw.fma(zero, infinite, negative)
        for place, x in enumerate((*quotients, *others)):
            out[place] = x != x, not x == x, not x < 1, not x >= 0

    judge[1, 1](np.zeros(1, dtype), out := np.zeros((9, 4), bool))
    assert out.tolist() == [[True] * 4] * 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_zero_of_a_bad_read_over_itself_is_nan(ctx, dtype):
    @gw.kernel
    def judge(given, out):
        zero = given[gw.i64(-4)]
        x = zero / zero
        out[0] = gw.bitcast(gw.f64(x), gw.i64) if x == x else -1

    with pytest.raises(IndexError):
        judge[1, 1](np.ones(3, dtype), out := np.zeros(1, np.int64))
    assert out[0] == -1
