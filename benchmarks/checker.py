"""Time the check device beside Numba's CUDA simulator, and measure how its time and memory grow.

python benchmarks/checker.py [--only NAME ...]
"""

import argparse
import inspect
import os
import re
import statistics
import time
import tracemalloc

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from suite import cases, kernels, peers
from suite.cases import CASES

import gridwork as gw

console = Console(width=120)
ctx = gw.DeviceContext("check")

# Each takes the simulator a second or a few.
SIZES = {
    **{"saxpy": 2**14, "stencil": 128, "transpose": 64, "reduction": 2048, "histogram": 2**16, "naive_matmul": 64},
    **{"tiled_matmul": 40, "nbody": 512, "mandelbrot": 96, "gelu": 2**14, "spmv": 2**13},
}
# The simulator runs plain Python, so the suite's own kernels serve once they are spelt in Numba's way.
NUMBA_SPELLINGS = {
    r"gw\.global_idx\.(\w)": r"(cuda.blockIdx.\1 * cuda.blockDim.\1 + cuda.threadIdx.\1)",
    r"gw\.(thread|block|grid)_(idx|dim)": lambda match: f"cuda.{match[1]}{match[2].title()}",
    r": gw\.Tensor\[.*?\]": "",
    r"\), gw\.shared": "), \\\\\n gw.shared",  # It tells shared arrays apart by their line.
    r"gw\.shared\(gw\.([fi])32, ": lambda match: f"cuda.shared.array(dtype=np.dtype('{match[1]}4'), shape=",
    r"gw\.barrier": "cuda.syncthreads",
    r"gw\.atomic": "cuda.atomic",
    r"gw\.rsqrt": "1 / math.sqrt",
}


def simulated(name):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    from numba import cuda

    source = inspect.getsource(getattr(kernels, name))
    for pattern, spelling in NUMBA_SPELLINGS.items():
        source = re.sub(pattern, spelling, source)
    names = {**vars(kernels), "cuda": cuda, "np": np}
    exec(source, names)
    return cuda.jit(names[name])


def seconds(launch, *arguments):
    """Of processor time. Both hold Python's lock throughout, so this is what an idle machine would take."""
    start = time.process_time()
    launch(*arguments)
    return time.process_time() - start


def time_case(case, launch):
    ((_, _, _, arguments, *_),), outputs = peers.placed(case, np.copy)
    taken = seconds(launch, *arguments)
    case.verify(*outputs)
    return taken


def compare(name, case):
    ((_, grid, block, *_),) = case.launches
    """The simulator's seconds, and the checker's once the kernel is compiled."""
    theirs = min(time_case(case, simulated(name)[grid, block]) for _ in range(2))
    launch = gw.kernel(getattr(kernels, name))[grid, block, ctx]
    return theirs, min(time_case(case, launch) for _ in range(6))


def beside_the_simulator(names):
    table, ratios = Table("Kernel", box=box.MARKDOWN), []
    for heading in ("Size", "Simulator, ms", "check, ms", "Ratio", "Tiny size", "Ratio there"):
        table.add_column(heading, justify="right")
    for name in names:
        case, tiny = getattr(cases, name)(SIZES[name], np.random.default_rng(0)), CASES[name]("tiny")
        (theirs, ours), tiny_times = compare(name, case), compare(name, tiny)
        ratios.append((theirs / ours, tiny_times[0] / tiny_times[1]))
        ratio, tiny_ratio = (f"{ratio:.0f}" for ratio in ratios[-1])
        table.add_row(name, case.size, f"{theirs * 1000:.0f}", f"{ours * 1000:.2f}", ratio, tiny.size, tiny_ratio)
    mean, tiny_mean = (f"{statistics.geometric_mean(column):.0f}" for column in zip(*ratios, strict=True))
    table.add_row("geometric mean", "", "", "", mean, "", tiny_mean)
    console.print(table)


@gw.kernel
def repeated_saxpy(x, y, passes):
    for _ in range(passes):
        kernels.saxpy(2.5, x, y)


def growth():
    table = Table(box=box.MARKDOWN)
    for heading in ("Threads of saxpy", "Passes", "Seconds", "Checker's memory, MiB"):
        table.add_column(heading, justify="right")
    for threads, passes in [(2**20, 1), (2**20, 16), (2**22, 1)]:
        launch, (x, y) = repeated_saxpy[threads // 256, 256, ctx], np.ones((2, threads), np.float32)
        tracemalloc.start()
        launch(x, y, passes)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        table.add_row(f"{threads:,}", str(passes), f"{seconds(launch, x, y, passes):.2f}", f"{peak / 2**20:.0f}")
        assert (y == 1 + 5 * passes).all()
    console.print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SIZES), default=list(SIZES))
    beside_the_simulator(parser.parse_args().only)
    growth()
