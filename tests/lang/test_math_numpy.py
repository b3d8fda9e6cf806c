"""NumPy's functions on single numbers mean what they mean in NumPy."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import on_device

import gridwork as gw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = {
    np.float32: [0.0, -0.0, 0.5, 1, -1, 2.5, -3.5, 17, np.inf, -np.inf, np.nan],
    np.int32: [1, -1, 2, -7, 12, 30],
    np.uint8: [1, 2, 7, 200],
    np.bool_: [False, True],
    np.complex64: [0.5, 2j, -1.5 + 0.25j, 3 - 4j],
}
ON_ALL = "add multiply absolute equal not_equal logical_and logical_or logical_xor logical_not isnan isinf isfinite"
ON_REALS = "maximum minimum fmax fmin less less_equal greater greater_equal floor ceil trunc"
ON_BITS = "bitwise_and bitwise_or bitwise_xor invert"
ON_NUMBERS = "subtract divide negative positive square sign conjugate reciprocal"
DIVISIONS = "floor_divide remainder fmod"
NAMES = {
    np.float32: f"{ON_ALL} {ON_REALS} {ON_NUMBERS} {DIVISIONS} rint signbit heaviside copysign fabs logaddexp "
    "logaddexp2 deg2rad rad2deg degrees radians float_power spacing",
    np.int32: f"{ON_ALL} {ON_REALS} {ON_NUMBERS} {DIVISIONS} {ON_BITS} gcd lcm bitwise_count sqrt rint",
    np.uint8: f"{ON_ALL} {ON_REALS} {ON_NUMBERS} {DIVISIONS} {ON_BITS} left_shift right_shift power",
    np.bool_: f"{ON_ALL} {ON_REALS} {ON_BITS}",
    np.complex64: f"{ON_ALL} {ON_NUMBERS} rint exp exp2 expm1 log2 log1p sqrt arctanh",
}


def assert_like_numpy(functions, *columns):
    def apply(*row):
        return tuple([function(*row[: getattr(function, "nin", len(row))]) for function in functions])

    got = on_device(apply, *columns, dtype=np.complex128, width=len(functions))
    for function, column, expected in zip(functions, got.T, apply(*columns), strict=True):
        np.testing.assert_allclose(column, expected.astype(np.complex128), rtol=1e-6, err_msg=str(function))


def all_pairs(dtype):
    return np.array(list(itertools.product(VALUES[dtype], repeat=2)), dtype).T


@pytest.mark.no_ptxas
@pytest.mark.parametrize("dtype", NAMES)
def test_ufuncs(ctx, dtype):
    assert_like_numpy(tuple(getattr(np, name) for name in NAMES[dtype].split()), *all_pairs(dtype))


def test_functions_that_are_not_ufuncs(ctx):
    functions = (
        lambda x, y: np.where(x > y, x, 7),
        lambda x, y: np.where(x, 1, y),
        lambda x, y: np.clip(x, y, 2),
        lambda x, y: np.clip(x, None, y),
        lambda x, y: np.round(x),
        lambda x, y: np.round(x / 7, 2),
        lambda x, y: np.isclose(x, y, atol=0.6),
        lambda x, y: np.isclose(x, y, equal_nan=True),
        lambda x, y: np.nan_to_num(x, nan=3),
        lambda x, y: np.sinc(x / 19),
        lambda x, y: np.angle(x),
        lambda x, y: np.real(x) + np.imag(y),
        lambda x, y: np.divmod(x, y)[1],
        lambda x, y: np.divide(x, y + 2**-20, dtype=np.float64),
    )
    assert_like_numpy(functions, *all_pairs(np.float32))


def test_result_types(ctx):
    def check(x, n):
        gw.static_assert(np.floor(x).dtype is gw.f32 and np.floor(n).dtype is gw.i8)
        gw.static_assert(np.sign(n).dtype is gw.i8 and np.where(x > 0, n, 1).dtype is gw.i8)
        gw.static_assert(np.maximum(x, 0).dtype is gw.f32 and np.isnan(n).dtype is gw.bool)
        return np.sqrt(2) * np.floor(2.5) * np.maximum(1, 3) * np.sign(-2)  # Python's numbers keep their precision.

    assert on_device(check, np.float32([1]), np.int8([1]), dtype=np.float64)[0] == -6 * 2**0.5


def test_an_object_can_answer_for_itself(ctx):
    @dataclass
    class Dual:
        value: float
        slope: float

        def __array_ufunc__(self, ufunc, method, x):
            return Dual(np.sin(x.value), x.slope * np.cos(x.value)) if ufunc is np.sin else NotImplemented

    x = np.linspace(0, 3, 10)
    np.testing.assert_allclose(on_device(lambda x: np.sin(Dual(x, 2.0)).slope, x, dtype=x.dtype), 2 * np.cos(x))
    with pytest.raises(gw.CompileError, match=r"`np\.cos` needs a number"):
        on_device(lambda x: np.cos(Dual(x, 2.0)).slope, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.sin(x, x), "takes 1 of them"),
        (lambda x: np.sin(x, where=True), "no option but `dtype`"),
        (lambda x: np.cbrt(x * 1j), "not defined on complex numbers"),
        (lambda x: np.exp("1"), "needs a number"),
    ],
)
def test_misuse_is_explained(function, message):
    with pytest.raises(gw.CompileError, match=message):
        on_device(function, [1.0])
