"""The built-in ops beside PyTorch on a GPU, or NumPy on the CPU; and what choosing an implementation costs.

python benchmarks/ops.py [WORD]    # Only the cases whose names have that word.
"""

import sys
import timeit

import numpy as np
from timing import milliseconds

import gridwork as gw


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def numpy_pairs(keys, values):
    order = keys.argsort(stable=True)
    return keys[order], values[order]


def cases(is_gpu):
    """For each: its name, our call, the peer's, and their arguments."""
    random, side = np.random.default_rng(0), 4096
    x = random.standard_normal((side * (8 if is_gpu else 1), side), np.float32)
    keys, indices = random.integers(-(2**31), 2**31, 1 << 24, np.int32), np.arange(1 << 24, dtype=np.int32)
    signals, odd = (x.ravel()[: x.size // (2 * n) * 2 * n].view(np.complex64).reshape(-1, n) for n in (1024, 1000))
    if is_gpu:
        import torch as peer

        softmax, pairs = lambda x: peer.softmax(x, -1), lambda keys, values: peer.sort(keys, stable=True)
        sort = lambda x: peer.sort(x).values  # noqa: E731
    else:
        peer, softmax, pairs, sort = np, numpy_softmax, numpy_pairs, np.sort
    return [
        ("add", gw.ops.add, peer.add, x, x[::-1].copy()),
        ("exp", gw.ops.exp, peer.exp, x),
        ("sum", gw.ops.sum, peer.sum, x),
        ("sum of rows", lambda x: gw.ops.sum(x, 1), lambda x: x.sum(1), x),
        ("sum of columns", lambda x: gw.ops.sum(x, 0), lambda x: x.sum(0), x),
        ("max", gw.ops.max, peer.max, x),
        ("argmax", gw.ops.argmax, peer.argmax, x),
        ("softmax", gw.ops.softmax, softmax, x),
        ("cumsum", gw.ops.cumsum, lambda x: x.cumsum(0), x.ravel()),
        ("sort_pairs", gw.ops.sort_pairs, pairs, keys, indices),
        ("sort", gw.ops.sort, sort, keys),
        ("sort of rows", gw.ops.sort, sort, x),
        ("fft 1024", gw.ops.fft, peer.fft.fft, signals),
        ("fft 1000", gw.ops.fft, peer.fft.fft, odd),
    ]


def compare(name, ours, theirs, *args):
    found, expected = ours(*args), theirs(*args)
    for mine, its in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        its = np.asarray(its.cpu() if hasattr(its, "cpu") else its)
        tolerance = 0 if its.dtype.kind == "i" else 1e-3 * abs(its).max()
        assert abs(mine.numpy() - its).max() <= tolerance, f"{name} is wrong"
    for _ in range(16 * hasattr(args[0], "cpu")):  # Until its launches are native.
        ours(*args)
    mine, its = milliseconds({"ours": lambda: ours(*args), "theirs": lambda: theirs(*args)}, rounds=5).values()
    print(f"{name:15} {mine:9.3f} ms; peer {its:9.3f} ms, {its / mine:5.2f}x")


def cost_of_choosing():
    x = np.zeros(8)
    plain, fixed, asked = (gw.op(f"benchmark.{name}")(lambda x: None) for name in ("plain", "fixed", "asked"))
    gw.implement("benchmark.fixed", name="other", target="cpu")(lambda x: None)
    gw.implement("benchmark.asked", name="other", target="cpu", when=lambda x: len(x) < 100)(lambda x: None)

    def microseconds(function):
        return min(timeit.repeat(lambda: function(x), number=100_000, repeat=5)) * 10

    for name, function in (("no implementations", plain), ("one", fixed), ("one with a `when`", asked)):
        print(f"Choosing adds {microseconds(function) - microseconds(plain.reference):.2f} µs with {name}")


if __name__ == "__main__":
    device = gw.DeviceContext().device
    print(device.name)
    for name, ours, theirs, *args in cases(device.kind == "cuda"):
        if "".join(sys.argv[1:]) in name:
            if device.kind == "cuda":
                import torch

                args = [torch.from_numpy(array).cuda() for array in args]
            compare(name, ours, theirs, *args)
    cost_of_choosing()
