"""What must not grow: compilations with sizes, launch time with bytes, and compile time faster than length.

python benchmarks/scaling.py [--device cpu]
"""

import argparse
import importlib.util
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from suite import kernels

import gridwork as gw

STEPS = {
    "arithmetic": "v = v * {k}.5 + x[(i + {k}) % len(x)]",
    "stores": "out[i + {k}] += v * x[i + {k}]",
    "branches": "if v > x[i + {k}]:\n    v = v * 0.5 - {k}\nelse:\n    out[i] = v",
    "loops": "for j in range(n):\n    v += x[i + j] * {k}",
    "barriers": "s[t] = v + {k}\ngw.barrier()\nv = s[(t + {k}) % 256]\ngw.barrier()",
    "elifs": "elif gw.i32(v) == {k}:\n    v = v * {k}.5 + x[i + {k}]",
}
HEAD = """import gridwork as gw

@gw.kernel
def long(x, out, n):
    i, t, s = gw.global_idx.x, gw.thread_idx.x, gw.shared(gw.f32, 256)
    v = x[i]
"""


def many_sizes(ctx):
    saxpy = gw.kernel(kernels.saxpy)
    for n in np.unique(np.geomspace(1, 10**7, 250).astype(int))[:200].tolist():
        x, y = ctx.full(n, 1.0), ctx.zeros(n)
        saxpy[gw.ceildiv(n, 256), 256](2.0, x, y)
        assert (y.numpy() == 2).all()
    print(f"200 sizes: {len(saxpy.specializations)} compilation")


@gw.kernel
def touch_ends(x):
    x[0] = x[-1] = 1


def large_launch(ctx):
    for size in (4 * 10**3, 4 * 10**9):
        x = np.zeros(size // 4, np.float32) if ctx.device.kind == "cpu" else ctx.empty(size // 4)
        touch_ends[1, 1, ctx](x)
        ctx.synchronize()
        tracemalloc.start()
        touch_ends[1, 1, ctx](x)
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.perf_counter()
        for _ in range(100):
            touch_ends[1, 1, ctx](x)
            ctx.synchronize()
        micros = (time.perf_counter() - start) * 1e4
        assert x[0] == x[-1] == 1
        print(f"A launch on {size:,} bytes: {micros:.0f} µs with the wait, and {allocated:,} bytes allocated")


def first_launch_seconds(ctx, step, count, folder):
    """From the call to the result, for a kernel that no cache has seen."""
    path = Path(folder, f"long{time.time_ns()}.py")
    body = "\n".join(step.format(k=k + 1) for k in range(count)) + f"\nout[i] = v + {time.time_ns() % 10**6}"
    body = "if n < 0:\n    v = 0.0\n" * step.startswith("elif") + body
    path.write_text(HEAD + "".join(f"    {line}\n" for line in body.splitlines()))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    x, out = ctx.zeros(4096), ctx.zeros(4096)
    start = time.perf_counter()
    module.long[1, 256](x, out, 2)
    ctx.synchronize()
    return time.perf_counter() - start


def long_kernels(ctx, folder, short):
    for name, step in STEPS.items():
        counts = (short * 3 // 2, 15 * short) if name == "elifs" else (short, 10 * short)
        a, b = (min(first_launch_seconds(ctx, step, n, folder) for _ in range(2)) for n in counts)
        print(f"Compiling {counts[0]} and {counts[1]} {name}: {a:.2f} s and {b:.2f} s, {b / a:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=20, help="the length of the shorter kernel")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GRIDWORK_CACHE_DIR"] = scratch
        context = gw.DeviceContext(options.device)
        print(context.device.name)
        many_sizes(context)
        large_launch(context)
        long_kernels(context, scratch, options.steps)
