"""What a call of a custom op inside `jax.jit` costs, beside a plain launch of the same kernel.

python benchmarks/jax_calls.py
"""

import time

import jax
import numpy as np

import gridwork as gw
from gridwork.interop.jax import custom_op

CALLS, ROUNDS = 2000, 15


@gw.kernel
def add(out, a, b):
    i = gw.global_idx.x
    if i < len(out):
        out[i] = a[i] + b[i]


def measure(size):
    """The least microseconds a call, for each way of calling, by turns."""
    blocks, ones = gw.ceildiv(size, 256), np.ones(size, np.float32)
    ctx = gw.DeviceContext("cuda" if jax.default_backend() == "gpu" else "cpu")
    a, b, out = (ctx.tensor(ones) for _ in range(3))
    op, x = custom_op(add[blocks, 256])(lambda a, b: a), jax.numpy.asarray(ones)
    # Each pass of XLA's loop copies what it carries, so there are several calls to a pass.
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, CALLS, lambda _, total: op(total, x), x, unroll=8))
    one, own = jax.jit(op), jax.jit(jax.numpy.add)
    assert chain(x)[-1] == CALLS + 1

    def plain():
        for _ in range(CALLS):
            add[blocks, 256](out, a, b)
        ctx.synchronize()

    def from_python(function):
        for _ in range(CALLS):
            result = function(x, x)
        result.block_until_ready()

    contenders = {
        "a plain launch": plain,
        "the op, in a jitted loop": lambda: chain(x).block_until_ready(),
        "the op, as a whole jitted call": lambda: from_python(one),
        "JAX's own add, likewise": lambda: from_python(own),
    }
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            best[name] = min(best[name], (time.perf_counter() - start) / CALLS * 1e6)
    return best


if __name__ == "__main__":
    columns = {size: measure(size) for size in (256, 16_384)}
    print(f"{'Microseconds, for elements:':32}" + "".join(f"{size:>10,}" for size in columns))
    for row in columns[256]:
        print(f"{row:32}" + "".join(f"{column[row]:10.2f}" for column in columns.values()))
