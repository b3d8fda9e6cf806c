"""Random calls of the array functions, each made on gridwork and on a peer from one seed.

python tests/support/array_cases.py DEVICE FIRST_SEED COUNT [NAME ...]    # A longer sweep than the suite's.
"""

import operator
import random
import sys
import warnings

import numpy as np

import gridwork as gw

FLOATS, INTEGERS, COMPLEX = ["float32", "float64"], ["int32", "int64", "uint8", "int16", "uint64"], ["complex64"]
REALS = FLOATS + INTEGERS
NUMBERS, ANY = REALS + COMPLEX, [*REALS, *COMPLEX, "bool"]


class Draw(random.Random):
    """Draws arguments. With `types`, only the first of those that a call allows is used, which compiles less."""

    def __new__(cls, seed, xp, types):
        return super().__new__(cls)

    def __init__(self, seed, xp, types):
        super().__init__(seed)
        self.xp, self.types = xp, types

    def shape(self, least_rank=0, least=0, most_rank=3):
        extents = [extent for extent in (0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 5, 7, 14) if extent >= least]
        return tuple(self.choice(extents) for _ in range(self.randint(least_rank, most_rank)))

    def type(self, allowed):
        return self.choice(allowed[: self.types])

    def array(self, allowed=ANY, shape=None, low=-4, high=5, nan=True, **limits):
        """With ties, and with gaps, reversals and transpositions in memory."""
        shape, dtype = self.shape(**limits) if shape is None else shape, np.dtype(self.type(allowed))
        order, steps = self.sample(range(len(shape)), len(shape)), [self.choice((1, 1, 1, -1, 2)) for _ in shape]
        if self.random() < 0.5:
            order, steps = sorted(order), [1] * len(shape)
        stored = [shape[order.index(axis)] * abs(steps[axis]) for axis in range(len(shape))]
        generator = np.random.default_rng(self.getrandbits(32))
        parts = generator.integers(0 if dtype.kind in "ub" else low, 2 if dtype.kind == "b" else high, (2, *stored))
        values = np.array(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype)
        if nan and dtype.kind == "f" and self.random() < 0.3:
            values[generator.random(stored) < 0.15] = self.choice((np.nan, np.inf, 0.5))
        whole = self.xp.asarray(values, copy=True)
        return self.xp.permute_dims(whole[(*(slice(None, None, step) for step in steps), ...)], tuple(order))

    def partner(self, x, allowed):
        """An array that broadcasts with `x`."""
        return self.array(allowed, tuple(self.choice((n, n, 1)) for n in x.shape[self.randint(0, x.ndim) :]))

    def indices(self, extent, shape):
        return self.array(["int64", "int32"], shape if extent else (0,), -extent, max(extent, 1))

    def axis(self, x):
        return self.randrange(-x.ndim, x.ndim)

    def axes(self, x):
        return self.choice([None, tuple(self.sample(range(x.ndim), self.randint(0, x.ndim)))])

    def flag(self):
        return self.random() < 0.5

    def key(self, x):
        """A subscript with at least one array in it. Its arrays broadcast."""
        parts, axis, common = [], 0, self.shape(least=1, most_rank=2)
        while axis < x.ndim:
            kind, extent = self.choice(["array"] * 3 + ["slice", "int", "none", "all"]), x.shape[axis]
            if kind == "none":
                parts.append(None)
                continue
            part = slice(None) if kind == "all" else slice(self.randint(0, 1), None, self.choice((1, 2, -1)))
            if kind == "array" or (axis == x.ndim - 1 and not any(hasattr(item, "ndim") for item in parts)):
                part = self.indices(extent, tuple(self.choice((n, 1)) for n in common) or (1,))
            parts.append(self.randrange(-extent, extent) if kind == "int" and isinstance(part, slice) else part)
            axis += 1
        if slice(None) in (wholes := [item if isinstance(item, slice) else 0 for item in parts]):
            parts[wholes.index(slice(None))] = ...
        return tuple(parts)

    def mask(self, x):
        first = self.randint(0, x.ndim)
        return (*[slice(None)] * first, self.array(["bool"], x.shape[first : self.randint(first, x.ndim)]))


def _reduction(name, allowed, least=0, **options):
    def case(xp, d):
        x = d.array(allowed, least=least)
        return getattr(xp, name)(x, axis=d.axes(x), keepdims=d.flag(), **options)

    return case


def _along(name, allowed, least=0, **flags):
    def case(xp, d):
        x = d.array(allowed, least_rank=1, least=least, nan="fft" not in name)
        return operator.attrgetter(name)(xp)(x, axis=d.axis(x), **{key: d.choice(flags[key]) for key in flags})

    return case


def _transform_of_axes(name, allowed):
    def case(xp, d):
        x = d.array(allowed, least_rank=1, least=2, nan=False)
        axes = d.sample(range(x.ndim), d.randint(1, x.ndim))
        lengths = d.choice([None, [d.randint(2, 9) for _ in axes]])
        return getattr(xp.fft, name)(x, s=lengths, axes=axes, norm=d.choice(NORMS))

    return case


def _on(make, allowed=ANY, **limits):
    return lambda xp, d: make(xp, d, d.array(allowed, **limits))


def _joined(xp, d, x, stacks):
    axis, name = d.axis(x), str(x.dtype.dtype if isinstance(x, gw.Tensor) else np.asarray(x).dtype)
    shape = [n if stacks or at != axis % x.ndim else d.randint(0, 3) for at, n in enumerate(x.shape)]
    parts = [x, d.array([name], tuple(shape)), x]
    return xp.stack(parts, axis=axis) if stacks else xp.concat(parts, axis=d.choice([axis, axis, None]))


def _assigned(x, d, key):
    name, shape = str(np.asarray(x).dtype), x[key].shape
    x[key] = d.choice([1, d.array([name], shape), d.array([name], shape[-1:])])
    return x


def _added(xp, d, x):
    indices = d.indices(len(x), d.shape(most_rank=2))
    values = d.array([str(np.asarray(x).dtype)], indices.shape + x.shape[1:])
    np.add.at(x, indices, values) if xp is np else gw.ops.scatter_add(x, indices, values)
    return x


def _top(xp, d):
    x = d.array(REALS, d.choice([(2, 150), (301,), (70, 3), (5, 0)]), high=40)
    axis = d.axis(x)
    k = min(d.randint(0, 4), x.shape[axis])
    if xp is not np:
        return gw.ops.topk(x, k, axis)
    order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    return np.take_along_axis(x, order := order.take(range(k), axis), axis), order


def _taken_along(xp, d, x):
    axis = d.axis(x) % x.ndim
    shape = tuple(d.randint(0, 4) if at == axis else d.choice((n, n, 1)) for at, n in enumerate(x.shape))
    return xp.take_along_axis(x, d.indices(x.shape[axis], shape), axis=axis)


def _sorted_in_place(xp, d, x):
    x.sort(d.axis(x))
    return x


NORMS, BOTH = ["backward", "ortho", "forward"], [False, True]
# Against `array_api_strict`, so each call is one that the standard defines.
STANDARD = {
    "arange": lambda xp, d: (xp.arange(d.randint(-3, 9)), xp.arange(d.randint(-3, 3), 9, d.choice((2, -1, 0.3)))),
    "linspace": lambda xp, d: xp.linspace(d.randint(-3, 3), d.choice((7.5, 2j)), d.randint(0, 9), endpoint=d.flag()),
    "eye": lambda xp, d: xp.eye(d.randint(0, 4), d.choice((None, 3)), k=d.randint(-5, 5), dtype=xp.float32),
    "full": lambda xp, d: (xp.full(d.shape(), d.choice((2.5, 3, True, 1j))), xp.zeros(d.shape()), xp.ones(2)),
    "like": _on(lambda xp, d, x: (xp.zeros_like(x), xp.ones_like(x), xp.full_like(x, 2, dtype=xp.float32))),
    "asarray": lambda xp, d: xp.asarray(d.choice([[[1, 2.5]], 3, [], [True], 2j, [[1], [2]]])),
    "astype": _on(lambda xp, d, x: xp.astype(x, getattr(xp, d.type(["float64", "bool", "complex64"]))), REALS),
    "triangles": _on(lambda xp, d, x: (xp.tril(x, k=d.randint(-3, 3)), xp.triu(x, k=d.randint(-3, 3))), least_rank=2),
    "meshgrid": lambda xp, d: xp.meshgrid(
        *(d.array(["float32"], (n,)) for n in d.shape()), indexing=d.choice(("xy", "ij"))
    ),
    "broadcasting": _on(
        lambda xp, d, x: (*xp.broadcast_arrays(x, d.partner(x, ANY)), xp.broadcast_to(x, (2, *x.shape)))
    ),
    "reshape": _on(lambda xp, d, x: (xp.reshape(x, x.shape[::-1]), xp.reshape(x, (-1,), copy=True))),
    "axes": _on(
        lambda xp, d, x: (xp.moveaxis(x, d.axis(x), d.axis(x)), xp.flip(x, axis=d.axes(x)), xp.matrix_transpose(x)),
        least_rank=2,
    ),
    "squeeze": _on(lambda xp, d, x: (y := xp.expand_dims(x, axis=(at := d.axis(x))), xp.squeeze(y, at)), least_rank=1),
    "unstack": _on(lambda xp, d, x: xp.unstack(x, axis=d.axis(x)), least_rank=1),
    "concat": _on(lambda xp, d, x: _joined(xp, d, x, False), least_rank=1),
    "stack": _on(lambda xp, d, x: _joined(xp, d, x, True), least_rank=1),
    "tile": _on(lambda xp, d, x: xp.tile(x, d.shape(most_rank=2)), most_rank=2),
    "roll": _on(
        lambda xp, d, x: (xp.roll(x, d.randint(-9, 9)), xp.roll(x, (1, -2), axis=(0, d.axis(x)))), least_rank=1
    ),
    "repeat": _on(
        lambda xp, d, x: (xp.repeat(x, d.randint(0, 3)), xp.repeat(x, d.array(["int64"], x.shape[:1], 0), axis=0)),
        least_rank=1,
    ),
    "diff": _on(
        lambda xp, d, x: xp.diff(x, axis=d.axis(x), n=d.randint(0, 2), append=d.choice((None, x))),
        NUMBERS,
        least_rank=1,
    ),
    "take": _on(lambda xp, d, x: xp.take(x, d.indices(x.shape[(at := d.axis(x))], (6,)), axis=at), least_rank=1),
    "take_along_axis": _on(_taken_along, least_rank=1, least=1),
    "nonzero": _on(lambda xp, d, x: xp.nonzero(x), least_rank=1),
    "searchsorted": _on(
        lambda xp, d, x: xp.searchsorted(xp.sort(xp.reshape(x, (-1,)))[1:], x, side=d.choice(("left", "right"))),
        REALS,
        least=1,
    ),
    "unique": _on(
        lambda xp, d, x: (*xp.unique_counts(x), xp.take(*(xp.reshape(y, (-1,)) for y in xp.unique_inverse(x))))
    ),
    "parts": _on(lambda xp, d, x: (xp.real(x), xp.imag(x), xp.conj(x)), COMPLEX),
    "clip": _on(lambda xp, d, x: xp.clip(x, min=d.choice((None, 1)), max=d.choice((None, 3))), REALS),
    "vecdot": _on(lambda xp, d, x: xp.vecdot(x, x[(-1,) * (x.ndim - 1) + (...,)]), NUMBERS, least_rank=1, least=1),
    "tensordot": _on(
        lambda xp, d, x: xp.tensordot(x, x, axes=d.choice((0, ([1, 0], [1, 0]), ([-1], [-1])))),
        FLOATS,
        least_rank=2,
        nan=False,
    ),
    "count_nonzero": _reduction("count_nonzero", ANY),
    "var": _reduction("var", FLOATS),
    "std": _reduction("std", FLOATS, correction=1),
    "sum": _reduction("sum", NUMBERS),
    "max": _reduction("max", REALS, least=1),
    **{name: _along(name, REALS, descending=BOTH) for name in ("sort", "argsort")},
    **{name: _along(name, NUMBERS, include_initial=BOTH) for name in ("cumulative_sum", "cumulative_prod")},
    **{
        name: _along(f"fft.{name}", FLOATS if name in ("rfft", "ihfft") else COMPLEX, 2, n=[None, 3, 8], norm=NORMS)
        for name in ("fft", "rfft", "irfft", "hfft", "ihfft")
    },
    **{name: _transform_of_axes(name, FLOATS if name == "rfftn" else COMPLEX) for name in ("ifftn", "rfftn", "irfftn")},
    "frequencies": lambda xp, d: (xp.fft.fftfreq(d.randint(1, 9), d=0.5), xp.fft.rfftfreq(d.randint(1, 9))),
    "shifts": _on(lambda xp, d, x: (xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=[d.axis(x)])), FLOATS, least_rank=1),
}
# Against NumPy, with `gw.ops` as the namespace.
BEYOND = {
    "gather": _on(lambda xp, d, x: x[d.key(x)], least_rank=1, least=1),
    "scatter": _on(lambda xp, d, x: _assigned(x, d, d.key(x)), least_rank=1, least=1),
    "mask": _on(lambda xp, d, x: x[d.mask(x)]),
    "assigned mask": _on(lambda xp, d, x: _assigned(x, d, d.mask(x))),
    "scatter_add": _on(_added, NUMBERS, least_rank=1),
    "topk": _top,
    "unique_all": _on(lambda xp, d, x: xp.unique(x, True, True, True)),
    "isin": _on(lambda xp, d, x: xp.isin(x, d.array(REALS), invert=d.flag()), REALS),
    "views": _on(
        lambda xp, d, x: (x.transpose(), x.swapaxes(0, -1), x.squeeze(), x.mT, x.diagonal(d.randint(-2, 2)), x.real),
        least_rank=2,
    ),
    "copies": _on(lambda xp, d, x: (x.flatten("F"), x.ravel(), x.repeat(2), x.astype("c8"), x.copy("C"))),
    "methods": _on(
        lambda xp, d, x: (
            x.sum(0, "f8", None, True),
            x.trace(),
            x.cumsum(1),
            x.std(0, ddof=1),
            x.clip(0, 2),
            x.dot(x.mT),
        ),
        FLOATS,
        least_rank=2,
        nan=False,
    ),
    "sort in place": _on(_sorted_in_place, REALS, least_rank=1),
}


def compare(name, seed, types=None):
    """Run one case on the current context and on its peer."""
    import array_api_strict

    from gridwork import array_api

    case, ours, peer = (STANDARD[name], array_api, array_api_strict) if name in STANDARD else (BEYOND[name], gw.ops, np)
    with warnings.catch_warnings(action="ignore"):
        expected = case(peer, Draw(f"{name} {seed}", peer, types))
    found = case(ours, Draw(f"{name} {seed}", ours, types))
    for mine, theirs in zip(*(x if isinstance(x, tuple | list) else [x] for x in (found, expected)), strict=True):
        assert mine.device is ours.zeros(0).device
        mine, theirs, note = mine.numpy(), np.asarray(theirs), f"{name}, seed {seed}"
        if theirs.dtype.kind in "fc":
            np.testing.assert_allclose(mine, theirs, 1e-5, 1e-4, err_msg=note, strict=True)
        else:
            np.testing.assert_array_equal(mine, theirs, err_msg=note, strict=True)


if __name__ == "__main__":
    device, first, count, *names = sys.argv[1:]
    failures = 0
    with gw.DeviceContext(device):
        for name in names or [*STANDARD, *BEYOND]:
            for seed in range(int(first), int(first) + int(count)):
                try:
                    compare(name, seed)
                except Exception as error:
                    failures += 1
                    print(f"{name}, seed {seed}: {type(error).__name__}: {str(error).strip()[:600]}")
                    break
    sys.exit(bool(failures))
