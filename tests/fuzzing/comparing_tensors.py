"""Runs a program of tensor assignments in NumPy and on devices, and says how they differ.

One source serves both. In NumPy, `value(x)` is a copy of `x`, which is what the right side of an assignment means,
and `if IN_NUMPY:` guards the calls that say which assignments may be refused.
"""

import traceback
import types

import numpy as np
from comparing import Verdict, compiling_for, context_for, load
from numpy.lib.stride_tricks import as_strided

import gridwork as gw

KEEPS_A_REFERENCE = "# This swap through a variable may be refused."
_LARGEST_PROMISED = 512


def _identity(x):
    return x


def _window(flat, start, shape, strides):
    return gw.Tensor(flat.ptr + start, gw.Layout(shape, strides))


def _swizzled(dtype, shape):
    return gw.shared(dtype, gw.Layout.row_major(*shape).swizzle(2, 0, 2))


def _is_same(a, b):
    steps = zip(a.shape, a.strides, b.strides, strict=False)
    return a.shape == b.shape and a.ctypes.data == b.ctypes.data and all(n < 2 or x == y for n, x, y in steps)


class _Oracle:
    """What a program's names mean in NumPy."""

    def __init__(self, source):
        self.refusals, self.thread = {".copy()"} if KEEPS_A_REFERENCE in source else set(), types.SimpleNamespace(x=0)
        self.names, self.swizzled = vars(load(source)).copy(), []

        def new(dtype, shape):
            return np.zeros(shape, dtype).view(np.recarray if np.dtype(dtype).names else np.ndarray)

        def swizzled(dtype, shape):
            self.swizzled.append(new(dtype, shape))
            return self.swizzled[-1]

        def window(flat, start, shape, strides):
            return as_strided(flat[start:], shape, [stride * flat.strides[0] for stride in strides])

        stand_in = types.SimpleNamespace(thread_idx=self.thread, local=new, shared=new, workspace=new, array=np.array)
        self.names |= {"gw": stand_in, "IN_NUMPY": True, "window": window, "swizzled": swizzled, "oracle": self}
        self.names["value"] = lambda x: x.copy()
        self.kernel = types.FunctionType(self.names["kernel"].__code__, self.names)

    def assigns(self, view, elementwise, whole):
        """A large result may be refused if it really overlaps, unless it is a plain shift."""
        met = [x for x in elementwise if np.shares_memory(view, x) and not _is_same(view, x)]
        is_shift = len(met) == 1 and (met[0].shape, met[0].strides) == (view.shape, view.strides)
        is_shift &= not any(np.shares_memory(view, array) for array in self.swizzled)
        if view.size > _LARGEST_PROMISED and ((met and not is_shift) or any(np.shares_memory(view, x) for x in whole)):
            self.refusals.add("too large for a thread's temporary")

    def swaps(self, *views):
        partly = any(np.shares_memory(a, b) and not _is_same(a, b) for a in views for b in views)
        if partly and views[0].size > _LARGEST_PROMISED:
            self.refusals.add("thread's temporary")

    def launch(self, threads, arguments):
        for self.thread.x in range(threads):
            with np.errstate(all="ignore"):
                self.kernel(
                    *[x.view(np.recarray) if getattr(x, "dtype", np.dtype(int)).names else x for x in arguments]
                )


def _arguments(module, launch):
    """The arguments, and the memory that they lie in. Each thread has a row of it to itself."""
    dtype, random = np.dtype(module.DTYPE), np.random.default_rng(launch["seed"])
    memory = np.zeros((module.THREADS, module.ROOM), dtype)
    for part in [memory[name] for name in dtype.names] if dtype.names else [memory]:
        part[...] = random.integers(-9, 10, part.shape)
    shape = (module.THREADS, *module.SHAPE)
    tensors = [
        np.ndarray(
            shape, dtype, memory, start * dtype.itemsize, [step * dtype.itemsize for step in (module.ROOM, *steps)]
        )
        for start, steps in launch["tensors"]
    ]
    return [*tensors, np.array(launch["table"], np.int32), *launch["numbers"]], memory


def _run(kernel, module, device, launch, expected, refusals):
    arguments, memory = _arguments(module, launch)
    try:
        kernel[1, module.THREADS, context_for(device)](*arguments)
    except Exception as error:
        if isinstance(error, gw.Error) and any(words in str(error) for words in refusals):
            return Verdict("faulted")
        return Verdict(f"{type(error).__name__} on {device}", traceback.format_exc())
    if len(wrong := np.argwhere(memory != expected)):
        first = tuple(wrong[0])
        details = (
            f"{len(wrong)} wrong, first at {first}: expected {expected[first]}, got {memory[first]}, with {launch}"
        )
        return Verdict(f"wrong result on {device}", details)
    return Verdict("agreed")


def compare(source, devices):
    try:
        module, cases = load(source), []
        for launch in module.LAUNCHES:
            oracle, (arguments, memory) = _Oracle(source), _arguments(module, launch)
            oracle.launch(module.THREADS, arguments)
            cases.append((launch, memory, oracle.refusals))
    except Exception:
        return Verdict("invalid program", traceback.format_exc())
    module, kinds = load(source), set()
    vars(module).update(IN_NUMPY=False, value=_identity, window=_window, swizzled=_swizzled)
    for device in devices:
        kernel = gw.kernel(module.kernel, checked=module.CHECKED)
        with compiling_for(device):
            for case in cases:
                if (verdict := _run(kernel, module, device, *case)).is_failure:
                    return verdict
                kinds.add(verdict.kind)
    return Verdict("faulted" if "faulted" in kinds else "agreed")
