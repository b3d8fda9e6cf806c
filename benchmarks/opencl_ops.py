"""The built-in ops and the collectives on OpenCL: beside their references there, and beside the CUDA target.

python benchmarks/opencl_ops.py [WORD]    # Only the cases whose names have that word.

Times are by the host's clock, for batches of calls, so that both runtimes are timed alike.
"""

import math
import statistics
import sys
import time

import numpy as np

import gridwork as gw

ROUNDS, CALLS = 5, 10


@gw.kernel(checked=False)
def sums(scope, x, out):
    total = scope.sum(x[gw.global_idx.x])
    if scope.rank == 0:
        out[scope.index] = total


def collective(scope):
    def run(x):
        out = x.ctx.empty(len(x) // (32 if scope is gw.warp else 256), x.dtype)
        sums[len(x) // 256, 256](scope, x, out)
        return out

    return run


def cases():
    random, ops = np.random.default_rng(0), gw.ops
    x = random.standard_normal((32768, 4096), np.float32)
    keys, indices = random.integers(-(2**31), 2**31, 1 << 24, np.int32), np.arange(1 << 24, dtype=np.int32)
    return [
        ("add", ops.add, x, x[::-1].copy()),
        ("add of 256", ops.add, x[0, :256], x[1, :256]),
        ("exp", ops.exp, x),
        ("sum", ops.sum, x),
        ("warp.sum", collective(gw.warp), x.ravel()),
        ("block.sum", collective(gw.block), x.ravel()),
        ("softmax of rows", ops.softmax, x),
        ("softmax of 4 rows", ops.softmax, x.reshape(4, -1)),
        ("cumsum", ops.cumsum, x.ravel()),
        ("cumsum of rows", ops.cumsum, x, 1),
        ("sort_pairs", ops.sort_pairs, keys, indices),
        ("sort", ops.sort, keys),
        ("fft", ops.fft, x.view(np.complex64).reshape(-1, 1024)),
        ("matmul 4096", ops.matmul, x[:4096], x[4096:8192]),
        ("matmul 256x256x65536", ops.matmul, x[:4096].reshape(256, -1), x[4096:8192].reshape(-1, 256)),
    ]


def measure(ctx, function, args):
    """The milliseconds of a call, its result, and whether an op ran its reference."""
    with ctx:
        args = [ctx.tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        result, times = function(*args), []
        for _ in range(1 + ROUNDS):  # Launches become native in the first.
            ctx.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                function(*args)
            ctx.synchronize()
            times.append((time.perf_counter() - start) * 1000 / CALLS)
        is_reference = not hasattr(function, "explain") or function.explain(*args).chosen == "reference"
    return statistics.median(times[1:]), (result[-1] if isinstance(result, tuple) else result).numpy(), is_reference


def compare(name, op, *args):
    ours, found, is_reference = measure(gw.DeviceContext("opencl:0"), op, args)
    reference = cuda = math.nan
    if not is_reference:
        reference = measure(gw.DeviceContext("opencl:0"), op.reference, args)[0]
    if any(device.kind == "cuda" for device in gw.devices()):
        cuda, expected, _ = measure(gw.DeviceContext("cuda"), op, args)
        tolerance = 0 if found.dtype.kind == "i" else 1e-3 * abs(expected).max()
        assert abs(found - expected).max() <= tolerance, f"{name} differs"
    print(f"{name:21} {ours:8.3f} ms; the reference {reference:8.3f}; CUDA target {cuda:8.3f}, {ours / cuda:5.2f}x")


if __name__ == "__main__":
    print(gw.DeviceContext("opencl:0").device.name)
    for case in cases():
        if "".join(sys.argv[1:]) in case[0]:
            compare(*case)
