"""Times a seeded random sweep of cases beside PyTorch on a GPU, or beside the quicker of NumPy and PyTorch on the CPU.

Extents are log-uniform, so few are round. Tune on one seed, and report another.
"""

import argparse
import collections
import itertools
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import stored
import torch
from timing import on_gpu

import gridwork as gw

ROUNDS, WORST_SHOWN = 5, 12
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9, torch.complex128: 1e-9}


class Case(NamedTuple):
    name: str
    arguments: tuple  # PyTorch's tensors. Each contender gets its own kind of array over the same memory.
    ours: Callable
    torch: Callable
    numpy: Callable | None = None


class Draw(random.Random):
    device, sizes = "cpu", (10**3, 10**8)

    def log_uniform(self, least, most):
        return round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))

    def shape(self, least_rank=1, most_rank=4):
        size, rank = self.log_uniform(*self.sizes), self.randint(least_rank, most_rank)
        cuts = [0, *sorted(self.random() for _ in range(rank - 1)), 1]
        return tuple(max(round(size ** (cuts[at + 1] - cuts[at])), 2) for at in range(rank))

    def floats(self):
        return self.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16])

    def array(self, shape, dtype, may_be_strided=True):
        """Mostly row-major; otherwise with its axes in another order, or with gaps between its rows."""
        layout = self.choice(["dense"] * 3 + ["permuted", "gaps"]) if may_be_strided and len(shape) > 1 else "dense"
        order = self.sample(range(len(shape)), len(shape)) if layout == "permuted" else list(range(len(shape)))
        extents = [shape[axis] for axis in order]
        extents[-1] += 3 * (layout == "gaps")
        if dtype.is_floating_point or dtype.is_complex:
            whole = torch.randn(extents, dtype=dtype, device=self.device)
        else:
            whole = torch.randint(-(10**9), 10**9, extents, dtype=dtype, device=self.device)
        return whole[..., : shape[order[-1]]].permute(*map(order.index, range(len(shape))))


def describe(x):
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" + f" by {x.stride()}" * (not x.is_contiguous())


def expect_right(case, found):
    is_exact = not any(x.is_floating_point() or x.is_complex() for x in case.arguments)
    expected = case.torch(*case.arguments)
    mine, theirs = (x[0] if isinstance(x, tuple) else x for x in (found, expected))
    if theirs.dtype in (torch.float16, torch.bfloat16):  # PyTorch may round as it goes.
        theirs = case.torch(*(x.float() if x.is_floating_point() else x for x in case.arguments))
        theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    mine, tolerance = torch.from_dlpack(mine), 0 if is_exact else TOLERANCES.get(case.arguments[0].dtype, 1e-3)
    assert mine.shape == theirs.shape, f"{case.name} has the wrong shape"
    if mine.numel():
        assert (mine - theirs).abs().max() <= tolerance * max(theirs.abs().max(), 1), f"{case.name} is wrong"


def compare(case, ctx, clock):
    """The least milliseconds of ours, and of the quickest peer."""
    is_gpu = ctx.device.kind == "cuda"
    own = [gw.Tensor(x) for x in case.arguments]
    expect_right(case, case.ours(*own))
    contenders = [lambda: case.ours(*own), lambda: case.torch(*case.arguments)]
    if case.numpy and not is_gpu and all(x.dtype != torch.bfloat16 for x in case.arguments):
        arrays = [x.numpy() for x in case.arguments]
        contenders.append(lambda: case.numpy(*arrays))

    def on_cpu(work):
        work()  # So that each starts with the caches and the allocator as its own work leaves them.
        ctx.synchronize()
        start = clock()
        work()
        ctx.synchronize()
        return (clock() - start) * 1000

    for _ in range(40 if is_gpu or max(x.numel() for x in case.arguments) < 300_000 else 0):
        contenders[0]()  # Until its launches are native. That makes no difference to long work.
    times = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for work, found in zip(contenders, times, strict=True):
            if not found or found[0] < 4 * min(other[0] for other in times[1:]) or work is contenders[0]:
                found.append((on_gpu if is_gpu else on_cpu)(work))
    ours, *peers = map(min, times)
    return ours, min(peers)


def summary(ratios):
    table = [["Family", "Cases", "Geometric mean", "5th percentile", "Worst"]]
    for family, found in (*ratios.items(), ("All", list(itertools.chain(*ratios.values())))):
        figures = statistics.geometric_mean(found), np.percentile(found, 5), min(found)
        table.append([family, str(len(found)), *(f"{figure:.2f}" for figure in figures)])
    return table


def main(name, title, families, description):
    """`families` has a function from a `Draw` to a `Case` for each name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(families)}; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=40, help="for each family")
    parser.add_argument("--least", type=float, help="elements; by default 1e3 on a GPU and 1e5 on the CPU")
    parser.add_argument("--most", type=float, default=1e8, help="elements")
    parser.add_argument("--one-core", action="store_true", help="for a busy machine: one thread each, and CPU time")
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.families) - families.keys():
        parser.error(f"there is no family {min(unknown)!r}")
    if options.one_core:
        if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
            parser.error("--one-core needs OPENBLAS_NUM_THREADS=1, since NumPy has started its threads by now")
        os.environ["GRIDWORK_CPU_THREADS"] = "1"
        torch.set_num_threads(1)
    ctx, ratios, lines = gw.DeviceContext(), collections.defaultdict(list), []
    is_gpu = ctx.device.kind == "cuda"
    sizes = options.least or (1e3 if is_gpu else 1e5), options.most
    for family in options.families or families:
        for number in range(options.cases):
            draw = Draw(f"{options.seed} {family} {number}")
            draw.device, draw.sizes = "cuda" if is_gpu else "cpu", sizes
            torch.manual_seed(draw.getrandbits(32))
            case = families[family](draw)
            with ctx:
                ours, theirs = compare(case, ctx, time.process_time if options.one_core else time.perf_counter)
            ratios[family].append(theirs / ours)
            label = f"{case.name} of {', '.join(map(describe, case.arguments))}"
            lines.append((theirs / ours, f"{theirs / ours:6.2f}x {ours:9.3f} ms  {label}"))
            print(lines[-1][1], flush=True)
    print("\nThe worst:", *(line for _, line in sorted(lines)[:WORST_SHOWN]), "", sep="\n")
    for row in (table := summary(ratios)):
        print(f"{row[0]:12}", *(f"{cell:>15}" for cell in row[1:]))
    if options.save:
        peer = "PyTorch" if is_gpu else "the quicker of NumPy and PyTorch"
        method = f"Random cases of {sizes[0]:,.0f} to {sizes[1]:,.0f} elements, as speed against {peer}."
        method += f" Contenders take turns, and each time is the least of {ROUNDS}."
        method += " Each has one thread, and is timed in CPU time." * options.one_core
        command = " ".join([f"python benchmarks/{name}.py", *(word for word in sys.argv[1:] if word != "--save")])
        stored.save(f"{name}_sweep", stored.Result(title, ctx.device.name, method, table, command, chart=table[0][2:3]))
