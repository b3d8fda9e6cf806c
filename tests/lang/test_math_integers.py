import itertools
import math

import numpy as np
import pytest
from helpers import assert_like_python, on_device

import gridwork as gw


def test_gcd_and_lcm(ctx):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-3000, 3000, (3, 500)) * rng.choice([0, 1, 12, 64], (3, 500))
    divisors = lambda a, b, c: (math.gcd(a, b), math.gcd(a, b, c), math.gcd(a), math.lcm(a, b), math.lcm(a, b, 6))
    assert_like_python(divisors, a, b, c, width=5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_isqrt(ctx, dtype):
    largest = int(np.iinfo(dtype).max)
    roots = [1, 2, math.isqrt(largest), *np.random.default_rng(0).integers(1, math.isqrt(largest), 300).tolist()]
    near_squares = [root * root + step for root in roots for step in (-1, 0, 1, root)]
    assert_like_python(math.isqrt, np.array([largest, *(n for n in near_squares if n <= largest)], dtype))


def test_counting(ctx):
    assert_like_python(math.factorial, np.arange(21))
    assert_like_python(lambda n: math.perm(n), np.arange(21, dtype=np.int8))
    arguments = [*itertools.product(range(70), repeat=2), (2**63 - 1, 1), (2**32, 2), (2**40, 2**40 - 1)]
    for function in (math.comb, math.perm):
        fitting = [(n, k) for n, k in arguments if (k < 99 or function is math.comb) and function(n, k) < 2**63]
        assert_like_python(function, *zip(*fitting, strict=True))


@pytest.mark.no_ptxas
@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        (math.isqrt, [-1], ValueError),
        (math.factorial, [-1], ValueError),
        (math.factorial, [21], OverflowError),
        (math.comb, [5, -1], ValueError),
        (math.comb, [67, 33], OverflowError),
        (math.comb, [2**62, 2**61], OverflowError),
        (math.perm, [21, 21], OverflowError),
        (math.gcd, [1.5, 2], gw.CompileError),
    ],
)
def test_bad_arguments_are_named(ctx, function, arguments, error):
    with pytest.raises(error, match=f"math.{function.__name__}"):
        on_device(function, *([argument] for argument in arguments))
        ctx.synchronize()
