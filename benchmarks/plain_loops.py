"""Kernels as a newcomer writes them, on the CPU beside Numba: a thread for each result, and no shape compiled in.

python benchmarks/plain_loops.py [--save]

Each program is one function of a result's indices, which a kernel and Numba's `prange` loop both call.
"""

import argparse
import math
import os
import statistics
import time

os.environ.update(GRIDWORK_CPU_THREADS="1", NUMBA_NUM_THREADS="1")

import numba
import numpy as np
import stored

import gridwork as gw

ROUNDS = 15
METHOD = (
    "Both call the same Python for each result. Blocks are 256 threads, or 16 by 16 with the first index along x, as "
    "in Numba's CUDA manual. Checks are on, and Numba has `prange` and `fastmath`. Each has one thread, and each time "
    f"is the least processor time of {ROUNDS} rounds, taken in turns."
)
NOTES = "No pass was tuned on these. Numba reorders a sum along a row, which gridwork does not."
f32, random = np.float32, np.random.default_rng(0)


def most_similar(i, x, others, out):
    best = f32(-1)
    for j in range(len(others)):
        dot = f32(0)
        for k in range(x.shape[1]):
            dot += x[i, k] * others[j, k]
        best = max(best, dot)
    out[i] = best


def standardise_rows(i, x, _, out):
    total = squares = f32(0)
    for k in range(x.shape[1]):
        total += x[i, k]
        squares += x[i, k] * x[i, k]
    mean = total / f32(x.shape[1])
    scale = f32(1) / f32(math.sqrt(squares / f32(x.shape[1]) - mean * mean))
    for k in range(x.shape[1]):
        out[i, k] = (x[i, k] - mean) * scale


def worst_drawdown(i, prices, _, out):
    peak, worst = prices[i, 0], f32(0)
    for day in range(prices.shape[1]):
        peak = max(peak, prices[i, day])
        worst = max(worst, peak - prices[i, day])
    out[i] = worst


def logistic_score(i, x, weights, out):
    total = f32(0)
    for k in range(len(weights)):
        total += x[i, k] * weights[k]
    out[i] = f32(1) / (f32(1) + f32(math.exp(-total)))


def rotate_points(i, points, matrix, out):
    for row in range(3):
        out[i, row] = matrix[row, 0] * points[i, 0] + matrix[row, 1] * points[i, 1] + matrix[row, 2] * points[i, 2]


def moving_average(i, x, _, out):
    total, first = f32(0), max(i - 20, 0)
    for k in range(first, i + 1):
        total += x[k]
    out[i] = total / f32(i + 1 - first)


def blend_images(i, j, top, below, out):
    alpha = f32(top[i, j, 3]) / f32(255)
    for channel in range(3):
        out[i, j, channel] = f32(top[i, j, channel]) * alpha + f32(below[i, j, channel]) * (f32(1) - alpha)


def sobel(i, j, x, _, out):
    up, down, left, right = max(i - 1, 0), min(i + 1, len(x) - 1), max(j - 1, 0), min(j + 1, x.shape[1] - 1)
    across = x[up, right] + f32(2) * x[i, right] + x[down, right] - x[up, left] - f32(2) * x[i, left] - x[down, left]
    along = x[down, left] + f32(2) * x[down, j] + x[down, right] - x[up, left] - f32(2) * x[up, j] - x[up, right]
    out[i, j] = math.sqrt(across * across + along * along)


def wave_step(i, j, now, before, out):
    height, width = out.shape
    around = now[(i + 1) % height, j] + now[(i - 1) % height, j] + now[i, (j + 1) % width] + now[i, (j - 1) % width]
    out[i, j] = f32(1.6) * now[i, j] - before[i, j] + f32(0.1) * around


def manhattan_distances(i, j, a, b, out):
    total = f32(0)
    for k in range(a.shape[1]):
        total += abs(a[i, k] - b[j, k])
    out[i, j] = total


def floats(*shape):
    return random.random(shape, f32)


def pixels(*shape):
    return random.integers(0, 256, shape, np.uint8)


PROGRAMS = {
    most_similar: lambda: (floats(10000, 72), floats(40, 72), floats(10000)),
    standardise_rows: lambda: (floats(5000, 300), floats(1), floats(5000, 300)),
    worst_drawdown: lambda: (floats(8000, 252), floats(1), floats(8000)),
    logistic_score: lambda: (floats(50000, 30), floats(30) - 0.5, floats(50000)),
    rotate_points: lambda: (floats(400000, 3), floats(3, 3), floats(400000, 3)),
    moving_average: lambda: (floats(300000), floats(1), floats(300000)),
    blend_images: lambda: (pixels(720, 1280, 4), pixels(720, 1280, 3), pixels(720, 1280, 3)),
    sobel: lambda: (floats(900, 1100), floats(1), floats(900, 1100)),
    wave_step: lambda: (floats(750, 750), floats(750, 750), floats(750, 750)),
    manhattan_distances: lambda: (floats(600, 20), floats(700, 20), floats(600, 700)),
}


@gw.kernel
def each_row(body, a, b, out):
    if (i := gw.global_idx.x) < len(out):
        body(i, a, b, out)


@gw.kernel
def each_cell(body, a, b, out):
    i, j = gw.global_idx.x, gw.global_idx.y
    if i < out.shape[0] and j < out.shape[1]:
        body(i, j, a, b, out)


def contenders(body, out):
    inlined, (rows, *others) = numba.njit(inline="always", fastmath=True)(body), out.shape

    def rows_by_numba(a, b, out):
        for i in numba.prange(len(out)):
            inlined(i, a, b, out)

    def cells_by_numba(a, b, out):
        for i in numba.prange(len(out)):
            for j in range(out.shape[1]):
                inlined(i, j, a, b, out)

    if body.__code__.co_argcount == 4:
        launch, loop = each_row[gw.ceildiv(rows, 256), 256], rows_by_numba
    else:
        launch, loop = each_cell[(gw.ceildiv(rows, 16), gw.ceildiv(others[0], 16)), (16, 16)], cells_by_numba
    return lambda *arrays: launch(body, *arrays), numba.njit(parallel=True, fastmath=True)(loop)


def milliseconds(work, arrays):
    start = time.process_time()
    work(*arrays)
    return (time.process_time() - start) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    options, ratios = parser.parse_args(), []
    table = [["Program", "gridwork, ms", "Numba, ms", "Numba / gridwork"]]
    with gw.DeviceContext("cpu") as ctx:
        for body, make in PROGRAMS.items():
            *inputs, out = arrays = make()
            ours, theirs = both = contenders(body, out)
            ours(*arrays)
            theirs(*inputs, expected := np.empty_like(out))
            np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1 if out.dtype == np.uint8 else 1e-3)
            times = np.min([[milliseconds(work, arrays) for work in both] for _ in range(ROUNDS)], 0)
            ratios.append(times[1] / times[0])
            table.append([body.__name__, *(f"{figure:.2f}" for figure in (*times, ratios[-1]))])
    table.append(["geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
    for name, *figures in table:
        print(f"{name:22}", *(f"{figure:>17}" for figure in figures))
    if options.save:
        title, command = "Plain loops, on the CPU", "python benchmarks/plain_loops.py"
        stored.save("plain_loops", stored.Result(title, ctx.device.name, METHOD, table, command, NOTES, table[0][3:]))


if __name__ == "__main__":
    main()
