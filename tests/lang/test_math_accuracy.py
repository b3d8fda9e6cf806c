"""Every function is within 3 ulp over its whole range. benchmarks/accuracy.py measures the same with more samples."""

import math
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest

import gridwork as gw
from gridwork.lang.math import hardware

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from accuracy import CASES, Case, evaluate, samples, ulp_error, worst_against_mpmath, worst_single

# test_math_special_values.py assembles these functions, several to a kernel.
pytestmark = pytest.mark.no_ptxas


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_within_3_ulp_of_mpmath(ctx, name, dtype):
    error, where = worst_against_mpmath(CASES[name], *samples(CASES[name], dtype, 400))
    assert error <= 3, where


@pytest.mark.parametrize("name", ["exp", "exp2", "tanh", "erf", "cbrt"])
def test_the_algorithms_for_gpus_are_accurate_on_the_portable_instructions(monkeypatch, name):
    monkeypatch.setattr(hardware, "KINDS_WITH_APPROXIMATIONS", ("cpu",))
    case = CASES[name]._replace(function=lambda x: CASES[name].function(x))  # A new function is compiled anew.
    with gw.DeviceContext("cpu"):
        error, where = worst_single(case, step=8191)
    assert error <= 3, where


def test_the_measures_notice_a_wrong_function():
    wrong = Case(lambda x: x * (1 + 2.0**-21) if x.dtype is gw.f32 else x, lambda x: x, ((1, 2),))
    with gw.DeviceContext("cpu"):
        assert 7 < worst_single(wrong, step=65521)[0] < 9
        assert 7 < worst_against_mpmath(wrong, *samples(wrong, np.float32, 400))[0] < 9
    assert ulp_error(math.nan, mpmath.mpf(1), np.float32) == ulp_error(1.0, mpmath.nan, np.float32) == math.inf


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize(
    ("dtype", "hardest"), [(np.float32, 16367173 * 2.0**72), (np.float64, 6381956970095103 * 2.0**797)]
)
def test_arguments_close_to_multiples_of_half_pi(ctx, name, dtype, hardest):
    with mpmath.workprec(200):
        multiples = [float(n * mpmath.pi / 2) for n in [*range(1, 200), *(int(1.2**k) for k in range(30, 230))]]
    error, where = worst_against_mpmath(CASES[name], np.array([hardest, -hardest, *multiples], dtype))
    assert error <= 3, where


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_a_float_can_hold_are_exact(ctx, dtype):
    def check(function, expected, *inputs):
        got = evaluate(function, *(np.array(column, dtype) for column in inputs))
        np.testing.assert_array_equal(got, np.array(expected, dtype))

    info = np.finfo(dtype)
    exponents, whole = np.arange(info.minexp - info.nmant, info.maxexp), np.arange(1, 250)
    check(math.log2, exponents, 2.0**exponents)
    check(math.pow, 2.0**exponents, np.full(len(exponents), 2), exponents)
    check(math.log10, np.arange(11), 10 ** np.arange(11))
    check(math.log, np.arange(15), 3 ** np.arange(15), np.full(15, 3))
    check(math.cbrt, whole, whole**3)
    check(math.gamma, [math.factorial(n) for n in range(14)], np.arange(1, 15))
    powers = [(x, y) for x in range(-60, 60) for y in range(24) if abs(x) ** y < 2**24]
    check(math.pow, [x**y for x, y in powers], *zip(*powers, strict=True))


FAST_CASES = {  # The range, and the greatest error: relative, or absolute for results under 1.
    "exp": (np.exp, -20, 20, 3e-6),
    "exp2": (np.exp2, -100, 100, 4e-7),
    "log": (np.log, 1e-3, 100, 5e-7),
    "log2": (np.log2, 1e-3, 100, 5e-7),
    "log10": (np.log10, 1e-3, 100, 5e-7),
    "sqrt": (np.sqrt, 0, 100, 3e-7),
    "rsqrt": (lambda x: x**-0.5, 1e-3, 100, 3e-7),
    "sin": (np.sin, -6, 6, 1e-6),
    "cos": (np.cos, -6, 6, 1e-6),
    "tan": (np.tan, -1, 1, 3e-6),
    "tanh": (np.tanh, -100, 100, 1e-6),
    "pow": (np.power, 0.1, 4, 3e-6),
    "hypot": (np.hypot, -9, 9, 4e-7),
    "divide": (np.divide, 0.1, 9, 4e-7),
}


@pytest.mark.parametrize("name", gw.fast.__all__)
def test_fast_functions(ctx, name):
    reference, low, high, tolerance = FAST_CASES[name]
    inputs = np.random.default_rng(0).uniform(low, high, (getattr(reference, "nin", 1), 1000)).astype(np.float32)
    expected = reference(*inputs.astype(np.float64))
    assert np.max(abs(evaluate(getattr(gw.fast, name), *inputs) - expected) / np.maximum(abs(expected), 1)) < tolerance
