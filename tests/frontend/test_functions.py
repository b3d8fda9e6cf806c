"""Calls, closures, generators and built-ins give what CPython gives."""

import functools
import itertools
import math
import operator

import numpy as np
import pytest
from helpers import assert_like_python, on_device

import gridwork as gw


def weigh(a, /, b=2, *rest, scale=1, **extra):
    return (a + 10 * b + sum(rest) + 100 * len(rest)) * scale + sum(extra.values())


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
@functools.cache
def successor(x):
    return x + 1


def adder(amount):
    return lambda x: x + amount


def power(x, n):
    return 1 if n == 0 else power(x * x, n // 2) * (x if n % 2 else 1)


add_five, triple = adder(5), functools.partial(operator.mul, 3)


def arguments(a, b):
    return weigh(a) + weigh(a, b, a, b, scale=3) + weigh(*(a, b), **{"scale": b, "bonus": a}) + weigh(1, b=a)


def closures(a, b):
    calls = 0

    def count(step=b):
        nonlocal calls
        calls += step
        return calls

    for _ in range(a % 4):
        if count() > 3:
            count(a)
    late = [lambda: i for i in (1, 2)]
    return calls + adder(a)(b) + add_five(a) + late[0]() + successor(b) + triple(a) + functools.partial(weigh, a)(b)


def recursion(a, b):
    def depth(tree):
        return max(map(depth, tree)) + 1 if isinstance(tree, tuple) else tree

    return power(a, 5) + depth((a, (b, (0,)), 1))


def comprehensions(a, b):
    products = [i * j + a for i in range(3) for j in (1, b) if i != 1]
    running = [(total := a + k) * 2 for k in range(2)]
    functions = (abs, triple, add_five)
    return sum(products) + running[1] + total + sum(functions[k](b) for k in range(3))


def generators(a, b):
    evens = sum(i * j for i in range(a) if i % 2 == 0 for j in range(i, b))
    found = any(i * i == a for i in range(a)) + 2 * all(10 // i for i in range(1, b))
    first = next((i for i in range(20) if i * b > a), -1)
    return evens + 1000 * found + first + sum(k * x for k, x in enumerate(i for i in range(a) if i % 3))


def extremes(a, b):
    _, nearest = min((abs(i * i - a), i) for i in range(abs(b) + 1))
    keyed = max(range(a), key=lambda i: i * b % 5, default=-1) + min([(a, 1), (b, 2)], key=operator.itemgetter(0))[1]
    return nearest + 10 * keyed + 100 * max(a, b, 2) + min(i for i in range(a, 13)) + max((), default=b)


def sorting(a, b):
    items = [a, 3, b, a * b, -a]
    by_size = sorted(items, key=abs, reverse=True)
    items.sort()
    return items[2] + 10 * by_size[1] + 100 * by_size[3] + sorted((3, 1, 2), key=lambda x: -x)[0]


def sequences(a, b):
    total = 0
    for place, (x, y) in enumerate(zip(range(a), reversed(range(b, 9, 2)), strict=False), start=b):
        total = total * 3 + place * x - y
    for x, y in zip((1, 2, 3), range(b), strict=False):
        total += x * y
    return total + sum(map(operator.mul, range(a), range(1, b))) + sum(filter(None, (a, 0, b))) + len(range(a, b, -3))


def tools(a, b):
    total = functools.reduce(lambda x, y: 2 * x + y, range(abs(a) + 1)) + functools.reduce(operator.xor, (a, b), 1)
    for i, j in itertools.product(range(a % 3), range(b)):
        total = total * 2 + i - j
    for dx, dy in itertools.product((-1, 1), repeat=2):
        total += dx * a * (dy > 0) + dy
    for n in itertools.count(1):
        if n * n > a:
            break
    return total + n + math.prod((a, b)) + sum(x * y for x, y in itertools.pairwise((a, b, 3)))


def ranges_that_meet(a, b):
    total = 0
    for i in range(a) if b > 0 else range(5, b, -2) if b else range(3):
        total = 2 * total + i
    return total


def membership(a, b):
    return (
        (a in (1, b, 7)) + 2 * (a not in range(0, b * 3, 2)) + 4 * ((a, b) < (b, 2)) + 8 * ((a, b) in [(1, 2), (b, a)])
    )


def matching(a, b):
    match a % 4, b:
        case (0, 1 | 2):
            return 1
        case (1, other) if other > 2:
            return other
        case (2 | 3 as low, -1):
            return low * 10
    return -1


def a_variable_from_the_last_iteration(a, b):
    total = 0
    for i in range(a):
        for j in range(2):
            if i > 0:
                total += previous * j  # noqa: F821
        previous = i * b
    return total


def nested_loops_that_promote(a, b):
    total = 0
    for i in range(a % 3):
        row = [0, 0]
        for j in range(b % 3):
            k = 0
            while k < 2:
                row[k] += (i + j) / 2
                k += 1
        total += row[0] + row[1]
    return total * 2


def the_variable_outlives_its_loop(a, b):
    total = 0
    for i in range(10 + 0 * a, 0, -1):
        total += i
    for k in range(len(())):
        total += ()[k]
    return total * 100 + i


FUNCTIONS = [
    arguments,
    closures,
    recursion,
    comprehensions,
    generators,
    extremes,
    sorting,
    sequences,
    tools,
    ranges_that_meet,
    membership,
    matching,
    a_variable_from_the_last_iteration,
    nested_loops_that_promote,
    the_variable_outlives_its_loop,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_as_in_python(ctx, function):
    a, b = np.mgrid[-4:12, -3:6].reshape(2, -1)
    assert_like_python(function, a, b)


def test_built_ins_go_over_tensors(ctx):
    def summary(row):
        weighted = sum(i * x for i, x in enumerate(row))
        return sum(row), min(row), max(row), any(x > 8 for x in row), 3 in row, weighted, next(x for x in reversed(row))

    assert_like_python(summary, np.random.default_rng(0).integers(-5, 10, (40, 6)), width=7)


def test_a_kernel_can_be_another_kernels_helper(ctx):
    @gw.kernel
    def helper(x):
        return x + 1

    assert on_device(lambda x: helper(x), [1, 2]).tolist() == [2, 3]


def read_by_a_default(a, b):
    n = 1
    get = lambda n=lambda: n: n()
    if a > b:
        n = a
    return get()


def read_by_a_first_iterable(a, b):
    x = (1, 2)
    if a > b:
        x = (a, b)
    return sum([x for x in x])


def read_through_two_functions(a, b):
    def outer(m):
        def inner():
            nonlocal n
            n += m

        inner()

    n = 1
    for _ in range(a):
        n *= 2
    outer(b)
    return n


def shadowed_by_a_parameter(a, b):
    total = 0
    for i in range(a):

        def add(total, i=i):
            return total + i * b

        total = add(total)
    return total


@pytest.mark.parametrize(
    "function", [read_by_a_default, read_by_a_first_iterable, read_through_two_functions, shadowed_by_a_parameter]
)
def test_a_name_that_an_inner_scope_also_has(ctx, function):
    assert_like_python(function, [0, 5, 3], [2, 1, 7])
