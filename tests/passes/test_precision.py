"""Floats that come from integers: Python's precision where it can be seen, and no `f64` where it cannot."""

import cmath
import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest
from helpers import on_device

import gridwork as gw

HARD = [4097**2 - 1, 2**24 + 1, 2**29 - 1, 2**31 - 9, 1_700_000_061, 999_999_999, 30, 7]


class Span(NamedTuple):
    middle: float
    count: int


@dataclasses.dataclass
class Thirds:
    total: float = 0.0

    def add(self, value):
        self.total += value / 3


def halved(n):
    return n / 2


def seen_at_once(n):
    return (
        int(math.sqrt(n)), math.ceil(n / 2), round(n / 7), n / 1 // 3, int(n * 0.1), n**0.5, n * 0.1 + 0.7,
        int(math.log2(n)), n / 2 > n // 2, n / 3 == (n - 1) / 3, n < n + 0.5, float(n), math.floor(n / -1000),
        max(n / 2, 3), abs(n / -1), n / 2 % 2, (n / 2).is_integer(), bool(n / 1 - (n - 1)), round(n / 8, 1),
        math.hypot(n, 0), math.ldexp(n, 1), math.modf(n / 4)[0], (complex(n, 1) * 2).real, np.minimum(n, 3e9),
    )  # fmt: skip


def seen_later(n):
    if n % 2:
        chosen = halved(n)
    else:
        chosen = n
    total, thirds = 0, Thirds()
    for k in range(n % 5 + 1):
        total += (n + k) / 4
        thirds.add(n)
    root = n / 1
    while abs(root * root - n) > 1e-3:
        root = (root + n / root) / 2
    span, items = Span(n / 2, 1), [0.5, n / 2, n * 1.5]
    return chosen, total, thirds.total, root, span.middle, items[n % 3], sum(n / k for k in (1, 2))


@pytest.mark.parametrize(("dtype", "default"), [(np.int32, gw.f32), (np.uint64, gw.f32), (np.int64, None)])
def test_integers_give_what_python_gives(ctx, dtype, default):
    @gw.kernel(float=default)
    def judge(numbers, out):
        n = numbers[gw.thread_idx.x]
        for place, value in enumerate(seen_at_once(n) + seen_later(n)):
            out[gw.thread_idx.x, place] = value

    judge[1, len(HARD)](np.array(HARD, dtype), out := np.zeros((len(HARD), 31)))
    np.testing.assert_array_equal(out, [seen_at_once(n) + seen_later(n) for n in HARD])


def test_what_is_printed_stored_or_shuffled(ctx, capsys):
    @gw.kernel
    def show(counts, single, whole):
        n = counts[0]
        print(n / 2, f"{n * 0.1:.3f}")
        place = n / 4
        whole[0], single[0] = place, place - int(place)
        single[1] = gw.f64(n / 2) - 2**23
        whole[1] = gw.warp.shuffle(n / 1, 0)
        whole[2:4] = counts[:2] / 2 * 2
        whole[4:] = np.sqrt(counts)

    single, whole = np.zeros(2, np.float32), np.zeros(6, np.int32)
    show[1, 1](np.int32([2**24 + 1, 4097**2 - 1]), single, whole)
    assert capsys.readouterr().out == "8388608.5 1677721.700\n"
    assert single.tolist() == [0.25, 0.5]
    assert whole.tolist() == [2**22, 2**24 + 1, 2**24 + 1, 4097**2 - 1, 4096, 4096]


def test_a_size_from_a_quotient(ctx):
    @gw.kernel
    def sized(x, out):
        out[0] = len(gw.shared(gw.u8, int(min(len(x) / 2**20, 99))))

    sized[1, 1](np.broadcast_to(np.uint8(0), 2**26 - 1), out := np.zeros(1, np.int64))
    assert out[0] == 63


def only_meeting_f32(x, i, n, step):
    total = 0.0
    for k in range(i):
        total += math.cos(k * step) / n
    ramp = i / n if x > 0 else 0.25
    return (
        x * (i / n), (i + 0.5) / n, math.sin(i * 0.01), min(i / 9, 1.0), np.clip(i / 9, 0.2, 1), x < i / 3, total, ramp,
        10000 ** (-2 * i / 64), 2.0**-i, float(i), math.log(i + 1, 2), abs(1 / complex(i, 1)), np.sinc(i / 3),
        cmath.exp(-2j * math.pi * i / n).imag, math.dist((i, 1), (2, 3)), math.ldexp(0.5, i), np.float16(i / 3),
        (i % 2 == 0) * 0.5, -abs(i / n),
    )  # fmt: skip


@gw.kernel
def in_single(x, out, step):
    i = gw.thread_idx.x
    out[i] = only_meeting_f32(x[i], i, len(x), step)


def test_what_only_meets_f32_is_right(ctx):
    x, out = np.linspace(-1, 3, 12, dtype=np.float32), np.zeros((12, 20), np.float32)
    in_single[1, 12](x, out, 0.1)
    expected = [only_meeting_f32(value, i, 12, 0.1) for i, value in enumerate(x.tolist())]
    np.testing.assert_allclose(out, expected, rtol=2e-6, atol=1e-6)


def test_what_only_meets_f32_costs_no_f64():
    @gw.kernel
    def together(x):
        i, rng = gw.thread_idx.x, gw.random.Philox(1, 2)
        x[i] = gw.block.sum(i / 3) + gw.warp.shuffle(i / 3, 0) + (rng.uniform() < 0.5) + int(rng.normal())

    x = np.zeros(9, np.float32)
    assert ".f64" not in together.compile(x, target="cuda:sm_89").code
    code = in_single.compile(x, np.zeros((9, 20), np.float32), 0.1, target="cuda:sm_89").code
    assert {word for word in code.split() if ".f64" in word} <= {".f64", "cvt.rn.f32.f64"}  # Those are for `step`.


def test_a_hot_loop_stays_in_f32_beside_a_comparison():
    @gw.kernel
    def waves(x):
        place = gw.thread_idx.x / len(x)
        if place < 0.5:
            for k in range(len(x)):
                x[k] += math.sin(place * k - k)

    code = waves.compile(np.zeros(9, np.float32), target="cuda:sm_89").code
    assert "div.rn.f64" in code and not any(f"{name}.rn.f64" in code for name in ("fma", "mul", "add", "sub"))


def test_a_device_with_no_f64(opencl, pretend):
    pretend(features=frozenset({"atomic64"}))
    in_single[1, 12](np.ones(12, np.float32), out := np.zeros((12, 20), np.float32), 0.1)
    assert out[6, 0] == 0.5
    assert "f64" not in dict(in_single.specializations[-1]._plan.features)
    assert on_device(lambda n: int(math.sqrt(n)), [5, 2**52 - 2**27]).tolist() == [2, 2**26 - 2]
