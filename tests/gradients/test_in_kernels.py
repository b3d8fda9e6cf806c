"""`gw.grad` inside kernels, and the rule of each function that a kernel can call."""

import cmath
import math
from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw
from gridwork.frontend import registry
from gridwork.lang.math.ufuncs import _MEANINGS


class Spring(NamedTuple):
    end: gw.Tensor[gw.f32, 2]
    kind: gw.i32
    rest: gw.f32


def energy(spring, stiffness):
    return stiffness * (np.linalg.norm(spring.end) - spring.rest) ** 2 * spring.kind


force = gw.grad(energy, argnums=(0, 1))


@gw.with_gradient(lambda g, out, x, limit: (np.clip(g, -limit, limit), None))
def clip_gradient(x, limit=2.0):
    return x


def test_the_interface(ctx):
    @gw.kernel
    def use(table, out):
        of_spring, out[0] = force(Spring(gw.array([3.0, 4.0]), 2, 1.0), 0.5)
        out[1:3], out[3], out[4] = of_spring.end, of_spring.kind, of_spring.rest
        (out[5], out[6]), out[7] = gw.value_and_grad(lambda a: (a * a * table[1], a + 1), has_aux=True)(table[0])
        pair, pull = gw.vjp(lambda a, n, b: (a * b, n * b), table[0], 4, table[1])
        of_a, of_n, of_b = pull((1.0, 10.0))
        out[8], out[9], out[10], out[11], out[12] = pair[0], of_a, of_b, of_n is None, pull((0, 1))[2]
        out[13] = gw.grad(lambda a: 7 * clip_gradient(a) + a * gw.stop_gradient(a))(table[0])
        out[14] = gw.grad(gw.grad(lambda a: (a - 2) ** 2 * table[1]))(table[0])  # Its first derivative is zero there.

    use[1, 1](ctx.tensor([2, 3], gw.f32), out := ctx.zeros(15))
    np.testing.assert_allclose(out.numpy(), [32, 4.8, 6.4, 0, -8, 12, 3, 12, 6, 3, 42, 1, 4, 4, 6], rtol=1e-6)


def test_loops_memory_and_scopes(ctx):
    def power(a, n):
        room, total = gw.local(gw.f32, 4), 1.0
        for k in range(4):
            room[k] = a if k else 1
        for k in range(1, 4):
            room[k] *= room[k - 1]
        while n > 0:
            total, n = total * a, n - 1
        return total + room[3]

    @gw.kernel
    def use(x, out):
        i = gw.thread_idx.x
        out[0, i] = gw.grad(power)(x[i], 40 * i)
        out[1, i] = gw.grad(lambda a: gw.warp.sum(a) * a)(x[i])

    x, n = np.float32([0.9, 1.0, 1.01]), 40 * np.arange(3)
    use[1, 3](x, out := np.zeros((2, 3), np.float32))
    np.testing.assert_allclose(out, [n * x ** (n - 1) + 3 * x**2, [2 * x.sum()] * 3], rtol=1e-4)


def test_the_host_differentiates_a_kernels_own_gradient(ctx):
    @gw.kernel
    def descend(x, turns):
        def potential(a):
            s = a
            for _ in range(turns):
                s *= a
            return s

        x[0] -= 0.1 * gw.grad(potential)(x[0])

    found = gw.grad(lambda x: descend[1, 1](x, 3) or x[0])(ctx.tensor([2], gw.f32))
    assert found.item() == pytest.approx(1 - 0.1 * 12 * 4)


def assigns(x):
    total = gw.array([0.0])

    def add(a):
        total[0] += a
        return a

    x[0] = gw.grad(add)(x[0])


def stores(x):
    def write(a):
        x[1] = a
        return x[1]

    x[0] = gw.grad(write)(x[0])


def accumulates(x):
    def total(a):
        room = gw.workspace(gw.f32, 1)
        gw.atomic.add(room, 0, a)
        return room[0] * a

    x[0] = gw.grad(total)(x[0])


def pulls_late(x):
    _, pull = gw.vjp(lambda a: a * x[1], x[0])
    x[1] = 5
    x[0] = pull(1.0)[0]


def gives_a_vector(x):
    x[0] = gw.grad(lambda a: gw.array([a, a]))(x[0])


def takes_an_int(x):
    x[0] = gw.grad(lambda n: n * x[0])(3)


def captures(x):
    def outer(a):
        return gw.with_gradient(lambda g, out, b: (g,))(lambda b: a * b)(x[1])

    x[0] = gw.grad(outer)(x[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (assigns, "cannot change an outer"),
        (stores, "which has no gradient"),
        (accumulates, "which has no gradient"),
        (pulls_late, "there has been a store since"),
        (gives_a_vector, "one float"),
        (takes_an_int, "Convert it to a float"),
        (captures, "also reads something else"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(gw.CompileError, match=message) as caught:
        gw.kernel(function).compile(np.zeros(2, np.float32), target="cpu")
    assert caught.value.location.file == __file__


def on_check(function, *args):
    """The value and the gradients of a function of numbers. This device needs no time for code generation."""

    @gw.kernel
    def differentiate(numbers, out):
        value, gradients = gw.value_and_grad(lambda xs: function(*xs) * 1.0)(
            tuple(numbers[: len(args)].reshape(len(args)))
        )
        out[0], out[1:] = value, gradients

    differentiate[1, 1, gw.DeviceContext("check")](np.array(args), out := np.zeros(1 + len(args)))
    return out[0], out[1:]


def assert_like_differences(function, *args, oracle=None):
    oracle, steps = oracle or function, 1e-6 * np.eye(len(args))
    wanted = [(1.0 * oracle(*(args + step)) - oracle(*(args - step))) / 2e-6 for step in steps]
    np.testing.assert_allclose(on_check(function, *args)[1], wanted, rtol=1e-6, atol=1e-8, err_msg=str(function))


def total(result):
    return sum([x * (k + 1.0) for k, x in enumerate(result)]) if isinstance(result, tuple) else result


OF_INTEGERS = "comb factorial gcd isqrt lcm perm bitwise_count invert left_shift right_shift".split()
OF_INTEGERS += ["bitwise_and", "bitwise_or", "bitwise_xor"]
SPECIAL = {
    "acosh": lambda f: (f, 1.7),
    "arccosh": lambda f: (f, 1.7),
    "ldexp": lambda f: (lambda x: f(x, 3), 0.3),
    "fsum": lambda f: (lambda x, y: f([x, x * y, 2.0]), 0.3, 0.4),
    "prod": lambda f: (lambda x, y: f([x, y, y]), 0.3, 0.4),
    "sumprod": lambda f: (lambda x, y: f([x, y], [y, y]), 0.3, 0.4),
    "dist": lambda f: (lambda x, y: f((x, y), (y * y, 1.0)), 0.3, 0.4),
    "fma": lambda f: (f, 0.3, 0.4, 0.5),
    "lgamma": lambda f: (lambda x, y: f(x) + f(y), -1.3, 4.4),
    "log": lambda f: (f, 0.3, 2.4) if f is math.log else (f, 0.3),
}
OF_TWO = "atan2 copysign fmod hypot isclose nextafter pow remainder".split()


@pytest.mark.no_ptxas
def test_every_function_of_math_and_numpy_has_a_rule():
    functions = [f for f in vars(math).values() if id(f) in registry.replacements]
    functions += [getattr(np, name) for name, meaning in _MEANINGS.items() if meaning not in functions]
    assert len(functions) > 90
    for function in (f for f in functions if f.__name__ not in OF_INTEGERS):
        count = getattr(function, "nin", 1 + (function.__name__ in OF_TWO))
        f, *args = SPECIAL.get(function.__name__, lambda f: (f, *(0.73, 0.31)[:count]))(function)
        assert_like_differences(lambda *xs: total(f(*xs)), *args)


@pytest.mark.no_ptxas
def test_every_function_of_cmath_has_a_rule():
    functions = [f for f in vars(cmath).values() if id(f) in registry.replacements and not f.__name__.startswith("is")]
    for function in functions:

        def real(x, y):
            w = function(x, y) if function is cmath.rect else total(function(complex(x, y)))
            return (w * (1 + 2j)).real

        assert_like_differences(real, -0.6, 0.4)
    assert_like_differences(lambda x, y: abs(complex(x, y) ** complex(y, 1) / complex(y, x * x)), 0.3, 0.8)


@pytest.mark.no_ptxas
def test_second_derivatives_where_a_rule_has_a_special_case():
    assert on_check(gw.grad(np.logaddexp), 0.0, 0.0)[1].tolist() == [0.25, -0.25]
    assert on_check(gw.grad(math.pow), 2.0, 0.0)[1].tolist() == [0, 0.5]
    assert on_check(np.logaddexp, -math.inf, -math.inf)[1].tolist() == [0.5, 0.5]
    assert on_check(math.pow, 0.0, 0.0)[1].tolist() == [0, 0]


@pytest.mark.no_ptxas
def test_second_derivatives_of_loops_of_any_length():
    def power(a, turns):
        product = a
        while turns > 0.5:
            product, turns = product * a, turns - 1
        return product

    def in_memory(a, limit):
        room = gw.local(gw.f64, 2)
        room[0] = room[1] = a
        for k in range(5):
            if k > limit:
                break
            room[k % 2] *= a
        return room[0] * room[1]

    assert on_check(gw.grad(power), 1.0, 40.0)[1].tolist() == [41 * 40, 0]
    assert on_check(gw.grad(in_memory), 1.0, 2.5)[1].tolist() == [5 * 4, 0]


def weigh(matrix):
    return (matrix * np.cos(np.arange(matrix.size) * 1.0).reshape(matrix.shape)).sum()


def spectral(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return weigh((u * (s * s + s)) @ vh) + weigh(u @ vh)


def symmetric(a):
    w, v = np.linalg.eigh(a)
    return weigh((v * (w * w * w + w)) @ v.T)


def factors(a):
    q, r = np.linalg.qr(a)
    return weigh(q * q) + weigh(r * r)


def solves(a):
    inverse, definite = np.linalg.inv(a), np.linalg.cholesky(a @ a.T)
    return weigh(inverse) + weigh(np.linalg.solve(a, a[0] * a[1])) + np.linalg.slogdet(a)[1] + weigh(definite)


ANY = np.random.default_rng(1).normal(size=(5, 5))


@pytest.mark.no_ptxas
@pytest.mark.parametrize(
    ("function", "matrices"),
    [
        (spectral, [ANY[:3, :3], np.eye(3), np.diag([2.0, -2.0, 0.5])]),
        (spectral, [ANY[:2, :3]]),
        (symmetric, [ANY[:3, :3], np.eye(3), np.zeros((3, 3))]),
        (factors, [ANY[:3, :2], np.triu(ANY[:3, :2]) + 1e-3]),
        (factors, [ANY[:2, :3]]),
        (solves, [ANY[:2, :2]]),
        (np.linalg.det, [ANY[:3, :3], np.diag([1.0, 2.0, 0.0])]),
    ],
)
def test_decompositions(function, matrices):
    shape = matrices[0].shape

    @gw.kernel
    def differentiate(a, out):
        out[...] = gw.grad(function)(a.reshape(shape))

    for matrix in matrices:
        differentiate[1, 1, gw.DeviceContext("check")](matrix.copy(), found := np.zeros(shape))
        steps = 1e-5 * np.eye(matrix.size).reshape(-1, *shape)
        wanted = [(function(matrix + step) - function(matrix - step)) / 2e-5 for step in steps]
        np.testing.assert_allclose(found.ravel(), wanted, rtol=1e-5, atol=1e-6)
