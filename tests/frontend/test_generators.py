"""Generators and iterators give what they give in CPython."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_like_python, on, on_device

import gridwork as gw
from gridwork.frontend.flow import control

pytestmark = pytest.mark.no_ptxas  # Nothing of a generator is left for a target to see.
COUNTS = np.arange(9)


def digest(items):
    """Depends on the items, on their order and on how many there are."""
    total = 1
    for item in items:
        total = (total * 31 + item) % 1_000_003
    return total


def collatz(n):
    yield n
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        yield n


def evens(n, stop_at=-1):
    for k in range(n):
        if k == stop_at:
            return -k
        if k % 2:
            continue
        yield k
    return n


def delegating(n):
    result = yield from evens(n, stop_at=5)
    yield result
    yield from (7, n)
    yield from range(n)


def leaves(depth, n):
    if depth == 0:
        yield n
    else:
        for branch in (0, 1):
            yield from leaves(depth - 1, 2 * n + branch)


class Span(NamedTuple):
    first: int
    last: int

    def __iter__(self):
        yield from range(self.first, self.last + 1)


class Ring:
    def __init__(self, size):
        self.size = size

    def around(self, k):
        for step in (-1, 1):
            yield (k + step) % self.size


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left


class Doubled(Countdown):
    def __next__(self):
        return 2 * next(self.left)


def leaving(n):
    total = 0
    for k in collatz(n):
        if k % 3 == 0:
            continue
        if k == 16:
            break
        if k == 22:
            return -total
        total += k
    else:
        total += 1000
    return total


def yielding(n):
    pairs = 0
    for a in evens(n):
        for b in evens(a):
            pairs += a * b + 1
    last = -1
    for last in evens(n):
        pass
    return (
        leaving(n),
        pairs,
        last,
        digest(delegating(n)),
        digest(leaves(2, n)),
        digest(Span(2, n) if n % 2 else Span(n, 5)),
        digest(Ring(5).around(n)),
    )


@on("cpu", "check")
def test_functions_and_methods_that_yield(ctx):
    assert_like_python(yielding, COUNTS, width=7)


def stepping(n):
    numbers, first = Countdown(n), -1
    for first in numbers:
        if first % 3 == 0:
            break
    second = next(numbers, -5)
    pairs = digest(a * 10 + b for a, b in zip(Countdown(n), evens(7), strict=False))
    return first, second, digest(numbers), digest(numbers), digest(Doubled(Countdown(n))), pairs, 2 in Countdown(n)


@on("cpu")
def test_an_object_with_next_goes_on_from_where_it_stopped(ctx):
    assert_like_python(stepping, COUNTS, width=7)


def taking_turns(n):
    """The generator and the loop each see what the other has just done."""
    level, log = 0, [0]

    def rising():
        nonlocal level
        while level < n:
            level += 1
            log[0] = log[0] * 3 + 1
            yield level

    never_started = rising()
    for seen in rising():
        level += seen % 2
        log[0] = log[0] * 3 + 2
    return level, log[0]


def consuming(n):
    low, high = Ring(4).around(n)
    return (
        *taking_turns(n),
        low * 10 + high,
        sum(collatz(n)),
        max(evens(n), default=-1),
        any(k == 5 for k in collatz(n)),
        next(evens(n), -1),
        sorted(leaves(2, -n), reverse=True)[0],
        len(list(evens(7))),
        len(tuple(Countdown(3))),
        4 in evens(n),
        digest(place * k for place, k in enumerate(evens(n), 1)),
        digest(map(abs, filter(None, evens(n)))),
        digest(a - b for a, b in zip(range(3), collatz(n), strict=False)),
    )


@on("cpu")
def test_built_ins_take_generators(ctx):
    assert_like_python(consuming, COUNTS, width=14)


def with_itertools(n):
    return (
        digest(itertools.chain(evens(n), (1, 2), range(n))),
        digest(itertools.islice(collatz(n), 1, 6, 2)),
        digest(itertools.islice(itertools.count(n), 3)),
        digest(itertools.takewhile(lambda k: k != 4, collatz(n))),
        digest(itertools.dropwhile(lambda k: k < 3, evens(n))),
        digest(itertools.accumulate(evens(n))),
        digest(itertools.starmap(lambda a, b: 3 * a - b, itertools.pairwise(evens(n)))),
    )


@on("cpu")
def test_itertools(ctx):
    assert_like_python(with_itertools, COUNTS, width=7)


@on("check")
def test_a_generator_keeps_its_own_memory_and_may_wait(ctx):
    def staged(x):
        stage = gw.shared(x.dtype, 128)
        for first in range(0, len(x), 128):
            gw.block.copy(stage, x[first : first + 128], fill=0)
            yield stage

    def reversed_sum(values):
        mirror = gw.shared(values.dtype, 128)
        gw.block.copy(mirror, values[::-1])
        return mirror[gw.thread_idx.x]

    @gw.kernel
    def kernel(x, out):
        total = 0
        for stage in staged(x):
            total += reversed_sum(stage) + reversed_sum(stage) + stage[gw.thread_idx.x]
        out[gw.thread_idx.x] = total

    x, out = np.arange(384, dtype=np.float32), np.zeros(64, np.float32)
    kernel[1, 64](x, out)
    columns = x.reshape(3, 128).sum(0)
    np.testing.assert_array_equal(out, (columns + 2 * columns[::-1])[:64])


@on("cpu")
def test_faults_name_the_generators_line_and_end_its_loop(ctx):
    def chain(links, k):
        while k >= 0:
            yield k
            k = links[k]

    @gw.kernel
    def follow(links, out):
        out[0] = sum(chain(links, 0))

    with pytest.raises(IndexError, match=r"k = links\[k\]"):
        follow[1, 1](np.array([5]), np.zeros(1))
    with pytest.raises(AssertionError, match="found nothing"):
        on_device(lambda n: next(Countdown(n)), [0])


def nest(n):
    for a in range(n):
        for b in range(a):
            for c in range(b):
                for d in range(c):
                    for e in range(d):
                        yield a + e


@pytest.mark.parametrize("fold", [sum, max, lambda items: digest(k for k, _ in enumerate(items))])
def test_a_deep_generator_is_not_evaluated_twice_as_often_for_each_loop(fold, monkeypatch):
    @gw.kernel
    def kernel(out):
        out[0] = fold(2 * item for item in nest(len(out)))

    passes, run_pass = [], control._run_pass
    monkeypatch.setattr(control, "_run_pass", lambda *args: passes.append(None) or run_pass(*args))
    kernel.compile(np.zeros(1), target="check")
    assert 5 <= len(passes) <= 4 * (10 if fold is sum else 5) ** 2 // 3  # `sum` cuts each loop into strips.
