"""Structs and rows are swapped by tuple assignment. A swap through a variable, which is a reference, is refused."""

from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
PAIR = np.dtype([("key", np.int32), ("near", np.int32, 2), ("far", np.int32, 2)])


class Entry(NamedTuple):
    key: gw.f32
    node: gw.i64


def entries(ctx, *keys):
    return ctx.tensor([Entry(key, key) for key in keys], Entry)


def keys_of(tensor):
    assert tensor["key"].numpy().tolist() == tensor["node"].numpy().tolist()
    return tensor["node"].numpy().tolist()


def exchange(a, i, j):
    a[i], a[j] = a[j], a[i]


def backwards(x, y):
    return y, x


def permute(a, b, at):
    i = at[0]
    exchange(a, i, i + 1)
    exchange(a, i, at[1])  # With itself.
    a[2], a[3], a[4] = a[3], a[4], a[2]
    (a[5], b[0]), a[6] = (b[0], a[6]), a[5]
    a[7], a[8] = backwards(a[7], a[8])
    b[1:3] = [b[2], b[1]]
    b[3], b[4] = (b[k] for k in (4, 3))


def permuted():
    a, b = list(range(9)), list(range(9, 14))
    permute(a, b, [0, 0])
    return a + b


def test_structs(ctx):
    both = entries(ctx, *range(14))
    gw.kernel(permute)[1, 1](both[:9], both[9:], np.int32([0, 0]))
    assert keys_of(both) == permuted()


@pytest.mark.parametrize(("length", "is_static"), [(3, True), (5, False), (600, False)])
def test_rows(ctx, length, is_static):
    rows = gw.Tensor[gw.i64, gw.DYNAMIC, length if is_static else gw.DYNAMIC]

    @gw.kernel
    def on_rows(a: rows, b: rows, at):
        permute(a, b, at)

    m = np.arange(14 * length).reshape(14, length)
    expected = m[permuted()]
    on_rows[1, 1](m[:9], m[9:], np.int32([0, 0]))
    np.testing.assert_array_equal(m, expected)


def test_other_values_on_the_right(ctx):
    @gw.kernel
    def mix(m, p, k):
        m[0], m[1] = m[0] + m[1], m[0] - m[1]
        m[2, :k], m[2, k:] = m[2, -k:], m[2, :-k]
        v = gw.array([[1, 2, 3], [4, 5, 6]])
        v[0], v[1] = v[1], v[0]
        m[3], m[4, 0], m[5] = v[0], 0, m[4]
        p[0].near, p[0].far = p[0].far, p[0].near
        p[1] = (7, p[1].far, p[1].near)

    m, p = np.arange(18).reshape(6, 3), np.array([(0, (1, 2), (3, 4))] * 2, PAIR)
    mix[1, 1](m, p, 1)
    assert m.tolist() == [[3, 5, 7], [-3, -3, -3], [8, 6, 7], [4, 5, 6], [0, 13, 14], [12, 13, 14]]
    assert p.view(np.int32).tolist() == [0, 3, 4, 1, 2, 7, 3, 4, 1, 2]


def by_a_variable(a):
    kept = a[0]
    a[0] = a[1]
    a[1] = kept


def shift_down(a, i):
    a[i + 1] = a[i]


def insertion(a):
    for i in range(1, len(a)):
        kept, j = a[i], i - 1
        while j >= 0:
            shift_down(a, j)
            j -= 1
        a[j + 1] = kept


def bound_by_the_swap(a):
    old, a[0] = a[0], a[1]
    a[2] = old.copy()


def by_a_list(a):
    kept = [a[0]]
    a[0] = a[1].copy()
    a[1] = kept[0]


@pytest.mark.parametrize("function", [by_a_variable, insertion, bound_by_the_swap, by_a_list])
def test_a_variable_that_was_overwritten_is_refused(ctx, function):
    for a in (entries(ctx, 1, 2, 3), ctx.zeros((3, 2))):
        with pytest.raises(gw.Error, match=r"\.copy\(\)"):
            gw.kernel(function, checked=False)[1, 1](a)
            ctx.synchronize()


def test_a_struct_that_another_replaced_cannot_be_read(ctx):
    @gw.kernel
    def pop(heap, out):
        top = heap[0]
        heap[out[0]] = heap[-1].copy()
        out[0] = top.node

    pop[1, 1](entries(ctx, 1, 2, 3), out := np.int64([1]))
    assert out[0] == 1
    with pytest.raises(ValueError, match=r"\.copy\(\)"):
        pop[1, 1](entries(ctx, 1, 2, 3), np.int64([0]))


def test_a_copy_keeps_its_value(ctx):
    @gw.kernel
    def rotate(a):
        kept = a[0].copy()
        for i in range(1, len(a)):
            a[i - 1] = a[i]
        a[-1] = kept

    a, m = entries(ctx, 1, 2, 3), np.arange(6).reshape(3, 2)
    rotate[1, 1](a)
    rotate[1, 1](m)
    assert keys_of(a) == [2, 3, 1] and m.tolist() == [[2, 3], [4, 5], [0, 1]]


def test_a_variable_is_still_a_reference(ctx):
    @gw.kernel
    def use(p, m, out):
        q, row, first = p[0], m[1], m[0]
        p[0] = Entry(5, 0)
        q.node = q.key
        m[1] = m[2]
        row[0] = 9
        out[0], out[1, 0] = row, row.sum()
        for i in range(len(m)):
            m[i] = first
        last = m[2]
        part = last[: len(out)]
        part[...] = first
        m[1] = last

    p, m, out = entries(ctx, 1), np.arange(6).reshape(3, 2), np.zeros((2, 2), np.int64)
    use[1, 1](p, m, out)
    assert keys_of(p) == [5] and out.tolist() == [[9, 5], [14, 0]] and m.tolist() == [[0, 1]] * 3


def test_an_index_that_reads_what_the_swap_writes_is_refused(ctx):
    @gw.kernel
    def place(a):
        a[0], a[a[0].node] = a[a[0].node], a[0]

    with pytest.raises(gw.CompileError, match="Work out the indices first"):
        place[1, 1](entries(ctx, 1, 0))
