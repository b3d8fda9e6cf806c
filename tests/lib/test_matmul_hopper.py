"""`matmul` with `wgmma` and TMA: modelled on `check:sm_90`, on such a GPU if there is one, and through `ptxas`."""

import itertools

import assembling
import ml_dtypes
import numpy as np
import pytest
from matrices import exact, integers, operands
from test_matmul_gpu_paths import in_order

import gridwork as gw
from gridwork.ops.builtin.matmul import hopper

pytestmark = pytest.mark.no_ptxas
BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.fixture
def ctx(hopper):
    return hopper


def multiply(scope, a, b, out, precision=None):
    scope.matmul(a, b, out, precision=precision)


def poisoned(m, n, dtype=np.float32):
    """A view inside a margin, which must be left alone."""
    whole = np.full((m + 1, -(-n // 8) * 8 + 8), 99 if np.dtype(dtype).kind == "i" else np.nan, dtype)
    return whole, whole[:m, :n]


def expect_product(whole, out, a, b):
    expected = poisoned(*out.shape, out.dtype)[0]
    expected[: out.shape[0], : out.shape[1]] = exact(a, b)
    np.testing.assert_array_equal(whole.astype(float), expected.astype(float))


def uses(kernel, *instructions):
    return [f" {name} " in kernel.specializations[-1].ir for name in instructions]


@pytest.mark.parametrize(
    ("dtype", "orders", "result"),
    [
        (BF16, "CC", BF16),
        (BF16, "CF", np.float32),
        (np.float16, "FC", np.float16),
        (np.float16, "FF", np.float32),
        (np.float32, "CF", np.float32),
        (np.float32, "FC", np.float32),
        (np.float32, "CC", np.float32),
        (F8, "CF", BF16),
        (F8, "FC", np.float32),
        (np.int8, "CF", np.int32),
        (np.int8, "CC", np.int32),
    ],
)
def test_each_type_and_order(ctx, dtype, orders, result):
    (a, b), kernel = operands(150, 136, 104 if dtype is np.float32 else 200, dtype), gw.kernel(multiply)
    whole, out = poisoned(150, 136, result)
    kernel[2, 256](gw.grid, in_order(a, orders[0]), in_order(b, orders[1]), out, "tf32")
    expect_product(whole, out, a, b)
    assert uses(kernel, "wgmma", "tma_load", "tma_store", "mma") == [True, True, True, False]


def test_large_tiles_and_a_ring_that_goes_round(ctx):
    (a, b), kernel = operands(384, 256, 136, BF16), gw.kernel(multiply)
    whole, out = poisoned(384, 256, BF16)
    kernel[1, 256](gw.grid, a, b, out)
    expect_product(whole, out, a, b)


@pytest.mark.parametrize(
    ("blocks", "shape", "widths"),
    [
        (4, (128, 776, 72), [256, 256, 256, 8]),
        (2, (128, 384, 72), [192, 192]),
        (2, (64, 256, 72), [128, 128]),
    ],
    ids=["the idle block", "narrower tiles", "small tiles"],
)
def test_columns_go_to_the_tiles_that_fill_the_rounds_best(ctx, blocks, shape, widths):
    @gw.kernel
    def noting(a, b, out, owners):
        def note(value, row, col):
            owners[row, col] = gw.block.index
            return value

        gw.grid.matmul(a, b, out, epilogue=note)

    (a, b), (whole, out), owners = operands(*shape, BF16), poisoned(*shape[:2]), np.full(shape[:2], -1, np.int32)
    noting[blocks, 256](in_order(a, "C"), b, out, owners)
    expect_product(whole, out, a, b)
    assert [len(list(run)) for _, run in itertools.groupby(owners[0])] == widths
    assert set(owners.flat) == set(range(blocks))


@pytest.mark.parametrize("depth", [8, 72, 200], ids=["fewer steps than late bands", "as many", "more"])
@pytest.mark.parametrize("has_function", [False, True])
def test_a_tiles_last_bands_leave_during_the_next_product(ctx, depth, has_function):
    @gw.kernel
    def layer(a, b, bias, out):
        gw.block.matmul(
            a, b, out, epilogue=(lambda value, row, col: value + bias[col] - row % 4) if has_function else None
        )

    (a, b), bias, out = operands(200, 264, depth, np.float16), integers(264), np.zeros((200, 264), np.float16)
    layer[1, 256](a, b, bias, out)
    np.testing.assert_array_equal(out, exact(a, b) + (bias - np.arange(200)[:, None] % 4) * has_function)
    _, while_it_runs, _ = layer.specializations[-1].ir.split(" wgmma_wait")
    assert "tma_store" in while_it_runs


@pytest.mark.parametrize("scope", [gw.grid, gw.block, gw.warp], ids=str)
def test_an_epilogue_may_use_its_threads_own_variables(ctx, scope):
    @gw.kernel
    def loss(a, b, out, totals):
        total, counts = 0.0, gw.local(gw.i32, 2)
        counts[:] = 0

        def note(value, row, col):
            nonlocal total
            total += value
            counts[col % 2] += 1
            return value

        if scope is not gw.warp or gw.warp.index == 0:
            scope.matmul(a, b, out, epilogue=note)
        for at, number in enumerate((total, counts[0], counts[1])):
            gw.atomic.add(totals, at, number)

    (a, b), (whole, out), totals = operands(70, 72, 72, np.float16), poisoned(70, 72), np.zeros(3, np.float32)
    loss[1, 128](a, b, out, totals)
    expect_product(whole, out, a, b)
    assert totals.tolist() == [exact(a, b).sum(), 70 * 36, 70 * 36]


@pytest.mark.parametrize("threads", [128, 160, 384, 512])
def test_any_block_of_a_warpgroup_or_more(ctx, threads):
    (a, b), kernel = operands(70, 75, 72, np.float16), gw.kernel(multiply)
    whole, out = poisoned(70, 75)
    kernel[1, threads](gw.block, a, in_order(b, "C"), out)
    expect_product(whole, out, a, b)
    assert uses(kernel, "wgmma", "tma_load") == [True, True]


def test_new_sizes_compile_nothing_and_may_be_empty(ctx):
    kernel = gw.kernel(multiply)
    counts = []
    for m, n, k in [(5, 8, 3), (1, 16, 70), (130, 8, 1), (3, 8, 0), (0, 8, 3)]:
        a, b = (in_order(x, "C") for x in operands(m + 2, n, k + 2, np.float16))
        whole, out = poisoned(m, n)
        kernel[2, 256](gw.grid, a[:m, :k], b[:k], out)
        expect_product(whole, out, a[:m, :k], b[:k])
        counts.append(len(kernel.specializations))
    assert counts[:3] == [1, 1, 1]


def test_an_operand_that_tma_cannot_take_goes_another_way(ctx):
    (a, b), kernel = operands(70, 72, 72, np.float16), gw.kernel(multiply)
    for left, right, by_tma in [(a, b, True), (a[:, 1:], np.hstack([b[1:], b[1:]])[:, 1:73], False)]:
        whole, out = poisoned(70, 72)
        kernel[1, 128](gw.block, left, right, out)
        expect_product(whole, out, left, right)
        assert uses(kernel, "tma_load") == [by_tma]


@pytest.mark.parametrize(("dtype", "orders"), [(BF16, "CF"), (np.float32, "FC")])
def test_a_grid_copies_them_first(ctx, dtype, orders):
    (a, b), kernel = operands(71, 65, 75, dtype), gw.kernel(multiply)
    whole, out = poisoned(71, 65)
    kernel[2, 128](gw.grid, a.copy(orders[0]), b.copy(orders[1]), out, "tf32")
    expect_product(whole, out, a, b)
    assert uses(kernel, "tma_load") == [True]


@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_views_chosen_at_run_time(ctx, orders):
    @gw.kernel
    def tiled(a, b, out):
        row, depth = gw.block_idx.x, len(b)
        gw.block.matmul(a.tile((128, depth), (row, 0)), b, out.tile((128, out.shape[1]), (row, 0)))

    (a, b), (whole, out) = operands(140, 260, 330, BF16), poisoned(140, 260)
    tiled[2, 256](in_order(a, orders[0]), in_order(b, orders[1]), out)
    expect_product(whole, out, a, b)
    assert uses(tiled, "wgmma", "tma_load") == [True, True]


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
def test_views_whose_alignment_only_the_kernel_knows(ctx, dtype):
    @gw.kernel
    def from_a_column(a, b, out, starts):
        start = starts[gw.block_idx.x]
        gw.block.matmul(a[:, start : start + 70], b[:, start:], out[gw.block_idx.x, :, start:])

    a, b, starts = integers((66, 96), dtype), integers((70, 88), dtype, 1), np.int32([0, 8, 3])
    out = np.zeros((3, 66, 88), dtype)
    from_a_column[3, 128](a, b, out, starts)
    for found, start in zip(out, starts, strict=True):
        np.testing.assert_array_equal(
            found, exact(a[:, start : start + 70], b * (np.arange(88) >= start)).astype(dtype)
        )
    assert uses(from_a_column, "cp_async", "tma_load") == [True, False]


def test_scaling_an_epilogue_and_a_split_of_k(ctx):
    @gw.kernel
    def gradient(x, dy, bias, out, calls):
        def finish(value, row, col):
            gw.atomic.add(calls, (row, col), 1)
            return value + bias[col] * row

        gw.grid.matmul(x.T, dy, out, alpha=2, beta=-1, epilogue=finish)

    x, dy, bias = integers((1100, 24), BF16), integers((1100, 40), BF16, 1), integers(40)
    out, calls = np.ones((24, 40), np.float32), np.zeros((24, 40), np.int32)
    gradient[3, 128](x, dy, bias, out, calls)
    np.testing.assert_array_equal(out, 2 * exact(x.T, dy) - 1 + np.outer(np.arange(24), bias))
    assert (calls == 1).all() and uses(gradient, "wgmma") == [True]


def test_two_in_a_row_with_ordinary_stores_between(ctx):
    @gw.kernel
    def chain(x, w: gw.Tensor[gw.f16, 64, 64], out, turns):
        hidden = gw.workspace(gw.f16, (len(x), 64))
        for turn in range(turns):
            gw.grid.matmul(x, w, hidden)
            for i in gw.grid.range(hidden.size):
                hidden.flat[i] = hidden.flat[i] % 3 + turn
            gw.grid.matmul(hidden, w, out[turn])

    rows, turns = (130, 2) if ctx.device.kind == "check" else (5000, 20)
    x, w = integers((rows, 64), np.float16), integers((64, 64), np.float16, 1)
    out = np.full((turns, rows, 64), np.nan, np.float32)
    chain[2 if ctx.device.kind == "check" else gw.AUTO, 128](x, w, out, turns)
    np.testing.assert_array_equal(out, [exact(exact(x, w) % 3 + turn, w) for turn in range(turns)])
    assert uses(chain, "tma_load", "tma_store") == [True, True]


def test_tf32_rounds_to_nearest(ctx):
    a, out = np.full((64, 64), 1 + 3 * 2**-12, np.float32), np.zeros((64, 64), np.float32)
    (kernel := gw.kernel(multiply))[1, 128](gw.block, a, np.eye(64, dtype=np.float32).T, out, "tf32")
    assert (out == 1 + 2**-10).all() and uses(kernel, "wgmma") == [True]


def test_a_product_waits_for_the_one_before_it(ctx):
    """The host's kernels start early, and here each reads what the last wrote, and writes what it read."""
    size, turns = (64, 2) if ctx.device.kind == "check" else (1024, 100)
    start = integers((size, size), np.float16)
    shift, x, y = ctx.tensor(np.roll(np.eye(size, dtype=np.float16), 1, 0)), ctx.tensor(start), ctx.tensor(start)
    for _ in range(turns):
        x, y = gw.ops.matmul(shift, x, y), x
    np.testing.assert_array_equal(x.numpy(), np.roll(start, turns, 0))


def test_f8_sums_keep_32_bits(ctx):
    a, out = np.full((8, 1024), 2**-4, F8), np.zeros((8, 8), np.float32)
    a[:, :128] = 16
    gw.kernel(multiply)[1, 128](gw.block, a, a.T, out)
    assert (out == 128 * 256 + 896 * 2**-8).all()


def test_a_thread_that_fails_leaves_none_waiting(ctx):
    @gw.kernel
    def before(a, b, out):
        assert gw.thread_idx.x < 96, "too early"
        gw.grid.matmul(a, b, out)

    @gw.kernel
    def during(a, b, out):
        def finish(value, row, col):
            assert row != 3, "too late"
            return value

        gw.block.matmul(a, b, out, epilogue=finish)

    (a, b), out = operands(64, 64, 64, np.float16), np.zeros((64, 64), np.float32)
    for (kernel, message), threads in itertools.product([(before, "too early"), (during, "too late")], (128, 256)):
        with pytest.raises(AssertionError, match=message):
            kernel[1, threads](a, b, out)
        assert uses(kernel, "wgmma") == [True]


@pytest.mark.parametrize("choice", hopper._COSTS, ids=str)
def test_each_plan_of_the_host(ctx, choice, monkeypatch):
    monkeypatch.setattr(hopper, "choose", lambda *_: hopper.Plan(0, choice, 0))
    count, m, n, k = (1, 20, 72, 1030) if choice.splits_k else (3, 13 if choice.tile[0] < 64 else 130, 200, 136)
    a, b = integers((count, m, k + -k % 8), BF16)[..., :k], integers((count, k, n), BF16, 1)
    out = np.full((count, m, n), np.nan, np.float32)
    gw.ops.matmul(a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))
    assert uses(hopper._kernels[choice.cluster], "wgmma", "tma_load") == [choice.tile[0] >= 64, True]


@pytest.mark.parametrize(
    ("dtype", "view"), [(BF16, np.s_[..., 1:76]), (BF16, np.s_[:, ::-1, ::2]), (np.int8, np.s_[..., :75])]
)
def test_the_host_copies_operands_that_tma_cannot_take(ctx, dtype, view, monkeypatch):
    monkeypatch.setattr(hopper, "choose", lambda *_: hopper.Plan(0, hopper.Choice((64, 64), 4), 2))
    a, b = ctx.tensor(integers((2, 70, 150), dtype))[view], ctx.tensor(integers((2, 75, 37), dtype, 1))
    out = gw.ops.matmul(a, b, dtype=np.int32 if dtype is np.int8 else np.float32)
    np.testing.assert_array_equal(out.numpy(), exact(a.numpy(), b.numpy()))
    assert hopper._repack.specializations


@pytest.mark.parametrize(
    ("dtype", "orders", "options"),
    [(BF16, "CC", {}), (F8, "CF", {}), (np.float32, "CC", {}), (BF16, "CF", {"epilogue": lambda x, i, j: max(x, 0)})],
)
def test_it_neither_spills_nor_serialises(dtype, orders, options):
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    epilogue = options.get("epilogue")

    @gw.kernel
    def looping(a, b, out, turns):
        for _ in range(turns):
            gw.grid.matmul(a, b, out, epilogue=epilogue, precision="tf32")

    a, b = (np.zeros((64, 64), dtype, order) for order in orders)
    expect_lean(looping.compile(a, b, np.zeros((64, 64), BF16), 3, target="cuda:sm_90").code)


@pytest.mark.parametrize("choice", hopper._COSTS, ids=str)
def test_nor_do_the_plans_of_the_host(choice):
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    x, kernel = np.zeros((2, 64, 64), BF16), hopper._kernels[choice.cluster]
    expect_lean(kernel.compile(x, x, x, None, choice, target="cuda:sm_90", block=choice.threads).code)


def expect_lean(ptx):
    report = assembling.assemble(ptx, "sm_90")
    assert "cp.async.bulk.tensor" in ptx and " 0 bytes spill stores" in report
    assert "serialized" not in report and "injected" not in report


@pytest.mark.parametrize(("dtype", "shape"), [(BF16, (157757, 24, 315)), (np.float64, (7612, 576, 1536))])
def test_tma_waits_for_loads_that_are_queued_on_a_busy_multiprocessor(ctx, dtype, shape):
    if ctx.device.kind != "cuda":
        pytest.skip("only hardware has the queue")
    a, b = operands(*shape, dtype)
    left, right, expected = ctx.tensor(a), ctx.tensor(b), (a.astype("f4") @ b.astype("f4")).astype(dtype)
    for _ in range(8):
        assert ((left @ right).numpy() == expected).all()


def test_a_large_b_whose_lines_straddle_sectors_is_copied():
    def workspaces(n):
        a, b, out = (np.empty(shape, BF16) for shape in [(2048, 64), (64, n), (2048, n)])
        return gw.kernel(multiply).compile(gw.grid, a, b, out, target="cuda:sm_90").ir.count("workspace_at")

    assert workspaces(2056) == workspaces(2064) + 1


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_later_gpus_pair_tma_with_mma(arch):
    (a, b), kernel = operands(150, 136, 200, BF16), gw.kernel(multiply)
    whole, out = poisoned(150, 136)
    kernel[2, 256, gw.DeviceContext(f"check:{arch}")](gw.grid, a, b, out)
    expect_product(whole, out, a, b)
    assert uses(kernel, "tma_load", "mma", "cp_async") == [True, True, False]
