"""One thread's assignments give NumPy's answer however their two sides overlap, or else an error."""

import numpy as np
import pytest

import gridwork as gw


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(-3, 9, shape).astype(dtype)


def assert_like_numpy(function, *arguments, **options):
    expected = [np.copy(item) if isinstance(item, np.ndarray) else item for item in arguments]
    function(*expected)
    gw.kernel(function, **options)[1, 1](*arguments)
    for got, wanted in zip(arguments, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def shifts(t):
    t[0, 1:] = t[0, :-1]
    t[1, :-2] = t[1, 2:]
    t[2, 1:] += t[2, :-1]
    t[3, : t.shape[1] // 2] = t[3, ::2]
    t[4:, 1:] = t[4:, :-1]
    t.T[1:, 5:] -= t.T[:-1, 4:-1]


@pytest.mark.parametrize("length", [6, 600])
@pytest.mark.no_ptxas
def test_a_shift_of_any_length(ctx, length):
    assert_like_numpy(shifts, numbers(7, length))


def small_results(f, a):
    f[0, 0] = f[0, 0, ::-1]
    f[1] = f[1].T
    f[2] = a @ f[2]
    f[3, 0] = a @ f[3, 0]
    f[4] -= f[4, 0]
    f[5] -= f[5].max(axis=0)
    m = f[6]
    m @= m
    np.subtract(f[7, ::-1], f[7].T, out=f[7])
    f[8, 0, 1:-1] = f[8, 0, :-2] + f[8, 0, 2:]


@pytest.mark.parametrize("side", [3, 22])
@pytest.mark.no_ptxas
def test_a_small_result_whose_shape_the_launch_knows(ctx, side):
    assert_like_numpy(small_results, numbers(9, side, side), numbers(side, side))


@pytest.mark.no_ptxas
def test_a_small_result_whose_shape_only_the_thread_knows(ctx):
    @gw.kernel(checked=False)
    def each(f, a, sides):
        p = gw.thread_idx.x
        n = sides[p]
        f[p, :n, :n] = a[:n, :n] @ f[p, :n, :n]
        f[p, 0, n:] = f[p, 0, n:][::-1]

    f, a, sides = numbers(5, 23, 23), numbers(23, 23), np.int32([0, 1, 3, 9, 22])
    expected = f.copy()
    for m, n in zip(expected, sides, strict=True):
        m[:n, :n] = a[:n, :n] @ m[:n, :n]
        m[0, n:] = m[0, n:][::-1]
    each[1, 5](f, a, sides)
    np.testing.assert_array_equal(f, expected)


@pytest.mark.no_ptxas
def test_a_large_result_with_a_small_operand(ctx):
    def centre(m):
        m -= m[0]
        m[...] = (m - m.min(axis=0)) * m[1]

    assert_like_numpy(centre, numbers(200, 3))


def large_and_apart(m, where):
    k = where[0]
    m[:, 0] = m[::-1, k]
    m[::2, 1] = m[::-2, 1]
    m[:, :k] = m[::-1, k : 2 * k]
    m[k + 1 :, k + 1 :] -= m[k + 1 :, k, None] * m[k, None, k + 1 :]
    m[:600:2, :k] = m[::3, k : 2 * k]


@pytest.mark.no_ptxas
def test_large_views_that_share_no_element(ctx):
    assert_like_numpy(large_and_apart, numbers(900, 5), np.int32([2]))


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.no_ptxas
def test_a_large_result_that_overlaps_is_refused_and_nothing_is_lost(ctx, checked):
    @gw.kernel(checked=checked)
    def reverse(t, count):
        t[: count[0]] = t[: count[0]][::-1]

    t = np.arange(513)
    with pytest.raises(ValueError, match=r"(?s)overwrites elements that it has yet to read.*t\[: count\[0\]\] = "):
        reverse[1, 1](t, np.int32([513]))
    assert t.tolist() == list(range(513))
    reverse[1, 1](t, np.int32([512]))
    assert t.tolist() == [*range(511, -1, -1), 512]


@pytest.mark.no_ptxas
def test_arguments_that_alias_on_some_launches(ctx):
    @gw.kernel
    def add(out, x):
        out += x

    t, expected = ctx.tensor(numbers(40)), numbers(40)
    for mine, theirs in [(np.s_[:20], np.s_[20:])] * 4 + [(np.s_[1:], np.s_[:-1]), (np.s_[:20], np.s_[20:])] * 3:
        add[1, 1](t[mine], t[theirs])
        expected[mine] += expected[theirs]
    np.testing.assert_array_equal(t.numpy(), expected)


def test_every_kind_of_memory_and_of_view(ctx):
    @gw.kernel
    def reverse(t, n, which):
        swizzled = gw.shared(gw.i32, gw.Layout.row_major(128).swizzle(2, 0, 3))
        own = gw.local(gw.i32, 100), gw.local(gw.i32, 100)
        for row, memory in enumerate((swizzled, own[0], gw.workspace(gw.i32, 100), gw.array([0] * 12, gw.i32))):
            memory[:n] = t[row]
            memory[:n] = memory[:n][::-1]
            t[row] = memory[:n]
        own[1][:n] = t[4]
        chosen = own[0] if which[0] else own[1]
        chosen[:n] = own[1][:n][::-1]
        t[4] = chosen[:n]
        gw.Tensor(t[5].ptr + (n - 1), gw.Layout(n, -1))[...] = t[5]
        t[6].view(gw.f32)[...] = t[6, ::-1].view(gw.f32)

    t = numbers(7, 11)
    reverse[1, 1](t, 11, np.int32([0]))
    np.testing.assert_array_equal(t, numbers(7, 11)[:, ::-1])


@pytest.mark.no_ptxas
def test_what_does_not_overlap_needs_no_temporary():
    @gw.kernel
    def eliminate(m, x, k):
        i = gw.global_idx.x
        x[i] = m[i, ::-1] * 2
        m[i] -= m[i, k] * m[k]
        m[i, 1:] = m[i, :-1]

    assert "local" not in eliminate.compile(numbers(9, 9), numbers(9, 9), 0, target="cuda:sm_90").ir


@pytest.mark.no_ptxas
@pytest.mark.parametrize("allocate", [gw.local, gw.shared, gw.workspace])
def test_an_array_that_a_loop_makes_again_while_it_is_in_use_is_refused(ctx, allocate):
    def pair(first, second):
        made = allocate(gw.i64, 2)
        made[...] = first, second
        return made

    @gw.kernel
    def fibonacci(out, n):
        last = pair(0, 1)
        for _ in range(n):
            following = pair(0, 0)
            following[0] = last[1]
            following[1] = last.sum()
            last = following
        out[...] = last

    @gw.kernel
    def with_the_old_one_read_first(out, n):
        last = pair(0, 1)
        for i in range(n):
            if i % 2:
                last = pair(last[1], last.sum())
        out[...] = last

    out = np.zeros(2, np.int64)
    with pytest.raises(gw.CompileError, match="made again in each turn"):
        fibonacci[1, 1](out, 6)
    with_the_old_one_read_first[1, 1](out, 12)
    assert out.tolist() == [8, 13]
