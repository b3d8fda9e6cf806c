"""Zeros, infinities, NaNs and the ends of the range, and the functions whose results are exact."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from helpers import on_device

import gridwork as gw

floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 1000, 2.0**24 - 1, 2.0**60, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes, np.float64)), np.nan], dtype)


def pairs(dtype, random=0):
    x, y = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T
    rng = np.random.default_rng(0)
    anywhere = np.frombuffer(rng.bytes(2 * random * x.itemsize), dtype).reshape(2, random)
    close = (rng.integers(-400, 400, (2, random)) / rng.choice([1, 4, 10], (2, random))).astype(dtype)
    return np.r_[x, anywhere[0], close[0]], np.r_[y, anywhere[1], close[1]]


def each(functions, *inputs):
    """One column for each function, from one kernel."""
    apply = lambda *row: tuple([function(*row) for function in functions])
    return on_device(apply, *inputs, dtype=inputs[0].dtype, width=len(functions)).T


def assert_same(got, expected, name, ulps=0):
    """The same NaNs, infinities and signed zeros, and otherwise within `ulps`."""
    expected = np.asarray(expected).astype(got.dtype)
    slack = ulps * np.spacing(np.minimum(abs(expected), np.finfo(got.dtype).max / 2)) * (expected != 0)
    close = ((got == expected) | (abs(got - expected) <= slack)) & (np.signbit(got) == np.signbit(expected))
    wrong = np.flatnonzero(~np.where(np.isnan(expected), np.isnan(got), close))
    assert not len(wrong), f"{name}: rows {wrong[:6]} are {got[wrong[:6]]}, not {expected[wrong[:6]]}"


@floats
@pytest.mark.parametrize(
    "names",
    [
        "exp exp2 expm1 log log2 log10 log1p sqrt cbrt",
        "sin cos tan arcsin arccos arctan",
        "sinh cosh tanh arcsinh arccosh arctanh",
    ],
)
def test_one_argument(ctx, dtype, names):
    ufuncs, x = tuple(getattr(np, name) for name in names.split()), edges(dtype)
    for ufunc, got in zip(ufuncs, each(ufuncs, x), strict=True):
        assert_same(got, ufunc(x.astype(np.float64)), ufunc.__name__, ulps=4)


@floats
def test_two_arguments(ctx, dtype):
    ufuncs, (x, y) = (np.power, np.arctan2, np.hypot), pairs(dtype)
    for ufunc, got in zip(ufuncs, each(ufuncs, x, y), strict=True):
        assert_same(got, ufunc(x.astype(np.float64), y.astype(np.float64)), ufunc.__name__, ulps=4)


@floats
def test_constant_exponents(ctx, dtype):
    exponents, x = (0, 1, 2, 3, -1, -2, -3, 5, 6, 0.5, -0.5, 1.5, -1.5, 2.5), edges(dtype)
    powers = on_device(lambda x: tuple([x**y for y in exponents]), x, dtype=dtype, width=len(exponents))
    for y, got in zip(exponents, powers.T, strict=True):
        assert_same(got, np.power(x.astype(np.float64), np.full(len(x), y)), f"x ** {y}", ulps=4)


@floats
def test_error_and_gamma_functions(ctx, dtype):
    inf, nan = math.inf, math.nan
    x = np.array([0.0, -0.0, inf, -inf, nan, 1, 2, -1, -30, 500, -500.5, -501.5], dtype)
    erf, erfc, gamma, lgamma, rsqrt = each((math.erf, math.erfc, math.gamma, math.lgamma, gw.rsqrt), x)
    assert_same(erf, list(map(math.erf, x)), "erf", ulps=4)
    assert_same(erfc, list(map(math.erfc, x)), "erfc", ulps=4)
    assert_same(gamma, [inf, -inf, inf, nan, nan, 1, 1, nan, nan, inf, -0.0, 0.0], "gamma")
    assert_same(lgamma, [inf, inf, inf, inf, nan, 0, 0, inf, inf, *map(math.lgamma, x[-3:])], "lgamma", ulps=4)
    assert_same(rsqrt, 1 / np.sqrt(x), "rsqrt", ulps=4)


@floats
def test_remainders(ctx, dtype):
    def ieee_remainder(x, y):
        return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)

    x, y = pairs(dtype, random=500)
    fmod, modulo, quotient, remainder = each((math.fmod, lambda x, y: x % y, lambda x, y: x // y, math.remainder), x, y)
    assert_same(fmod, np.fmod(x, y), "fmod")
    assert_same(modulo, x % y, "%")
    assert_same(quotient, x // y, "//")
    assert_same(remainder, list(map(ieee_remainder, x.tolist(), y.tolist())), "remainder")


@floats
def test_parts_and_neighbours(ctx, dtype):
    def parts(x, y, n):
        return (*math.frexp(x), *math.modf(x), math.ldexp(x, n), math.nextafter(x, y), math.ulp(x))

    x, y = pairs(dtype, random=500)
    n = np.random.default_rng(1).integers(-2.3 * np.finfo(dtype).maxexp, 2.3 * np.finfo(dtype).maxexp, len(x))
    n[::50], n[1::50] = 2**40, -(2**40)
    size = np.minimum(abs(x), np.nextafter(np.finfo(dtype).max, dtype(0)))
    gap = np.where(np.isinf(x), np.inf, np.spacing(size))
    expected = (*np.frexp(x), *np.modf(x), np.ldexp(x, np.clip(n, -9999, 9999)), np.nextafter(x, y), gap)
    for place, got in enumerate(on_device(parts, x, y, n, dtype=dtype, width=7).T):
        assert_same(got, expected[place], f"part {place}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_keep_their_type(ctx, dtype):
    x = np.array([0.25, 1, 3, 7.5], dtype)
    got = on_device(lambda x: (math.exp(x), math.nextafter(x, 99), math.ldexp(x, 3)), x, dtype=np.float64, width=3)
    expected = [np.exp(x.astype(np.float64)).astype(dtype), np.nextafter(x, dtype(99)), x * dtype(8)]
    np.testing.assert_array_equal(got.T, np.array(expected, np.float64))


def test_constant_fma_is_rounded_once(ctx):
    a, b, c = 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80  # a * b lies half-way between two f32s.
    folded = lambda _: (gw.fma(gw.f32(a), b, c), gw.fma(gw.f32(a), b, -c), gw.fma(1e300, 1e300, -math.inf))
    got = on_device(folded, [0], dtype=np.float64, width=3)
    assert got.tolist() == [[1 + 2.0**-11 + 2.0**-23, 1 + 2.0**-11, -math.inf]]


@pytest.mark.no_ptxas
@pytest.mark.parametrize("number", [0.0, 0.75, -3.0, 1e30, math.inf])
def test_typed_constants_give_what_variables_give(ctx, number):
    names = (
        "exp exp2 expm1 log log10 log1p cbrt sin tan acos atan sinh tanh asinh acosh atanh erf erfc gamma lgamma ulp"
    )
    binary = (math.pow, math.atan2, math.hypot, math.fmod, math.remainder, math.log, math.nextafter)
    unary = tuple(getattr(math, name) for name in names.split())

    def results(x):
        values = [function(x) for function in unary] + [function(x, x) for function in binary]
        gw.static_assert(all([value.dtype is gw.f32 for value in values]))
        return tuple(values)

    options = {"dtype": np.float32, "width": len(unary) + len(binary)}
    folded = on_device(lambda _: results(gw.f32(number)), [0], **options)
    x = np.float32([number])
    with np.errstate(all="ignore"):
        assert_same(folded[0], on_device(results, x, **options)[0], "folded", ulps=4)


def test_constants_outside_the_domain_do_not_raise(ctx):
    constants = lambda _: (math.log(0), math.log(-1), math.exp(1e4), math.pow(0, -1), math.acos(2), math.fmod(1, 0))
    expected = [-np.inf, np.nan, np.inf, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(on_device(constants, [0], dtype=np.float64, width=6)[0], expected)


@floats
def test_lengths(ctx, dtype):
    def lengths(*v):
        return math.hypot(v[0]), math.hypot(*v[:3]), math.hypot(*v), math.dist(v[:3], v[3:])

    scales = np.geomspace(np.finfo(dtype).tiny, np.finfo(dtype).max / 100, 200, dtype=np.float64)
    columns = (np.random.default_rng(0).normal(size=(6, 200)) * scales).astype(dtype)
    expected = np.array([lengths(*row) for row in columns.T.tolist()])
    assert_same(on_device(lengths, *columns, dtype=dtype, width=4).ravel(), expected.ravel(), "lengths", ulps=3)


@floats
def test_distance_between_rows_of_any_length(ctx, dtype):
    p, q = (np.random.default_rng(0).normal(size=(2, 40, 100)) * np.geomspace(1e-36, 1e36, 40)[:, None]).astype(dtype)
    p[0, :2], p[1, 0] = (np.nan, np.inf), np.nan
    assert_same(on_device(math.dist, p, q, dtype=dtype), list(map(math.dist, p, q)), "dist", ulps=3)
    with pytest.raises(ValueError, match="different numbers of dimensions"):
        on_device(math.dist, p, q[:, 1:], dtype=dtype)
        ctx.synchronize()


@floats
def test_fsum_keeps_what_cancels(ctx, dtype):
    rng = np.random.default_rng(0)
    large = (rng.normal(size=(50, 20)) * 1e9).astype(dtype)
    rows = rng.permuted(np.hstack([large, -large, rng.uniform(1, 2, (50, 5)).astype(dtype)]), axis=1)
    rows[0, 0] = np.inf
    expected = [math.inf] + [float(sum(map(Fraction, row))) for row in rows[1:].tolist()]
    assert_same(on_device(math.fsum, rows, dtype=dtype), expected, "fsum", ulps=0)


@floats
def test_fsum_is_exact(ctx, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    ladder = np.ldexp(rng.uniform(1, 2, (20, 8)), rng.integers(info.minexp - 20, info.maxexp - 1, (20, 8))).astype(
        dtype
    )
    rows = rng.permuted(np.hstack([ladder, -ladder[:, 1:]]), axis=1) * rng.choice(np.array([-1, 1], dtype), (20, 1))
    edges = np.zeros((6, 15), dtype)
    half, least = info.eps / 2, info.smallest_subnormal
    edges[1:, :3] = [1, half, 0], [1, half, least], [-1, -half, -least], [info.max, info.max, -info.max], [least] * 3
    expected = [math.fsum(row) for row in rows.tolist()] + [0, 1, 1 + info.eps, -1 - info.eps, info.max, 3 * least]
    assert on_device(math.fsum, np.vstack([rows, edges]), dtype=dtype).tolist() == expected


def test_isclose(ctx):
    def tests(a, b):
        return math.isclose(a, b), math.isclose(a, b, rel_tol=0.2), math.isclose(a, b, abs_tol=0.5)

    a, b = pairs(np.float64, random=100)
    np.testing.assert_array_equal(on_device(tests, a, b, dtype=bool, width=3), list(map(tests, a, b)))


def test_fast_math_leaves_exact_functions_exact(ctx):
    @gw.kernel(fast_math=True)
    def kernel(x, out):
        out[0], out[1], out[2] = x[0] % x[1], x[2] ** 3.0, math.pow(x[2], x[3])

    x, out = np.array([3e38, 2e38, -2, 5], np.float32), np.zeros(3, np.float32)
    kernel[1, 1](x, out)
    assert out[:2].tolist() == [x[0] % x[1], -8] and out[2] == pytest.approx(-32, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "fast_math", "instruction"),
    [
        (gw.rsqrt, False, "rsqrt.approx.f32"),
        (math.exp, False, "ex2.approx"),
        (math.tanh, False, "rcp.approx"),
        (gw.fast.log, False, "lg2.approx"),
        (math.sin, True, "sin.approx"),
        (np.cos, True, "cos.approx"),
        (math.sqrt, True, "sqrt.approx"),
        (lambda x: gw.fast.exp(x) + math.sqrt(x), False, "sqrt.rn"),
        (lambda x: math.sin(x) + math.log(x) + math.erf(x) + x**x + math.gamma(x), False, "fma.rn.f32"),
    ],
)
def test_single_precision_on_a_gpu_uses_the_hardware_and_no_doubles(function, fast_math, instruction):
    @gw.kernel(fast_math=fast_math)
    def kernel(x):
        x[0] = function(x[0])

    code = kernel.compile(np.zeros(1, np.float32), target="cuda:sm_89").code
    assert instruction in code and ".f64" not in code
