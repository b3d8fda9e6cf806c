"""`gw.cuda.mma`, `ldmatrix` and `cp_async`. The model and the hardware are held to the same right answers."""

import contextlib

import assembling
import numpy as np
import pytest
from helpers import has_cuda

import gridwork as gw


@pytest.fixture(params=["check:sm_89", "cuda"])
def ctx(request):
    if request.param == "cuda" and not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    with gw.DeviceContext(request.param) as context:
        if int(context.device.arch[3:]) < 89:
            pytest.skip("needs sm_89 or later")
        yield context
        context.synchronize()


@pytest.fixture
def checker():
    with gw.DeviceContext("check:sm_89") as context:
        yield context


@contextlib.contextmanager
def failing(ctx, error, match=None):
    with pytest.raises(error, match=match):
        yield
        ctx.synchronize()


def assert_assembles(kernel, *arguments, arch="sm_89"):
    code = kernel.compile(*arguments, target=f"cuda:{arch}").code
    if assembling.is_wanted():
        assembling.assemble(code, arch)
    return code


# mma.


@gw.kernel
def multiply(a, b, c, dtype, depth: gw.Static[int]):
    """Each warp has its own matrices. `b` is transposed, and the elements of both come packed in words."""
    w, g, t = gw.warp.index, gw.warp.rank // 4, gw.warp.rank % 4
    left = tuple([a[w, g + 8 * half, t + 4 * k] for k in range(depth) for half in range(2)])
    right = tuple([b[w, g, t + 4 * k] for k in range(depth)])
    places = [(w, g + 8 * half, 2 * t + column) for half in range(2) for column in range(2)]
    for place, value in zip(places, gw.cuda.mma(left, right, tuple([c[at] for at in places]), dtype), strict=True):
        c[place] = value


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("dtype", [gw.f16, gw.bf16, "tf32", gw.i8, gw.u8, gw.f8e4m3, gw.f8e5m2], ids=str)
def test_mma_multiplies_fragments(ctx, dtype, depth):
    rng, stored = np.random.default_rng(0), (gw.f32 if dtype == "tf32" else dtype)
    low, high = (stored.min, stored.max + 1) if stored.is_integer else (-4, 5)
    a, b = (rng.integers(low, high, (4, rows, 16 * depth // stored.itemsize)) for rows in (16, 8))
    c = rng.integers(-9, 9, (4, 16, 8)).astype(np.int32 if stored.is_integer else np.float32)
    expected = a @ b.transpose(0, 2, 1) + c
    arguments = *(x.astype(stored.dtype).view(np.uint32) for x in (a, b)), c, dtype, depth
    multiply[2, 64](*arguments)
    np.testing.assert_array_equal(c, expected)
    first = "sm_89" if "f8" in str(dtype) else "sm_75" if (dtype, depth) == (gw.f16, 1) else "sm_80"
    assert "mma.sync" in assert_assembles(multiply, *arguments, arch=first)


def test_tf32_ignores_the_low_bits(ctx):
    a, b = np.full((1, 16, 4), 1 + 2**-10 + 2**-11 + 2**-12, np.float32), np.ones((1, 8, 4), np.float32)
    c = np.zeros((1, 16, 8), np.float32)
    multiply[1, 32](a.view(np.uint32), b.view(np.uint32), c, "tf32", 1)
    assert (c == 4 + 2**-8).all()


def test_an_integer_mma_wraps(ctx):
    ones, c = np.ones((1, 16, 16), np.int8).view(np.uint32), np.full((1, 16, 8), 2**31 - 1, np.int32)
    multiply[1, 32](ones, ones, c, gw.i8, 1)
    assert (c == -(2**31) + 15).all()


def test_mma_of_f64(ctx):
    @gw.kernel
    def kernel(a, b, c):
        g, t = divmod(gw.warp.rank, 4)
        c[g, 2 * t], c[g, 2 * t + 1] = gw.cuda.mma((a[g, t],), (b[t, g],), (c[g, 2 * t], c[g, 2 * t + 1]), gw.f64)

    a, b, c = (np.random.default_rng(1).normal(size=shape) for shape in ((8, 4), (4, 8), (8, 8)))
    expected = a @ b + c
    kernel[1, 32](a, b, c)
    np.testing.assert_allclose(c, expected, rtol=0, atol=1e-14)
    assert_assembles(kernel, a, b, c, arch="sm_80")


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("device", ["check:sm_90", "cuda"])
def test_mma_of_f64_with_16_rows(device, depth):
    if device == "cuda" and not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    rng = np.random.default_rng(2)
    a, b, c = (rng.normal(size=(4, *shape)) for shape in ((16, 4 * depth), (8, 4 * depth), (16, 8)))
    expected = a @ b.transpose(0, 2, 1) + c
    with gw.DeviceContext(device) as context:
        if int(context.device.arch[3:]) < 90:
            pytest.skip("needs sm_90 or later")
        multiply[2, 64](a, b, c, gw.f64, depth)
        context.synchronize()
    np.testing.assert_allclose(c, expected, rtol=0, atol=1e-13)
    assert f"m16n8k{4 * depth}.row.col.f64" in assert_assembles(multiply, a, b, c, gw.f64, depth, arch="sm_90")
    with pytest.raises(gw.CompileError, match="sm_90"):
        multiply[2, 64, gw.DeviceContext("check:sm_89")](a, b, c, gw.f64, depth)


# ldmatrix.


@gw.kernel
def load_matrices(rows, out, count: gw.Static[int], transpose: gw.Static[bool], shift):
    tile = gw.shared(gw.u16, (2 * 8 * count, 8))
    for i in gw.block.range(len(tile)):
        tile[i] = rows[i]
    gw.barrier()
    w, lane = gw.warp.index, gw.warp.rank
    # The lanes that give no row point outside the tile.
    registers = gw.cuda.ldmatrix(tile.ptr + 8 * (8 * count * w + lane) + shift, count, transpose)
    for m, register in enumerate(registers):
        out[w, m, lane] = register


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_deals_out_rows(ctx, count, transpose):
    matrices = np.arange(2 * count * 64, dtype=np.uint16).reshape(2, count, 8, 8)
    out = np.zeros((2, count, 32), np.uint32)
    arguments = matrices.reshape(-1, 8), out, count, transpose, 0
    load_matrices[1, 64](*arguments)
    expected = matrices.swapaxes(2, 3) if transpose else matrices
    np.testing.assert_array_equal(out.view(np.uint16).reshape(expected.shape), expected)
    assert_assembles(load_matrices, *arguments, arch="sm_75")


@pytest.mark.parametrize("shift", [8, -8, 1 << 20])
def test_ldmatrix_is_bounds_checked(ctx, shift):
    with failing(ctx, IndexError, match=r"out of bounds for shared memory of shape \(64, 8\)"):
        load_matrices[1, 64](np.ones((64, 8), np.uint16), np.zeros((2, 4, 32), np.uint32), 4, False, shift)


def test_ldmatrix_checks_alignment(ctx):
    with failing(ctx, ValueError, match=r"row of `gw.cuda.ldmatrix` is not aligned to 16 bytes"):
        load_matrices[1, 32](np.ones((64, 8), np.uint16), np.zeros((2, 4, 32), np.uint32), 4, False, 4)


# cp_async.


@gw.kernel
def copy_rows(x, out, size: gw.Static[int], start, valid):
    tile, i = gw.shared(x.dtype, (32, size // x.dtype.itemsize)), gw.thread_idx.x
    gw.cuda.cp_async(tile[i], x.ptr + start[i], size, None if valid is None else valid[i])
    gw.cuda.cp_async_commit()
    gw.cuda.cp_async_wait()
    out[i] = tile[i]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("size", [4, 8, 16])
def test_cp_async_reads_valid_bytes_and_fills_with_zeros(ctx, size, dtype):
    data = np.random.default_rng(2).integers(1, 99, (32, size), np.uint8)
    x, out = ctx.tensor(data.view(dtype).ravel()), np.zeros_like(data).view(dtype)
    start, valid = np.arange(32) * out.shape[1], np.arange(32) % (size + 1)
    copy_rows[1, 32](x, out, size, start, None)
    np.testing.assert_array_equal(out.view(np.uint8), data)
    arguments = x, out, size, np.where(valid, start, (1 << 40) + 1), valid
    copy_rows[1, 32](*arguments)
    np.testing.assert_array_equal(out.view(np.uint8), data * (np.arange(size) < valid[:, None]))
    assert f"cp.async.{'cg' if size == 16 else 'ca'}" in assert_assembles(copy_rows, *arguments, arch="sm_80")


def test_a_bool_is_all_of_the_bytes_or_none(ctx):
    out, valid = np.zeros((32, 4), np.float32), np.arange(32) % 2 == 0
    copy_rows[1, 32](ctx.full(4, 7, gw.f32), out, 16, np.zeros(32, int), valid)
    assert (out == 7 * valid[:, None]).all()


@pytest.mark.parametrize(
    ("start", "valid", "error", "words"),
    [
        (8, 12, IndexError, r"out of bounds for `x` of shape \(10,\)"),
        (-4, 16, IndexError, "out of bounds for `x`"),
        (2, 16, ValueError, "source of `gw.cuda.cp_async` is not aligned to 16 bytes"),
        (0, 17, ValueError, "from 0 to the size, 16"),
        (0, -1, ValueError, "from 0 to the size, 16"),
    ],
)
def test_a_bad_copy_is_an_error_and_the_context_survives(ctx, start, valid, error, words):
    x, out = ctx.full(10, 1, gw.f32), np.zeros((32, 4), np.float32)
    with failing(ctx, error, match=words):
        copy_rows[1, 32](x, out, 16, np.full(32, start), np.full(32, valid))
    copy_rows[1, 32](x, out, 16, np.full(32, 8), np.full(32, 8))
    assert (out == [1, 1, 0, 0]).all()


# All three together.

STAGES = 3
TILE = gw.Layout.row_major(STAGES * 32, 32).swizzle(2, 3, 3)


@gw.kernel(checked=False)
def pipelined(a, b, out, mistake):
    """A (32, K) by (K, 32) product in four warps, with `b` transposed."""
    left, right = gw.shared(gw.f16, TILE), gw.shared(gw.f16, TILE)
    steps, lane, (down, across) = a.shape[1] // 32, gw.warp.rank, divmod(gw.block.rank // 32, 2)

    def fetch(step):
        row, column = gw.block.rank // 4, gw.block.rank % 4 * 8
        for tile, source in ((left, a), (right, b)):
            target = tile[step % STAGES * 32 + row, column:]
            gw.cuda.cp_async(target, source[row].ptr + 32 * step + column, valid=step < steps)
        if mistake != "no commit":
            gw.cuda.cp_async_commit()

    for step in range(STAGES - 1):
        fetch(step)
    totals = [(gw.f32(0),) * 4, (gw.f32(0),) * 4]
    for step in range(steps):
        if mistake == "early refill":
            fetch(step + STAGES - 1)
        gw.cuda.cp_async_wait(STAGES - 1 if mistake in ("short wait", "early refill") else STAGES - 2)
        if mistake != "no barrier":
            gw.barrier()
        if mistake != "early refill":
            fetch(step + STAGES - 1)
        for k in (0, 16):
            row, column = step % STAGES * 32 + lane % 16, k + lane // 16 * 8
            first = gw.cuda.ldmatrix(left[row + 16 * down, column:])
            second = gw.cuda.ldmatrix(right[row + 16 * across, column:])
            totals = [gw.cuda.mma(first, second[n::2], totals[n], gw.f16) for n in range(2)]
    for n, i in [(n, i) for n in range(2) for i in range(4)]:
        out[16 * down + lane // 4 + i // 2 * 8, 16 * across + 8 * n + lane % 4 * 2 + i % 2] = totals[n][i]


def operands(ctx):
    a, b = np.random.default_rng(3).integers(-3, 4, (2, 32, 160)).astype(np.float16)
    return ctx.tensor(a), ctx.tensor(b), np.zeros((32, 32), np.float32)


def test_a_pipelined_matmul(ctx):
    a, b, out = operands(ctx)
    pipelined[1, 128](a, b, out, None)
    np.testing.assert_array_equal(out, a.numpy().astype(np.float32) @ b.numpy().T)
    assert "vote" not in assert_assembles(pipelined, a, b, out, None)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no commit", r"(?s)A copy to .*`left`.* may not have finished.*starts a copy to it.*reads it"),
        ("short wait", "may not have finished"),
        ("no barrier", r"(?s)waits for its copy to it.*reads it.*Call `gw.barrier\(\)`"),
        ("early refill", r"(?s)reads it.*starts a copy to it.*before the loop comes round"),
    ],
)
def test_the_checker_finds_a_pipeline_that_is_out_of_step(checker, mistake, words):
    with failing(checker, gw.RaceError, match=words):
        pipelined[1, 128](*operands(checker), mistake)


@gw.kernel
def meddle(x, act):
    tile, i = gw.shared(gw.f32, (32, 4)), gw.thread_idx.x
    gw.cuda.cp_async(tile[i], x[i])
    gw.cuda.cp_async_commit()
    act(tile, x, i)
    gw.cuda.cp_async_wait()


def own_read(tile, x, i):
    print(tile[i, 3])


def own_write(tile, x, i):
    tile.view(gw.u8)[i, 15] = 1


def write_source(tile, x, i):
    x[i, 1] = 5


def half_waits(tile, x, i):
    if i < 16:
        gw.cuda.cp_async_wait()
    x[i, 0] = tile[i, 0]


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (own_read, r"A copy to `tile\[\d+, 3\]`"),
        (own_write, r"A copy to `tile\[\d+, 3\]`"),
        (write_source, r"writes `x\[0, 1\]` while a copy from it"),
        (half_waits, r"A copy to `tile\[31, 0\]`"),
    ],
)
def test_even_the_copying_thread_must_wait(checker, act, words):
    with failing(checker, gw.RaceError, match=words):
        meddle[2 - (act in (write_source, half_waits)), 32](checker.zeros((32, 4)), act)


def test_the_checker_checks_unchecked_views(checker):
    @gw.kernel(checked=False)
    def kernel(x, first):
        gw.cuda.cp_async(gw.shared(gw.f32, 8)[first:], x)

    with failing(checker, ValueError, match=r"destination of `gw.cuda.cp_async` is not aligned"):
        kernel[1, 1](checker.zeros(4), 1)
    with failing(checker, IndexError):
        kernel[1, 1](checker.zeros(4), 8)
    with failing(checker, gw.UninitializedError):
        kernel[1, 1](checker.empty(4, gw.f32), 0)


def use_mma(tile):
    return gw.cuda.mma((0, 0), (0,), (0, 0, 0, 0), gw.f16)


def use_ldmatrix(tile):
    return gw.cuda.ldmatrix(tile)


@gw.kernel
def use(instruction, lanes):
    tile = gw.shared(gw.f16, 8)
    tile.fill(0)
    gw.barrier()
    if gw.thread_idx.x < lanes:
        instruction(tile)


@pytest.mark.parametrize(("block", "lanes"), [(48, 48), (64, 48)])
@pytest.mark.parametrize("instruction", [use_mma, use_ldmatrix])
def test_all_the_lanes_must_take_part(checker, instruction, block, lanes):
    use[1, 64](instruction, 32)
    with failing(checker, gw.BarrierError, match="needs all 32 lanes of a warp, but only 16"):
        use[1, block](instruction, lanes)


@pytest.mark.parametrize(
    ("instruction", "target", "words"),
    [
        (use_mma, "cpu", "cannot run on cpu"),
        (use_ldmatrix, "check", 'Check it on "check:sm_89"'),
        (lambda t: gw.cuda.cp_async_commit(), "cuda:sm_75", "needs sm_80 or later, .* for sm_75"),
        (lambda t: gw.cuda.mma((0,) * 4, (0, 0), (0,) * 4, gw.f16), "check:sm_75", "needs sm_80"),
        (lambda t: gw.cuda.mma((0,) * 4, (0, 0), (0,) * 4, gw.f8e5m2), "cuda:sm_86", "needs sm_89"),
        (lambda t: gw.cuda.mma((0,) * 4, (0,), (0,) * 4, gw.f16), "cuda:sm_89", r"not \(4, 1, 4\)"),
        (lambda t: gw.cuda.mma((t[0], t[1]), (0,), (0,) * 4, gw.f16), "cuda:sm_89", "u32 registers as `a`, not f16"),
        (lambda t: gw.cuda.mma((0, 0), (0,), (0,) * 4, gw.f32), "cuda:sm_89", '"tf32"'),
        (lambda t: gw.cuda.ldmatrix(t[0]), "cuda:sm_89", "is a view such as"),
        (lambda t: gw.cuda.ldmatrix(t, 3), "cuda:sm_89", "1, 2 or 4, not 3"),
        (lambda t: gw.cuda.ldmatrix(gw.local(gw.f16, 8)), "cuda:sm_89", "in shared memory, not in local"),
        (lambda t: gw.cuda.cp_async(t, t), "cuda:sm_89", "must be in global memory"),
        (lambda t: gw.cuda.cp_async_wait(gw.thread_idx.x), "cuda:sm_89", "must be known while compiling"),
    ],
)
def test_misuse_is_a_compile_error(instruction, target, words):
    with pytest.raises(gw.CompileError, match=words):
        use.compile(instruction, 32, target=target)


def test_only_a_kernel_that_needs_a_newer_ptx_gets_it():
    words, c = np.zeros((1, 16, 8), np.uint32), np.zeros((1, 16, 8), np.float32)
    assert ".version 7.8" in multiply.compile(words, words, c, gw.f16, 2, target="cuda:sm_89").code
    assert ".version 8.4" in multiply.compile(words, words, c, gw.f8e4m3, 2, target="cuda:sm_89").code
