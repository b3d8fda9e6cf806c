"""The built-in ops against NumPy. The CPU has its own plans; `check` takes a GPU's, and those are assembled too."""

from typing import NamedTuple

import assembling
import ml_dtypes
import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork import ops
from gridwork.ops import builtin
from gridwork.ops.builtin.rows import partition

pytestmark = pytest.mark.no_ptxas
BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.fixture(autouse=True)
def assemble_what_is_checked(batch):
    if not assembling.is_wanted():
        yield
        return
    with assembling.every_kernel(batch, compiled_for="check", architectures=["sm_89"]):
        yield


def random(shape, dtype=np.float32, spread=50):
    """Whole numbers, so that sums are exact and sorts have ties."""
    values = np.random.default_rng(0).integers(-spread, spread, (2, *np.atleast_1d(shape)))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def same(found, expected):
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def close(found, expected, tolerance=1e-6):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert abs(found.numpy() - expected).max() <= tolerance * abs(expected).max()


# One for each team and for pieces, then views that have no one stride, or none of 1.
VIEWS = {
    "tiny rows": (lambda t: t, (70, 3), 1),
    "a few long columns": (lambda t: t, (2100, 3), 0),
    "short rows": (lambda t: t, (37, 100), 1),
    "odd rows": (lambda t: t, (3, 1001), -1),
    "one long row": (lambda t: t, (40_000,), 0),
    "columns": (lambda t: t, (2, 600, 40), 1),
    "gaps": (lambda t: t[::2, ::-1, 1:, ::3], (5, 3, 4, 200), 3),
}


@pytest.fixture(params=VIEWS)
def case(request, ctx):
    view, shape, axis = VIEWS[request.param]
    return view(ctx.tensor(random(shape))), view(random(shape)), axis


def test_reductions(case):
    tensor, x, axis = case
    same(ops.sum(tensor, axis), x.sum(axis))
    same(tensor.argmax(axis), x.argmax(axis))


def test_cumsum(case):
    tensor, x, axis = case
    same(ops.cumsum(tensor, axis), x.cumsum(axis))


def reference_softmax(x, axis=-1):
    weights = np.exp(x.astype(float) - x.astype(float).max(axis, keepdims=True))
    return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)


def test_softmax(case):
    tensor, x, axis = case
    close(ops.softmax(tensor, axis), reference_softmax(x, axis))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "min", "max", "argmin", "any", "all"])
def test_each_reduction_has_numpys_types(ctx, name):
    for dtype in (np.uint8, np.float16):
        x = random((3, 5), dtype, 3)
        found, expected = getattr(ops, name)(x, 1, keepdims=True), getattr(np, name)(x, 1, keepdims=True)
        same(found, expected)


def test_axes_and_out(ctx):
    x, out = random((4, 5, 6)), np.zeros((5, 2))[:, 0]
    assert ops.sum(x, (2, 0), out=out) is out and (out == x.sum((0, 2))).all()
    assert float(ctx.tensor(x).T.sum()) == x.sum() and int(ops.argmax(x.T)) == x.T.argmax()
    same(ops.sum(x, ()), x)
    expected = x.cumsum(2)
    assert (ops.cumsum(x, 2, out=x) == expected).all()


def test_scattered_axes_are_reduced_where_they_lie(ctx):
    def centred(x):
        mean = x.mean((0, 2, 3), keepdims=True)
        return x - mean, mean * 2

    x = random((4, 5, 2, 8))
    same(ops.sum(x, (1, 3)), x.sum((1, 3)))
    for found, expected in zip(gw.graph(centred)(x), centred(x), strict=True):
        same(found, expected)


def test_nans_infinities_and_nothing(ctx):
    x = np.full((3, 100), -np.inf, np.float32)
    x[1, [70, 90]], x[2, 5] = np.nan, 1e30
    same(ops.max(x, 1), x.max(1))
    same(ops.argmax(x, 1), x.argmax(1))
    same(ops.softmax(x), np.float32([[np.nan] * 100] * 2 + [np.eye(100)[5]]))
    same(ops.sum(x[:, :0], 1), np.zeros(3, np.float32))
    for function in (ops.softmax, ops.sort, ops.argsort, ops.fft):
        assert function(x[:0]).shape == (0, 100)


@pytest.mark.no_check("a million elements")
def test_long_rows_lose_little(ctx):
    x = np.full(1 << 20, 0.1, np.float32)
    close(ops.sum(x), np.float32(x.sum(dtype=float)), 1e-5)
    close(ops.cumsum(x), x.cumsum(dtype=float).astype(np.float32), 1e-5)


def test_softmax_of_other_lengths(ctx):
    for length in (20, 300):
        x = random((3, length), np.float16, 5)
        close(ops.softmax(x), reference_softmax(x), 1e-3)


@pytest.mark.parametrize(("shape", "dtype"), [(1 << 18, np.float32), ((2, 1 << 18), np.float16)])
def test_softmax_of_long_rows(ctx, shape, dtype):
    x = random(shape, dtype, 5)
    close(ops.softmax(x), reference_softmax(x), 1e-3 if x.itemsize == 2 else 1e-6)


def test_softmax_of_very_many(gpu):
    x = random((3, (1 << 23) + 5), spread=5)
    x[1, : 1 << 22] = -np.inf
    close(ops.softmax(x), reference_softmax(x))


@pytest.mark.parametrize("dtype", [np.int8, np.complex128])
def test_an_exclusive_sum_looks_far_back(ctx, dtype):
    x = random(4096 * (35 if dtype is np.int8 else 2) + 3, dtype)
    same(ops.cumsum(x, exclusive=True), x.cumsum() - x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((50, 1), 1), ((45, 5), 1), ((9, 37), 1), ((2, 2100, 2), 1), ((3, 1500), None)]
)
def test_sorts_are_stable(ctx, shape, axis):
    x = random(shape)
    x.flat[::7], x.flat[1::11], x.flat[2::13], x.flat[3::17] = np.nan, -0.0, -np.inf, -np.nan
    same(ops.argsort(x, axis), x.argsort(axis, stable=True))


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint16, np.float64, BF16, F8])
def test_each_type_sorts(ctx, dtype):
    x = random(40, dtype, 2 if dtype is bool else 100)
    same(ops.sort(x), x[x.astype(float).argsort(stable=True)])


@pytest.mark.parametrize("x", [random(8 * 2048 + 5), random(4100, np.int64, 9), random((70, 37), np.int8, 9)], ids=len)
def test_a_sort_merges_runs_that_are_themselves_merged(x):
    with gw.DeviceContext("check"):
        same(ops.argsort(x), x.argsort(stable=True))


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.float32])
def test_rows_are_gathered_whatever_their_alignment(ctx, dtype):
    whole, ids = np.arange(10 * 24).reshape(10, 24).astype(dtype), np.array([[9, -10], [3, 3]])
    for columns in (np.s_[:], np.s_[4:20], np.s_[1:17], np.s_[:7], np.s_[::2]):
        same(ctx.tensor(whole)[:, columns][ctx.tensor(ids)], whole[:, columns][ids])
    same(ctx.tensor(whole)[:, ctx.tensor(ids)], whole[:, ids])


def test_pairs(ctx, monkeypatch):
    monkeypatch.setattr("gridwork.ops.builtin.sort.ops._MOST_FOR_MERGING", 0)  # So that a short row goes by digits.
    keys, values = random(5000, np.int32, 1 << 30), np.arange(5000, dtype=np.float32)
    for bits, order in ((None, keys.argsort(stable=True)), (5, (keys & 31).argsort(stable=True))):
        for found, expected in zip(ops.sort_pairs(keys, values, bits), (keys, values), strict=True):
            same(found, expected[order])


def test_values_may_be_rows_or_structs(ctx):
    class Point(NamedTuple):
        x: gw.f32
        y: gw.i8

    keys, rows = np.int32([2, 0, 1]), random((3, 2, 2))
    same(ops.sort_pairs(keys, rows)[1], rows[[1, 2, 0]])
    points = ctx.tensor([Point(1, 2), Point(3, 4), Point(5, 6)], Point)
    assert ops.sort_pairs(keys, points)[1].numpy().tolist() == [(3, 4), (5, 6), (1, 2)]


@pytest.mark.parametrize("n", [1, 4, 64, 1024, 1 << 14, 3, 331, 1000, 7 * 61 * 12])
def test_fft_of_any_length(ctx, n):
    x = random((3, n), np.complex64)
    close(ops.fft(x), np.fft.fft(x))
    close(ops.ifft(x, norm="ortho"), np.fft.ifft(x, norm="ortho"))


@pytest.mark.no_check("it is long")
def test_fft_of_doubles_in_two_steps(ctx):
    x = random((250 * 250,), np.complex128)
    close(ops.fft(x), np.fft.fft(x), 1e-13)


@pytest.mark.parametrize("n", [14, 18])
def test_fft_of_many_short_rows(ctx, n):
    x = random((133, n), np.float32)
    close(ops.rfft(x), np.fft.rfft(x))


@on("cpu", "check")
@pytest.mark.parametrize(("shape", "axis"), [((2, 90, 37), 1), ((1200, 3), 0), ((67, 5), 0)])
def test_fft_down_columns(ctx, shape, axis):
    x = random(shape, np.complex64)
    close(ops.fft(x, axis=axis), np.fft.fft(x, axis=axis))


@on("cpu")
@pytest.mark.parametrize("dtype", [np.complex64, np.float32, np.complex128])
def test_fft_moves_runs_rows_or_single_points(ctx, dtype):
    x = random((2, 37, 45), dtype)
    for view in (x, x[..., ::2], x[..., :5], x.transpose(0, 2, 1), x[:, ::-1, 3:12], x.reshape(2, -1)[:, :1640]):
        for axis, n in ((-1, None), (-1, 60), (1, None), (1, 21), (-1, 67)):
            close(ops.fft(gw.Tensor(view), n, axis), np.fft.fft(view, n, axis))


@pytest.mark.parametrize(("first", "second"), [("f4", "i2"), ("c16", "f8")])
def test_an_operand_that_runs_down_the_columns(ctx, first, second):
    a, b = (np.arange(2 * 131 * 67).astype(dtype).reshape(2, 131, 67) for dtype in (first, second))
    x, y = (ctx.tensor(item).permute(2, 0, 1) for item in (a, b))
    total = ctx.tensor(dense := np.ones((67, 2, 131), first))
    total += x[:, :1]
    same(total, dense + a.transpose(2, 0, 1)[:, :1])
    same(x * y[..., ::-1], (a * b[:, ::-1]).transpose(2, 0, 1))


def test_fft_cuts_pads_and_keeps_double_precision(ctx):
    x = random((40, 3), np.float64)
    for n in (32, 512):
        close(ops.fft(x, n, 0), np.fft.fft(x, n, 0), 2e-15)


def test_elementwise(ctx):
    x = random((3, 4)) / 8
    same(ops.add(x, [1, 2, 3, 4], out=ctx.empty((3, 4))), x + np.float32([1, 2, 3, 4]))
    same(ops.where(x > 0, 1, x), np.where(x > 0, 1, x))
    same(ops.clip(x, a_max=0), x.clip(max=0))
    same(ops.round(x), x.round())
    same(ops.abs(x), abs(x))
    same(ops.contiguous(x.T), x.T)
    assert ops.contiguous(x.T).strides == (3, 1) and np.shares_memory(ops.contiguous(x), x)


def test_every_name_is_an_op_that_runs_on_its_first_sample():
    from gridwork.ops.dispatch import registry

    with gw.DeviceContext("check"):
        for name in builtin.UFUNCS:
            assert getattr(ops, name).name == f"gridwork.{name}"
            args = next(registry.ops[f"gridwork.{name}"].samples())
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(getattr(ops, name)(*args), getattr(np, name)(*map(np.array, args)), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.sum(x, 2), ValueError, "axis 2, but the tensor has rank 2"),
        (lambda x: ops.sum(x, (0, -2)), ValueError, "an axis twice"),
        (lambda x: ops.sum(x, 0.5), TypeError, "must be an int, not 0.5"),
        (lambda x: ops.sum(x, out=x), ValueError, r"gives shape \(\), but `out` has shape \(2, 3\)"),
        (lambda x: ops.max(x[:0]), ValueError, "at least one element"),
        (lambda x: ops.sort(x * 1j), TypeError, "no order"),
        (lambda x: ops.sort(x, kind="bubble"), ValueError, "'bubble'"),
        (lambda x: ops.sort_pairs(x, x.T), ValueError, r"shapes are \(2, 3\) and \(3, 2\)"),
        (lambda x: ops.sort_pairs(x, x, 8), TypeError, "integer keys, not f32"),
        (lambda x: ops.sort_pairs([1], [1], 65), ValueError, "from 0 to 64"),
        (lambda x: ops.fft(x, 0), ValueError, "points, not 0"),
        (lambda x: ops.fft(x, norm="unit"), ValueError, "'unit'"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(random((2, 3)))
    assert isinstance(caught.value, gw.Error)


def test_a_gpus_threads_stay_on_neighbouring_columns_however_few():
    with gw.DeviceContext("check") as ctx:
        x = ctx.tensor(values := random((50, 21, 6)))
        (rows,) = partition.side_by_side(ctx._queue, x.permute(0, 2, 1))
        assert rows.strides == (126, 1, 6)
        np.testing.assert_allclose(ops.var(x, 1).numpy(), values.var(1), rtol=1e-5)
