"""A package beside the same kernels compiled on the spot, and the wait for its first launch in a fresh process.

python benchmarks/packages.py
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gridwork as gw

N = gw.Dim("N")
Matrix = gw.Tensor[gw.f32, N, N]
FIRST_LAUNCH = """
import sys, time, numpy as np, gridwork as gw
x = np.ones(1000, np.float32)
times = [time.perf_counter()]
package = gw.load(sys.argv[1])
times.append(time.perf_counter())
package.saxpy[4, 256](2, x, x)
print(*np.diff([*times, time.perf_counter()]) * 1000)
assert x[999] == 3
"""


@gw.kernel
def saxpy(a: gw.f32, x: gw.Tensor[gw.f32, N], y: gw.Tensor[gw.f32, N]):
    i = gw.global_idx.x
    if i < len(x):
        y[i] += a * x[i]


@gw.kernel
def stencil(x: Matrix, out: Matrix):
    row, col = gw.global_idx.y, gw.global_idx.x
    if 0 < row < len(x) - 1 and 0 < col < len(x) - 1:
        out[row, col] = 0.25 * (x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1])


@gw.kernel
def tiled_matmul(a: Matrix, b: Matrix, out: Matrix):
    left, right = gw.shared(gw.f32, (16, 16)), gw.shared(gw.f32, (16, 16))
    x, y, total = gw.thread_idx.x, gw.thread_idx.y, 0.0
    for start in range(0, len(a), 16):
        left[y, x], right[y, x] = a[gw.global_idx.y, start + x], b[start + y, gw.global_idx.x]
        gw.barrier()
        for k in range(16):
            total += left[y, k] * right[k, x]
        gw.barrier()
    out[gw.global_idx.y, gw.global_idx.x] = total


def compare(ctx, package):
    random, is_gpu = np.random.default_rng(0), ctx.device.kind == "cuda"
    side, small = (8192, 2048) if is_gpu else (2048, 512)
    x, a = (ctx.tensor(random.random((n, n), np.float32)) for n in (side, small))
    for kernel, sizes, inputs, shape in [
        (saxpy, (x.size // 256, 256), (2.0, x.reshape(-1)), x.size),
        (saxpy, (x.size // 96 + 1, 96), (2.0, x.reshape(-1)), x.size),  # A block that it is not built for.
        (stencil, ((side // 16, side // 16), (16, 16)), (x,), x.shape),
        (tiled_matmul, ((small // 16, small // 16), (16, 16)), (a, a), a.shape),
    ]:
        outs = ctx.zeros(shape), ctx.zeros(shape)
        launches = [
            lambda chosen=chosen[sizes], args=(*inputs, out): chosen(*args)
            for chosen, out in zip((kernel, getattr(package, kernel.__name__)), outs, strict=True)
        ]
        for launch in launches:
            launch()
        np.testing.assert_allclose(*(out.numpy() for out in outs), rtol=1e-5)
        here, packaged = map(statistics.median, zip(*(map(gw.benchmark, launches) for _ in range(3)), strict=True))
        print(f"  {kernel.__name__:13} block {sizes[1]!s:9} {here:8.3f} ms; packaged {packaged / here:5.2f}x the time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.gwk")
        subprocess.run([sys.executable, "-m", "gridwork", "build", __file__, "-o", path], check=True)
        runs = [subprocess.check_output([sys.executable, "-c", FIRST_LAUNCH, path]).split() for _ in range(5)]
        loading, launching = np.median(np.array(runs, float), axis=0)
        print(f"On the CPU, loading takes {loading:.0f} ms, and the first launch {launching:.1f} ms")
        for device in gw.devices():
            if device.kind in ("cpu", "cuda"):
                print(device.name)
                with gw.DeviceContext(device) as context:
                    compare(context, gw.load(path))
