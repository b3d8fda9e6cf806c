"""What small operations cost the host, beside PyTorch's; and graphs beside the same functions run eagerly.

python benchmarks/calls.py [cpu | cuda] [--save]
"""

import argparse
import functools
import itertools
import statistics
import time

import numpy as np
import stored
import torch

import gridwork as gw
from gridwork import ops

CALLS, ROUNDS, SIDE = 200, 21, 32
numbers = itertools.count(0.5)


def eight_steps(a, b):
    return ((((a + b) * a - b) * 2.0 + a) * b - a) * a


def two_steps(a, b):
    return (a + b) * a


def normalised(a, b):
    centred = a - a.mean(-1, keepdims=True)
    return centred / ((centred * centred).mean(-1, keepdims=True) + 1e-5) ** 0.5 * b


class Average:
    """Its Python must run at each call."""

    def __init__(self, value):
        self.value, self.count = value, 0

    def add(self, a, b):
        self.count += 1
        self.value = self.value + (a * b - self.value) / self.count


def microseconds(calls, wait):
    """The median of each, by turns. A round starts with an empty queue, and leaves out the wait at its end."""
    samples = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return map(statistics.median, samples)


def report(headings, cases, wait):
    """Print the times, and give them as a table."""
    print(f"{'':36}" + "".join(f"{heading:>10}" for heading in (*headings, "ratio")))
    ratios, table = [], [["Call", *(f"{heading}, µs" for heading in headings), f"Time against {headings[1]}"]]
    for name, calls in cases.items():
        ours, theirs = microseconds(calls, wait)
        ratios.append(ours / theirs)
        print(f"{name:36}{ours:10.2f}{theirs:10.2f}{ratios[-1]:10.2f}", flush=True)
        table.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ratios[-1]:.2f}"])
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}\n")
    return table


def main(device, save):
    ctx, data = gw.DeviceContext(device), np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    t, u, x, y = ctx.tensor(data), ctx.tensor(data), *(torch.tensor(data, device=device) for _ in range(2))
    wait = torch.cuda.synchronize if device == "cuda" else ctx.synchronize
    graph, shape = gw.graph(eight_steps), (SIDE, SIDE)
    print(f"{ctx.device.name}, {SIDE} x {SIDE} f32, microseconds a call")
    cases = {
        "t + t": (lambda: t + u, lambda: x + y),
        "t * a new number": (lambda: t * next(numbers), lambda: x * next(numbers)),
        "t.sum()": (lambda: t.sum(), lambda: x.sum()),
        "t @ t": (lambda: t @ u, lambda: x @ y),
        "softmax": (lambda: ops.softmax(t), lambda: torch.softmax(x, -1)),
        "t[1:]": (lambda: t[1:], lambda: x[1:]),
        "empty": (lambda: ctx.empty(shape), lambda: torch.empty(shape, device=device)),
        "a graph of eight steps": (lambda: graph(t, u), lambda: eight_steps(x, y)),
        "add, on PyTorch's tensors": (lambda: ops.add(x, y), lambda: torch.add(x, y)),
        "multiply by a new number, on those": (lambda: ops.multiply(x, next(numbers)), lambda: x * next(numbers)),
        "sum, on those": (lambda: ops.sum(x), lambda: x.sum()),
        "matmul, on those": (lambda: ops.matmul(x, y), lambda: x @ y),
        "softmax, on those": (lambda: ops.softmax(x), lambda: torch.softmax(x, -1)),
        "the graph, on those": (lambda: graph(x, y), lambda: eight_steps(x, y)),
    }
    table = report(("gridwork", "PyTorch"), cases, wait)
    if save:
        method = f"The host's share of calls on {SIDE} x {SIDE} `f32`, in turns with PyTorch: medians of {ROUNDS}."
        command = f"python benchmarks/calls.py {device}"
        result = stored.Result(
            "Small operations", ctx.device.name, method, table, command, chart=table[0][3:], better="lower"
        )
        stored.save("calls", result)
    functions = {"two steps": two_steps, "eight steps": eight_steps, "layer norm": normalised}
    functions["a running average"] = Average(ctx.zeros(shape)).add
    pairs = {name: [functools.partial(g, t, u) for g in (gw.graph(f), f)] for name, f in functions.items()}
    report(("graph", "eager"), pairs, wait)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    main(**vars(parser.parse_args()))
