"""What `gridwork doctor` runs: a small program for each thing that differs between devices and their drivers."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gridwork as gw

MARK = "gridwork doctor: "  # A driver may write to the same stream.
TESTS: dict[str, Callable[[gw.DeviceContext], str | None]] = {}  # Each gives why it was skipped, if it was.


def serve() -> None:
    """Run the tests that the command line names after the device."""
    for name in sys.argv[2:]:
        try:
            with gw.DeviceContext(sys.argv[1]) as ctx:
                reason = TESTS[name](ctx)
                ctx.synchronize()
            result = ("skipped", reason) if reason else ("passed", "")
        except Exception as error:
            result = "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        print(MARK + json.dumps(result), flush=True)


def _test(function: Any) -> Any:
    return TESTS.setdefault(function.__name__, function)


def _numbers(shape: Any, dtype: Any, least: int = -4, most: int = 4) -> Any:
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(least, most + 1, shape).astype(dtype)


@gw.kernel
def _apply(function: Any, x: Any, out: Any) -> None:
    if (i := gw.global_idx.x) < len(x):
        for k, result in enumerate(function(x[i])):
            out[k, i] = result


def _like_numpy(function: Callable[[Any], tuple[Any, ...]], x: Any, tolerance: float = 0) -> None:
    expected = np.array(function(x), x.dtype)
    _apply[gw.ceildiv(len(x), 128), 128](function, x, out := np.zeros_like(expected))
    assert_allclose(out, expected, tolerance, tolerance) if tolerance else assert_array_equal(out, expected)


@_test
def memory(ctx: gw.DeviceContext) -> None:
    x, start = _numbers((300, 70), np.int16), ctx.record()
    on_device = ctx.tensor(x)
    on_device[5:9] = 7
    x[5:9] = 7
    assert_array_equal(on_device.T[::2].numpy(), x.T[::2])
    assert start.elapsed_ms(ctx.record()) > 0, "Events measure no time."


@_test
def integers(ctx: gw.DeviceContext) -> None:
    x = _numbers(1000, np.int64, -(2**62), 2**62)
    _like_numpy(lambda n: (n * n, n // (n >> 40 | 1), n % -1001, n >> (n & 63), np.int8(n), np.uint32(n) // 7), x)


@_test
def floats(ctx: gw.DeviceContext) -> None:
    for dtype, tolerance in ((np.float32, 1e-6), (np.float64, 1e-14)):
        x = np.append(np.linspace(0.01, 30, 997), [np.inf, np.nan]).astype(dtype)
        _like_numpy(lambda x: (3 / x, np.sqrt(x), np.exp(-x), np.log(x), np.tanh(x), np.floor(x)), x, tolerance)


@_test
def narrow_floats(ctx: gw.DeviceContext) -> None:
    x = np.linspace(-400, 400, 1001, dtype=np.float32) ** 3 / 160_000
    for dtype in (gw.f16, gw.bf16, gw.f8e4m3):
        assert_array_equal(
            ctx.tensor(x).astype(dtype).numpy().astype(np.float32), x.astype(dtype.dtype).astype(x.dtype)
        )


@_test
def warps(ctx: gw.DeviceContext) -> None:
    @gw.kernel
    def exchange(out: Any) -> None:
        t = gw.thread_idx.x
        out[0, t], out[1, t], out[2, t] = gw.warp.shuffle(t, t + 1), gw.warp.ballot(t % 2), gw.warp.shuffle(t, 5)
        if t % 32 < 20:
            return
        out[3, t] = gw.warp.sum(1)

    exchange[1, 128](out := np.zeros((4, 128), np.int64))
    first, lane = np.arange(128) & -32, np.arange(128) % 32
    assert_array_equal(out, [first + (lane + 1) % 32, [0xAAAAAAAA] * 128, first + 5, 12 * (lane >= 20)])


@_test
def blocks(ctx: gw.DeviceContext) -> None:
    @gw.kernel
    def mirror(x: Any, out: Any) -> None:
        held, row, t = gw.shared(x.dtype, 200), gw.block_idx.x, gw.thread_idx.x
        held[t] = x[row, t]
        gw.barrier()
        out[row, t] = held[199 - t] + gw.block.sum(x[row, t])

    mirror[50, 200](x := _numbers((50, 200), np.float32), out := np.zeros_like(x))
    assert_array_equal(out, x[:, ::-1] + x.sum(axis=1, keepdims=True))


@_test
def atomics(ctx: gw.DeviceContext) -> None:
    @gw.kernel
    def tally(x: Any, counts: Any, sums: Any) -> None:
        for i in gw.grid.range(len(x)):
            gw.atomic.add(counts, x[i], 1)
            gw.atomic.add(sums, x[i], 0.5)

    x, counts, sums = _numbers(100_000, np.int32, 0, 15), np.zeros(16, np.int32), np.zeros(16, np.float32)
    tally[gw.AUTO, 128](x, counts, sums)
    assert_array_equal([counts, 2 * sums], [np.bincount(x)] * 2)


@_test
def grid_barrier(ctx: gw.DeviceContext) -> str | None:
    if "grid_sync" not in ctx.device.features:
        return "The device has none."

    @gw.kernel
    def rotate(x: Any, turns: int) -> None:
        for turn in range(turns):
            for i in gw.grid.range(x.shape[1]):
                x[~turn & 1, i] = x[turn & 1, (i + 4099) % x.shape[1]] + 1
            gw.grid.sync()

    x = _numbers((2, 50_000), np.int32, 0, 10**6)
    expected = np.roll(x[0], -40 * 4099) + 40
    rotate[gw.AUTO, 64](x, 40)
    assert_array_equal(x[0], expected)
    return None


@_test
def bounds_checks(ctx: gw.DeviceContext) -> None:
    @gw.kernel
    def overrun(x: Any) -> None:
        x[gw.thread_idx.x] = 1

    x = ctx.zeros(64)
    with np.testing.assert_raises(IndexError):
        overrun[1, 64](x[:60])
        ctx.synchronize()
    assert_array_equal(x.numpy(), np.arange(64) < 60)


@_test
def matmul(ctx: gw.DeviceContext) -> None:
    for dtype in (gw.f32, gw.f16):
        a, b = _numbers((200, 136), np.float32), _numbers((136, 72), np.float32)
        assert_array_equal(gw.ops.matmul(ctx.tensor(a, dtype), ctx.tensor(b, dtype), dtype=gw.f32).numpy(), a @ b)


@_test
def long_f8_sums(ctx: gw.DeviceContext) -> str | None:
    if "tensor_cores" not in ctx.device.features:
        return "The device has no tensor cores."
    a = np.random.default_rng(0).uniform(0.5, 2, (128, 16384)).astype(gw.f8e4m3.dtype)
    on_device, exact = ctx.tensor(a), a.astype(np.float64)
    assert_allclose((on_device @ on_device.T).numpy(), exact @ exact.T, 1e-3)
    return None


@_test
def tiles(ctx: gw.DeviceContext) -> None:
    @gw.kernel
    def product(a: Any, b: Any, out: Any) -> None:
        def fetch(k: int) -> Any:
            return gw.block.load(a[:, k:], (64, 32)), gw.block.load(b[:, k:], (32, 32))

        total = gw.block.zeros((64, 32))
        for _, (left, right) in gw.block.pipeline(range(0, a.shape[1], 32), fetch):
            total += left @ right.T
        gw.block.store(out, total)

    a, b = _numbers((60, 200), np.float16), _numbers((32, 200), np.float16)
    product[1, 128](a, b, out := np.zeros((60, 32), np.float32))
    assert_array_equal(out, a.astype(np.float32) @ b.T)


@_test
def reductions(ctx: gw.DeviceContext) -> None:
    on_device = ctx.tensor(x := _numbers(1_000_003, np.int32))
    assert_array_equal(gw.ops.sum(on_device).numpy(), x.sum())
    assert_array_equal(gw.ops.cumsum(on_device).numpy(), x.cumsum())


@_test
def sort(ctx: gw.DeviceContext) -> None:
    x = _numbers(100_003, np.int32, -(10**9), 10**9)
    assert_array_equal(gw.ops.sort(ctx.tensor(x)).numpy(), np.sort(x))
