"""The layout algebra: its published examples, its laws, and the same answers from run-time extents."""

import pickle

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gridwork as gw
from gridwork import DYNAMIC, Layout

laws = settings(max_examples=150, derandomize=True, deadline=None, database=None)
EXTENTS = st.sampled_from([1, 2, 2, 3, 4, 4, 6])


def offsets(layout):
    return [layout(index) for index in range(layout.size)]


def nest(draw, modes):
    """Perhaps group the first two modes."""
    shape, strides = (list(numbers) for numbers in zip(*modes, strict=True))
    if len(shape) > 2 and draw(st.booleans()):
        shape[:2], strides[:2] = [tuple(shape[:2])], [tuple(strides[:2])]
    return Layout(shape, strides)


@st.composite
def layouts(draw):
    strides = st.sampled_from([0, 1, 1, 2, 3, 4, 6, 8, 12, 24])
    return nest(draw, draw(st.lists(st.tuples(EXTENTS, strides), min_size=1, max_size=3)))


@st.composite
def tilings(draw, gaps=(1, 1, 2, 3)):
    """Layouts that have a complement: each stride is a multiple of what the smaller ones span."""
    modes, span = [], 1
    for extent in draw(st.lists(EXTENTS, min_size=1, max_size=3)):
        span *= draw(st.sampled_from(gaps))
        modes.append((extent, span))
        span *= extent
    return nest(draw, draw(st.permutations(modes)))


def test_coordinates_and_printing():
    layout = Layout.row_major(2, 3)
    assert (repr(layout), layout(1, 2), layout((1, 2)), layout.size, layout.cosize) == ("(2, 3):(3, 1)", 5, 5, 6, 6)
    assert offsets(layout) == [0, 3, 1, 4, 2, 5]
    nested = Layout((3, (2, 3)), (3, (12, 1)))
    assert nested(16) == nested(1, 5) == nested(1, (1, 2)) == 17
    assert Layout.col_major((2, 2), 3) == Layout(((2, 2), 3), ((1, 2), 4))
    assert pickle.loads(pickle.dumps(nested.swizzle(1, 0, 2))) == nested.swizzle(1, 0, 2) != nested


def test_published_examples():
    assert Layout((2, (1, 6)), (1, (6, 2))).coalesce() == Layout(12, 1)
    assert Layout((6, 2), (8, 2)).compose(Layout((4, 3), (3, 1))) == Layout(((2, 2), 3), ((24, 2), 8))
    assert Layout(20, 2).compose(Layout((5, 4), (4, 1))) == Layout((5, 4), (8, 2))
    assert Layout((10, 2), (16, 4)).compose(Layout((5, 4), (1, 5))) == Layout((5, (2, 2)), (16, (80, 4)))
    assert Layout(4, 1).complement(24) == Layout(6, 4)
    assert Layout(4, 2).complement(24) == Layout((2, 3), (1, 8))
    assert Layout((2, 2), (1, 6)).complement(24) == Layout((3, 2), (2, 12))
    assert Layout((4, 2, 3), (2, 1, 8)).divide(Layout(4, 2)) == Layout(((2, 2), (2, 3)), ((4, 1), (2, 8)))
    assert Layout((2, 2), (4, 1)).product(Layout(6, 1)) == Layout(((2, 2), (2, 3)), ((4, 1), (2, 8)))
    assert Layout.row_major(8, 6).divide((4, 2)) == Layout(((4, 2), (2, 3)), ((6, 24), (1, 2)))


@laws
@given(layouts())
def test_coalescing_keeps_the_function_and_leaves_nothing_to_merge(layout):
    merged = layout.coalesce()
    assert offsets(merged) == offsets(layout)
    assert merged.coalesce() == merged
    assert merged.shape == (1,) or 1 not in merged.shape
    assert layout.cosize == max(offsets(layout)) + 1


@laws
@given(layouts(), layouts())
def test_a_composition_is_right_or_says_why_not(a, b):
    try:
        composed = a.compose(b)
    except ValueError as error:
        assert f"{a} cannot be composed with {b}: " in str(error)
        return
    assert offsets(composed) == [(a.coalesce() if a.size > 1 else a)(offset) for offset in offsets(b)]
    assert len(b.shape) == 1 or len(composed.shape) == len(b.shape)


@laws
@given(st.data())
def test_compositions_of_powers_of_two_are_defined_and_associative(data):
    def permutation():
        first, second = sorted(data.draw(st.tuples(st.integers(0, 6), st.integers(0, 6))))
        modes = [(2**first, 1), (2 ** (second - first), 2**first), (2 ** (6 - second), 2**second)]
        return nest(data.draw, data.draw(st.permutations(modes)))

    a, b, c = permutation(), permutation(), permutation()
    assert offsets(a.compose(b).compose(c)) == offsets(a.compose(b.compose(c))) == [a(b(c(i))) for i in range(64)]


@laws
@given(tilings(), st.integers(1, 300))
def test_a_layout_and_its_complement_cover_each_offset_once(layout, size):
    rest = offsets(layout.complement(size))
    assert rest == sorted(rest)
    covered = sorted(start + offset for start in rest for offset in offsets(layout))
    assert covered == list(range(len(covered))) and len(covered) >= size


@laws
@given(st.integers(1, 5), tilings())
def test_dividing_regroups_the_same_offsets(columns, tiler):
    layout = Layout((tiler.size * tiler.complement(1).size * 2, columns), (3, 100_000))
    divided = layout.divide(tiler)
    assert sorted(offsets(divided)) == sorted(offsets(layout))
    assert [divided(index, 0) for index in range(tiler.size)] == [layout(offset) for offset in offsets(tiler)]


@laws
@given(tilings(gaps=(1,)), tilings())
def test_a_product_repeats_the_first_as_the_second_says(block, copies):
    assume(block.size * copies.size < 2000)
    product = block.product(copies)
    assert offsets(product) == [offset + block.size * copy for copy in offsets(copies) for offset in offsets(block)]


@laws
@given(st.one_of(layouts(), tilings(gaps=(1,))))
def test_the_inverse_undoes_a_layout(layout):
    inverse = layout.inverse()
    assert [layout(index) for index in offsets(inverse)] == list(range(inverse.size))
    assert inverse.size == layout.size or sorted(offsets(layout)) != list(range(layout.size))


@laws
@given(tilings(), st.integers(0, 3), st.integers(0, 2), st.integers(0, 2), st.sampled_from([1, -1]))
def test_a_swizzle_permutes_offsets_and_undoes_itself(layout, bits, base, extra, sign):
    parameters = bits, base, sign * (bits + extra)
    swizzled = layout.swizzle(*parameters)
    assert len(set(offsets(swizzled))) == layout.size
    assert swizzled.cosize == max(offsets(swizzled)) + 1
    assert offsets(swizzled.swizzle(*parameters)) == offsets(layout)
    assert offsets(swizzled.coalesce()) == offsets(swizzled)


def test_a_swizzle_spreads_a_column_over_the_banks():
    tile = Layout.row_major(32, 32).swizzle(5, 0, 5)
    assert [tile(row, 7) for row in range(32)] == [row * 32 + (7 ^ row) for row in range(32)]


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: Layout((4, 6), (1, 5)).compose(Layout(6, 3)), "steps by 3 through an extent of 4"),
        (lambda: Layout((4, 6), (1, 5)).compose(6), "6 steps to take, which is not a multiple of the 4"),
        (lambda: Layout((4, 6), (1, 5)).compose(Layout((4, 2), (1, 1))), "carry into the next"),
        (lambda: Layout((2, 2), (1, 3)).complement(12), "3 is not a multiple of 2"),
        (lambda: Layout(4, -1).complement(12), "negative"),
        (lambda: Layout(8, 1).swizzle(1, 0, 1).inverse(), "cannot be swizzled"),
        (lambda: Layout(8, 1).swizzle(3, 0, 2), "not overlap"),
        (lambda: Layout((2, (2, 2)), (1, 2)), "nesting"),
        (lambda: Layout((2, -1), (1, 2)), "negative"),
        (lambda: Layout.row_major(2, 3)(1, 1, 1), "do not match"),
        (lambda: Layout.row_major(4).divide((2, 2)), "2 tilers"),
        (lambda: Layout.row_major(DYNAMIC, 2).table(), "cannot be drawn"),
    ],
)
def test_what_is_not_defined_says_why(attempt, reason):
    with pytest.raises(ValueError, match=reason):
        attempt()


def test_dynamic_extents_leave_the_rest_static():
    layout = Layout.row_major(DYNAMIC, 4, 2)
    assert (repr(layout), layout.size, layout(1, 1, 1)) == ("(DYNAMIC, 4, 2):(8, 2, 1)", DYNAMIC, 11)
    assert Layout.col_major(4, DYNAMIC, 2).strides == (1, 4, DYNAMIC)
    assert Layout.col_major(4, DYNAMIC).coalesce() == Layout(DYNAMIC, 1)
    assert Layout(4, 1).complement(DYNAMIC) == Layout(DYNAMIC, 4)
    assert Layout.row_major(DYNAMIC, DYNAMIC, DYNAMIC).coalesce().shape == (DYNAMIC,) * 3


def test_drawing():
    assert Layout.row_major(2, 3).table().splitlines() == [
        "(2, 3):(3, 1)",
        "    0   1   2",
        "  ┌───┬───┬───┐",
        "0 │ 0 │ 1 │ 2 │",
        "  ├───┼───┼───┤",
        "1 │ 3 │ 4 │ 5 │",
        "  └───┴───┴───┘",
    ]
    assert Layout.row_major(2, 3)._repr_html_().count("background") == 6
    assert "cut to 32 x 32" in Layout.row_major(10**6, 10**6).table()


def algebra(a, b, size):
    return a.coalesce(), a.compose(b), b.complement(size), a.divide(b), b.product(a), a.inverse(), a.swizzle(2, 0, 2)


@gw.kernel
def run_time_algebra(cases, out):
    case, index = cases[gw.block_idx.x], gw.thread_idx.x
    a, b = Layout((case[0], case[1]), (case[2], case[3])), Layout((case[4], case[5]), (case[6], case[7]))
    for place, layout in enumerate(algebra(a, b, case[8])):
        out[gw.block_idx.x, place, index] = layout(index) if index < layout.size else -1


@pytest.mark.no_ptxas
def test_run_time_extents_give_the_same_functions(ctx):
    random, cases, expected = np.random.default_rng(0), [], []
    while len(cases) < 60:
        case = [*random.choice([1, 2, 3, 4, 8], 8).tolist(), int(random.integers(1, 40))]
        try:
            results = algebra(Layout(case[:2], case[2:4]), Layout(case[4:6], case[6:8]), case[8])
        except ValueError:
            continue
        cases.append(case)
        expected.append([(offsets(layout) + [-1] * 64)[:64] for layout in results])
    out = np.zeros((len(cases), 7, 64), np.int64)
    run_time_algebra[len(cases), 64](np.array(cases), out)
    np.testing.assert_array_equal(out, expected)
    with pytest.raises(ValueError, match="cannot be composed"):
        run_time_algebra[1, 64](np.array([[4, 6, 1, 5, 6, 1, 3, 1, 24]]), out)
