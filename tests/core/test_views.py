"""Views of tensors against NumPy: on the host, and in kernels with static and with dynamic shapes."""

import itertools
import pickle

import numpy as np
import pytest

import gridwork as gw
from gridwork import DYNAMIC, Layout

X = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)


def views_of(t, one, two):
    """`one` and `two` are 1 and 2, known while compiling or not."""
    return (
        t[one],
        t[-1, two],
        t[one:-one, ::two],
        t[::-one, -two:, 100 * one :],
        t[..., None, -1],
        t[-(10**30) :, 1 : 10**30, 7:],
        t[None, :, one, 4 : -100 * one : -two],
        t.T,
        t.permute(2, 0, -2)[one:],
        t.reshape(two, -1),
        t[:, :, ::two].reshape(20, 3),
        t[:, one:3].reshape(two, two, 12),
        t[one].view(np.uint8)[:, ::3],
        t.view(np.int64)[one],
        t[one, one, one, ...],
    )


class AsNumPy(np.ndarray):
    permute = np.ndarray.transpose


def record(views, out):
    for place, view in enumerate(views):
        out[place, 0] = view.size
        for axis, extent in enumerate(view.shape):
            out[place, 1 + axis] = extent
        for index in range(view.size):
            out[place, 6 + index] = view.flat[index]


def recorded(views):
    out = np.zeros((len(views), 126), np.int64)
    record(views, out)
    return out


@gw.kernel
def dynamic_views(t, one, two, out):
    record(views_of(t, one, two), out)


@gw.kernel
def static_views(t: gw.Tensor[gw.i32, 4, 5, 6], one, two, out):
    views = views_of(t, 1, 2)
    gw.static_assert(views[2].shape == (2, 3, 6))
    record(views, out)


@pytest.mark.no_ptxas
@pytest.mark.parametrize("kernel", [dynamic_views, static_views])
def test_views_in_a_kernel(ctx, kernel):
    expected = recorded(views_of(X.view(AsNumPy), 1, 2))
    out = np.zeros_like(expected)
    kernel[1, 1](X, 1, 2, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.no_ptxas
def test_views_on_the_host(ctx):
    for view, expected in zip(views_of(ctx.tensor(X), 1, 2), views_of(X.view(AsNumPy), 1, 2), strict=True):
        np.testing.assert_array_equal(view.numpy(), expected, strict=True)


def test_every_slice_with_run_time_bounds(ctx):
    @gw.kernel
    def slices(x, bounds, out):
        start, stop, step = bounds[gw.block_idx.x]
        for place, view in enumerate((x[start:stop:step], x[start::step], x[:stop:step])):
            out[gw.block_idx.x, place, : len(view)] = view

    x, ends = np.arange(1, 6), (-7, -5, -2, 0, 1, 4, 5, 9)
    bounds = np.array(list(itertools.product(ends, ends, (-3, -1, 1, 2))))
    out = np.zeros((len(bounds), 3, 5), np.int64)
    slices[len(bounds), 1](x, bounds, out)
    for (start, stop, step), rows in zip(bounds, out, strict=True):
        assert [row[row > 0].tolist() for row in rows] == [
            view.tolist() for view in (x[start:stop:step], x[start::step], x[:stop:step])
        ]
    with pytest.raises(ValueError, match="step cannot be zero"):
        slices[1, 1](x, np.array([[0, 1, 0]]), out)


def test_reshape_is_a_view_exactly_when_numpy_says_so():
    shapes = [(24,), (2, 12), (12, 2), (4, 6), (6, 4), (2, 3, 4), (4, 3, 2), (2, 2, 6), (1, 24, 1), (2, 2, 2, 3)]
    big = np.arange(8 * 12 * 16).reshape(8, 12, 16)
    dense = np.arange(24).reshape(2, 3, 4)
    sources = [
        big[:2, :3, :4],
        big[:2, :12, 0],
        big[::4, ::4, ::4],
        big[0, :6, ::4],
        dense.T,
        dense[::-1],
        big[:2, :, :1],
    ]
    for source, shape in itertools.product(sources, shapes):
        if np.shares_memory(source.reshape(shape), source):
            np.testing.assert_array_equal(gw.Tensor(source).reshape(shape), source.reshape(shape))
        else:
            with pytest.raises(ValueError, match="would need a copy"):
                gw.Tensor(source).reshape(shape)


@pytest.mark.no_ptxas
def test_a_kernel_for_any_rank_and_strides(ctx):
    @gw.kernel
    def double(x: gw.Tensor[gw.i32], out):
        for i in gw.grid.range(x.size):
            out.flat[i] = 2 * x.flat[i]

    for x in (X, X.T, X[::-1, 1:, ::2], X[1, 2], X[1, 2, 3, ...], X[:0], np.broadcast_to(X[0], (2, 5, 6))):
        out = np.zeros(x.shape, np.int32)
        double[2, 32](x, out)
        np.testing.assert_array_equal(out, 2 * x)


def test_tensors_merge_at_branches_and_in_loops(ctx):
    @gw.kernel
    def merged(a, b, out):
        i = gw.thread_idx.x
        chosen = a[1:] if i % 2 else b[::-1]
        pointer = a.ptr
        for _ in range(i):
            chosen, pointer = chosen[1:], pointer + 2
        out[i] = len(chosen), chosen[0], pointer[0]

    a, b, out = np.arange(10), np.arange(100, 107), np.zeros((4, 3), np.int64)
    merged[1, 4](a, b, out)
    assert out.tolist() == [[7, 106, 0], [8, 2, 2], [5, 104, 4], [6, 4, 6]]


def test_tiles_and_shares_on_the_host():
    x = np.arange(7 * 10).reshape(7, 10)
    t = gw.Tensor(x)
    for row, col in itertools.product(range(2), range(3)):
        np.testing.assert_array_equal(t.tile((4, 4), (row, col)), x[row * 4 : row * 4 + 4, col * 4 : col * 4 + 4])
        np.testing.assert_array_equal(t.distribute((2, 3), row * 3 + col), x[row::2, col::3])
        np.testing.assert_array_equal(t.distribute(Layout.col_major(2, 3), row + 2 * col), x[row::2, col::3])
    np.testing.assert_array_equal(t.tile(3, -1), x[6:])
    np.testing.assert_array_equal(t.distribute(Layout(((2, 2),), ((2, 1),)), 1), x[2::4])
    with pytest.raises(IndexError, match="no tile 2 of the 2 along axis 0"):
        t.tile((4, 4), (2, 0))
    with pytest.raises(IndexError):
        t.distribute((2, 3), 6)
    with pytest.raises(ValueError, match="each rank"):
        t.distribute(Layout((2, 2), (1, 1)), 0)
    with pytest.raises(ValueError, match="a size and a position"):
        t.tile((4, 4), 0)


def transpose(x, out):
    threads, (col, row, _) = (4, 16), gw.block_idx
    staged = gw.shared(x.dtype, Layout.row_major(16, 16).swizzle(4, 0, 4))
    tile = x.tile((16, 16), (row, col))
    used = staged[: tile.shape[0], : tile.shape[1]]
    used.distribute(threads, gw.block.rank)[...] = tile.distribute(threads, gw.block.rank)
    gw.barrier()
    out.tile((16, 16), (col, row)).distribute(threads, gw.block.rank)[...] = used.T.distribute(threads, gw.block.rank)


def test_a_transpose_through_a_swizzled_tile(ctx):
    kernel = gw.kernel(transpose)
    for shape in ((32, 48), (33, 47), (1, 1), (5, 17)):
        x = np.random.default_rng(0).random(shape, np.float32)
        out = np.zeros(shape[::-1], np.float32)
        kernel[(gw.ceildiv(shape[1], 16) + 1, gw.ceildiv(shape[0], 16)), 64](x, out)
        np.testing.assert_array_equal(out, x.T)
    assert len(kernel.specializations) == 1


def test_a_tile_is_checked_against_its_own_edges(ctx):
    @gw.kernel
    def poke(x: gw.Tensor[gw.f32, 8, DYNAMIC], row, col, i, j):
        tile = x.tile((4, 4), (row, col))
        gw.static_assert(tile.shape[0] == 4)
        tile[i, j] = 1

    x = np.zeros((8, 6), np.float32)
    poke[1, 1](x, 1, 1, 3, 1)
    for bad in ((0, 1, 0, 2), (0, 0, 4, 0), (2, 0, 0, 0), (0, -1, 0, 0), (0, 2**62, 0, 0)):
        with pytest.raises(IndexError, match=r"`x` of shape \(8, 6\)"):
            poke[1, 1](x, *bad)
    assert np.flatnonzero(x).tolist() == [47]


def test_negative_run_time_extents_reach_no_memory(ctx):
    @gw.kernel
    def share(x, count):
        x.distribute((count, count), 0)[...] = 1

    @gw.kernel
    def stage(x, count):
        gw.shared(x.dtype, Layout.row_major(count))[5] = 1

    x = np.zeros((4, 4), np.float32)
    with pytest.raises(IndexError):
        share[1, 1](x[2:, 2:], -1)
    with pytest.raises(ValueError, match="negative extent"):
        stage[1, 1](x, -1)
    assert not x.any()


MAPPINGS = [
    Layout(((2, 2), (3, 2)), ((1, 12), (4, 2))),
    Layout.row_major(4, 6).swizzle(2, 0, 3),
    Layout.row_major(4, 6).divide((2, 3)).swizzle(1, 1, 2),
]


@pytest.mark.parametrize("layout", MAPPINGS, ids=["nested", "swizzled", "both"])
def test_tensors_over_nested_and_swizzled_layouts(ctx, layout):
    @gw.kernel
    def through_memory(layout, t, part, out):
        for memory in (gw.shared(gw.i64, layout), gw.local(gw.i64, layout)):
            memory[...] = t
            gw.static_assert(memory.layout == layout)
            out[0] += memory.T[1:, ::2].sum() + memory[3, 5] + memory.ptr[layout(1, 1)] + part[1, 1]
        t[0] = 7

    buffer = ctx.tensor(np.arange(layout.cosize) ** 2)
    expected = np.array([[layout(row, col) for col in range(6)] for row in range(4)]) ** 2
    t = gw.Tensor(buffer, layout)
    assert (t.shape, t.layout, t[2, 3]) == ((4, 6), layout, expected[2, 3])
    np.testing.assert_array_equal(t.tile((3, 4), (0, 1)).T, expected[:3, 4:].T)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(t)) + t, 2 * expected)
    out = np.zeros(1, np.int64)
    through_memory[1, 1](layout, t, t[1:, ::-1], out)
    assert out[0] == 2 * (expected.T[1:, ::2].sum() + expected[3, 5] + expected[1, 1] + expected[2, 4])
    t[1] = np.arange(6)
    assert [buffer.numpy()[layout(row, 4)] for row in range(2)] == [7, 4]


def test_a_layout_must_fit_its_buffer(ctx):
    buffer = ctx.tensor(np.arange(12))
    assert gw.Tensor(buffer, Layout.row_major(DYNAMIC, 4)).layout == Layout.row_major(3, 4)
    assert gw.Tensor(buffer, Layout.col_major(DYNAMIC, 4)).layout == Layout.col_major(3, 4)
    assert gw.Tensor(buffer.ptr + 11, Layout(3, -2)).numpy().tolist() == [11, 9, 7]
    for memory, layout in ((buffer, Layout(13, 1)), (buffer, Layout(2, -1)), (buffer.ptr + 5, Layout.row_major(2, 4))):
        with pytest.raises(ValueError, match="reaches outside its 12 elements"):
            gw.Tensor(memory, layout)
    with pytest.raises(ValueError, match="reaches outside"):
        gw.Tensor(buffer, Layout(12, 1).swizzle(1, 2, 1))
    with pytest.raises(ValueError, match="contiguous"):
        gw.Tensor(buffer[::2], Layout(2, 1))
    with pytest.raises(ValueError, match="one DYNAMIC extent"):
        gw.Tensor(buffer, Layout.row_major(DYNAMIC, DYNAMIC))


def test_pointers_are_checked_against_their_memory(ctx):
    @gw.kernel
    def pointers(p: gw.Pointer[gw.i64], rows, back, out):
        middle = p + 4
        out[:] = middle[-1], (middle - back)[0], middle - p, gw.Tensor(middle, Layout.row_major(rows, 2))[-1, 1]
        middle[0] += 50
        gw.atomic.add(middle + 1, -1, 50)

    x, out = np.arange(10), np.zeros(4, np.int64)
    pointers[1, 1](x, 3, 4, out)
    assert (out.tolist(), x[4]) == ([3, 0, 4, 9], 104)
    pointers[1, 1](ctx.tensor(x).ptr + 1, 1, 5, out)
    assert out.tolist() == [104, 0, 4, 6]
    with pytest.raises(IndexError, match=r"`p` of shape \(10,\)"):
        pointers[1, 1](x, 3, 5, out)
    for rows in (4, -1):
        with pytest.raises(ValueError, match=rf"\({rows}, 2\):\(2, 1\) reaches outside its 10 elements from element 4"):
            pointers[1, 1](x, rows, 0, out)
    with pytest.raises(gw.LaunchError, match=r"`p` must be Pointer\[i64\]"):
        pointers[1, 1](x.astype(np.int32), 3, 4, out)
    with pytest.raises(gw.LaunchError, match="contiguous"):
        pointers[1, 1](x[::2], 3, 4, out)


def test_inline_ptx_takes_a_pointer():
    @gw.kernel
    def prefetch(p: gw.Pointer[gw.f32]):
        gw.cuda.asm("prefetch.global.L2 [%0];", p + gw.thread_idx.x)

    assert "prefetch.global.L2" in prefetch.compile(target="cuda:sm_80").code


def test_a_shape_that_does_not_match_its_annotation_is_named():
    n = gw.Dim("N")

    @gw.kernel
    def project(points: gw.Tensor[gw.f32, n, 3], depth: gw.Tensor[gw.f32, n]):
        pass

    with pytest.raises(gw.LaunchError, match=r"Dimension 1 of the argument `points` is 4, but .* says 3"):
        project[1, 1](np.zeros((5, 4), np.float32), np.zeros(5, np.float32))
    with pytest.raises(gw.LaunchError, match="Dimension 0 of the argument `depth` is 6, but N is 5"):
        project[1, 1](np.zeros((5, 3), np.float32), np.zeros(6, np.float32))


@pytest.mark.parametrize("source", [X[0, 0, 0, ...], X[0, 0], X[:2, :0]], ids=["0-d", "1-d", "empty"])
def test_every_short_subscript_on_the_host(source):
    def picked(array, key):
        try:
            return np.shape(array[key]), np.asarray(array[key]).tolist()
        except IndexError:
            return "refused"

    tensor, parts = gw.DeviceContext("cpu").tensor(source), [..., None, 0, -1, 7, slice(1, None, 2)]
    for key in [*itertools.product(parts, repeat=2), *itertools.product(parts, repeat=3)]:
        assert picked(tensor, key) == picked(source, key), key
