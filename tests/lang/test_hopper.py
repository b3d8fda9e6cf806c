"""The calls of `gw.cuda` that came with sm_90: on `check:sm_90`, and on such a GPU if there is one."""

import assembling
import ml_dtypes
import numpy as np
import pytest
from matrices import exact, integers

import gridwork as gw
from gridwork import cuda
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active

pytestmark = pytest.mark.no_ptxas


@pytest.fixture
def ctx(hopper):
    return hopper


@pytest.fixture
def checker():
    with gw.DeviceContext("check:sm_90") as context:
        yield context


def assembles(kernel, *args, block):
    """Where there is a `ptxas` to ask."""
    if assembling.find_ptxas():
        assembling.assemble(kernel.compile(*args, target="cuda:sm_90", block=block).code, "sm_90")


def load(tile, source, corner, arrived):
    if gw.thread_idx.x == 0:
        arrived.arrive(source.box_bytes)
        cuda.tma_load(tile, source, corner, arrived)
    arrived.wait(0)


@gw.kernel
def peek(x, out, top, left, swizzle: gw.Static[int] = 0):
    tile = gw.shared(x.dtype, (8, (swizzle or 64) // x.dtype.itemsize))
    load(tile, cuda.tensor_map(x, tile.shape, swizzle), (top, left), cuda.mbarrier(1))
    plain = gw.Layout.row_major(*tile.shape)
    gw.block.copy(out, gw.Tensor(tile, plain.swizzle(swizzle.bit_length() - 5, 2, 3)) if swizzle else tile)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_load_pads_with_zeros_and_swizzles(ctx, swizzle):
    x, out = integers((5, 40), np.int32)[:, :27] + 9, np.zeros((8, (swizzle or 64) // 4), np.int32)
    x = np.pad(x, ((0, 0), (0, 1)))[:, :27]
    peek[1, 64](x, out, -1, 20, swizzle)
    np.testing.assert_array_equal(out, np.pad(x, 40)[39:47, 60 : 60 + out.shape[1]])
    assembles(peek, x, out, 0, 0, swizzle, block=64)


def test_a_store_is_cut_at_the_edges_of_any_rank(ctx):
    @gw.kernel
    def paint(out):
        tile = gw.shared(gw.f32, (2, 4, 8))
        for i in gw.block.range(tile.size):
            tile.flat[i] = i + 1
        cuda.fence_async(shared_only=True)
        gw.barrier()
        if gw.block.rank < 32 and cuda.elect():
            cuda.tma_store(cuda.tensor_map(out[:, 1:], tile.shape), (2, 0, 8), tile)
            cuda.tma_commit()
            cuda.tma_wait()

    out, expected = np.zeros((2, 3, 4, 12), np.float32)
    paint[1, 64](out)
    expected[2, 1:, 8:] = np.arange(1, 65).reshape(2, 4, 8)[0, :3, :4]
    np.testing.assert_array_equal(out, expected)
    assembles(paint, out, block=64)


@pytest.mark.parametrize(
    ("columns", "left", "message"),
    [(27, 0, "multiples of 16 bytes. Test `.is_usable`"), (28, 1, "must start at a multiple of 16 bytes")],
)
def test_a_bad_load_is_an_error_and_none_waits_for_it(ctx, columns, left, message):
    with pytest.raises(ValueError, match=message):
        peek[1, 64](np.zeros((5, columns), np.int32), np.zeros((8, 16), np.int32), 0, left)


def test_a_kernel_can_ask_whether_a_map_is_usable(ctx):
    @gw.kernel
    def ask(x, out):
        out[0] = cuda.tensor_map(x, (4, 4)).is_usable

    x, out = np.zeros((8, 12), np.float32), np.zeros(1, bool)
    for view, answer in [(x, True), (x[:, 4:], True), (x[:, 1:], False), (x[::-1], False), (x[:0], False)]:
        ask[1, 1](view, out)
        assert out[0] == answer


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("transposed", [False, True])
def test_wgmma_reads_what_tma_leaves(ctx, swizzle, transposed):
    depth = swizzle // 2

    @gw.kernel
    def product(a, b, out):
        left, arrived = gw.shared(gw.bf16, (64, depth)), cuda.mbarrier([1, 1, 1])
        right = gw.shared(gw.bf16, (2, depth, depth))  # Two panels, or twice as many rows of `b.T`.
        load(left, cuda.tensor_map(a, left.shape, swizzle), (0, 0), arrived[2])
        source = cuda.tensor_map(b if transposed else b.T, (depth, depth), swizzle)
        for i in (0, 1):
            load(right[i], source, (0, i * depth) if transposed else (i * depth, 0), arrived[i])
        sums = cuda.wgmma_fence((gw.f32(1),) * depth)
        for k in gw.unroll(range(0, depth, 16)):
            start = right[:, k:] if transposed else right[:, :, k:]
            operand = cuda.wgmma_operand(start, swizzle, transposed, depth * swizzle * transposed)
            sums = cuda.wgmma(cuda.wgmma_operand(left[:, k:], swizzle), operand, sums, gw.bf16)
        cuda.wgmma_commit()
        store_sums(out, cuda.wgmma_wait(sums))

    a, b = integers((64, depth), ml_dtypes.bfloat16), integers((depth, 2 * depth), ml_dtypes.bfloat16, 1)
    b, out = b if transposed else np.asfortranarray(b), np.zeros((64, 2 * depth), np.float32)
    product[1, 128](a, b, out)
    np.testing.assert_array_equal(out, exact(a, b) + 1)
    assembles(product, a, b, out, block=128)


def store_sums(out, sums):
    warp, lane = divmod(gw.thread_idx.x % 128, 32)
    for i, total in enumerate(sums):
        out[warp * 16 + i // 2 % 2 * 8 + lane // 4, i // 4 * 8 + lane % 4 * 2 + i % 2] = total


def from_registers(a, b, out, fences: gw.Static[bool] = True):
    """A producer gives its registers to a consumer, and hands it `b.T` at a named barrier."""
    right = gw.shared(gw.f16, gw.Layout.row_major(8, 16).swizzle(1, 3, 3))
    if gw.thread_idx.x < 128:
        cuda.setmaxnreg(40, grows=False)
        col, k = divmod(gw.thread_idx.x, 16)
        right[col, k] = b[k, col]
        if fences:
            cuda.fence_async(shared_only=True)
        cuda.barrier_arrive(1, 384)
    else:
        cuda.setmaxnreg(232, grows=True)
        warp, lane = divmod(gw.thread_idx.x % 128, 32)
        held = [a.view(gw.u32)[warp * 16 + i % 2 * 8 + lane // 4, i // 2 * 4 + lane % 4] for i in range(4)]
        cuda.barrier_sync(1, 384)
        held = cuda.wgmma_fence(held)
        sums = cuda.wgmma(held, cuda.wgmma_operand(right, 32), (0, 0, 0, 0), gw.f16, accumulate=False)
        cuda.wgmma_commit()
        store_sums(out, cuda.wgmma_wait(sums))


def test_warps_in_roles_with_an_operand_in_registers(ctx):
    a, b, out = integers((64, 16), np.float16), integers((16, 8), np.float16, 1), np.zeros((64, 8), np.float32)
    kernel = gw.kernel(from_registers)
    kernel[1, 384](a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))
    assembles(kernel, a, b, out, block=384)


@gw.kernel(cluster=2)
def share(x, out):
    """Each block of a pair loads one row for both, and then tells the other."""
    rows, (full, done), rank = gw.shared(gw.f32, (2, 32)), [cuda.mbarrier(1) for _ in range(2)], cuda.cluster_rank()
    if gw.thread_idx.x == 0:
        full.arrive(2 * 128)
        cuda.tma_load(rows[rank], cuda.tensor_map(x, (1, 32)), (gw.block_idx.x, 0), full, multicast=0b11)
        done.arrive(block=1 - rank)
    full.wait(0)
    done.wait(0)
    gw.block.copy(out[gw.block_idx.x], rows)
    cuda.cluster_sync()


def test_a_cluster_shares_its_loads(ctx):
    x, out = integers((6, 32)), np.zeros((6, 2, 32), np.float32)
    share[6, 64](x, out)
    np.testing.assert_array_equal(out, x.reshape(3, 2, 32).repeat(2, axis=0))
    assembles(share, x, out, block=64)
    with pytest.raises(gw.LaunchError, match="5, which is not a multiple of `cluster=2`"):
        share[5, 64](x, out)


def test_a_grid_of_clusters_can_wait(ctx):
    @gw.kernel(cluster=2)
    def count(out):
        out[0] = gw.grid.sum(cuda.cluster_rank()) * 2 == gw.grid.size

    count[gw.AUTO, 64](out := np.zeros(1, bool))
    assert out[0]


# What only `check` can show.


def test_a_missing_fence_is_found_in_shared_memory(checker):
    a, b, out = integers((64, 16), np.float16), integers((16, 8), np.float16), np.zeros((64, 8), np.float32)
    with pytest.raises(gw.RaceError, match=r"(?s)may not see the write to .*`right`.*fence_async"):
        gw.kernel(from_registers)[1, 384](a, b, out, False)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ("no fence", gw.RaceError, r"may not see the write to `x\[0, 0\]`"),
        ("no wait", gw.RaceError, "Wait at the copy's barrier first"),
        ("too few bytes", gw.BarrierError, "Deadlock"),
        ("two arrivals", gw.BarrierError, "for 1 arrivals gets more"),
        ("early reuse", gw.RaceError, "has TMA read it"),
    ],
)
def test_mistakes_are_found(checker, mistake, error, message):
    @gw.kernel
    def faulty(x, mistake):
        tile, source, arrived = gw.shared(gw.f32, (1, 32)), cuda.tensor_map(x, (1, 32)), cuda.mbarrier(1)
        gw.block.fill(x, 1)
        if gw.thread_idx.x == 0:
            if mistake != "no fence":
                cuda.fence_async()
            arrived.arrive(256 if mistake == "too few bytes" else 128)
            if mistake == "two arrivals":
                arrived.arrive()
            cuda.tma_load(tile, source, (0, 0), arrived)
        gw.barrier() if mistake == "no wait" else arrived.wait(0)
        if gw.thread_idx.x == 0:
            cuda.tma_store(source, (0, 0), tile)
            cuda.tma_commit()
            if mistake != "early reuse":
                cuda.tma_wait()
        gw.barrier()
        tile[0, gw.thread_idx.x] = 2
        cuda.tma_wait()

    faulty[1, 32](np.zeros((1, 32), np.float32), None)
    with pytest.raises(error, match=f"{message}|may not see" if mistake == "early reuse" else message):
        faulty[1, 32](np.zeros((1, 32), np.float32), mistake)


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        (lambda x: cuda.mbarrier(1), "cuda:sm_89", "needs sm_90 or later"),
        (lambda x: cuda.wgmma_commit(), "cuda:sm_100", "exists only on sm_90"),
        (lambda x: cuda.tensor_map(x, (4, 4)), "cpu", "cannot run on cpu"),
        (lambda x: cuda.tensor_map(x[gw.block_idx.x :], (4, 4)), "cuda:sm_90", "depends only on the arguments"),
        (lambda x: cuda.tensor_map(x, (4, 3)), "cuda:sm_90", "12 bytes, but must have a multiple of 16"),
        (lambda x: cuda.tensor_map(x, (4, 4), 128), "cuda:sm_90", "16 bytes, but must have 128"),
        (lambda x: cuda.tensor_map(x, 4), "cuda:sm_90", "for rank 2"),
        (lambda x: cuda.mbarrier([1, 1]).wait(0), "cuda:sm_90", "Index one of them"),
        (lambda x: cuda.barrier_sync(0, 32), "cuda:sm_90", "from 1 to 15"),
        (lambda x: cuda.barrier_sync(1, 512), "cuda:sm_90", "the block has 256"),
        (lambda x: cuda.wgmma(x, x, (0,) * 4, gw.f16), "cuda:sm_90", "comes from `gw.cuda.wgmma_operand`"),
    ],
)
def test_bad_calls_are_explained(body, target, message):
    @gw.kernel
    def wrong(x):
        body(x)

    with pytest.raises(gw.CompileError, match=message):
        wrong.compile(np.zeros((8, 8), np.float32), target=target)


def test_a_cluster_needs_sm_90():
    with pytest.raises(gw.CompileError, match="`cluster=2`, which needs sm_90"):
        share.compile(np.zeros((2, 32)), np.zeros((2, 2, 32)), target="cpu")


@gw.kernel
def store_matrices(registers, out, count: gw.Static[int], transpose: gw.Static[bool], shift):
    tile, w, lane = gw.shared(gw.u16, (2 * 8 * count, 8)), gw.warp.index, gw.warp.rank
    mine = [registers[w, m, lane] for m in gw.unroll(range(count))]
    cuda.stmatrix(tile.ptr + 8 * (8 * count * w + lane) + shift, mine, transpose)  # Unused lanes point outside.
    gw.barrier()
    for i in gw.block.range(len(tile)):
        out[i] = tile[i]


@pytest.mark.parametrize(("count", "transpose"), [(1, False), (2, True), (4, False), (4, True)])
def test_stmatrix_gathers_rows(ctx, count, transpose):
    matrices = np.arange(2 * count * 64, dtype=np.uint16).reshape(2, count, 8, 8)
    out = np.zeros((2 * count * 8, 8), np.uint16)
    arguments = matrices.view(np.uint32).reshape(2, count, 32), out, count, transpose, 0
    store_matrices[1, 64](*arguments)
    np.testing.assert_array_equal(out.reshape(matrices.shape), matrices.swapaxes(2, 3) if transpose else matrices)
    assembles(store_matrices, *arguments, block=64)


@pytest.mark.parametrize(("shift", "error"), [(8, IndexError), (-8, IndexError), (4, (ValueError, IndexError))])
def test_stmatrix_is_checked(ctx, shift, error):
    with pytest.raises(error, match=r"out of bounds|not aligned"):
        store_matrices[1, 64](np.ones((2, 4, 32), np.uint32), np.zeros((64, 8), np.uint16), 4, False, shift)
        ctx.synchronize()


def test_stmatrix_needs_a_barrier_before_others_read(checker):
    @gw.kernel
    def early(out):
        tile = gw.shared(gw.u32, (8, 4))
        cuda.stmatrix(tile[gw.warp.rank % 8], [gw.u32(gw.warp.rank)])
        out[gw.warp.rank] = tile[3, 0]

    with pytest.raises(gw.RaceError):
        early[1, 32](np.zeros(32, np.uint32))


@in_cpython
def renew(barriers, arrivals):
    pointer = barriers._words._storage.address.value
    active().emit("mbarrier_inval", [pointer], count=2)
    if arrivals:
        active().emit("mbarrier_init", [pointer], arrivals=arrivals)


@gw.kernel
def twice(out, arrivals: gw.Static[tuple]):
    barriers = cuda.mbarrier([1, 1])
    if gw.thread_idx.x == 0:
        barriers[1].arrive()
        renew(barriers, arrivals)
    gw.barrier()
    barriers[1].arrive()
    barriers[1].wait(0)
    out[gw.thread_idx.x] = 1


def test_an_invalidated_barrier_starts_again(ctx):
    out = np.zeros(32, np.int32)
    twice[1, 32](out, (1, 32))
    assert out.all()
    assembles(twice, out, (1, 32), block=32)


def test_an_invalidated_barrier_cannot_be_used(checker):
    with pytest.raises(gw.BarrierError, match="after it has been invalidated"):
        twice[1, 32](np.zeros(32, np.int32), ())


@pytest.mark.parametrize("reads", [True, False])
def test_an_arrival_is_fenced_if_threads_read_what_tma_writes(reads):
    @gw.kernel
    def streaming(x, out):
        stage, (full, free), total = gw.shared(gw.f32, 32), (gw.cuda.mbarrier(n) for n in (1, 32)), gw.f32(0)
        for step in range(len(x) // 32):
            if gw.thread_idx.x == 0:
                free.wait(step ^ 1)
                full.arrive(expect_bytes=128)
                gw.cuda.tma_load(stage, gw.cuda.tensor_map(x, 32), step * 32, full)
            full.wait(step)
            total += stage[gw.thread_idx.x] if reads else 1
            free.arrive()
        out[gw.thread_idx.x] = total

    ir = streaming.compile(np.zeros(256, "f4"), np.zeros(32, "f4"), target="cuda:sm_90").ir
    assert ("fence_async" in ir.rpartition("mbarrier_wait")[2].partition("mbarrier_arrive")[0]) == reads
