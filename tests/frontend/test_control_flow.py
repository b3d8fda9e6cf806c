"""Branches and loops mean what they mean in Python, however a warp's threads diverge."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_like_python

import gridwork as gw

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(-20, 60, (2, 150))


def collatz(a, b):
    n, steps = abs(a) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def early_returns(a, b):
    if a < 0:
        return -1
    for i in range(a):
        if i * i > b:
            return i
        if i == 5:
            break
    else:
        return 1000
    return 7


def continue_and_else(a, b):
    total = 0
    while a > 0:
        a -= 3
        if a % 2:
            continue
        total += a
        if total > b:
            break
    else:
        total = -total
    return total


def nested_loops(a, b):
    total = 0
    for i in range(a % 7):
        for j in range(i, b % 9):
            if (i + j) % 3 == 0:
                continue
            if j > 6:
                break
            total += i * j
        else:
            total += 100
    return total


def any_step(a, b):
    total, i = 0, -99
    for i in range(a, b, a % 5 - 2 or 3):
        total = total * 3 % 1001 + i
    return total + i


def downwards(a, b):
    total = 0
    for i in range(10, 0, -1):
        total += i * a
    return total + i


def short_circuits(a, b):
    return (b != 0 and a // b > 1) + 2 * (0 <= a < b <= 40) + (a and b) + (a % 3 or b) + (not a)


def walrus(a, b):
    total = 0
    while (a := a // 2) > 0:
        total += a
    return total + a


def swaps(a, b):
    for _ in range(a % 11):
        a, b = b, a + b
    return a


def matches(a, b):
    match a % 7:
        case 0:
            result = 10
        case 1 | 2 if b > 5:
            result = 20
        case 3:
            return b
        case other:
            result = other
    return result


def assigned_on_one_path(a, b):
    if a > b:
        gap = a - b
    total = b
    if a > b:
        total += gap
    return total


def closures(a, b):
    count = 0

    def bump(by=1):
        nonlocal count
        if by > 0:
            count += by

    for i in range(b % 5):
        bump(a - i)
    bump()
    return (lambda *values, scale: sum(values) * scale)(count, a, scale=2)


def generators(a, b):
    return sum(i * a for i in range(b) if i % 3) + any(i * i == a for i in range(b)) + max((a, b, 3), key=lambda v: -v)


def lists(a, b):
    counts = [0] * 3
    for i in range(b):
        counts[(a + i * i) % 3] += 1
    counts.append(a)
    first, *rest = counts
    return first * 10000 + rest[0] * 100 + rest[-1] + [k * k for k in range(12)][a % 12]


class Pair(NamedTuple):
    low: int
    high: int

    def __add__(self, other):
        return Pair(min(self.low, other.low), max(self.high, other.high))

    @property
    def width(self):
        return self.high - self.low


@dataclass
class Counter:
    total: int = 0
    calls: int = 0

    def add(self, value):
        self.calls += 1
        if value > 0:
            self.total += value


def structs(a, b):
    span, counter = Pair(a, a), Counter()
    for i in range(b % 6):
        span = span + Pair(b - i, b + i)
        counter.add(a - i)
    return span.width * 1000 + counter.total * 10 + counter.calls + (span == Pair(a, a))


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 4


def enums(a, b):
    colour = Colour.RED if a > b else Colour.BLUE
    return colour * 2 + (colour == Colour.RED) + (a in (1, 2, Colour.BLUE))


def zips(a, b):
    total = 0
    for place, (i, j) in enumerate(zip(range(a), reversed(range(b)), strict=False), 2):
        total += place * i - j
    return total


@pytest.mark.parametrize(
    "function",
    [
        collatz,
        early_returns,
        continue_and_else,
        nested_loops,
        any_step,
        downwards,
        short_circuits,
        walrus,
        swaps,
        matches,
        assigned_on_one_path,
        closures,
        generators,
        lists,
        structs,
        enums,
        zips,
    ],
)
def test_as_in_python(ctx, function):
    assert_like_python(function, A, B)


def test_a_loop_can_swap_two_tensors(ctx):
    @gw.kernel
    def smooth(first, second, steps):
        i = gw.thread_idx.x
        for _ in range(steps):
            second[i] = first[i] + first[(i + 1) % len(first)]
            first, second = second, first
            gw.barrier()

    first, second = np.arange(100), np.zeros(100, np.int64)
    smooth[1, 100](first, second, 4)
    expected = np.arange(100)
    for _ in range(4):
        expected = expected + np.roll(expected, -1)
    np.testing.assert_array_equal(first, expected)
