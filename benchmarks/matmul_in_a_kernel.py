"""`gw.grid.matmul`, in a loop in a kernel, beside cuBLAS through PyTorch.

python benchmarks/matmul_in_a_kernel.py
GRIDWORK_CUDA_ARCH=sm_89 python benchmarks/matmul_in_a_kernel.py    # An older card's code and shared memory.
"""

import functools
import math

from timing import milliseconds

import gridwork as gw

REPEATS = 8
SQUARE = 4096, 4096, 4096


def exact_gelu(x):
    return 0.5 * x * (1 + math.erf(x * math.sqrt(0.5)))


def tanh_gelu(x):
    return 0.5 * x * (1 + gw.fast.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@gw.kernel
def in_a_loop(a, b, out, bias, activation, precision, repeats):
    def finish(value, row, col):
        return activation(value + bias[col])

    for _ in range(repeats):
        gw.grid.matmul(a, b, out, precision=precision, epilogue=finish if activation else None)


def report(name, shape, times, repeats=1):
    ours, *theirs = (time / repeats for time in times.values())
    rate, peers = 2 * math.prod(shape) / ours / 1e9, "; ".join(f"{t * 1000:8.1f} µs, {t / ours:.2f}x" for t in theirs)
    print(f"  {name:18} {shape!s:22} {ours * 1000:8.1f} µs {rate:7.2f} TFLOP/s; peer {peers}")


def on_gpu(name, shape, transposed="", activation=None):
    import torch

    m, n, k = shape
    dtypes = {"f16": torch.float16, "bf16": torch.bfloat16}
    dtype = dtypes.get(name, torch.float32)
    precision = "tf32" if name == "tf32" else None
    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"

    def random(*sizes, is_transposed=False):
        return random(*sizes[::-1]).mT if is_transposed else torch.randn(*sizes, device="cuda").to(dtype)

    a, b = random(m, k, is_transposed="a" in transposed), random(k, n, is_transposed="b" in transposed)
    out = torch.full((m, n), math.nan, device="cuda", dtype=dtype)
    bias = random(n) if activation else None
    expected = a.double() @ b.double()
    gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh" if activation is tanh_gelu else "none")

    def repeated(function, *args, **options):
        return lambda: [function(*args, **options) is None for _ in range(REPEATS)]

    ours = functools.partial(in_a_loop[gw.AUTO, 256], a, b, out, bias, activation, precision, REPEATS)
    work = {"ours": ours}
    if activation:
        expected = gelu(expected + bias)
        work["then GELU"] = repeated(lambda: gelu(torch.addmm(bias, a, b, out=out)))
    else:
        work["theirs"] = repeated(torch.matmul, a, b, out=out)
    work["ours"]()
    error = (out - expected).abs().max() / k**0.5
    assert error < {"f32": 1e-4, "f16": 4e-3, "tf32": 4e-3}.get(name, 3e-2), f"{name} {shape} is wrong by {error}"
    report(name + "".join(f", {which}.T" for which in transposed), shape, milliseconds(work, 15), REPEATS)


def on_hopper():
    print("gw.grid.matmul, in a loop in a kernel")
    for name, transposed in [("bf16", ""), ("bf16", "a"), ("bf16", "b"), ("bf16", "ab"), ("tf32", "b"), ("tf32", "")]:
        on_gpu(name, SQUARE, transposed)
    for shape in [(4001, 4001, 4001), (1100, 4096, 4096), (2304, 2304, 2304), (3000, 3000, 3000)]:
        on_gpu("bf16", shape)
    print("With a bias and GELU, exact and then by tanh, against addmm and then gelu")
    for activation in (exact_gelu, tanh_gelu):
        on_gpu("bf16", SQUARE, "", activation)
    on_gpu("bf16", (8192, 4096, 1024), "", tanh_gelu)


def on_any_gpu():
    print("gw.grid.matmul, in a loop in a kernel")
    for shape, transposed in [(SQUARE, ""), ((1024,) * 3, ""), ((4000, 4104, 4040), ""), ((128, 128, 1 << 20), "a")]:
        on_gpu("f16", shape, transposed)
    on_gpu("f32", SQUARE)
    print("Registers and bytes of stack:", [(x.registers, x.local_bytes) for x in in_a_loop.specializations])


if __name__ == "__main__":
    device = gw.DeviceContext().device
    print(device.name, device.arch)
    if device.arch == "sm_90":
        on_hopper()
    on_any_gpu()
