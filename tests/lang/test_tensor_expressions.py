"""Whole-tensor arithmetic, in kernels and on the host."""

import operator
import re

import numpy as np
import pytest

import gridwork as gw
from gridwork import DYNAMIC
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.ops.builtin.elementwise.kernels import Runs

RANDOM = np.random.default_rng(0)
A, B, V = (RANDOM.integers(-9, 10, shape).astype(np.float32) for shape in ((3, 4), (4, 2), (4,)))


def matrix_results(a, b, v):
    return (
        lambda: a + v,
        lambda: 2 - a * a[:, :1] / 4,
        lambda: abs(-a).T,
        lambda: (a > v) & (a != 3),
        lambda: a @ b,
        lambda: (a + 1) @ (b * b) - 1,
        lambda: (a @ v)[None],
        lambda: (v @ b)[:, None],
        lambda: np.where(a < 0, v, np.maximum(a, v))[1:, ::-2],
        lambda: (a / 3).astype(gw.i8),
        lambda: a - a.max(axis=0) + a.sum(axis=-1)[:, None],
        lambda: a.argmin(axis=1)[None] * (1, 2, 3),
    )


def number_results(a, b, v):
    methods = a.sum(), a.min(), (a * v).max(), a.T.argmax(), a.argmin(), v @ v, v.prod(), b.mean(), (a > 8).any()
    return (*methods, a.all(), np.max(b), np.dot(v, a[0]), np.linalg.norm(v))


def expressions(a, b, v, matrices, numbers):
    for place, make in enumerate(matrix_results(a, b, v)):
        result = make()
        matrices[place, : result.shape[0], : result.shape[1]] = result
    numbers[:] = number_results(a, b, v)


def static_expressions(a: gw.Tensor[gw.f32, 3, 4], b: gw.Tensor[gw.f32, 4, 2], v: gw.Tensor[gw.f32, 4], *out):
    expressions(a, b, v, *out)


def mixed_expressions(a: gw.Tensor[gw.f32, 3, DYNAMIC], b: gw.Tensor[gw.f32, DYNAMIC, 2], v, *out):
    expressions(a, b, v, *out)


@pytest.mark.parametrize("function", [expressions, static_expressions, mixed_expressions])
@pytest.mark.no_ptxas
def test_expressions_match_numpy(ctx, function):
    results, expected = ((np.zeros((12, 4, 4), np.float32), np.zeros(13, np.float32)) for _ in range(2))
    expressions(A, B, V, *expected)
    gw.kernel(function)[1, 1](A, B, V, *results)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=3e-7)


def test_small_tensors_are_values(ctx):
    @gw.kernel
    def steps(start: gw.Tensor[gw.f32, DYNAMIC, 2], out):
        i = gw.thread_idx.x
        turn, now = gw.array([[0, 1], [1, 1.0]]), start[i].copy()
        before, total = now * 0, gw.array([0.0, 0.0])
        for step in range(i):
            before, now = now, turn @ now
            total += now
            if step % 2:
                total[step // 2 % 2] += 100
        old = start[i] + 0
        start[i] += (1, 2)
        out[i] = before, now, total, old

    start = RANDOM.integers(0, 5, (6, 2)).astype(np.float32)
    out, changed = np.zeros((6, 4, 2), np.float32), start.copy()
    steps[1, 6](changed, out)
    for i, now in enumerate(start):
        before, total = now * 0, now * 0
        for step in range(i):
            before, now = now, np.array([[0, 1], [1, 1]]) @ now
            total += now
            total[step // 2 % 2] += 100 * (step % 2)
        np.testing.assert_array_equal(out[i], [before, now, total, start[i]])
    np.testing.assert_array_equal(changed, start + (1, 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.complex64])
def test_rows_of_any_length_and_alignment(ctx, dtype):
    @gw.kernel
    def rows(x, y, out, sums):
        i = gw.thread_idx.x
        out[i, i // 2 :] += x[i, i // 2 :] * y[i, i // 2 :]
        sums[i] = x[i].sum()

    for length, skip in ((48, 0), (37, 0), (48, 1)):
        x, y = (RANDOM.integers(0, 9, (32, length + skip)).astype(dtype)[:, skip:] for _ in range(2))
        out, sums = np.ones_like(x), np.zeros(32, np.result_type(dtype, np.float32))
        rows[1, 32](x, y, out, sums)
        np.testing.assert_array_equal(out, 1 + x * y * (np.arange(length) >= np.arange(32)[:, None] // 2))
        np.testing.assert_array_equal(sums, x.sum(axis=1))


def test_accesses_are_16_bytes_wide_on_a_gpu():
    def add(x, y, out):
        i = gw.global_idx.x
        out[i] = x[i] + y[i]

    def through_shared(x, y, out):
        tile = gw.shared(x.dtype, gw.Layout.row_major(32, 32).swizzle(3, 2, 3))
        tile[gw.thread_idx.x, :4] = x[gw.thread_idx.x] + y[0]
        gw.barrier()
        out[gw.thread_idx.x] = tile[31 - gw.thread_idx.x, :4]

    def wide(function, dtype, extent, checked=True):
        kind = gw.Tensor[dtype, DYNAMIC, extent]
        code = gw.kernel(checked=checked)(function).compile(kind, kind, kind, target="cuda:sm_90").code
        return sorted(re.findall(r"\b(ld|st)\.(global|shared)(?:\.nc)?\.(?:v4\.[bfu]32|v2\.[bfu]64)", code))

    for dtype, extent in ((gw.f32, 4), (gw.f16, 8), (gw.f64, 2), (gw.f32, DYNAMIC)):
        for checked in (True, False):
            found = wide(add, dtype, extent, checked)
            assert found.count(("ld", "global")) >= 2 and ("st", "global") in found, (dtype, extent, checked)
    x = np.zeros(64, np.float32)
    host_sum = elementwise._in_runs.compile(operator.add, Runs(4, True), 64, (), (x,), x, x, target="cuda:sm_90").code
    assert (host_sum.count("ld.global.v4"), host_sum.count("st.global.v4"), host_sum.count("div.")) == (2, 1, 0)
    assert {("ld", "shared"), ("st", "shared")} <= set(wide(through_shared, gw.f32, 4))


@pytest.mark.no_ptxas
def test_extremes_follow_numpy(ctx):
    @gw.kernel
    def extremes(x, out):
        row = x[gw.thread_idx.x]
        out[gw.thread_idx.x] = row.min(), row.max(), row.argmin(), row.argmax()

    x = np.array([[1, np.nan, 5, np.nan], [-np.inf] * 4, [2, 7, 7, 2]], np.float16)
    out = np.zeros((3, 4), np.float32)
    extremes[1, 3](x, out)
    np.testing.assert_array_equal(out.T, [x.min(1), x.max(1), x.argmin(1), x.argmax(1)])
    with pytest.raises(ValueError, match="at least one element"):
        extremes[1, 3](x[:, :0], out)


def stores_between(x, out):
    total = x + 1
    x[0] = 5
    out[...] = total


def stores_in_a_loop(x, out):
    total = x + 1
    for i in range(len(x)):
        x[len(x) - 1 - i] = total[i]


def stores_on_one_path(x, out):
    total = x + 1
    if len(x) > 2:
        gw.atomic.add(x, 0, 1)
    out[0] = total.sum()


def stores_while_iterating(x, out):
    for value in x + 1:
        x[0] = value


def drops_a_fraction(x, out):
    x += 0.5


def tests_a_tensor(x: gw.Tensor[gw.i32, 3], out):
    if x > 0:
        out[0] = 1


def mismatched(x: gw.Tensor[gw.i32, 3], out):
    out[...] = x + (1, 2)


tests_a_tensor.__test__ = False


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (stores_between, "there is a store between"),
        (stores_in_a_loop, "there is a store between"),
        (stores_on_one_path, "there is a store between"),
        (stores_while_iterating, "there is a store between"),
        (drops_a_fraction, "cannot be stored in place"),
        (tests_a_tensor, "neither true nor false"),
        (mismatched, r"shapes \(3,\) and \(2,\)"),
    ],
)
def test_what_would_be_wrong_does_not_compile(function, message):
    with pytest.raises(gw.CompileError, match=message):
        gw.kernel(function).compile(*np.zeros((2, 300 if "store between" in message else 3), np.int32))


@pytest.mark.parametrize("function", [stores_between, stores_in_a_loop, stores_on_one_path, stores_while_iterating])
def test_a_small_dynamic_result_is_kept_across_a_store(ctx, function):
    x, out = np.arange(5, dtype=np.int32), np.zeros(5, np.int32)
    gw.kernel(function)[1, 1](x, out)
    expected = {
        stores_between: [[5, 1, 2, 3, 4], [1, 2, 3, 4, 5]],
        stores_in_a_loop: [[5, 4, 3, 2, 1], [0] * 5],
        stores_on_one_path: [[1, 1, 2, 3, 4], [15, 0, 0, 0, 0]],
        stores_while_iterating: [[5, 1, 2, 3, 4], [0] * 5],
    }
    assert [x.tolist(), out.tolist()] == expected[function]


def test_an_expression_may_be_stored_on_either_path(ctx):
    @gw.kernel
    def either(x, y, first, out):
        total = x + y
        if first:
            out[0] = total
        else:
            out[1] = total

    out = np.zeros((2, 3))
    either[1, 1](np.arange(3.0), np.ones(1), False, out)
    assert out.tolist() == [[0, 0, 0], [1, 2, 3]]
    for x, y in ((np.ones(3), np.ones(2)), (np.ones(2), np.ones(2))):
        with pytest.raises(
            ValueError, match=r"shapes? (\(3,\) and )?\(2,\) cannot be (broadcast|assigned) to .*\(3,\)"
        ):
            either[1, 1](x, y, True, out)


SHAPES = [
    ((1000,), (1000,)),
    ((37, 129), (129,)),
    ((37, 1), (1, 64)),
    ((50, 3), (3,)),
    ((5, 1, 7), (6, 1)),
    ((), (9,)),
    ((), ()),
    ((0, 3), (3,)),
    ((3, 20000), (3, 1)),
    ((700, 63), (700, 1)),
    ((20000, 2), (2,)),
]


@pytest.mark.no_ptxas
def test_broadcasting_on_the_host(ctx):
    for shapes in SHAPES:
        x, y = (np.array(RANDOM.random(shape), np.float32) for shape in shapes)
        np.testing.assert_array_equal((ctx.tensor(x) + ctx.tensor(y)).numpy(), x + y, strict=True)
    x = RANDOM.random((9, 10), np.float32)
    t = ctx.tensor(x)
    np.testing.assert_array_equal(t.T[::-1] + t[:, 1], x.T[::-1] + x[:, 1])
    np.testing.assert_array_equal(t.reshape(-1)[1:] + t.reshape(-1)[:-1], x.ravel()[1:] + x.ravel()[:-1])


def test_the_kernel_for_gpus_on_any_device(ctx):
    """The CPU has a kernel of its own, so this gives the other one a run where there is no GPU."""
    for shapes in SHAPES[:5]:
        x, y = (np.broadcast_to(RANDOM.random(shape, np.float32), np.broadcast_shapes(*shapes)) for shape in shapes)
        out = ctx.empty(x.shape)
        operands = [gw.Tensor(x), gw.Tensor(y)]
        target, *sources = elementwise.collapsed(out, operands)
        elementwise._launch_in_runs(ctx._queue, operator.add, [target], sources)
        np.testing.assert_array_equal(out, x + y)


@pytest.mark.no_ptxas
def test_operators_and_types_on_the_host(ctx):
    x = np.arange(-5, 7, dtype=np.int32).reshape(3, 4)
    t = ctx.tensor(x)
    cases = [
        (t // 2, x // 2),
        (3 - t, 3 - x),
        (t * 0.5, x * 0.5),
        (t**2, x**2),
        (t >= x[0], x >= x[0]),
        (x[:, :1] * t, x[:, :1] * x),
        (abs(t), abs(x)),
        (np.where(t > 0, t, 0), np.where(x > 0, x, 0)),
        (np.minimum(t, 2), np.minimum(x, 2)),
        ((t * 100.0).astype(gw.i8), np.clip(x * 100, -128, 127).astype(np.int8)),
    ]
    for result, expected in cases:
        assert result.ctx is ctx
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)


@pytest.mark.no_ptxas
def test_changing_a_tensor_on_the_host(ctx):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    t = ctx.tensor(x)
    for target in (x, t):
        target[1:] += target[:-1]
        target[:, ::2] = 3
        target[0] = [1, 2, 3, 4, 5, 6]
        target[::-1, 1] = target[:, 1]
        target[2, 3] *= 2
    np.testing.assert_array_equal(t, x)


@pytest.mark.no_ptxas
def test_a_new_size_compiles_nothing_on_the_host(ctx):
    def compiled_after(sizes):
        for rows, columns in sizes:
            x = ctx.zeros((rows, columns))
            x + x, x + x[0], x + x[:, :1], x + ctx.zeros((rows, 1))
        return [len(kernel.specializations) for kernel in (elementwise._in_rows, elementwise._in_runs)]

    assert compiled_after([(4, 8), (1, 8)]) == compiled_after([(5, 3), (33, 1001), (2, 2), (1, 7)])


def test_an_operation_done_again_sees_what_is_new(ctx):
    """The second time, a remembered launch is given new addresses."""
    x = np.arange(40, dtype=np.float32)
    for number, start, gap in ((0.0, 0, 8), (0.0, 0, 8), (-0.0, 4, 8), (2, 1, 8), (2, 1, 1), (2, 1, 1), (2, 1, 0)):
        x = x[::-1] + 1
        t = ctx.tensor(x)
        for target in (x, t):
            target[start : start + 8] += target[start + gap : start + gap + 8]
        assert (t[start:] * number).numpy().tobytes() == (x[start:] * number).tobytes()


def test_bad_arithmetic_on_the_host(ctx):
    x = ctx.zeros((2, 3), gw.i32)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2,\)"):
        x + x[:, 0]
    with pytest.raises(TypeError, match="in place"):
        x += 0.5
    with pytest.raises(TypeError, match="needs integers"):
        ctx.zeros(3) & 1
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "one"
    with pytest.raises(ValueError, match="one element"):
        bool(x == x)
    with pytest.raises(gw.LaunchError, match="read-only"):
        table = gw.constant([1, 2])
        table += 1


def test_gridworks_own_functions_take_tensors(ctx):
    @gw.kernel
    def each(x, out):
        out[0], out[1] = gw.fast.exp(x), gw.rsqrt(gw.array([1.0, 4.0]))
        out[2], out[3] = gw.fma(x, 2, x), gw.clamp(x, 1, 2)

    x, out = np.float32([0, 3]), np.zeros((4, 2), np.float32)
    each[1, 1](x, out)
    assert np.allclose(out, [np.exp(x), [1, 0.5], [0, 9], [1, 2]])
