import cmath
import contextlib
import itertools

import numpy as np
import pytest
from helpers import on_device

complexes = pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.no_ptxas)])


def points(dtype, sizes):
    """Random points, and a grid that has both sides of every branch cut."""
    parts = [sign * size for size in sizes for sign in (1, -1)]
    random = np.random.default_rng(0).normal(size=(200, 2)) * 2
    return np.array([complex(*pair) for pair in [*itertools.product(parts, repeat=2), *random]], dtype)


def assert_like_cmath(functions, z):
    got = on_device(lambda z: tuple([function(z) for function in functions]), z, dtype=z.dtype, width=len(functions))
    info = np.finfo(z.dtype)
    for function, column in zip(functions, got.T, strict=True):
        for argument, result in zip(z.tolist(), column.tolist(), strict=True):
            try:
                expected = function(argument)
            except ValueError:  # A pole.
                assert cmath.isinf(result)
                continue
            for part, right in ((result.real, expected.real), (result.imag, expected.imag)):
                assert abs(part - right) <= 8 * float(info.eps) * abs(right) + float(info.tiny), (function, argument)


@complexes
@pytest.mark.parametrize("names", ["exp sinh cosh tanh", "sin cos tan"])
def test_periodic_functions(ctx, dtype, names):
    assert_like_cmath(tuple(getattr(cmath, name) for name in names.split()), points(dtype, [0.0, 1e-9, 1, 3, 25, 80]))


@complexes
@pytest.mark.parametrize("names", ["sqrt log log10 atan atanh", "asin acos asinh acosh"])
def test_functions_with_branch_cuts(ctx, dtype, names):
    sizes = [0.0, 1e-12, 0.5, 1, 2, 1e20, float(np.finfo(dtype).max) / 4]
    assert_like_cmath(tuple(getattr(cmath, name) for name in names.split()), points(dtype, sizes))


@complexes
def test_polar_form_and_powers(ctx, dtype):
    def forms(z):
        return cmath.rect(*cmath.polar(z)), cmath.phase(z), z**2.5, 2**z, cmath.log(z, 3), cmath.sqrt(z.real)

    z = points(dtype, [0.5, 2])
    expected = [forms(value) for value in z.tolist()]
    np.testing.assert_allclose(on_device(forms, z, dtype=dtype, width=6), expected, rtol=30 * np.finfo(dtype).eps)


def test_special_values_are_pythons(ctx):
    functions = [getattr(cmath, name) for name in "exp sqrt sinh cosh tanh asinh acosh atanh acos".split()]
    parts = [0.0, 1.0, -2.0, cmath.inf, -cmath.inf, cmath.nan]
    points = [z for z in (complex(x, y) for x in parts for y in parts) if not cmath.isfinite(z)]
    found = on_device(lambda z: [f(z) for f in functions], np.complex64(points), dtype=np.complex64, width=9)
    for z, row in zip(points, found.tolist(), strict=True):
        for function, value in zip(functions, row, strict=True):
            with contextlib.suppress(ValueError):  # A kernel gives NaN there.
                pairs = [[number.real, number.imag] for number in (value, function(z))]
                pairs = np.abs(pairs) if cmath.isnan(z) else pairs  # C leaves those signs open.
                np.testing.assert_allclose(*pairs, rtol=1e-6, err_msg=f"{function.__name__}({z})")


def test_infinite_parts(ctx):
    inf = cmath.inf
    z = np.array([complex(inf, 0), complex(-inf, 1), complex(1, inf), complex(710, 1.5), complex(0, cmath.nan)])
    kinds = lambda z: (cmath.isinf(z), cmath.isnan(z), cmath.isfinite(z), cmath.isclose(z, 710 + 1.5j))
    np.testing.assert_array_equal(on_device(kinds, z, dtype=bool, width=4), list(map(kinds, z)))
    with np.errstate(all="ignore"):
        expected = np.array([np.exp(z), np.sqrt(z), np.log(z)]).T.copy()
    got = on_device(lambda z: (cmath.exp(z), cmath.sqrt(z), cmath.log(z)), z, dtype=z.dtype, width=3)
    np.testing.assert_allclose(got.view(np.float64), expected.view(np.float64), rtol=1e-14)
