"""The built-in ops on random types, ranks, axes, layouts and sizes. See `sweep.py`."""

import numpy as np
import sweep
import torch
from sweep import Case

from gridwork import ops


def in_all_three(name, arguments, call):
    """For a call that is spelt alike in each library."""
    return Case(name, arguments, *(lambda *given, xp=xp: call(xp, *given) for xp in (ops, torch, np)))


def elementwise(draw):
    x, name = draw.array(draw.shape(), draw.floats()), draw.choice(["add", "multiply", "maximum", "exp", "tanh"])
    others = [] if name in ("exp", "tanh") else [draw.array([draw.choice([n, n, 1]) for n in x.shape], x.dtype)]
    return in_all_three(name, (x, *others), lambda xp, *given: getattr(xp, name)(*given))


def reduction(draw):
    x, name = draw.array(draw.shape(), draw.floats()), draw.choice(["sum", "sum", "mean", "max", "argmax", "var"])
    axes = tuple(sorted(draw.sample(range(x.ndim), draw.randint(1, x.ndim))))
    axis = axes[0] if name == "argmax" else axes
    theirs = {"max": torch.amax, "var": lambda x, axis: torch.var(x, axis, correction=0)}.get(
        name, getattr(torch, name)
    )
    functions = getattr(ops, name), theirs, getattr(np, name)
    return Case(
        f"{name} along {axis}", (x,), *(lambda x, function=function: function(x, axis) for function in functions)
    )


def softmax(draw):
    x = draw.array(draw.shape(2), draw.floats())
    axis = draw.choice([-1, -1, draw.randrange(x.ndim)])
    return in_all_three(f"softmax along {axis}", (x,), lambda xp, x: xp.softmax(x, axis))._replace(numpy=None)


def scan(draw):
    x = draw.array(draw.shape(), draw.choice([torch.float32, torch.float64, torch.int64]))
    axis = draw.randrange(x.ndim)
    return in_all_three(f"cumsum along {axis}", (x,), lambda xp, x: xp.cumsum(x, axis))


def sort(draw):
    x = draw.array(draw.shape(1, 2), draw.choice([torch.float32, torch.float32, torch.int32, torch.int64]))
    axis, name = draw.choice([-1, -1, 0]), draw.choice(["sort", "argsort", "topk"])
    if name == "topk":
        k = draw.log_uniform(1, min(x.shape[axis], 100))
        return in_all_three(f"top {k} along {axis}", (x,), lambda xp, x: xp.topk(x, k, axis))._replace(numpy=None)
    if name == "sort":
        return in_all_three(f"sort along {axis}", (x,), lambda xp, x: xp.sort(x, axis))
    case = in_all_three(f"stable argsort along {axis}", (x,), lambda xp, x: xp.argsort(x, axis, stable=True))
    return case._replace(torch=lambda x: torch.argsort(x, dim=axis, stable=True))


def fft(draw):
    shape, kind = list(draw.shape(1, 3)), draw.choice(["any", "smooth", "smooth", "power of two"])
    axis = draw.choice([-1, -1, draw.randrange(len(shape))])
    if kind != "any":
        n = 1
        while 2 * n <= shape[axis]:
            n *= draw.choice([2, 2, 3, 5, 7] if kind == "smooth" else [2])
        shape[axis] = n
    x = draw.array(shape, draw.choice([torch.complex64] * 3 + [torch.complex128, torch.float32]))
    name = "fft" if x.is_complex() else "rfft"
    functions = (getattr(module, name) for module in (ops, torch.fft, np.fft))
    return Case(f"{name} along {axis}", (x,), *(lambda x, f=f: f(x, None, axis) for f in functions))


def indexing(draw):
    x, name = draw.array(draw.shape(1, 2), draw.floats()), draw.choice(["x[ids]", "x[ids]", "x[mask]", "scatter_add"])
    ids = torch.randint(len(x), (len(x),), device=x.device)
    if name == "scatter_add":
        return Case(
            name,
            (x.float(), ids),
            lambda x, ids: ops.scatter_add(ops.zeros_like(x), ids, x),
            lambda x, ids: torch.zeros_like(x).index_add_(0, ids, x),
            lambda x, ids: np.add.at(np.zeros_like(x), ids, x),
        )
    return in_all_three(name, (x, ids if name == "x[ids]" else x > draw.uniform(-1, 2)), lambda _, x, key: x[key])


FAMILIES = {item.__name__: item for item in (elementwise, reduction, softmax, scan, sort, fft, indexing)}

if __name__ == "__main__":
    sweep.main("ops", "Ops, on a random sweep", FAMILIES, __doc__)
