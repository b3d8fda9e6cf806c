"""What happens at run time: bad indices, other faults, `assert` and `print`."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
import pytest
from helpers import on_device

import gridwork as gw


def fault_of(ctx, kind, launch, *args):
    with pytest.raises(kind) as caught:
        launch(*args)
        ctx.synchronize()
    assert isinstance(caught.value, gw.Error)
    return caught.value


@gw.kernel
def gather(source, places, out):
    i = gw.global_idx.x
    out[i] = source[places[i]]


@pytest.mark.parametrize("bad", [5, -1, 2**40, -(2**63)])
def test_a_bad_read_gives_zero_and_is_reported(ctx, bad):
    source, out = ctx.tensor(np.arange(1, 6)), ctx.full(4, 9, gw.i64)
    error = fault_of(ctx, IndexError, gather[2, 2], source, ctx.tensor(np.array([0, 1, 2, bad])), out)
    for part in ("`source`", "(5,)", "block (1, 0, 0)", "thread (1, 0, 0)", "source[places[i]]", "test_faults.py"):
        assert part in str(error)
    assert out.numpy().tolist() == [1, 2, 3, 0]

    gather[2, 2](source, ctx.tensor(np.array([4, 3, 2, 1])), out)
    assert out.numpy().tolist() == [5, 4, 3, 2]


def test_a_bad_write_is_dropped(ctx):
    @gw.kernel
    def overrun(grid):
        grid[0, gw.thread_idx.x] = 1

    grid = ctx.zeros((2, 3), gw.i32)
    assert "(2, 3)" in str(fault_of(ctx, IndexError, overrun[1, 5], grid))
    assert grid.numpy().tolist() == [[1, 1, 1], [0, 0, 0]]


def test_a_while_loop_ends_after_a_bad_read(ctx):
    @gw.kernel
    def search(x, out):
        i = 0
        while x[i] != 7:
            i += 1
        out[0] = i

    out = ctx.full(1, -1, gw.i64)
    fault_of(ctx, IndexError, search[1, 1], ctx.zeros(3, gw.i64), out)
    assert out.item() == -1


def test_only_a_negative_literal_counts_from_the_end(ctx):
    rows = np.arange(6).reshape(2, 3)
    assert on_device(lambda row: (row[-1], row[-3], row[-2:][0]), rows, width=3).tolist() == [[2, 0, 1], [5, 3, 4]]
    fault_of(ctx, IndexError, on_device, lambda row: row[-4], rows)
    fault_of(ctx, IndexError, on_device, lambda row: row[len(row) - 4], rows)


def test_and_guards_a_read(ctx):
    @gw.kernel
    def positive(x, out):
        i = gw.thread_idx.x
        out[i] = i < len(x) and x[i] > 0

    out = np.ones(4, bool)
    positive[1, 4](np.array([1, -1]), out)
    assert out.tolist() == [True, False, False, False]


def test_a_fault_in_a_helper_shows_the_calls(ctx):
    def after(row, i):
        return row[i + 1]

    error = fault_of(ctx, IndexError, on_device, lambda row: after(row, 2), np.zeros((1, 3)))
    assert [link.function for link in error.location.chain()] == ["_apply", "<lambda>", "after"]


def test_checks_can_be_removed():
    def copy(x, y):
        y[gw.thread_idx.x] = x[gw.thread_idx.x]

    x = np.zeros(1)
    assert "inrange" in gw.kernel(copy).compile(x, x, target="cuda:sm_80").ir
    assert "inrange" not in gw.kernel(copy, checked=False).compile(x, x, target="cuda:sm_80").ir
    unchecked = gw.kernel(lambda x, y: copy(x.unchecked(), y.unchecked()))
    assert "inrange" not in unchecked.compile(x, x, target="cuda:sm_80").ir


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


def maybe_assigned(n):
    if n > 0:
        found = n
    return found


FAULTS = [
    (ZeroDivisionError, lambda n: 7 // n),
    (ZeroDivisionError, lambda n: 7 % n),
    (ZeroDivisionError, lambda n: 7 / n),
    (ValueError, lambda n: 1 << (n - 1)),
    (ValueError, lambda n: 8 >> (n - 1)),
    (ValueError, lambda n: 2 ** (n - 1)),
    (ValueError, lambda n: sum(range(0, 5, n))),
    (ValueError, lambda n: max(range(n))),
    (ValueError, lambda n: Colour(n)),
    (ValueError, lambda n: (1, 2).index(n)),
    (IndexError, lambda n: (1, 2)[n - 1]),
    (IndexError, lambda n: tuple(range(50))[n - 1]),
    (KeyError, lambda n: {1: 5, 2: 7}[n]),
    (UnboundLocalError, maybe_assigned),
]


@pytest.mark.no_ptxas
@pytest.mark.parametrize(("kind", "function"), FAULTS)
def test_faults_are_pythons(ctx, kind, function):
    on_device(function, [1, 2])
    error = fault_of(ctx, kind, on_device, function, [1, 2, 0])
    assert "thread (2, 0, 0)" in str(error) and error.location.file == __file__


def test_floats_never_raise(ctx):
    out = on_device(lambda x: (1 / x, x / x, 1 % x, 1.0 / 0, (x - 1) ** 0.5, 10.0**400), [0.0], dtype=float, width=6)
    np.testing.assert_array_equal(out, [[np.inf, np.nan, np.nan, np.inf, np.nan, np.inf]])


def test_a_failed_assert_ends_its_thread(ctx):
    @gw.kernel
    def positive(x, out):
        i = gw.thread_idx.x
        assert x[i] > 0, f"x[{i}] is {x[i]:.2f}"
        assert x[i] < 100
        out[i] = 1

    out = ctx.zeros(3, gw.i32)
    error = fault_of(ctx, AssertionError, positive[1, 3], ctx.tensor(np.array([1, -0.5, 2])), out)
    assert "x[1] is -0.50" in str(error) and "thread (1, 0, 0)" in str(error)
    assert out.numpy().tolist() == [1, 0, 1]
    assert (
        "x[i] < 100" in fault_of(ctx, AssertionError, positive[1, 1], np.array([100.0]), np.zeros(1, np.int32)).message
    )


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Box:
    corner: Point
    secret: int = dataclasses.field(default=0, repr=False)


@dataclasses.dataclass
class Money:
    cents: int

    def __str__(self):
        return f"${self.cents // 100}.{self.cents % 100:02d}"


def show(n, x, z, flag):
    print(n, x, z, flag, None, '100% {plain} \\ "text" é\0')
    print(f"{n:5d}|{n:#x}|{x:.3e}|{x:<8}|{n=}|{x!r}|{n:0{2 + 2}}|{'word':>6}|{{}}")
    print((n,), [n, x], {"n": n}, Point(n, x), Money(n), sep="; ", end="!\n")
    print("n is " + str(n), repr(x), format(n, "b"), "%d items" % 3)  # noqa: UP031
    print(Box(Point(1, x)))
    print()


def test_print_writes_what_python_writes(ctx, capsys):
    arguments = (1234, 0.1, 1 - 2j, True)
    show(*arguments)
    expected = capsys.readouterr().out
    gw.kernel(show)[1, 1](*arguments)
    ctx.synchronize()
    assert capsys.readouterr().out == expected


def test_each_thread_prints_whole_lines(ctx, capsys):
    @gw.kernel
    def report(x, halves):
        i = gw.global_idx.x
        if i % 2:
            print(f"thread {i} has", x[i], halves[i], gw.u64(-i))

    report[2, 40](np.arange(80, dtype=np.float32) / 10, np.full(80, 0.1, np.float16))
    ctx.synchronize()
    expected = [f"thread {i} has {i / 10} 0.1 {2**64 - i}" for i in range(1, 80, 2)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)
