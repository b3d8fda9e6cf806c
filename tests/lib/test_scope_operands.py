"""What a scope's `copy`, `fill` and `matmul` may be given: expressions, views that overlap, and whose memory."""

import numpy as np
import pytest

import gridwork as gw


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


@gw.kernel
def of_expressions(scope, a, b, bias, out, copied):
    scope.matmul(abs(a), b.T * 2 - bias, out, epilogue=lambda value, row, col: value + row)
    scope.copy(copied, (a + a).T @ a[:, :3], fill=7)


@pytest.mark.parametrize(
    ("scope", "launch"), [(gw.warp, (1, 32)), (gw.block, (1, 128)), (gw.grid, (2, 128))], ids=["warp", "block", "grid"]
)
@pytest.mark.no_ptxas
def test_operands_may_be_expressions(ctx, scope, launch):
    a, b, bias = (integers(*shape, dtype=np.float16) for shape in ((70, 65), (66, 65), (66,)))
    out, copied = np.zeros((70, 66), np.float32), np.zeros((65, 4), np.float32)
    of_expressions[launch](scope, a, b, bias, out, copied)
    assert (out == abs(a) @ (b.T * 2 - bias) + np.arange(70)[:, None]).all()
    assert (copied[:, :3] == 2 * a.T @ a[:, :3]).all() and (copied[:, 3] == 7).all()


@pytest.mark.parametrize("device", ["check:sm_80", "check:sm_90"])
def test_expressions_reach_the_tensor_cores(device):
    @gw.kernel
    def product(a, b, out):
        gw.block.matmul(a, -b, out)

    a, out = integers(64, 64, dtype=np.float16), np.zeros((64, 64), np.float32)
    product[1, 128, gw.DeviceContext(device)](a, a, out)
    assert (out == -(a @ a)).all() and "mma" in product.specializations[0].ir


def test_a_small_expression_sees_what_the_scope_has_written(ctx):
    @gw.kernel
    def square(x, out):
        tile, t = gw.shared(gw.f32, (8, 8)), gw.thread_idx.x
        tile[t // 8, t % 8] = x[t // 8, t % 8]
        gw.barrier()
        gw.block.matmul(tile + 1, tile * gw.array([1.0, 2.0] * 4), out[0])
        doubled = tile * 2
        gw.block.matmul(doubled, tile, out[1])
        gw.block.copy(out[2], doubled.T)

    x, out = integers(8, 8), np.zeros((3, 8, 8), np.float32)
    square[1, 64](x, out)
    assert (out == [(x + 1) @ (x * ([1, 2] * 4)), 2 * x @ x, 2 * x.T]).all()


def test_the_grid_reads_each_blocks_own_copy_of_an_operand(ctx):
    @gw.kernel
    def layer(x, w, out):
        weights = gw.shared(gw.f32, (12, 20))
        gw.block.copy(weights, w)
        gw.grid.matmul(x, weights, out)

    x, w, out = integers(300, 12), integers(12, 20), np.zeros((300, 20), np.float32)
    layer[2, 64](x, w, out)
    assert (out == x @ w).all()


@pytest.mark.parametrize("how", ["copy", "fill", "matmul"])
@pytest.mark.no_ptxas
def test_only_a_grid_of_one_block_writes_to_shared_memory(ctx, how):
    @gw.kernel
    def through_shared(x, out, how: gw.Static[str]):
        tile = gw.shared(gw.f32, (12, 12))
        gw.block.fill(tile, 0)
        if how == "matmul":
            gw.grid.matmul(x, x, tile)
        elif how == "copy":
            gw.grid.copy(tile, x)
        else:
            gw.grid.fill(tile, 3)
        gw.block.copy(out[gw.block_idx.x], tile)

    x, out = integers(12, 12), np.zeros((2, 12, 12), np.float32)
    through_shared[1, 32](x, out, how)
    assert (out[0] == {"copy": x, "fill": 3, "matmul": x @ x}[how]).all()
    with pytest.raises(ValueError, match="each has its own"):
        through_shared[2, 32](x, out, how)


def stale(x):
    doubled = x * 2
    x[0, 0] = 1
    gw.block.matmul(doubled, x, x[:0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gw.block.matmul(x, x, gw.local(gw.f32, (4, 4))), "write to `gw.local`"),
        (lambda x: gw.warp.matmul(gw.local(gw.f32, (4, 4)).T, x, x), "read `gw.local`"),
        (lambda x: gw.grid.copy(x, x + gw.local(gw.f32, 4)), "read `gw.local`"),
        (lambda x: gw.warp.split(2).fill(gw.array([1, 2]), 0), "write to a tensor in registers"),
        (lambda x: gw.block.warps(0, 1).copy(x[0], gw.array([gw.thread_idx.x] * 4)), "may differ between threads"),
        (lambda x: gw.warp.matmul(x, x, x, epilogue=lambda v, i, j: gw.warp.sum(v)), "epilogue cannot call a scope"),
        (stale, "store between"),
    ],
)
@pytest.mark.parametrize("target", ["check", "cpu", "cuda:sm_90", "opencl"])
def test_what_a_scope_cannot_work_on_is_refused_for_every_target(call, words, target):
    with pytest.raises(gw.CompileError, match=words):
        gw.kernel(call).compile(np.zeros((20, 20) if call is stale else (4, 4), np.float32), target=target)


def test_a_thread_may_use_its_own_memory(ctx):
    @gw.kernel
    def powers(x, out):
        t, own, row = gw.thread_idx.x, gw.local(gw.f32, (3, 3)), gw.array([1.0, 2.0, 3.0])
        gw.thread.copy(own, x[t])
        gw.thread.matmul(own, own, own)
        gw.thread.copy(row[1:], row[:-1])
        out[t] = own + row

    x, out = integers(5, 3, 3), np.zeros((5, 3, 3), np.float32)
    powers[1, 5](x, out)
    assert (out == x @ x + [1, 1, 2]).all()


def test_threads_must_give_the_same_views(ctx):
    @gw.kernel
    def fill_row(rows, out):
        gw.block.fill(out[rows[gw.thread_idx.x]], 1)

    out = np.zeros((2, 100))
    fill_row[1, 40](np.ones(40, int), out)
    assert out.sum(axis=1).tolist() == [0, 100]
    with pytest.raises(ValueError, match="different arguments"):
        fill_row[1, 40](np.arange(40) // 32, out)


@gw.kernel(checked=False)
def overlapping(scope, x, a, b, out, sizes):
    n = sizes[0]
    scope.copy(x[1:n], x[: n - 1])
    scope.copy(x[:n], x[3:n][::-1] * 2, fill=-1)
    scope.matmul(a, b, out, beta=1)


@pytest.mark.parametrize(
    ("scope", "launch"),
    [(gw.warp.split(4), (1, 4)), (gw.block, (1, 40)), (gw.block.warps(1, 2), (1, 64)), (gw.grid, (3, 32))],
    ids=lambda value: str(value) if hasattr(value, "sync") else "",
)
@pytest.mark.no_ptxas
def test_a_small_overlap_gives_numpys_answer_and_a_large_one_is_an_error(ctx, scope, launch):
    x, a, b = np.arange(3000, dtype=np.float32), integers(22, 23), integers(23, 23)
    shifted, product = np.r_[0, x[:499]], a @ b + a
    overlapping[launch](scope, x, a, b, a, np.array([500]))
    assert (x[:500] == np.r_[shifted[3:][::-1] * 2, -1, -1, -1]).all() and (a == product).all()
    with pytest.raises(ValueError, match="`copy` overwrites elements that it has yet to read"):
        overlapping[launch](scope, x, a, b, a, np.array([3000]))
    if scope is gw.block:
        large = integers(50, 50)
        with pytest.raises(ValueError, match="overlaps `a` or `b`"):
            overlapping[launch](scope, x, large.copy(), large, large, np.array([5]))


def test_views_of_one_matrix_that_share_no_element_are_not_refused(ctx):
    @gw.kernel
    def eliminate(a, step):
        for k in range(step, len(a), step):
            gw.block.matmul(a[k:, k - step : k], a[k - step : k, k:], a[k:, k:], alpha=-1, beta=1)
        gw.block.copy(a[:, :32], a[:, 32:64])
        gw.block.copy(a[::2], a[1::2])

    a = integers(72, 72, dtype=np.float64)
    wanted = a.copy()
    for k in (24, 48):
        wanted[k:, k:] -= wanted[k:, k - 24 : k] @ wanted[k - 24 : k, k:]
    wanted[:, :32] = wanted[:, 32:64]
    wanted[::2] = wanted[1::2]
    eliminate[1, 32](a, 24)
    assert (a == wanted).all()


def test_the_hosts_matmul_may_overwrite_an_operand(ctx):
    x, y = integers(40, 40), integers(41, 40)[1:]
    a, b = ctx.tensor(x), ctx.tensor(y)
    gw.ops.matmul(a, b, out=ctx.empty((40, 40)))
    gw.ops.matmul(a, b, out=a)
    view = a[:20]
    view @= b
    gw.ops.matmul(b, b, out=b.T)
    assert (a.numpy() == np.vstack([(x @ y)[:20] @ y, (x @ y)[20:]])).all() and (b.numpy() == (y @ y).T).all()


def test_an_epilogue_may_change_the_kernels_variables(ctx):
    @gw.kernel
    def product(a, out, total):
        mine = 0.0

        def add(value, row, col):
            nonlocal mine
            mine += value
            return value

        gw.block.matmul(a, a, out, epilogue=add)
        total[0] = gw.block.sum(mine)

    a, out, total = integers(40, 40), np.zeros((40, 40), np.float32), np.zeros(1, np.float32)
    product[1, 32](a, out, total)
    assert (out == a @ a).all() and total[0] == out.sum()


def test_scratch_memory_fits_each_launch_whatever_came_before():
    @gw.kernel
    def product(a, out, n):
        gw.shared(gw.u8, n)[0] = 1
        gw.block.matmul(a, a, out)

    ctx, a = gw.DeviceContext("check:sm_89"), integers(64, 64, dtype=np.float16)
    sizes = []
    for n in (16, 200_000, 95_000, 32):
        out = np.zeros((64, 64), np.float32)
        if n > ctx.device.max_shared_bytes:
            with pytest.raises(gw.LaunchError, match="shared memory"):
                product[1, 64, ctx](a, out, n)
        else:
            product[1, 64, ctx](a, out, n)
            assert (out == a @ a).all()
        sizes.append(len(product.specializations))
    assert sizes == [1, 2, 3, 3]
