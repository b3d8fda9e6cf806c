"""The first `bf16` matmul of a process, from call to result: with empty caches, and then with full ones.

python benchmarks/first_matmul.py
"""

import os
import subprocess
import sys
import tempfile
import time

import gridwork as gw
from gridwork.jit import lowering


@gw.kernel
def multiply(a, b, out):
    gw.grid.matmul(a, b, out)


def main(where):
    frontend, evaluate = [], lowering.evaluate_kernel

    def timed(*args):
        start = time.perf_counter()
        evaluate(*args)
        frontend.append(time.perf_counter() - start)

    lowering.evaluate_kernel, ctx = timed, gw.DeviceContext()
    a, b, out = (ctx.zeros((2048, 2048), gw.bf16) for _ in range(3))
    ctx.synchronize()
    start = time.perf_counter()
    gw.ops.matmul(a, b, out) if where == "host" else multiply[gw.AUTO, 256](a, b, out)
    ctx.synchronize()
    print(f"{where}: {time.perf_counter() - start:.3f} s, of which {sum(frontend):.2f} s in the frontend")
    for _ in ("until the launcher is native", "timed"):
        start = time.perf_counter()
        for _ in range(50):
            gw.ops.matmul(a, b, out) if where == "host" else multiply[gw.AUTO, 256](a, b, out)
    print(f"Each later call takes {(time.perf_counter() - start) / 50 * 1e6:.0f} µs of the host's time")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(main(sys.argv[1]))
    for place in ("host", "kernel"):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"GRIDWORK_CACHE_DIR": f"{folder}/gridwork", "CUDA_CACHE_PATH": f"{folder}/driver"}
            for state in ("Cold", "Warm", "Warm again"):
                print(state, end=", ", flush=True)
                subprocess.run([sys.executable, __file__, place], env=os.environ | caches, check=True)
