"""What a launch costs the host, beside its peers; and whether a million launches and allocations leave memory flat.

python benchmarks/launching.py    # The GPU's peers need PyTorch, CuPy, Triton and a C compiler.
"""

import ctypes
import resource
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numba
import numpy as np

import gridwork as gw

CALLS, ROUNDS, SIZE = 500, 41, 256
CUDA_C = """extern "C" __global__ void add(float *a, float *b, float *c, long n) {
    long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) c[i] = a[i] + b[i];
}"""
LOOP_IN_C = """
typedef int Launch(void *, int, int, int, int, int, int, int, void *, void **, void **);
int repeat(Launch *launch, void *function, void *a, void *b, void *c, long n, int calls) {
    void *parameters[] = {&a, &b, &c, &n};
    int error = 0;
    while (calls--) error |= launch(function, 1, 1, 1, n, 1, 1, 0, 0, parameters, 0);
    return error;
}"""


@gw.kernel
def add(a, b, c):
    i = gw.global_idx.x
    if i < len(c):
        c[i] = a[i] + b[i]


@gw.kernel
def add_in_a_loop(a, b, c):
    for i in gw.grid.range(len(c)):
        c[i] = a[i] + b[i]


def ours(a, b, c, kernel=add):
    def repeat():
        for _ in range(CALLS):
            kernel[1, SIZE](a, b, c)

    repeat()
    assert float(c.min()) == float(c.max()) == 2
    return repeat


def calling(function, *args, **kwargs):
    def repeat():
        for _ in range(CALLS):
            function(*args, **kwargs)

    return repeat


def report(contenders, wait):
    """By turns. Each round starts with an empty queue, and leaves out the wait at its end."""
    samples = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, repeat in contenders.items():
            wait()
            start = time.perf_counter()
            repeat()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    for name, median in medians.items():
        print(f"  {name:32} {median:7.2f} µs {median / next(iter(medians.values())):6.2f}x")


def from_c(function, a, b, c):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "loop.c"), Path(folder, "loop.so")
        source.write_text(LOOP_IN_C)
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).repeat
    loop.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_long, ctypes.c_int]
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel

    def repeat():
        assert loop(launch, function, a.data_ptr(), b.data_ptr(), c.data_ptr(), SIZE, CALLS) == 0

    return repeat


@gw.kernel
def multiply(a, b, out):
    """On sm_90 its launch has a workspace, tensor maps, and blocks that all run at once."""
    gw.grid.matmul(a, b, out)


def multiplying(*matrices):
    def repeat():
        for _ in range(CALLS):
            multiply[gw.AUTO, 256](*matrices)

    return repeat


def on_gpu(ctx):
    import cupy
    import torch
    from numba import cuda
    from triton_add import add as in_triton

    @cuda.jit
    def in_numba(a, b, c):
        i = cuda.grid(1)
        if i < len(c):
            c[i] = a[i] + b[i]

    warnings.filterwarnings("ignore", "(?s).*Grid size")  # Numba finds these launches small.
    raw = cupy.RawKernel(CUDA_C, "add")
    tensors, arrays = [torch.ones(SIZE, device="cuda") for _ in range(3)], [cupy.ones(SIZE, "f") for _ in range(3)]
    on_device = [cuda.to_device(np.ones(SIZE, "f")) for _ in range(3)]
    contenders = {
        "C": from_c(raw.kernel.ptr, *tensors),
        "gridwork, on PyTorch's tensors": ours(*tensors),
        "gridwork, on its own": ours(*(ctx.full(SIZE, 1.0) for _ in range(3))),
        "gridwork, on CuPy's arrays": ours(*arrays),
        "gridwork, with grid.matmul": multiplying(*(ctx.zeros((64, 64), gw.f16) for _ in range(3))),
        "CuPy's RawKernel": calling(raw, (1,), (SIZE,), (*arrays, SIZE)),
        "torch.add": calling(torch.add, *tensors[:2], out=tensors[2]),
        "Triton": calling(lambda: in_triton[(1,)](*tensors, SIZE, SIZE)),
    }
    try:
        in_numba[1, SIZE](*on_device)
        contenders["Numba"] = calling(lambda: in_numba[1, SIZE](*on_device))
    except AttributeError as error:  # It lags behind NumPy.
        print(f"  numba.cuda is left out: {error!r}")
    report(contenders, torch.cuda.synchronize)


def on_cpu():
    @numba.njit
    def in_numba(a, b, c):
        for i in range(len(c)):
            c[i] = a[i] + b[i]

    def numba_calls():
        for _ in range(CALLS):
            in_numba(a, b, c)

    a, b, c = (np.ones(SIZE, np.float32) for _ in range(3))
    contenders = {"Numba's njit": numba_calls, "gridwork": ours(a, b, c)}
    report({**contenders, "gridwork, with a loop": ours(a, b, c, add_in_a_loop)}, lambda: None)


def memory_growth(ctx):
    """After a first fifty thousand, which fill the pools and caches."""

    def used():
        ctx.synchronize()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if ctx.device.kind != "cuda":
            return np.array([host, 0])
        import torch

        return np.array([host, -torch.cuda.mem_get_info()[0]])

    def churn(count):
        for step in range(count):
            add[1, SIZE](a, a, ctx.empty(1 + step % SIZE))

    a = ctx.full(SIZE, 1.0)
    churn(50_000)
    before = used()
    churn(1_000_000)
    host, device = used() - before
    print(f"  A million launches and allocations added {host:,} bytes on the host, and {device:,} on a GPU")


if __name__ == "__main__":
    for device in (device for device in gw.devices() if device.kind != "opencl"):
        print(device.name)
        context = gw.DeviceContext(device)
        on_gpu(context) if device.kind == "cuda" else on_cpu()
        memory_growth(context)
