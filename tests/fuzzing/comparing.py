"""Runs a generated program in CPython and on devices, and says how they differ."""

import contextlib
import dataclasses
import functools
import linecache
import sys
import traceback
import types
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
from oracle import Oracle, Unspecified

import gridwork as gw
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import constant
from gridwork.passes import pipeline
from gridwork.passes.pipeline import run_passes

GPU_PASSES = "gpu-passes"  # In place of a device: the CPU runs the IR that the passes make for a GPU.
_NUMPY = {"bool": np.bool_, "bf16": ml_dtypes.bfloat16, "c64": np.complex64, "c128": np.complex128}
_ODD_FLOATS = (0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 65504, 2**31, -(2**31), 2**63, 2**24 + 2, 0.5, 1e38)


class Verdict(NamedTuple):
    kind: str  # "agreed", "faulted" (they agreed on an error too), "unspecified", "refused", or a kind of failure.
    details: str = ""

    @property
    def is_failure(self):
        return self.kind not in ("agreed", "faulted", "unspecified", "refused")


def _dtype(name):
    return np.dtype(_NUMPY.get(name) or f"{name[0]}{int(name[1:]) // 8}")


def _numbers(dtype, count, random):
    """A mix of small numbers, the type's extremes, and anything between."""
    small = random.integers(-4, 12, count)
    if dtype.kind == "b":
        return small % 2 == 0
    if dtype.kind == "c":
        return _numbers(np.dtype(f"f{dtype.itemsize // 2}"), 2 * count, random).view(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        odd = random.choice(np.array([limits.min, limits.max], dtype), count) ^ (small & 3).astype(dtype)
        anything = random.integers(limits.min, limits.max, count, dtype)
    else:
        odd, anything = random.choice(_ODD_FLOATS, count), random.normal(0, 100, count)
    return np.choose(random.integers(0, 4, count), [part.astype(dtype) for part in (small, small, odd, anything)])


def _array(name, type, shape, layout, seed):
    """A view, and the whole of the memory that it lies in, so that a stray write shows."""
    step = 2 if layout == "stepped" else 1
    count, random = np.prod(shape) * step, np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        memory = _numbers(_dtype(type), count + 32, random)
    if name.startswith("total") and memory.dtype.kind == "f":
        memory[:] = random.integers(1, 9, len(memory))  # Sums must be exact in any order.
    flat = memory[17 if layout == "offset" else 16 :][:count:step]
    if layout == "transposed":
        return flat.reshape(shape[::-1]).T, memory
    if layout == "broadcast":
        return np.broadcast_to(flat.reshape(shape)[:1], shape), memory
    return flat[:: -1 if layout == "reversed" else 1].reshape(shape), memory


def _arguments(launch):
    """The arguments by name, and the memory of those that are arrays."""
    arrays = {name: _array(name, *item) for name, item in launch.items() if isinstance(item, tuple)}
    scalars = {name: np.int64(item) if isinstance(item, int) else item for name, item in launch.items()}
    return scalars | {name: pair[0] for name, pair in arrays.items()}, {name: pair[1] for name, pair in arrays.items()}


def _expect(oracle, launch):
    arguments, memories = _arguments(launch)
    stand_ins = {name: oracle.gw.i64(item) if isinstance(item, int) else item for name, item in launch.items()}
    stand_ins |= {name: oracle.tensor(arguments[name], launch[name][0]) for name in memories}
    errors = oracle.launch(oracle.names["GRID"], oracle.names["BLOCK"], stand_ins)
    for name in memories:
        if (array := arguments[name]).flags.writeable:
            plain = {"i": int, "u": int, "b": bool, "c": complex}.get(array.dtype.kind, float)
            array[...] = np.array(list(map(plain, stand_ins[name].items)), array.dtype).reshape(array.shape)
    return errors, memories


def _difference(expected, actual):
    """All NaNs are alike, but the two zeros are not."""
    if expected.dtype.kind == "c":
        expected, actual = expected.view(expected.real.dtype), actual.view(actual.real.dtype)
    bits = f"u{expected.itemsize}"
    with np.errstate(all="ignore"):
        wrong = np.flatnonzero(
            (expected.view(bits) != actual.view(bits)) & ((expected == expected) | (actual == actual))
        )
    if len(wrong):
        return f"{len(wrong)} wrong, at {wrong[:6] - 16}: expected {expected[wrong[:6]]}, got {actual[wrong[:6]]}"
    return None


def load(source):
    """The program as a module whose source gridwork can read."""
    module = sys.modules["fuzzed"] = types.ModuleType("fuzzed")
    file = f"<fuzzed {hash(source):x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    return module


@functools.cache
def context_for(device):
    return gw.DeviceContext("cpu" if device == GPU_PASSES else device)


def _passes_for_a_gpu(function, sites, guards, options, target, launch):
    block, function.block = function.block, None
    target = dataclasses.replace(target, is_gpu=True, intrinsics=target.intrinsics | {"load_run"})
    plan = run_passes(function, sites, guards, options, target, launch)
    function.block = block
    for region in [function.body, *(inner for op in function.body.walk() for inner in op.regions)]:
        ops, region.ops = region.ops, []
        for op in ops:  # The CPU has no wide accesses, and no pins.
            if "beyond" in op.attrs:
                op.operands[2] = Builder(region).pure("add", op.operands[2], constant(op.attrs["beyond"], gw.i64))
            op.name = "cast" if op.name == "pin" else op.name
            region.ops.append(op)
    return plan


@contextlib.contextmanager
def compiling_for(device):
    with contextlib.ExitStack() as patches:
        if device == GPU_PASSES:
            patches.enter_context(mock.patch.object(pipeline, "run_passes", _passes_for_a_gpu))
            patches.enter_context(mock.patch.dict("os.environ", GRIDWORK_WARM_START="off"))
        yield


def _run(kernel, module, device, launch, errors, expected):
    arguments, memories = _arguments(launch)
    try:
        kernel[module.GRID, module.BLOCK, context_for(device)](**arguments)
        context_for(device).synchronize()
    except Exception as error:
        if not (isinstance(error, gw.Error) and isinstance(error, tuple(errors))):
            return Verdict(f"{type(error).__name__} on {device}", traceback.format_exc())
    else:
        if errors:
            return Verdict(f"missed error on {device}", f"Expected one of {errors}")
    for name, memory in memories.items():
        if difference := _difference(expected[name], memory):
            return Verdict(f"wrong result on {device}", f"`{name}` has {difference}, with {launch}")
    return None


def compare(source, devices):
    try:
        oracle = Oracle(source)
        cases = [(launch, *_expect(oracle, launch)) for launch in oracle.names["LAUNCHES"]]
    except Unspecified as reason:
        return Verdict("unspecified", str(reason))
    except Exception:
        return Verdict("invalid program", traceback.format_exc())
    module = load(source)
    for device in devices:
        kernel = gw.kernel(module.kernel)
        with compiling_for(device):
            for case in cases:
                if failure := _run(kernel, module, device, *case):
                    return failure
    return Verdict("faulted" if any(errors for _, errors, _ in cases) else "agreed")
