"""A scope's `copy` and `fill`."""

import numpy as np
import pytest

import gridwork as gw


@gw.kernel
def copy(scope, dst, src, fill):
    scope.copy(dst, src, fill)


def numbers(shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) % 100 + 1).reshape(shape).astype(dtype)


@pytest.mark.parametrize(
    ("scope", "launch"),
    [(gw.thread, (1, 1)), (gw.warp, (1, 20)), (gw.block.warps(1, 2), (1, 70)), (gw.block, (1, 70)), (gw.grid, (3, 40))],
    ids=str,
)
def test_a_smaller_source_is_padded(ctx, scope, launch):
    for big, small in [((9, 24), (9, 24)), ((9, 24), (4, 13)), ((3, 301), (3, 2)), ((2, 2), (0, 2))]:
        whole, src = np.zeros((big[0] + 1, big[1] + 8), np.float16), numbers((12, 320), np.float16)
        dst, src = whole[: big[0], : big[1]], src[: small[0], : small[1]]
        copy[launch](scope, dst, src, -1)
        padding = [(0, a - b) for a, b in zip(big, small, strict=True)]
        np.testing.assert_array_equal(dst, np.pad(src, padding, constant_values=-1))
        assert np.count_nonzero(whole) == dst.size


@pytest.mark.parametrize(
    "src",
    [numbers(()), numbers(1001)[1:], numbers((5, 7, 3)), numbers((6, 10), np.int8)[::-1, ::2], numbers((8, 16)).T],
    ids=lambda src: str(src.shape),
)
def test_any_rank_strides_and_type(ctx, src):
    dst = np.zeros(src.shape, np.float32)
    copy[1, 64](gw.block, dst, src, None)
    np.testing.assert_array_equal(dst, src)


def test_a_ragged_tile_through_swizzled_shared_memory(ctx):
    @gw.kernel
    def double_and_transpose(x, out):
        staged, (col, row, _) = gw.shared(gw.f32, gw.Layout.row_major(32, 32).swizzle(3, 2, 3)), gw.block_idx
        gw.block.copy(staged, 2 * x.tile((32, 32), (row, col)), fill=0)
        gw.block.copy(out.tile((32, 32), (col, row)), staged.T)

    x, out = numbers((40, 50)), np.ones((64, 64), np.float32)
    double_and_transpose[(2, 2), 128](x, out)
    np.testing.assert_array_equal(out, np.pad(2 * x.T, [(0, 14), (0, 24)]))


@pytest.mark.parametrize("layout", [gw.Layout.row_major(16, 32), gw.Layout.row_major(16, 32).swizzle(2, 3, 3)], ids=str)
def test_a_gpu_copies_into_shared_memory_asynchronously(ctx, layout):
    @gw.kernel
    def through_shared(x, out):
        staged = gw.shared(gw.f16, layout)
        gw.block.copy(staged, x, fill=-1)
        gw.block.copy(out, staged)

    ctx = gw.DeviceContext("check:sm_89") if ctx.device.kind == "check" else ctx
    for first in (0, 3):
        x, out = numbers((10, 40), np.float16)[:, first : first + 29], np.zeros((16, 32), np.float16)
        through_shared[1, 32, ctx](x, out)
        np.testing.assert_array_equal(out, np.pad(x, [(0, 6), (0, 3)], constant_values=-1))
    assert ("cp_async" in through_shared.specializations[0].ir) == (ctx.device.kind in ("cuda", "check"))


def test_fill_and_copy_of_structs(ctx):
    @gw.kernel
    def spread(first, second):
        gw.block.fill(first, (3, 0.5))
        gw.block.copy(second, first[::-1])

    first, second = (np.zeros(70, np.dtype([("n", "i4"), ("x", "f4")])) for _ in range(2))
    spread[1, 64](first, second)
    assert second.tolist() == [(3, 0.5)] * 70


def test_it_moves_16_bytes_at_a_time():
    x = numbers((8, 64), np.float16)
    code = copy.compile(gw.block, x, x, 0, target="cuda:sm_89").code
    assert "ld.global.v4.b32" in code and "st.global.v4.b32" in code


@pytest.mark.parametrize(("shape", "fill"), [((3, 4), None), ((5, 4), 0)])
def test_shapes_that_do_not_fit_are_named(ctx, shape, fill):
    dst = np.zeros((4, 4), np.float32)
    with pytest.raises(ValueError, match=rf"\({shape[0]}, 4\) cannot be copied to one of shape \(4, 4\)"):
        copy[1, 64](gw.block, dst, numbers(shape), fill)
    assert not dst.any()


def early(x):
    if gw.thread_idx.x > len(x):
        return
    gw.block.fill(x, 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gw.block.copy(x, 1), "use `fill`"),
        (lambda x: gw.block.copy(x + 1, x), "tensor in memory"),
        (lambda x: gw.block.copy(x, x[0]), "cannot be copied"),
        (lambda x: gw.block.fill(x, "a"), "number"),
        (early, "share would be skipped"),
    ],
)
def test_a_wrong_call_is_explained(call, words):
    with pytest.raises(gw.CompileError, match=words):
        gw.kernel(call).compile(numbers((4, 4)), target="cpu")
