"""Graphs beside PyTorch, eager and compiled, on a GPU; and an elementwise chain beside NumPy on the CPU.

python benchmarks/graphs.py [CASE]
"""

import math
import os
import statistics
import sys
import tempfile
import time
import types

_caches = tempfile.TemporaryDirectory()  # Every first call starts cold.
os.environ.update(
    {f"{owner}_CACHE_DIR": f"{_caches.name}/{owner}" for owner in ("GRIDWORK", "TORCHINDUCTOR", "TRITON")}
)
os.environ["CUDA_CACHE_DISABLE"] = "1"

import numpy as np  # noqa: E402
from timing import milliseconds  # noqa: E402

import gridwork as gw  # noqa: E402


def gelu(x):
    """Worked out in `f32`, as PyTorch's is."""
    wide = gw.f32(x)
    return type(x)(0.5 * wide * (1 + math.erf(wide * math.sqrt(0.5))))


def library(name):
    """The calls whose spelling differs."""
    if name == "torch":
        import torch

        top, mean, total = (lambda x, f=f: f(x, -1, keepdim=True) for f in (torch.amax, torch.mean, torch.sum))
        return types.SimpleNamespace(f=torch, top=top, mean=mean, total=total, gelu=torch.nn.functional.gelu)
    f = gw.ops if name == "gridwork" else np
    top, mean, total = (lambda x, op=op: op(x, -1, keepdims=True) for op in (f.max, f.mean, f.sum))
    return types.SimpleNamespace(f=f, top=top, mean=mean, total=total, gelu=lambda x: gw.ops.map(gelu, x))


def cases(name):
    """For each: its function, its arguments' shapes, and their type."""
    lib = library(name)

    def layer_norm(x, weight, bias):
        centred = x - lib.mean(x)
        return centred / lib.f.sqrt(lib.mean(centred * centred) + 1e-5) * weight + bias

    def softmax(x):
        weights = lib.f.exp(x - lib.top(x))
        return weights / lib.total(weights)

    def adam(p, g, m, v):
        m *= 0.9
        m += 0.1 * g
        v *= 0.999
        v += 0.001 * g * g
        p -= 1e-3 * (m / 0.1) / (lib.f.sqrt(v / 0.001) + 1e-8)
        return p

    def chain(x, y):
        return lib.f.sqrt(abs(lib.f.tanh(x * y + 0.5) - x) + 1) * y / 3 + x

    def network(x, w1, b1, w2, b2):
        return lib.gelu(x @ w1 + b1) @ w2 + b2

    rows = (16384, 4096)
    return {
        "layer norm": (layer_norm, [rows, rows[1:], rows[1:]], "float32"),
        "softmax": (softmax, [rows], "float32"),
        "adam": (adam, [(1 << 25,)] * 4, "float32"),
        "chain": (chain, [rows] * 2, "float32"),
        "network": (network, [(8192, 1024), (1024, 4096), (4096,), (4096, 1024), (1024,)], "bfloat16"),
    }


def first_call(function, args):
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*args)
    torch.cuda.synchronize()
    return torch.from_dlpack(result).float(), time.perf_counter() - start


def peak_memory(function, args, is_ours):
    """In MB, beyond the arguments, over a loop that keeps its last result."""
    import torch

    from gridwork.runtime.cuda.queues import DeviceAllocation

    create, destroy, live, peak = DeviceAllocation.__init__, DeviceAllocation.__del__, {}, [0]

    def counted(allocation, queue, size, stream):
        create(allocation, queue, size, stream)
        live[id(allocation)] = size
        peak[0] = max(peak[0], sum(live.values()))

    DeviceAllocation.__init__, DeviceAllocation.__del__ = counted, lambda item: (live.pop(id(item), 0), destroy(item))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(6):
        _result = function(*args)
    DeviceAllocation.__init__, DeviceAllocation.__del__ = create, destroy
    return (peak[0] if is_ours else torch.cuda.max_memory_allocated() - before) / 1e6


def compare(name):
    import torch

    (ours, shapes, dtype), theirs = cases("gridwork")[name], cases("torch")[name][0]
    args = [torch.rand(shape, device="cuda", dtype=getattr(torch, dtype)) - 0.5 * (name != "adam") for shape in shapes]
    functions = {"graph": gw.graph(ours), "eager": theirs, "compiled": torch.compile(theirs)}
    (found, our_wait), (expected, _), (_, their_wait) = (
        first_call(function, [x.clone() for x in args]) for function in functions.values()
    )
    error = (found - expected).norm() / expected.norm()
    assert error < (1e-2 if dtype == "bfloat16" else 1e-5), f"{name} is wrong by {error}"
    del found, expected
    memory = peak_memory(gw.graph(ours), args, True), peak_memory(theirs, args, False)
    graph, eager, compiled = milliseconds({key: lambda f=f: f(*args) for key, f in functions.items()}, 15).values()
    print(
        f"{name:11} {graph:6.3f} ms; eager {eager / graph:5.2f}x; compiled {compiled / graph:5.2f}x; first call "
        f"{our_wait:4.2f} s against {their_wait:4.2f}; peak {memory[0]:5.0f} MB against {memory[1]:5.0f}"
    )
    return eager / graph, compiled / graph, their_wait / our_wait


def cost_of_a_replay():
    import torch

    @gw.graph
    def twenty(x):
        for _ in range(10):
            x = gw.ops.softmax(x) * 2
        return x

    for x in (gw.DeviceContext().zeros((4, 64)), torch.zeros(4, 64, device="cuda")):
        assert len(twenty.trace(x).nodes) == 20
        times = []
        for _ in range(21):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(40):
                _result = twenty(x)
            times.append((time.perf_counter() - start) / 40 * 1e6)
        print(
            f"A replay of 20 kernels takes {statistics.median(times):.1f} µs of the host's, on {type(x).__module__}'s"
        )


def on_gpu(word):
    import torch

    # Each side's first compile of a process imports much, which is left out.
    x = torch.ones(8, device="cuda")
    waits = [first_call(wrap(lambda x: x * 2 + 1), [x])[1] for wrap in (gw.graph, torch.compile)]
    print(f"The first of a process takes {waits[0]:.2f} s against {waits[1]:.2f}")
    ratios = [compare(name) for name in cases("gridwork") if word in name]
    eager, compiled, first = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"Geometric means: {eager:.2f}x eager, {compiled:.2f}x compiled, a first call {first:.1f}x as quick")
    cost_of_a_replay()


def on_cpu():
    x, y = np.random.default_rng(0).standard_normal((2, 4096, 4096), np.float32)
    fast, plain = gw.graph(cases("gridwork")["chain"][0]), cases("numpy")["chain"][0]
    np.testing.assert_allclose(fast(x, y).numpy(), plain(x, y), atol=1e-5)
    ours, theirs = milliseconds({"graph": lambda: fast(x, y), "NumPy": lambda: plain(x, y)}).values()
    print(f"chain {ours:.1f} ms; NumPy {theirs:.1f} ms, {theirs / ours:.1f}x")


if __name__ == "__main__":
    device = gw.DeviceContext().device
    print(device.name)
    on_gpu("".join(sys.argv[1:])) if device.kind == "cuda" else on_cpu()
