"""`gw.ops.matmul` and `@` on the host."""

import ml_dtypes
import numpy as np
import pytest
from matrices import integers

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((33, 20), (20, 18)),
        ((3, 33, 20), (20, 18)),
        ((33, 20), (2, 20, 70)),
    ],
)
def test_shapes_are_numpys(ctx, left, right):
    a, b = integers(left), integers(right, seed=1)
    for _ in range(2):  # The second time follows what the first worked out.
        product = ctx.tensor(a) @ ctx.tensor(b)
        assert product.ctx is ctx and product.dtype is gw.f32
        np.testing.assert_array_equal(product.numpy(), a @ b, strict=True)
        a = a + 1


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(np.int8, np.int8, np.int8), (bool, bool, bool), (np.int32, np.float64, np.float64), (F8, F8, np.float32)],
)
def test_types(ctx, left, right, result):
    a, b = (integers((3, 3), seed=seed) * 4 for seed in (0, 1))
    expected = np.matmul(*(x.astype(kind).astype(result) for x, kind in ((a, left), (b, right))))
    np.testing.assert_array_equal(gw.ops.matmul(a.astype(left), b.astype(right)).numpy(), expected, strict=True)


def test_sums_can_be_kept_wide(ctx):
    a = np.full((2, 9), 101, np.int8)
    assert (gw.ops.matmul(a, a.T, dtype=gw.i32).numpy() == 9 * 101 * 101).all()


def test_out_may_be_strided_or_an_operand(ctx):
    a, whole = integers((4, 4)), np.zeros((4, 8), np.float32)
    view = whole[::-1, ::2]
    assert gw.ops.matmul(a, a, view) is view
    assert (view == a @ a).all() and not whole[:, 1::2].any()
    square = ctx.tensor(a)
    gw.ops.matmul(square, square, out=square)
    np.testing.assert_array_equal(square.numpy(), a @ a)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x @ x, ValueError, r"shapes \(2, 3\) and \(2, 3\): 3 is not 2"),
        (lambda x: gw.ops.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "do not broadcast"),
        (lambda x: gw.ops.matmul(x, 2), ValueError, "`b` is one number"),
        (lambda x: gw.ops.matmul(x, x.T, x), ValueError, r"an `out` of shape \(2, 3\)"),
        (lambda x: gw.ops.matmul(x, x.T, np.zeros((2, 2), int)), TypeError, "f32"),
        (lambda x: gw.ops.matmul(x, x.T, precision="high"), ValueError, 'None or "tf32"'),
        (lambda x: gw.ops.matmul(x, x.T, dtype="wide"), TypeError, "a type of number"),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(gw.DeviceContext("cpu").zeros((2, 3)))
    assert isinstance(caught.value, gw.Error)


def scattered(random, matrix, dtype):
    """A view with those values, in either order, and maybe misaligned or with gaps."""
    if random.random() < 0.5:
        return scattered_in_order(random, matrix.swapaxes(-1, -2), dtype).swapaxes(-1, -2)
    return scattered_in_order(random, matrix, dtype)


def scattered_in_order(random, matrix, dtype):
    start, step, align = random.choice([0, 0, 0, 16, 1]), random.choice([1] * 7 + [2]), random.choice([16, 16, 1])
    length = start + matrix.shape[-1] * step
    whole = np.full((*matrix.shape[:-1], length + -length % align), np.nan, dtype)
    view = whole[..., start:length:step]
    view[...] = matrix
    return view


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides_on_a_gpu(gpu, seed):
    random = np.random.default_rng(seed)
    dtype, precision = [(BF16, None), (np.float16, None), (np.float32, "tf32"), (F8, None)][seed % 4]
    for _ in range(5):
        m, n, k = (int(random.integers(1, most)) for most in random.choice([70, 300, 1500], 3))
        batch = [(), (), (3,)][random.integers(3)]
        a, b = (scattered(random, random.standard_normal((*batch, *shape)), dtype) for shape in ((m, k), (k, n)))
        out = scattered(random, np.full((*batch, m, n), np.nan), np.float32)
        gw.ops.matmul(a, b, out, precision=precision)
        tolerance = (3e-3 if precision or dtype is F8 else 2e-5) * k**0.5
        np.testing.assert_allclose(out, a.astype(float) @ b.astype(float), atol=tolerance, rtol=0)


@pytest.mark.no_ptxas
@pytest.mark.parametrize(("m", "n", "k"), [(70, 1, 300), (1, 132, 150), (3, 131, 300), (1, 1, 9001)])
def test_a_matrix_times_a_few_vectors(ctx, m, n, k):
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype("f4") for shape in ((2, m, k), (2, k, n)))
    np.testing.assert_array_equal(gw.ops.matmul(a, b).numpy(), a @ b)
    if m == 3:
        with_bias = gw.graph(lambda a, b: a @ b + b[0])
        np.testing.assert_array_equal(with_bias(a[0], b[0]).numpy(), a[0] @ b[0] + b[0, 0])


@pytest.mark.no_ptxas
@pytest.mark.parametrize(("dtype", "m", "n", "k"), [("f2", 37, 9, 2100), ("f4", 20, 72, 1504), ("f8", 70, 33, 45)])
def test_tiles_with_pieces_of_k_and_an_epilogue(ctx, dtype, m, n, k):
    a, b = (np.random.default_rng(0).integers(-1, 2, shape).astype(dtype) for shape in ((2, m, k), (2, k, n)))
    expected = a.astype("f8") @ b
    np.testing.assert_array_equal(gw.ops.matmul(a, b).numpy(), expected)
    np.testing.assert_array_equal(gw.graph(lambda a, b: a @ b + b[0])(a[0], b[0]).numpy(), expected[0] + b[0, 0])


@pytest.mark.no_ptxas
def test_a_skinny_product_takes_narrow_tiles():
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype("i4") for shape in ((300, 20), (20, 11)))
    with gw.DeviceContext("check"):
        np.testing.assert_array_equal(gw.ops.matmul(a, b).numpy(), a @ b)


@pytest.mark.parametrize(("count", "n", "k"), [(1, 32, 7), (1, 93, 2100), (3, 1500, 100), (1, 4200, 9)])
def test_a_cpu_streams_along_a_matrix_for_a_few_vectors(count, n, k):
    a, b, cpu = integers((2, count, k)), integers((2, k, n + 3), seed=1)[..., :n], gw.DeviceContext("cpu")
    b[1, 0, -1] = np.inf
    with cpu, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gw.ops.matmul(a, b), a @ b)


@pytest.mark.parametrize("orders", ["CC", "FC", "CF"])
@pytest.mark.parametrize(("m", "n", "k"), [(400, 3, 5), (301, 7, 40), (70, 37, 20), (9, 300, 3), (600, 1, 37)])
def test_a_cpus_narrow_rows_leave_their_neighbours_alone(orders, m, n, k):
    """It reads and writes whole vectors, which run on past a row's end."""
    a, b = (
        np.full((x + 2, y + 2), np.nan, np.float32, order) for x, y, order in ((m, k, orders[0]), (k, n, orders[1]))
    )
    a[:m, :k], b[:k, :n] = integers((m, k)), integers((k, n), seed=1)
    for gap in (0, 2):
        whole = np.full((m + 40, n + gap), 99, np.float32)
        with gw.DeviceContext("cpu"):
            gw.ops.matmul(a[:m, :k], b[:k, :n], whole[:m, :n])
        np.testing.assert_array_equal(whole, np.pad(a[:m, :k] @ b[:k, :n], ((0, 40), (0, gap)), constant_values=99))
